"""The fused estimator, against its formula written out in float64."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from farfield.detectors import Fused
from farfield.detectors.recommendation import halves
from farfield.errors import InputError
from farfield.evaluation import Threshold
from reference import plain_fused

generator = np.random.default_rng(0)
Y = np.arange(700) % 4
X = (generator.normal(0, 1, (4, 12))[Y] + generator.normal(30, 1, (700, 12))).astype(np.float32)
INNER = (generator.normal(0, 0.3, (4, 7))[Y] + generator.gamma(2, 1, (700, 7))).astype(np.float32)
X[650:] = generator.normal(30, 4, (50, 12))
TRAIN, VAL, QUERIES = slice(0, 500), slice(500, 600), slice(600, None)


@pytest.mark.parametrize("layers", [(X,), (X, INNER)], ids=["last", "both"])
@pytest.mark.parametrize("labels", [Y[TRAIN], np.zeros(500)], ids=["classes", "one class"])
def test_it_equals_the_plain_formula(layers, labels):
    train, val, queries = ([rows[part] for rows in layers] for part in (TRAIN, VAL, QUERIES))
    inner_train, inner_val, inner = (rows[1] if len(rows) > 1 else None for rows in (train, val, queries))
    detector = Fused().fit(train[0], labels, inner=inner_train, X_val=val[0], inner_val=inner_val)
    expected = plain_fused(train, labels, val, queries)
    np.testing.assert_allclose(detector.score_samples(queries[0], inner=inner), expected, atol=1e-7, rtol=0)


def test_without_val_the_scales_come_from_rows_that_the_fit_has_not_seen():
    """At N near d, distances of fitted rows are far below those of new ones, whose median must score 0."""
    rows = np.random.default_rng(1).normal(3, 1, (2100, 60))
    scores = Fused(shrinkage="none").fit(rows[:100]).score_samples(rows[100:])
    assert abs(np.median(scores)) < 0.5


def test_a_threshold_from_the_other_half_of_val_keeps_its_promise_over_200_splits():
    """As an export sets it. With 39 scores the second lowest rejects 5% on average, give or take 0.25%."""
    scaling, calibrating = halves(78)
    rejected = []
    for seed in range(200):
        order = 100 + np.random.default_rng(seed).permutation(550)
        val, new = order[:78], order[78:]
        detector = Fused().fit(
            X[:100], Y[:100], inner=INNER[:100], X_val=X[val[scaling]], inner_val=INNER[val[scaling]]
        )
        scores = detector.score_samples(X, inner=INNER)
        rejected.append(np.mean(scores[new] < Threshold.calibrate(scores[val[calibrating]], 0.95).value))
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.0075)


def test_a_class_of_one_row_stays_in_the_fit():
    labels = np.r_[Y[:499], 9]
    detector = Fused().fit(X[TRAIN], labels)
    np.testing.assert_allclose(
        detector.gaussians_[0].centres[-1],
        (X[499] / np.linalg.norm(X[499].astype(float)) - detector.gaussians_[0].mean)
        @ detector.gaussians_[0].within_factor,
    )


def test_wrong_layers_and_too_few_rows_are_named():
    with pytest.raises(NotFittedError):
        Fused().score_samples(X)
    detector = clone(Fused()).fit(X, Y, inner=INNER)
    with pytest.raises(InputError, match=r"`inner` rows of width 7, but was given .* no `inner` rows"):
        detector.score_samples(X)
    with pytest.raises(InputError, match="700 embeddings, but 3 rows"):
        detector.score_samples(X, inner=INNER[:3])
    with pytest.raises(InputError, match="too few"):
        Fused().fit(X[:12], Y[:12])
    with pytest.raises(InputError, match="do not vary"):
        Fused().fit(X, Y, X_val=X[:1])
