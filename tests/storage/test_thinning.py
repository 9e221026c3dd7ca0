"""`keep_runs`, in real runs."""

import json
import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from farfield.errors import DamagedArtifactError, InputError, NotComputedError
from farfield.flows.publish import thin_earlier_runs
from farfield.query.tables import TABLES
from farfield.storage.blocks import Blocks
from farfield.storage.catalog import Catalog, date_run, list_runs, write_catalog
from farfield.storage.leases import job_lease
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.inventory import measure, take_usage
from farfield.storage.upkeep.spares import SPARE_ROWS
from farfield.storage.upkeep.verify import verify
from farfield.study import load_study
from support import ROOT, Study, cli, flip_bit, image_study, write_embeddings, write_images


def files_of(study):
    return [path for path in Path(study.store.location).rglob("*") if path.is_file()]


def thinned(study):
    return [run.thinned for run in list_runs(study.store)]


def spare_rows(store):
    spares = [
        Blocks.find(store, stored.key) for stored in measure(store, store.keys()) if stored.step == SPARE_ROWS
    ]
    return [blocks.array("embedding")[:] for blocks in spares]


def printed_tables(study, run):
    arguments = ("results", study.file, "--run", run, "--format", "csv", "--table")
    return {table: cli(*arguments, table) for table in TABLES if table not in ("runs", "samples")}


def replace_train_rows(study, seed, count=1):
    """Replace the first rows of the precomputed train set, and return the old ones."""
    arrays = dict(np.load(study.folder / "m0-train.npz"))
    old = arrays["embedding"][:count].copy()
    arrays["embedding"][:count] = np.random.default_rng(seed).random(old.shape)
    np.savez(study.folder / "m0-train.npz", **arrays)
    return old


def test_nights_of_a_changing_set_add_one_file_each_and_lose_no_table_and_no_row(tmp_path):
    study = image_study(tmp_path).edit(keep_runs=2, detectors=["knn"], linear_probe=True)
    first = study.run()["run"]
    tables, opened = printed_tables(study, first), study.results()
    assert {status for status, _, _ in tables.values()} == {0}
    lazy = opened.features("tiny", "train")
    first_row, counts = lazy.embedding[0].values, []
    for night in range(4):
        write_images(tmp_path / "data/train", 1, 100 + night, ["dog"])
        (tmp_path / f"data/train/cat/{night:04d}.png").rename(tmp_path / f"{night}.png")
        assert study.run()["images_embedded"] == 1
        counts.append(len(files_of(study)))
    assert thinned(study) == [True, True, True, False, False]
    assert np.diff(counts[1:]).tolist() == [1, 1] and [len(rows) for rows in spare_rows(study.store)] == [3]

    assert printed_tables(study, first) == tables
    old = study.results(run=first)
    assert old.provenance() == opened.provenance() and old.runs()["thinned"].tolist() == thinned(study)
    assert old.features("tiny", "val").embedding.values.shape == (12, 96)  # which kept runs need too
    for ask in (
        lambda: old.features("tiny", "train"),
        lambda: old.scores("tiny", "odd"),
        lazy.embedding.load,
    ):
        with pytest.raises(NotComputedError, match="thinned by `keep_runs`"):
            ask()
    assert cli("results", study.file, "--against", first)[0] == 0
    status, _, err = cli("export", study.file, "--run", first, "-o", tmp_path / "detector", "--accept", 0.8)
    assert status == 2 and "keep_runs" in err

    (tmp_path / "0.png").rename(tmp_path / "data/train/cat/0000.png")
    assert study.run()["images_embedded"] == 0
    np.testing.assert_array_equal(study.results().features("tiny", "train").embedding[0], first_row)
    assert not verify(study.store).damage and not collect(study.store).artifacts
    assert "(thinned runs)" in cli("store", "ls", study.file)[1]


def test_precomputed_rows_that_exist_nowhere_else_stay(arrays):
    arrays.edit(keep_runs=1).run()
    replaced = replace_train_rows(arrays, 0, count=2)
    arrays.run()
    np.testing.assert_array_equal(spare_rows(arrays.store), [replaced])
    before = arrays.results().features("m0", "train").embedding
    expected = before.values
    write_embeddings(arrays.folder, "m0", 7)  # no row in common
    arrays.run()
    np.testing.assert_array_equal(before, expected)
    assert len(collect(arrays.store, delete=True, embeddings=True).artifacts) == 5


def test_without_the_key_nothing_is_thinned_and_an_idle_run_catches_up(arrays):
    for seed in range(3):
        replace_train_rows(arrays, seed)
        arrays.run()
    assert thinned(arrays) == [False] * 3
    usage = take_usage(arrays.store)
    on_disk = sum(
        file.stat().st_size for file in Path(arrays.store.location).glob("artifacts/**/*") if file.is_file()
    )
    assert sum(artifact.size for artifact in usage.artifacts.values()) == on_disk
    assert sum(item["bytes"] for item in json.loads(cli("store", "ls", arrays.file, "--json")[1])) == on_disk
    assert "Earlier runs hold" in cli("store", "ls", arrays.file)[1]
    assert arrays.edit(keep_runs=1).run()["computed"] == [] and thinned(arrays) == [True, True, False]
    assert take_usage(arrays.store).garbage == collect(arrays.store)
    with pytest.raises(InputError, match="keep_runs"):
        arrays.edit(keep_runs=0).run()


def test_a_busy_or_damaged_store_postpones_thinning_without_failing_the_run(arrays, caplog):
    caplog.set_level(logging.INFO, "farfield")
    arrays.edit(keep_runs=1).run()
    table = next(Path(arrays.store.location).rglob("metrics.parquet"))
    replace_train_rows(arrays, 0)
    with job_lease(arrays.store):
        arrays.run()
    assert thinned(arrays) == [False, False] and "in use" in caplog.text
    flip_bit(table)
    arrays.run()
    assert thinned(arrays) == [False, False] and "verify --repair" in caplog.text
    flip_bit(table)
    arrays.run()
    assert thinned(arrays) == [True, False]


def test_what_another_study_needs_stays(arrays):
    arrays.edit(keep_runs=1).run()
    other = Study(Path(shutil.copy(arrays.file, arrays.folder / "other.yaml"))).edit(keep_runs=None)
    other.run()
    scores = other.results().scores("m0", "far")
    replace_train_rows(arrays, 0)
    arrays.run()
    assert thinned(arrays) == [True, False, False]
    np.testing.assert_array_equal(other.results().scores("m0", "far"), scores)


def test_a_thinned_run_is_a_plain_zip_that_is_verified_and_can_be_dropped_or_computed_again(arrays):
    first = arrays.edit(keep_runs=1, betas=[2]).run()["run"]
    intervals = arrays.results().intervals()
    second = arrays.edit(betas=[3]).run()["run"]
    pd.testing.assert_frame_equal(arrays.results(run=first).intervals(), intervals)
    (pack,) = Path(arrays.store.location).glob("thinned/*/*")
    with zipfile.ZipFile(pack) as archive:
        assert archive.testzip() is None and "catalog.json" in archive.namelist()
    flip_bit(pack)
    assert [Path(item.path).name for item in verify(arrays.store).damage] == [pack.name]
    with pytest.raises(DamagedArtifactError):
        arrays.results(run=first)
    flip_bit(pack)

    collect(arrays.store, delete=True, drop=[second])
    assert arrays.results().run == first
    assert arrays.edit(betas=[2]).run()["run"] != first and thinned(arrays) == [True, False]
    collect(arrays.store, delete=True, drop=[first])
    assert not pack.exists() and arrays.results().scores("m0", "far").sizes["beta"] == 3


def test_a_run_of_format_1_is_thinned_and_keeps_its_tables(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.xz", tmp_path, filter="data")
    study = Study(tmp_path / "study.yaml")
    (old,) = list_runs(study.store)
    tables = printed_tables(study.edit(keep_runs=1), old.id)
    embeddings = {stored.key for stored in measure(study.store, study.store.keys()) if stored.expensive}
    write_catalog(
        study.store, Catalog(date_run(study.store, old.study, study.scan().read_at, "new"), {}, [], {})
    )
    thin_earlier_runs(load_study(study.file))
    assert thinned(study) == [True, False]
    assert study.store.keys() == embeddings and not verify(study.store).damage
    assert printed_tables(study, old.id) == tables
    assert json.loads((tmp_path / "store/farfield-store.json").read_text()) == {"format": 2}


def test_init_keeps_three_runs(tmp_path):
    assert cli("init", write_images(tmp_path / "photos", 4), "-o", tmp_path / "study.yaml")[0] == 0
    assert load_study(tmp_path / "study.yaml").keep_runs == 3
