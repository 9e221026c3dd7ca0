import contextlib
import errno
import itertools
import json
import os
import shutil
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from farfield.errors import DamagedArtifactError, InputError, NotComputedError, StoreError
from farfield.flows.study import StudyRun
from farfield.steps.core.workers import Compute
from farfield.storage import leases
from farfield.storage.catalog import list_runs
from farfield.storage.local import LocalBackend
from farfield.storage.records import Recipe
from farfield.storage.store import Store
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.verify import verify
from farfield.study import load_study
from farfield.study.ownership import find_owner
from support import Study, chunks_of, cli, complete, flip_bit, image_study, python, steps, write_embeddings

pytestmark = pytest.mark.usefixtures("real_fsync")


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("embedded"), train=50)
    study.run()
    return study


@pytest.fixture
def study(embedded, tmp_path):
    return Study(shutil.copytree(embedded.folder, tmp_path / "copy") / "study.yaml")


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.filterwarnings("error")
def test_plain_xarray_opens_an_embedding(embedded):
    ours = embedded.results().features("tiny", "train")
    plain = xr.open_zarr(ours.attrs["zarr"])
    assert plain.embedding.dims == ("sample", "feature") and plain.embedding.dtype == np.float32
    np.testing.assert_array_equal(plain.embedding, ours.embedding)


@pytest.mark.parametrize("damage", [Path.unlink, flip_bit])
def test_damage_raises_on_read_and_repair_costs_one_block(study, damage):
    before = study.results().features("tiny", "train").embedding.values
    damage(chunks_of(study, "tiny", "train")[1])
    lazy = study.results().features("tiny", "train")
    assert lazy.embedding[:64].values.shape == (64, 96)
    with pytest.raises(DamagedArtifactError, match=r"Artifact \w+ \(embed\).*verify --repair"):
        lazy.embedding.load()
    assert cli("store", "verify", study.file)[0] == 1
    assert cli("store", "verify", study.file, "--repair")[0] == 0
    record = study.run()
    assert (record["images_embedded"], steps(record)) == (64, {"embed"})
    np.testing.assert_allclose(study.results().features("tiny", "train").embedding, before, atol=1e-5)
    assert not verify(study.store).damage


@pytest.mark.parametrize("name", ["../header.json", "embedding/zarr.json", "digest/c/0/0", "zarr.json"])
def test_damaged_metadata_costs_no_embedding(study, name):
    flip_bit(Path(study.results().features("tiny", "train").attrs["zarr"], name))
    assert verify(study.store, repair=True).damage
    assert study.run()["images_embedded"] == 0
    assert not verify(study.store).damage


def test_verify_notices_a_flipped_bit_in_any_kind_of_file(arrays):
    arrays.run()
    root = Path(arrays.store.location)
    kinds = {
        (file.relative_to(root).parts[0], file.suffix, file.parent.name == "shared"): file
        for file in root.glob("*/**/*")
        if file.is_file()
    }
    assert len(kinds) >= 6
    for file in kinds.values():
        flip_bit(file)
        assert str(file.relative_to(root)) in [item.path for item in verify(arrays.store).damage]
        flip_bit(file)


def test_a_damaged_catalog_is_replaced_by_the_next_run(arrays):
    arrays.run()
    flip_bit(next(Path(arrays.store.location).glob("runs/*/*")))
    with pytest.raises(DamagedArtifactError):
        arrays.results()
    assert not arrays.plan() and arrays.run()["computed"] == []
    assert len(arrays.results().metrics())


def test_of_racing_writers_one_wins_whole(tmp_path):
    store, recipe = Store(str(tmp_path)), Recipe("step", 1)
    store.initialise()

    def write(number):
        store.save(recipe, record={"by": number}, arrays={"a": (("x",), np.full(9, number))})

    threads = [threading.Thread(target=write, args=(number,)) for number in range(6)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    artifact = store.open(recipe.key)
    assert set(artifact.array("a")[:]) == {artifact.record["by"]}


def test_a_newer_format_and_a_foreign_folder_are_refused(arrays):
    (arrays.folder / "store/runs").mkdir(parents=True)
    (arrays.folder / "store/runs/mine.txt").write_text("precious")
    with pytest.raises(InputError, match="not a farfield store"):
        arrays.run()
    (arrays.folder / "store/farfield-store.json").write_text('{"format": 3}')
    for use in (arrays.run, arrays.results):
        with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
            use()


def test_a_store_that_overwrites_is_refused(arrays, monkeypatch):
    monkeypatch.setattr(LocalBackend, "create", LocalBackend.replace)
    with pytest.raises(StoreError, match="ignores conditional writes"):
        arrays.run()
    assert not arrays.store.keys()


def test_a_slow_run_of_an_older_study_does_not_hide_a_newer_one(arrays):
    slow = arrays.scan()
    arrays.edit(betas=[2]).run()
    old = complete(slow)["run"]
    assert 2 in set(arrays.results().metrics()["beta"])
    assert 2 not in set(arrays.results(run=old).metrics()["beta"])


def test_studies_share_a_store(arrays):
    arrays.edit(name="a b/é.").run()
    other = Study(Path(shutil.copy(arrays.file, arrays.folder / "other.yaml"))).edit(name="second")
    assert other.run()["computed"] == []
    import farfield

    with pytest.raises(InputError, match=r"several studies: a b/é., second"):
        farfield.open_store(arrays.store.location)
    assert farfield.open_store(arrays.store.location, study="a b/é.").study == "a b/é."


def test_gc_keeps_runs_until_dropped_and_embeddings_until_asked(arrays):
    first = arrays.run()["run"]
    write_embeddings(arrays.folder, "m0", 5)
    arrays.run()
    current, keys = arrays.results().metrics(), arrays.store.keys()
    assert not collect(arrays.store, delete=True, embeddings=True).artifacts
    assert len(arrays.results(run=first).metrics())
    status, out, _ = cli("store", "gc", arrays.file, "--drop", first)
    assert status == 0 and "Would remove 1 run" in out and arrays.store.keys() == keys
    garbage = collect(arrays.store, delete=True, older_than=timedelta(0))
    assert [run.id for run in garbage.runs] == [first] and len(garbage.spared) == 4
    assert arrays.store.keys() >= {holding.key for holding in garbage.spared}
    assert len(collect(arrays.store, delete=True, embeddings=True).artifacts) == 4
    pd.testing.assert_frame_equal(arrays.results().metrics(), current)
    assert arrays.run()["computed"] == [] and not verify(arrays.store).damage
    listed = json.loads(cli("store", "ls", arrays.file, "--json")[1])
    assert (
        all(item["used_by"] for item in listed) and "study / m0 / train" in cli("store", "ls", arrays.file)[1]
    )


def test_jobs_and_collectors_exclude_each_other(arrays):
    arrays.run()
    with leases.job_lease(arrays.store):
        for upkeep in (lambda: collect(arrays.store, delete=True), lambda: verify(arrays.store, repair=True)):
            with pytest.raises(StoreError, match="in use by 1 other job"):
                upkeep()
    entered = threading.Event()

    def job():
        with leases.job_lease(arrays.store):
            entered.set()

    with leases.collector_lock(arrays.store):
        (thread := threading.Thread(target=job)).start()
        assert not entered.wait(0.7)
    thread.join()
    assert entered.is_set()


@contextlib.contextmanager
def before_write(number, meanwhile):
    """Call `meanwhile` when write `number` is staged, and has yet to get its name."""
    calls, fired = itertools.count(), []

    def wrap(real):
        def give_name(staged, target):
            if next(calls) == number:
                fired.append(True)
                meanwhile()
            real(staged, target)

        return give_name

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", wrap(os.link))
        patch.setattr(os, "replace", wrap(os.replace))
        yield
    assert fired


@pytest.mark.parametrize("number", range(3))  # the two writes of the probe, and the record of the owner
def test_gc_does_not_stop_a_job_that_is_starting(arrays, number):
    arrays.store.initialise()
    opened = StudyRun(arrays.scan(), Compute(), owner=find_owner(load_study(arrays.file)))

    def gc():
        with contextlib.suppress(leases.StoreBusyError):
            collect(arrays.store, delete=True)

    with before_write(number, gc), leases.job_lease(arrays.store) as lease:
        opened.claim_name()
        assert arrays.store.backend.exists(lease.path)
    assert not arrays.store.backend.list(".scratch")


def test_a_write_outlives_the_deletion_of_its_folders_last_file(tmp_path):
    backend = LocalBackend(str(tmp_path))
    backend.create("pinned/set/old.json", b"old")
    with before_write(0, lambda: backend.delete("pinned/set/old.json")):
        assert backend.create("pinned/set/new.json", b"new")
    assert backend.read("pinned/set/new.json") == b"new"


def test_leases_expire_and_a_holder_that_lost_its_own_stops(arrays, monkeypatch):
    arrays.run()
    with leases.job_lease(arrays.store, remote=True) as lease:
        os.utime(Path(arrays.store.location, lease.path), (0, time.time() - 601))
        collect(arrays.store, delete=True)
        with pytest.raises(StoreError, match="lost its lease"):
            lease.others()
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 1.0)
    with leases.job_lease(arrays.store) as lease:
        time.sleep(1.5)
        lease.check()  # renewed meanwhile


@pytest.mark.skipif(not Path("/proc/self/ns/pid").exists(), reason="needs Linux")
def test_the_lease_of_a_dead_local_job_blocks_nothing(arrays):
    arrays.run()
    code = """import os, sys; from farfield.storage import leases, store
with leases.job_lease(store.Store(sys.argv[1])): os._exit(0)"""
    python(code, arrays.store.location)
    assert arrays.store.backend.list("leases")
    collect(arrays.store, delete=True)
    assert not arrays.store.backend.list("leases")


@pytest.mark.parametrize(("code", "words"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "read-only")])
def test_a_full_or_read_only_disk_stops_clearly_and_damages_nothing(arrays, monkeypatch, code, words):
    arrays.run()
    arrays.edit(betas=[2])
    calls, link = iter(range(10**6)), os.link

    def failing(source, target):
        if next(calls) > 3:  # in the middle of the new fit
            raise OSError(code, os.strerror(code))
        link(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", failing)
        with pytest.raises(StoreError, match=words):
            arrays.run()
    assert not verify(arrays.store).damage and len(list_runs(arrays.store)) == 1
    assert "fit" in steps(arrays.run())


def test_plans_queries_and_idle_runs_write_nothing(study):
    before = snapshot(study.store.location)
    for command in (["plan"], ["run"], ["results"], ["store", "ls"], ["store", "verify"], ["store", "gc"]):
        assert cli(*command, study.file)[0] == 0
    study.results().features("tiny", "val").load()
    assert snapshot(study.store.location) == before


def test_results_before_a_run_say_so(arrays):
    with pytest.raises(NotComputedError, match="farfield run"):
        arrays.results()
    assert arrays.plan() and not (arrays.folder / "store").exists()
