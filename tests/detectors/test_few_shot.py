"""The few-shot estimator, against its formula and on planted outliers."""

import numpy as np
import pytest
from scipy.optimize import minimize

from farfield.detectors import FewShot, Fused, Mahalanobis
from farfield.errors import InputError

generator = np.random.default_rng(0)
CENTRES = generator.normal(3, 1, (4, 40))
Y = np.arange(2400) % 4
X = CENTRES[Y] + generator.normal(0, 1, (2400, 40))
INNER = generator.gamma(2, 1, (2400, 6))
TRAIN, VAL, FRESH = slice(0, 800), slice(800, 1400), slice(1400, None)
SHOWN, UNSEEN = (
    CENTRES[0] + 0.7 * generator.choice([-1, 1], 40) + generator.normal(0, 1, (500, 40)) for _ in range(2)
)


def fpr(detector, rows):
    return np.mean(detector.score_samples(rows) >= np.quantile(detector.score_samples(X[FRESH]), 0.05))


def taught(outliers):
    return FewShot().fit(X[TRAIN], Y[TRAIN], outliers=outliers, X_val=X[VAL])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("base", ["md", "fused"])
def test_it_equals_the_plain_formula(base):
    def loss(weights):
        of_train, of_outliers = (unit(rows) @ weights[1:] + weights[0] for rows in (X[TRAIN], SHOWN[:5]))
        balanced = (np.logaddexp(0, of_train).mean() + np.logaddexp(0, -of_outliers).mean()) / 2
        return balanced + weights[1:] @ weights[1:] / (2 * 3 * 805)

    def u(values):
        median, tail = np.quantile(values[VAL], [0.5, 0.95])
        return (values - median) / (tail - median)

    if base == "fused":
        layers, scored = {"inner": INNER[TRAIN], "inner_val": INNER[VAL]}, {"inner": INNER}
        plain = Fused().fit(X[TRAIN], Y[TRAIN], X_val=X[VAL], **layers)
    else:
        layers, scored, plain = {}, {}, Mahalanobis(beta=1).fit(X[TRAIN], Y[TRAIN])
    probe = u(unit(X) @ minimize(loss, np.zeros(41), tol=1e-9).x[1:])
    expected = -u(-plain.score_samples(X, **scored)) - 2.5 * np.log1p(np.exp(4 * probe - 4)) / 4
    detector = FewShot(base).fit(X[TRAIN], Y[TRAIN], outliers=SHOWN[:5], X_val=X[VAL], **layers)
    np.testing.assert_allclose(detector.score_samples(X, **scored), expected, atol=0.005)


def test_examples_teach_their_kind_and_a_wrong_one_does_little_harm():
    before = fpr(Mahalanobis(beta=1).fit(X[TRAIN], Y[TRAIN]), SHOWN[10:])
    one, ten = (fpr(taught(SHOWN[:count]), SHOWN[10:]) for count in (1, 10))
    assert ten < one < before and ten < before / 2
    assert fpr(taught(np.r_[SHOWN[:9], X[-1:]]), SHOWN[10:]) < before / 2


def test_the_probe_never_makes_a_row_less_suspect():
    detector = taught(SHOWN[:10])
    base = detector.base_.score_samples(UNSEEN)
    median, tail = np.quantile(detector.base_.score_samples(X[VAL]), [0.5, 0.05])
    assert (detector.score_samples(UNSEEN) <= (base - median) / (median - tail)).all()


def test_without_outliers_it_is_its_base():
    np.testing.assert_array_equal(
        FewShot().fit(X, Y).score_samples(UNSEEN), Mahalanobis(beta=1).fit(X, Y).score_samples(UNSEEN)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outliers": SHOWN[:, 1:]}, "width 39"),
        ({"outliers": SHOWN[:0]}, "not be empty"),
        ({"outliers": SHOWN, "inner": INNER}, 'base="fused"'),
        ({"outliers": SHOWN, "X_val": X[:1]}, "do not vary"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        FewShot().fit(X, Y, **arguments)
