"""`few_shot` in a study: its scores, the recommendation and the export."""

import numpy as np
import pandas as pd
import pytest
import torch

import farfield
from farfield.detectors import FewShot
from farfield.detectors.recommendation import halves, recommend
from farfield.errors import InputError, NotComputedError
from support import Study, clustered_rows, junk_rows, review

WIDTH = 256  # so wide that the rows have no strays


def similar_class(count, seed):
    """Rows of a class that lies close to the first ID class."""
    shift = np.random.default_rng(7).normal(0, 0.3, WIDTH)
    return (clustered_rows(count, seed, classes=1, width=WIDTH)[0] + shift).astype(np.float32)


@pytest.fixture
def study(tmp_path):
    for seed, (name, count) in enumerate({"train": 1200, "val": 400}.items()):
        X, y = clustered_rows(count, seed, width=WIDTH)
        np.savez(tmp_path / f"{name}.npz", embedding=X, label=y)
    np.save(tmp_path / "known.npy", similar_class(10, 2))
    np.save(tmp_path / "similar.npy", np.r_[similar_class(200, 3), similar_class(10, 2)])
    np.save(tmp_path / "far.npy", clustered_rows(200, 4, width=WIDTH, spread=1.3)[0])
    return with_sets(Study(tmp_path / "study.yaml").edit(store="store", betas=[0, 1]))


def with_sets(study, *names, fuse=False):
    ood = {"known": {"path": "known.npy", "role": "learn"}} | {name: f"{name}.npy" for name in names}
    embeddings = {"train": "train.npz", "val": "val.npz", "ood": ood}
    return study.edit(models=[{"name": "m", "embeddings": embeddings, "fuse": fuse}])


def scores(detector, rows):
    return np.array([verdict.score for verdict in detector.score_embeddings(rows)])


@pytest.mark.parametrize("base", ["md", "fused"])
def test_the_study_the_estimator_the_export_and_its_module_agree(study, base):
    with_sets(study, fuse=base == "fused").run()
    results, train, val = (
        study.results(),
        np.load(study.folder / "train.npz"),
        np.load(study.folder / "val.npz"),
    )
    rows, (choosing, calibrating) = val["embedding"], halves(400)
    estimator = FewShot(base).fit(
        train["embedding"], train["label"], outliers=np.load(study.folder / "known.npy"), X_val=rows[choosing]
    )
    stored = results.scores("m", "val", "few_shot").values
    np.testing.assert_allclose(stored, estimator.score_samples(rows), atol=2e-3)

    detector = farfield.export(study.file, study.folder / "detector")
    assert results.recommendation().detector == detector.card.detector == "few_shot"
    np.testing.assert_allclose(scores(detector, rows), stored, atol=2e-3)
    np.testing.assert_allclose(detector.threshold.scores, np.sort(stored[calibrating]))
    module = detector.module(backbone=False)
    np.testing.assert_allclose(module(torch.from_numpy(rows)), scores(detector, rows), atol=1e-8)


def test_ten_examples_halve_the_misses_and_are_not_measured(study):
    with_sets(study, "similar", "far").run()
    results = study.results()
    fpr = results.leaderboard().query("setting in ['', 'beta=1']").set_index(["detector", "group"])["fpr95"]
    assert (
        fpr["few_shot", "similar"] < fpr["md", "similar"] / 2
        and fpr["few_shot", "far"] <= fpr["md", "far"] + 0.02
    )
    assert (
        set(results.metrics()["dataset"]) == {"similar", "far"}
        and len(results.samples("m", "similar")) == 200
    )


def test_it_is_the_default_where_the_ood_sets_do_not_tell(study):
    with_sets(study, "far").run()
    assert study.results().recommendation().detector == "few_shot"
    assert farfield.export(study.file, study.folder / "detector").card.detector == "few_shot"


@pytest.mark.parametrize(("fpr", "chosen"), [(0.29, "few_shot"), (0.2, "md")])
def test_it_gives_way_only_to_a_clearly_better_detector(fpr, chosen):
    metrics = pd.DataFrame(
        {"model": "m", "dataset": "d", "detector": ["md", "few_shot"], "beta": [1, np.nan]}
    )
    metrics = metrics.assign(fpr95=[fpr, 0.3], auroc=0.9)
    choice = recommend(metrics, "fpr95", lambda row: np.full(10, metrics["fpr95"][row]), "few_shot")
    assert metrics["detector"][choice.rows[0]] == chosen


def test_its_base_is_fitted_without_strays(study):
    train, junk = np.load(study.folder / "train.npz"), junk_rows(40, WIDTH)
    np.savez(
        study.folder / "train.npz",
        embedding=np.r_[train["embedding"], junk[:20]],
        label=np.r_[train["label"], [0] * 20],
    )
    study.run()
    detector = farfield.export(study.file, study.folder / "detector")
    assert detector.card.detector == "few_shot" and all(
        item.is_ood for item in detector.score_embeddings(junk[20:])
    )
    rows = np.load(study.folder / "val.npz")["embedding"]
    np.testing.assert_allclose(
        scores(detector, rows), study.results().scores("m", "val", "few_shot"), atol=1e-6
    )


def test_reviews_without_outliers_add_no_detector(arrays):
    review(arrays, "m0-train.npz/3,drop").run()
    assert "few_shot" not in set(arrays.results().metrics()["detector"])
    with pytest.raises(NotComputedError, match="no known outliers"):
        arrays.results().scores("m0", "val", "few_shot")
    with pytest.raises(InputError, match="not listed here"):
        arrays.edit(detectors=["few_shot"]).run()


def test_a_study_that_is_a_mapping_is_exported_after_a_review(arrays, monkeypatch):
    monkeypatch.chdir(arrays.folder)
    study = review(arrays, "m0-far.npz/3,out").fields | {"name": "mapping"}
    farfield.run(study, engine="local", workers=1, quiet=True)
    assert not farfield.open_store(study).changed_keys
    assert farfield.export(study, "detector", detector="few_shot").card.detector == "few_shot"
