"""The default export is neither fitted on stray rows nor calibrated on near copies of train."""

import numpy as np
import pytest

import farfield
from farfield import report
from farfield.deploy import exporting
from farfield.detectors import Mahalanobis
from farfield.detectors.rivals.neighbours import KNN
from farfield.errors import NotComputedError
from farfield.evaluation import Threshold
from farfield.steps import trimmed
from farfield.steps.fits import Fit
from farfield.steps.strays import FindStrays
from farfield.steps.trimmed import Favourite, FitTrimmed, Shortlist
from support import TINY, Study, cli, clustered_rows, junk_rows, messy_images

JUNK = junk_rows(60)


@pytest.fixture
def messy(tmp_path):
    """Train has 12 junk rows, and val 60 near copies of train after its 300 own rows."""
    (X, y), (V, v) = clustered_rows(600), clustered_rows(300, seed=1)
    np.savez(tmp_path / "train.npz", embedding=np.r_[X, JUNK[:12]], label=np.r_[y, [0] * 12])
    np.savez(tmp_path / "val.npz", embedding=np.r_[V, X[:60] + 0.01], label=np.r_[v, y[:60]])
    np.save(tmp_path / "far.npy", clustered_rows(100, seed=2, spread=1.3)[0])
    model = {"name": "m", "embeddings": {"train": "train.npz", "val": "val.npz"}}
    return Study(tmp_path / "study.yaml").edit(store="store", models=[model], betas=[0, 1, 2])


def with_options(study, ood=False, fuse=False):
    (model,) = study.fields["models"]
    model["embeddings"] |= {"ood": {"far": "far.npy"}} if ood else {}
    return study.edit(models=[model | {"fuse": fuse}])


def arrays_of(study):
    train, val = np.load(study.folder / "train.npz"), np.load(study.folder / "val.npz")
    kept = ~study.results().view.load(FindStrays, "m", "train").is_stray
    assert not kept[600:].any() and kept[:600].sum() >= 595
    return train["embedding"][kept], train["label"][kept], val["embedding"]


def scores(detector, rows):
    return np.array([verdict.score for verdict in detector.score_embeddings(rows)])


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("ood", [False, True])
def test_junk_in_train_blinds_md_but_not_the_default(messy, ood, fuse, caplog):
    notes = "\n".join(with_options(messy, ood, fuse).run()["notes"])
    results, (X, _, V) = messy.results(), arrays_of(messy)
    assert f"train has {612 - len(X)} stray rows" in notes and "val has 60 near copies" in notes

    default = farfield.export(messy.file, messy.folder / "default")
    name = default.card.detector
    assert name.endswith("_trimmed") and all(
        verdict.is_ood for verdict in default.score_embeddings(JUNK[12:])
    )
    np.testing.assert_allclose(scores(default, V), results.scores("m", "val", name), rtol=1e-6, atol=1e-6)
    assert name in results.recommendation().basis
    assert name in results.samples("m", "val") and (name in set(results.leaderboard()["detector"])) == ood

    named = farfield.export(messy.file, messy.folder / "named", detector="md", beta=1)
    assert not any(verdict.is_ood for verdict in named.score_embeddings(JUNK[12:]))
    assert "md is fitted on all of train" in caplog.text
    assert not messy.run()["computed"]


def test_the_threshold_is_set_on_the_rows_that_are_no_copies(messy):
    messy.run()
    X, y, V = arrays_of(messy)
    expected = Threshold.calibrate(Mahalanobis(beta=1).fit(X, y).score_samples(V[:300]))
    detector = farfield.export(messy.file, messy.folder / "detector")
    assert detector.threshold.value == pytest.approx(expected.value, rel=1e-4)
    assert "300 samples (all of val, less 60 near copies of train)" in detector.describe()


@pytest.mark.parametrize(
    ("options", "favourite", "name", "estimator"),
    [
        ({}, ("rmd", 2.0), "rmd_beta2_trimmed", Mahalanobis(variant="rmd", beta=2)),
        ({}, ("mmd", 0.0), "mmd_beta0_trimmed", Mahalanobis(variant="mmd", beta=0)),
        ({"whiten_first": True}, ("md", 1.0), "md_trimmed", Mahalanobis(beta=1, whiten_first=True)),
        ({"detectors": ["knn"]}, None, "knn_trimmed", KNN()),
    ],
)
def test_the_best_detector_is_fitted_again_as_its_estimator_would_be(
    messy, options, favourite, name, estimator, monkeypatch
):
    def choose(step, ctx):
        rival = step.id[len(step.id) - 1].key
        return Favourite(source=rival, detector=favourite and favourite[0], beta=favourite and favourite[1])

    monkeypatch.setattr(Shortlist, "run", choose)
    with_options(messy, ood=True).edit(**options).run()
    X, y, V = arrays_of(messy)
    expected = estimator.fit(X, y).score_samples(V)
    np.testing.assert_allclose(messy.results().scores("m", "val", name), expected, rtol=1e-3, atol=1e-3)
    detector = farfield.export(messy.file, messy.folder / "detector", detector=name)
    np.testing.assert_allclose(scores(detector, V), expected, rtol=1e-3, atol=1e-3)


def test_a_linear_probe_is_fitted_again_too(messy, monkeypatch):
    monkeypatch.setattr(
        Shortlist, "run", lambda step, _: Favourite(source=step.id[3].key, detector=None, beta=None)
    )
    with_options(messy, ood=True).edit(linear_probe=True).run()
    results, (*_, V) = messy.results(), arrays_of(messy)
    (name,) = set(results.view.summary.trimmed) - {"md_trimmed"}
    trimmed, whole = (
        results.scores("m", "val", item).values for item in (name, name.removesuffix("_trimmed"))
    )
    assert not np.allclose(trimmed, whole)
    detector = farfield.export(messy.file, messy.folder / "detector", detector=name)
    np.testing.assert_allclose(scores(detector, V), trimmed, rtol=1e-5)
    assert farfield.export(messy.file, messy.folder / "detector").card.detector.endswith("_trimmed")


def test_without_strays_nothing_is_fitted_twice(messy):
    X, y = clustered_rows(600, width=256)
    np.savez(messy.folder / "train.npz", embedding=X[:400], label=y[:400])
    np.savez(messy.folder / "val.npz", embedding=X[400:], label=y[400:])
    assert not [note for note in messy.run()["notes"] if "stray" in note or "near cop" in note]
    assert farfield.export(messy.file, messy.folder / "detector").title == "md at beta 1 on m"


def test_a_failed_search_for_strays_does_not_give_a_blind_default(messy, monkeypatch):
    monkeypatch.setattr(FindStrays, "run", lambda *_: 1 / 0)
    assert messy.run(may_fail=True)["failed"]
    with pytest.raises(NotComputedError, match="did not finish"):
        farfield.export(messy.file, messy.folder / "detector")


def test_the_report_of_an_unfinished_trimmed_fit_says_to_run_again(messy, monkeypatch):
    save = trimmed.save_scores
    monkeypatch.setattr(
        trimmed, "save_scores", lambda job, *given: 1 / 0 if job.dataset == "near" else save(job, *given)
    )
    np.save(messy.folder / "near.npy", clustered_rows(100, seed=3, spread=1.2)[0])
    (model,) = messy.fields["models"]
    model["embeddings"] |= {"ood": {"far": "far.npy", "near": "near.npy"}}
    assert messy.edit(models=[model]).run(may_fail=True)["failed"]
    report.write_report(messy.results(), messy.folder / "report.html")
    page = (messy.folder / "report.html").read_text()
    assert 'id="misses"' not in page and "brings this up to date" in page and "thinning" not in page


@pytest.mark.parametrize("advised", [("m", "md_trimmed", None), ("m", "max_logit", None)])
def test_a_trimmed_export_says_if_the_report_shows_another_detector(messy, advised, monkeypatch):
    messy.run()
    monkeypatch.setattr(exporting, "deployed_choice", lambda _: advised)
    status, out, err = cli("export", messy.file, "-o", messy.folder / "detector")
    assert status == 0 and "md_trimmed" in out + err
    assert (f"All of val recommends {advised[1]}" in err) == (advised[1] != "md_trimmed")


def test_both_layers_of_a_fused_network_are_trimmed(tmp_path):
    study = messy_images(tmp_path)
    study.edit(models=[study.fields["models"][0] | {"fuse": True}], ood=None).run()
    detector = farfield.export(study.file, tmp_path / "detector", accept=0.8)
    paths = study.results().features("tiny", "val").path.values
    found = [verdict.score for verdict in detector.score([tmp_path / "data/val" / path for path in paths])]
    assert detector.card.detector == "fused_trimmed" and len(detector.widths) == 2
    np.testing.assert_allclose(
        found, study.results().scores("tiny", "val", "fused_trimmed"), rtol=1e-2, atol=1e-2
    )
    assert detector.score(tmp_path / "data/train/cat/junk.png")[0].is_ood


@pytest.mark.parametrize(("shrinkage", "passes"), [("auto", 0), (0.1, 1)])
def test_mild_strays_are_subtracted_from_the_stored_fit(messy, shrinkage, passes, monkeypatch):
    (X, y), V = clustered_rows(2000), np.load(messy.folder / "val.npz")["embedding"]
    X[:4] += 1.5 * (X[:4] - clustered_rows(2000, seed=5)[0][:4])
    np.savez(messy.folder / "train.npz", embedding=X, label=y)
    ran, run_batch = [], Fit.run_batch.__func__
    monkeypatch.setattr(Fit, "run_batch", classmethod(lambda *call: ran.append(call[0]) or run_batch(*call)))
    messy.edit(shrinkage=shrinkage).run()
    kept = ~messy.results().view.load(FindStrays, "m", "train").is_stray
    assert not kept.all() and ran.count(FitTrimmed) == passes
    expected = Mahalanobis(beta=1, shrinkage=shrinkage).fit(X[kept], y[kept]).score_samples(V)
    np.testing.assert_allclose(messy.results().scores("m", "val", "md_trimmed"), expected, rtol=1e-7)


def test_several_models_share_their_notes(tmp_path):
    study = messy_images(tmp_path)
    notes = study.edit(models=[TINY, TINY | {"name": "other", "pool": "max"}]).run()["notes"]
    for words in ("stray row", "near cop"):
        (note,) = (note for note in notes if words in note)
        assert "according to tiny, other" in note
