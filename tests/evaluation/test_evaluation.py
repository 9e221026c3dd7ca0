import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from farfield.errors import InputError
from farfield.evaluation import (
    Threshold,
    bootstrap_intervals,
    linear_probe,
    ood,
    ood_metrics,
    reliability_curve,
    smooth_ece,
)

tied = st.lists(st.integers(0, 12), min_size=1, max_size=60).map(np.array)


@given(tied, tied)
def test_metrics_equal_sklearns_with_ties(inside, outside):
    truth, scores = np.r_[np.ones(len(inside)), np.zeros(len(outside))], np.r_[inside, outside]

    def fpr(truth, scores):
        false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
        return false[np.argmax(true >= 0.95 - 1e-12)]

    assert ood_metrics(inside, outside) == pytest.approx(
        {
            "auroc": roc_auc_score(truth, scores),
            "aupr_in": average_precision_score(truth, scores),
            "aupr_out": average_precision_score(1 - truth, -scores),
            "fpr95": fpr(truth, scores),
            "fpr95_openood": fpr(1 - truth, -scores),
        }
    )


@given(tied, tied)
def test_a_replicate_equals_the_metrics_of_its_resample(inside, outside):
    sides = ood.Resampled.of(inside, is_id=True), ood.Resampled.of(outside, is_id=False)
    replicates = ood.replicate_metrics(*sides)
    for number in (0, 77, 199):
        expected = ood_metrics(*(np.repeat(side.scores, side.draws[:, number]) for side in sides))
        assert list(replicates[:, number]) == pytest.approx([expected[name] for name in ood.BOOTSTRAPPED])


def test_intervals_cover_the_truth():
    generator, truth = np.random.default_rng(0), stats.norm.cdf(1.5 / np.sqrt(2))
    found = [
        bootstrap_intervals(generator.normal(1.5, 1, 150), generator.normal(0, 1, 100))["auroc"]
        for _ in range(200)
    ]
    assert 0.89 <= np.mean([low <= truth <= high for low, high in found]) <= 0.99


def test_smooth_ece_equals_a_direct_sum_over_reflections():
    generator = np.random.default_rng(0)
    confidence = np.r_[generator.beta(5, 1.5, 300), np.ones(40), np.zeros(5)]
    correct, grid = generator.random(345) < confidence**2 * 0.9, np.linspace(0, 1, 1001)

    def error(width):
        mirrors = [shift + sign * confidence for shift in (-2, 0, 2) for sign in (1, -1)]
        kernel = sum(stats.norm.pdf(grid[:, None], centre, width) for centre in mirrors)
        return np.trapezoid(np.abs(kernel @ (confidence - correct)) / 345, grid)

    assert smooth_ece(confidence, correct) == pytest.approx(
        optimize.brentq(lambda w: error(w) - w, 0.02, 0.6), abs=1e-5
    )


def test_smooth_ece_at_the_ends():
    assert smooth_ece([1.0] * 500 + [0.5] * 500, [0] * 500 + [0, 1] * 250) == pytest.approx(0.5, abs=1e-6)
    assert smooth_ece([1, 1], [1, 1]) == 0
    assert smooth_ece([1, 1], [0, 0]) == pytest.approx(1)
    with pytest.raises(InputError, match=r"is 93.0 in row 1"):
        smooth_ece([0.5, 93], [1, 1])


def test_the_reliability_curve_finds_a_planted_overconfidence():
    generator = np.random.default_rng(0)
    confidence = generator.random(50_000)
    curve = reliability_curve(confidence, generator.random(50_000) < 0.9 * confidence).query(
        "0.2 < confidence < 0.8"
    )
    np.testing.assert_allclose(curve["accuracy"], 0.9 * curve["confidence"], atol=0.02)


def test_threshold_and_p_values_agree():
    threshold, scores = Threshold.calibrate(np.arange(39.0)), np.arange(-1, 41, 0.5)
    assert threshold.value == 1
    np.testing.assert_array_equal(scores < threshold.value, threshold.p_values(scores) <= 0.05)
    assert threshold.interval == pytest.approx(stats.beta(38, 2).interval(0.95))
    with pytest.raises(InputError, match="at least 19 calibration samples, and there are 18"):
        Threshold.calibrate(np.arange(18))
    assert threshold.p_values(np.array([np.nan])) == 1 / 40


@pytest.mark.parametrize(("confidence", "rank", "too_many"), [(None, 20, 0.47), (0.95, 13, 0.036)])
def test_how_often_a_threshold_flags_too_much(confidence, rank, too_many):
    sets = np.random.default_rng(0).random((3000, 400))  # a uniform score is its own flag rate
    thresholds = [Threshold.calibrate(scores, 0.95, confidence) for scores in sets]
    assert thresholds[0].rank == rank
    assert np.mean([item.value > 0.05 for item in thresholds]) == pytest.approx(too_many, rel=0.2)


@pytest.mark.parametrize(
    ("accept", "confidence", "least"), [(0.95, 0.95, 59), (0.99, 0.9, 230), (0.5, 0.75, 2)]
)
def test_a_confident_threshold_says_how_many_samples_it_needs(accept, confidence, least):
    assert Threshold.calibrate(np.arange(least), accept, confidence).rank == 1
    with pytest.raises(InputError, match=f"at least {least} calibration samples.* Add 1 more"):
        Threshold.calibrate(np.arange(least - 1), accept, confidence)
    with pytest.raises(InputError, match=r"such as 0\.95, not 95"):
        Threshold.calibrate(np.arange(least), accept, 95)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_probe_recovers_planted_probabilities(classes):
    generator = np.random.default_rng(0)
    rows, planted = generator.normal(size=(3000, 5)), generator.normal(size=(classes, 5))
    labels = (rows @ planted.T + generator.gumbel(size=(3000, classes))).argmax(1)
    weight, bias = linear_probe(rows * 1000 + 50, labels)
    logits, expected = (rows * 1000 + 50) @ weight.T + bias, rows @ planted.T
    assert np.abs((logits - logits[:, :1]) - (expected - expected[:, :1])).mean() < 0.25


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_the_promise_holds_for_the_detector_that_looked_best(correlation):
    generator, plain, lowered = np.random.default_rng(0), [], []
    for _ in range(100):
        common, own = generator.normal(size=100), generator.normal(size=(10, 100))
        candidates = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * own
        best = max(map(Threshold.calibrate, candidates), key=lambda threshold: threshold.value)
        plain.append(stats.norm.cdf(best.value))
        lowered.append(stats.norm.cdf(best.after_choice(candidates).value))
    assert np.mean(plain) > 0.07 and 0.03 < np.mean(lowered) < 0.05


def test_too_few_samples_for_a_choice_lower_the_promise():
    candidates = np.random.default_rng(0).normal(size=(30, 20))
    threshold = Threshold.calibrate(candidates[0]).after_choice(candidates)
    assert threshold.rank == 1 and 0.8 < threshold.accept < 0.9
