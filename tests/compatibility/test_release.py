"""The two promises to users: what a release stored opens whole, and its programs keep working.

An old step may not run again on the store of 0.1.0 unless it is listed here. None may on that of 0.2.0,
but for the fits without strays, which are new.
"""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image

import farfield
from compatibility.fixtures import load_export, unpack
from support import ROOT, Study, cli, python

RECOMPUTED = {
    "resolve": "networks are now checked, and so each stored one is loaded once more",
    "geometry": "of train alone: rows that differ by rounding had lowered its intrinsic dimension",
    "selection": "it reads the geometry of train",
    "correlation": "it reads the geometry of train",
    "directions": "dropped under `whiten_first`, where rounding decided their order",
    "ablation": "it reads the directions",
}
"""The steps of 0.1.0 that the current code computes again, each with its reason."""
ADDED = {"logit_offset", "strays", "twins", "shortlist", "trim", "trim_index"}
"""The steps that 0.2.0 did not have."""

STUDIES = {
    "0.1.0": ["sources", "options"],
    "0.2.0": ["sources", "options", "containers", "precomputed", "nightly"],
}
TABLE_COUNTS = {"0.1.0": 23, "0.2.0": 26}
QUIETLY = {"workers": 1, "quiet": True}


def recorded(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Each release's folder, for tests that only read."""
    return {release: unpack(f"release-{release}", tmp_path_factory.mktemp("release")) for release in STUDIES}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The folder of 0.2.0 as the working one, for a test that writes."""
    monkeypatch.chdir(tmp_path)
    return unpack("release-0.2.0", tmp_path)


def succeeds(*arguments):
    status, printed, errors = cli(*arguments)
    assert status == 0, errors
    return printed


def changed_keys(folder, name):
    """Return the recorded entries whose key is not that of the study's last published catalog."""
    catalog = max(folder.glob(f"store/runs/{name}/*.json"), key=lambda file: file.name.split("_")[-1])
    fields = ("step", "model", "dataset", "part", "key")
    entries = [[entry[field] for field in fields] for entry in json.loads(catalog.read_text())["entries"]]
    return [entry for entry in recorded(folder)["studies"][name]["keys"] if entry not in entries]


def samples(features):
    return {name: features[name].values.tolist() for name in ("path", "label", "digest")}


def assert_tables_read_the_same(results, tables, count):
    files = sorted(tables.glob("*.parquet"))
    assert len(files) == count
    for file in files:
        old = pd.read_parquet(file)
        new = getattr(results, file.stem)()[old.columns]
        old, new = (table.astype(object).where(table.notna(), None) for table in (old, new))
        pd.testing.assert_frame_equal(new, old, check_index_type=False, rtol=1e-12, obj=file.stem)


def images_embedded(data, model):
    return json.loads(succeeds("embed", data, "--model", json.dumps(model), "--workers", 1, "--json"))[
        "images_embedded"
    ]


def assert_cached_rows_are_found(folder):
    cached = recorded(folder)["embed"]
    assert images_embedded("data/photos", cached["model"]) == 0
    features = farfield.embed("data/photos", cached["model"], **QUIETLY)
    assert samples(features) == cached["samples"]
    np.testing.assert_array_equal(features.embedding, cached["rows"])
    shutil.move("data/left-photos.png", "data/photos/ash/back.png")
    assert images_embedded("data/photos", cached["model"]) == 0


def assert_history_stands(folder):
    history = recorded(folder)["monitor"]
    result = farfield.monitor("exports/own-fused", "incoming", "store", name="camera", **QUIETLY)
    record = result.record()
    assert not result.alarms and not record["failed"] and record["images_embedded"] == 0
    batches = record["batches"]
    assert [(batch["images"], batch["alarm"]) for batch in batches] == [
        (16, True),
        (18, False),
        (12, False),
        (16, True),
    ]
    for new, old in zip(batches, history["batches"], strict=True):
        for field in old.keys() - {"notes"}:
            expected = pytest.approx(old[field], rel=1e-9) if isinstance(old[field], float) else old[field]
            assert new[field] == expected, field
        verdicts = history["verdicts"][old["batch"]]
        assert result.verdicts(old["batch"])[list(verdicts)].to_dict("list") == verdicts


def test_an_upgrade_from_0_1_0_keeps_its_keys_and_embeds_and_trains_nothing(tmp_path):
    folder = unpack("release-0.1.0", tmp_path)
    for name in STUDIES["0.1.0"]:
        record = Study(folder / f"{name}.yaml").run()
        assert record["images_embedded"] == 0
        assert not {"train", "embed"} & {item["step"] for item in record["computed"]}
        changed = [
            (step, dataset)
            for step, _, dataset, part, _ in changed_keys(folder, name)
            if step != "moments" or part in ("0", "plain")  # those at other betas are no longer kept
        ]
        assert {step for step, _ in changed} <= set(RECOMPUTED)
        assert {dataset for step, dataset in changed if step == "geometry"} == {"train"}
    succeeds("store", "verify", folder / "store")


def test_an_upgrade_from_0_2_0_keeps_every_key_and_computes_only_what_is_new(folder):
    for name in STUDIES["0.2.0"]:
        study = Study(folder / f"{name}.yaml")
        before = set(study.store.keys())
        record = study.run()
        computed = [
            entry
            for entry in study.results().view.catalog.entries
            if entry.key not in before and entry.step not in ADDED and "_trimmed" not in (entry.part or "")
        ]
        assert (record["images_embedded"], computed, changed_keys(folder, name)) == (0, [], []), name
    results, expected = farfield.open_store("containers.yaml"), recorded(folder)["samples"]
    assert {name: samples(results.features("made", name)) for name in results.datasets} == expected


@pytest.mark.parametrize(("release", "name"), [(key, name) for key in STUDIES for name in STUDIES[key]])
def test_the_old_runs_tables_read_the_same(releases, release, name):
    folder = releases[release]
    expected = recorded(folder)["studies"][name]
    results = farfield.open_store(folder / "store", name, expected["run"])
    assert_tables_read_the_same(results, folder / "tables" / name, TABLE_COUNTS[release])
    advice = json.loads(json.dumps(vars(results.recommendation())))
    assert advice.items() >= expected["recommendation"].items()


def test_thinned_runs_read_as_they_did_when_they_were_whole(releases):
    folder = releases["0.2.0"]
    thinned = recorded(folder)["thinned"]
    assert farfield.open_store(folder / "nightly.yaml").runs().query("thinned")["run"].tolist() == thinned
    for run in thinned:
        results = farfield.open_store(folder / "store", "nightly", run)
        assert_tables_read_the_same(results, folder / "tables" / run, TABLE_COUNTS["0.2.0"])


def test_images_that_come_back_are_copied_from_the_spare_rows(folder):
    shutil.copytree("data/departed", "data/rolling/sand", dirs_exist_ok=True)
    study = Study(folder / "nightly.yaml")
    assert study.run()["images_embedded"] == 0
    assert study.results().features("made", "rolling").sizes["sample"] == 7


def test_embed_finds_its_rows(folder):
    assert_cached_rows_are_found(folder)


def test_the_monitors_history_stands_and_raises_no_alarm_again(folder):
    assert_history_stands(folder)
    shutil.copy("data/val/cat/0.png", "incoming/2026-03-02/late.png")
    result = farfield.monitor("exports/own-fused", "incoming", "store", name="camera", **QUIETLY)
    assert not result.alarms and result.record()["images_embedded"] == 0
    assert result.table().query("new")[["batch", "images"]].values.tolist() == [["2026-03-02", 19]]


def test_gc_keeps_the_history_the_pinned_rows_and_all_that_runs_need(folder):
    succeeds("store", "gc", "store", "--embeddings", "--delete")
    assert_history_stands(folder)
    assert_cached_rows_are_found(folder)
    for name in STUDIES["0.2.0"]:
        assert {line.step for line in farfield.plan(f"{name}.yaml").steps} <= ADDED, name
    succeeds("store", "verify", "store")


def test_an_unfinished_training_resumes_from_its_checkpoint(folder):
    checkpoint = (folder / recorded(folder)["checkpoint"]).read_bytes()[:-4]  # without its checksum
    (first,) = json.loads(safetensors.numpy.load(checkpoint)["notes"].tobytes())["curve"]
    study = Study(folder / "unfinished.yaml")
    study.run()
    curve = study.results().learning_curves("ram")
    assert curve["epoch"].tolist() == [1, 2]
    assert curve[list(first)].iloc[0].to_dict() == first  # an epoch that ran again would take other `seconds`


@pytest.mark.parametrize("release", STUDIES)
def test_reading_changes_no_byte_of_the_store(releases, release, tmp_path):
    folder = releases[release]
    store, study = folder / "store", folder / "sources.yaml"

    def contents(top):
        return {file.relative_to(top): file.read_bytes() for file in top.rglob("*") if file.is_file()}

    results = farfield.open_store(study)
    assert results.features("own", "val").embedding.values.any() and len(results.samples("own", "val"))
    succeeds("plan", study)
    succeeds("results", study, "--table", "leaderboard")
    succeeds("neighbours", study, folder / "data/val/cat/0.png", "--model", "own")
    succeeds("export", study, "-o", tmp_path / "detector", "--model", "given", "--accept", 0.75)
    for upkeep in ("ls", "verify", "gc"):
        succeeds("store", upkeep, store)
    assert contents(store) == contents(unpack(f"release-{release}", tmp_path / "original") / "store")


@pytest.mark.parametrize("release", STUDIES)
def test_exported_detectors_score_as_they_did(releases, release):
    folder = releases[release]
    for name, scores in recorded(folder)["exports"].items():
        verdicts = load_export(folder / "exports" / name).score(sorted(folder.glob("data/more/*/*")))
        tolerance = 0.1 if name.startswith("resized") else 1e-3  # bfloat16 rounds differently on each CPU
        np.testing.assert_allclose([verdict.score for verdict in verdicts], scores, tolerance, err_msg=name)


def test_the_onnx_file_scores_as_its_export_did(releases, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    folder = releases["0.2.0"]
    session = onnxruntime.InferenceSession(folder / "exports/own-fused/detector.onnx")
    meta = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    size, (side, _), resample = meta["resize"], meta["crop"], Image.Resampling[meta["resample"].upper()]
    images = [
        Image.open(file).resize((size, size), resample) for file in sorted(folder.glob("data/more/*/*"))
    ]
    margin = round((size - side) / 2)
    pixels = np.stack(images)[:, margin : margin + side, margin : margin + side]
    (scores,) = session.run(["score"], {"image": pixels})
    np.testing.assert_allclose(scores, recorded(folder)["exports"]["own-fused"], rtol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("release", STUDIES)
def test_pickled_estimators_score_as_they_did(releases, release):
    folder = releases[release]
    rows = np.load(folder / "odd.npz")["embedding"]
    estimators = pickle.loads((folder / "estimators.pickle").read_bytes())
    for estimator, scores in zip(estimators, recorded(folder)["estimators"], strict=True):
        np.testing.assert_allclose(estimator.score_samples(rows), scores, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_fused_detector_scores_as_it_did(releases):
    folder = releases["0.2.0"]
    rows, fused = (
        np.load(folder / "odd.npz")["embedding"],
        pickle.loads((folder / "fused.pickle").read_bytes()),
    )
    np.testing.assert_allclose(
        fused.score_samples(rows, inner=rows[:, :4] ** 2), recorded(folder)["fused"], rtol=1e-9
    )


def test_a_program_written_against_the_release_runs(folder):
    python((ROOT / "tests/compatibility/manual_0_2_0.py").read_text(), cwd=folder)
    assert (folder / "report.html").exists() and (folder / "detector/detector.json").exists()
