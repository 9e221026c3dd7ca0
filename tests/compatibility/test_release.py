"""The two promises to users: what a release stored opens whole, and its programs keep working.

The product may grow, so a new step may run on an old store. An old step may not, unless it is listed here.
"""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import farfield
from compatibility.record_release import interface
from farfield.storage.verify import verify
from support import ROOT, Study, python

RECOMPUTED = {
    "resolve": "networks are now checked, and so each stored one is loaded once more",
    "geometry": "of train alone: rows that differ by rounding had lowered its intrinsic dimension",
    "selection": "it reads the geometry of train",
    "correlation": "it reads the geometry of train",
}
"""The stored steps that the current code computes again, each with its reason."""

STUDIES = ["sources", "options"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ROOT / "tests/fixtures/release-0.1.0.tar.xz", folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", STUDIES)
def test_an_upgrade_keeps_every_key_and_embeds_and_trains_nothing(folder, expected, name):
    study = Study(folder / f"{name}.yaml")
    record = study.run()
    assert record["images_embedded"] == 0
    assert not {"train", "embed"} & {item["step"] for item in record["computed"]}
    keys = {entry.slot: entry.key for entry in study.results()._view.catalog.entries}
    changed = [
        (step, dataset)
        for step, model, dataset, part, key in expected["studies"][name]["keys"]
        if keys.get((step, model, dataset, part)) != key
        and (step != "moments" or part in ("0", "plain"))  # those at other betas are no longer kept
    ]
    assert {step for step, _ in changed} <= set(RECOMPUTED)
    assert {dataset for step, dataset in changed if step == "geometry"} == {"train"}
    assert not verify(study.store).damage


@pytest.mark.parametrize("name", STUDIES)
def test_the_old_runs_tables_read_the_same(folder, expected, name):
    results = farfield.open_store(folder / "store", name, expected["studies"][name]["run"])
    files = sorted(folder.glob(f"tables/{name}/*.parquet"))
    assert len(files) == 23
    for file in files:
        old = pd.read_parquet(file)
        new = getattr(results, file.stem)()[old.columns]
        old, new = (table.astype(object).where(table.notna(), None) for table in (old, new))
        pd.testing.assert_frame_equal(new, old, check_index_type=False, rtol=1e-12, obj=file.stem)
    advice = json.loads(json.dumps(vars(results.recommendation())))
    assert advice.items() >= expected["studies"][name]["recommendation"].items()


def test_exported_detectors_score_as_they_did(folder, expected):
    for name, scores in expected["exports"].items():
        verdicts = farfield.load_detector(folder / "exports" / name).score(
            sorted(folder.glob("data/more/*/*"))
        )
        tolerance = 0.1 if name.startswith("resized") else 1e-3  # bfloat16 rounds differently on each CPU
        np.testing.assert_allclose([verdict.score for verdict in verdicts], scores, tolerance, err_msg=name)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_estimators_score_as_they_did(folder, expected):
    rows = np.load(folder / "odd.npz")["embedding"]
    estimators = pickle.loads((folder / "estimators.pickle").read_bytes())
    for estimator, scores in zip(estimators, expected["estimators"], strict=True):
        np.testing.assert_allclose(estimator.score_samples(rows), scores, rtol=1e-9)


def test_no_parameter_flag_or_study_key_is_gone_or_has_moved(expected):
    current = interface()
    current["keys of Rival"] = current["keys of DetectorEntry"]  # the name of the schema's section
    for name, old in expected["interface"].items():
        assert set(old) <= set(current[name]), name
        positional = [parameter for parameter in old if "POSITIONAL" in parameter]
        assert current[name][: len(positional)] == positional, name


def test_a_program_written_against_the_release_runs(folder):
    python((ROOT / "tests/compatibility/manual_0_1_0.py").read_text(), cwd=folder)
    assert (folder / "report.html").exists() and (folder / "exported/detector.json").exists()
