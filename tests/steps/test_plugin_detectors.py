"""Users' own detectors in a study, and the rivals that need labels or a head."""

import numpy as np
import pytest

from farfield import detectors
from farfield.errors import InputError, NotComputedError
from support import embedding_study

CODE = """
import os, sys, time
import numpy as np

class Plain:
    def fit(self, X, y): ...
    def score_samples(self, X): return X[:, 0]

class Logits:
    def fit(self, X, y, logits): self.usual = logits.mean()
    def score_samples(self, X, logits): return logits.max(1) - self.usual

class Head(Plain):
    def __init__(self, head): self.weight, self.bias = head
    def score_samples(self, X): return (X @ self.weight.T + self.bias).max(1)

class Exits(Plain):
    def fit(self, X, y): sys.exit(3)

class Crashes(Plain):
    def fit(self, X, y): os._exit(7)

class Hangs(Plain):
    def fit(self, X, y): time.sleep(3600)

class Undefined(Plain):
    def score_samples(self, X): return np.full(len(X), np.nan)

class Wide(Plain):
    def score_samples(self, X): return X
"""
ASKING = [{"detector": "mine:Logits", "needs": ["logits"]}, {"detector": "mine:Head", "needs": ["head"]}]


def study_with(folder, entries, *, logits):
    (folder / "mine.py").write_text(CODE)
    return embedding_study(folder, logits=logits).edit(detectors=entries)


def test_precomputed_logits_reach_plugins_and_she_but_give_no_head(tmp_path):
    study = study_with(tmp_path, [*ASKING, "she", "react"], logits=True)
    study.run()
    results, train, far = (
        study.results(),
        np.load(tmp_path / "m0-train.npz"),
        np.load(tmp_path / "m0-far.npz"),
    )
    expected = far["logits"].max(1) - train["logits"].mean()
    np.testing.assert_allclose(results.scores("m0", "far", "Logits"), expected, atol=1e-4)
    she = detectors.SHE().fit(train["embedding"], train["label"], train["logits"])
    np.testing.assert_allclose(
        results.scores("m0", "far", "she"), she.score_samples(far["embedding"], far["logits"])
    )
    for name in ("Head", "react"):
        with pytest.raises(NotComputedError, match=r"weight and (its )?bias"):
            results.scores("m0", "far", name)


def test_a_plugin_gets_the_head_once_the_model_has_one(tmp_path):
    study = study_with(tmp_path, ASKING, logits=False)
    study.run()
    assert not {"Logits", "Head"} & set(study.results().metrics()["detector"])
    study.edit(linear_probe=True).run()
    results = study.results()
    np.testing.assert_allclose(results.scores("m0", "far", "Head"), results.scores("m0", "far", "max_logit"))


def test_each_faulty_plugin_is_named_and_the_others_go_on(tmp_path):
    names = ("Plain", "Logits", "Exits", "Crashes", "Undefined", "Wide")
    study = study_with(
        tmp_path, [*(f"mine:{name}" for name in names), {"detector": "mine:Hangs", "timeout": 1}], logits=True
    )
    study.run(may_fail=True)
    errors = "\n".join(study.results().unfinished()["error"].dropna())
    assert "mine:Exits.fit called sys.exit(3)" in errors
    assert "The process of mine:Crashes ended with status 7." in errors
    assert "mine:Hangs was stopped after its `timeout` of 1 seconds" in errors
    assert "memory" not in errors
    assert "give its entry `needs: [logits]`" in errors
    assert "The Undefined score of val has NaN" in errors
    assert "Wide.score_samples must give one number for each row" in errors
    assert "Plain" in set(study.results().metrics()["detector"])


def test_a_built_in_rival_takes_no_needs(tmp_path):
    with pytest.raises(InputError, match="for your own classes"):
        study_with(tmp_path, [{"detector": "knn", "needs": ["logits"]}], logits=True).plan()
