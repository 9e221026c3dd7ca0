"""Rivals that multiply by a logit, in a study whose top logits are negative."""

import numpy as np
import pytest

import farfield
from farfield import detectors
from farfield.steps.rivals import LogitOffset


def lower_the_logits(study, *, without=()):
    for name in ("train", "val", "near", "far"):
        arrays = dict(np.load(file := study.folder / f"m0-{name}.npz"))
        logits = arrays["embedding"][:, :3] - 20
        np.savez(file, **arrays, **({} if name in without else {"logits": logits}))
    return study.edit(detectors=["neco", "nnguide"])


def test_the_study_and_its_export_score_as_the_estimator_does(arrays, tmp_path):
    record = lower_the_logits(arrays).run()
    assert "m0 has negative top logits" in record["notes"][-1] and not arrays.plan()
    train, far = (np.load(arrays.folder / f"m0-{name}.npz") for name in ("train", "far"))
    for name, rival in {"neco": detectors.NECO(), "nnguide": detectors.NNGuide()}.items():
        rival.fit(train["embedding"], logits=train["logits"])
        expected = rival.score_samples(far["embedding"], far["logits"])
        assert np.median(expected) > 0
        np.testing.assert_allclose(arrays.results().scores("m0", "far", name), expected, rtol=1e-5)
        exported = farfield.export(arrays.file, tmp_path / name, detector=name, accept=0.8)
        verdicts = exported.score_embeddings(far["embedding"], far["logits"])
        np.testing.assert_allclose([verdict.score for verdict in verdicts], expected, rtol=1e-5)


def test_without_train_logits_they_are_left_out(arrays):
    lower_the_logits(arrays, without=["train"]).run()
    assert not {"neco", "nnguide"} & set(arrays.results().metrics()["detector"])


def test_inverted_scores_in_the_store_are_not_exported_and_are_replaced(arrays, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("farfield.steps.rivals._add_offset", lambda model, head: None)
        lower_the_logits(arrays).run()
    with pytest.raises(farfield.errors.InputError, match="top logits of m0 are negative"):
        farfield.export(arrays.file, tmp_path / "d", detector="neco")
    assert arrays.causes() == {LogitOffset.cause_when_new}
    computed = {item["step"] for item in arrays.run()["computed"]}
    assert "rival_fit" in computed and not {"import", "fit", "score"} & computed
    assert np.median(arrays.results().scores("m0", "val", "neco")) > 0
