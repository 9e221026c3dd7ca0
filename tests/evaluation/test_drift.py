import numpy as np
import pytest
from scipy import stats

from farfield.errors import InputError
from farfield.evaluation import DriftTest, Threshold

TEST = DriftTest(calibration=400, rank=20)


def flagged_counts(images, share=0.0, trials=20_000):
    """Each trial calibrates a threshold on new scores, and flags a new batch. Every OOD image is flagged."""
    generator = np.random.default_rng(images)
    calibration = generator.normal(size=(trials, 400))
    rank = Threshold.calibrate(calibration[0]).rank
    rates = stats.norm.cdf(np.partition(calibration, rank - 1)[:, rank - 1])
    return generator.binomial(images, share + (1 - share) * rates)


@pytest.mark.parametrize("images", [100, 1000, 10_000])
@pytest.mark.parametrize("level", [0.01, 0.05])
def test_id_batches_raise_alarms_no_more_often_than_the_level(images, level):
    test, counts = DriftTest(400, 20, level), flagged_counts(images)
    distinct, places = np.unique(counts, return_inverse=True)
    assert np.array([test.alarm(count, images) for count in distinct])[places].mean() <= level
    # The p-value alone keeps the level too, up to three standard errors, and does not waste it.
    rejected = np.array([test.p_value(count, images) < level for count in distinct])[places].mean()
    assert 0.4 * level < rejected < level + 3 * np.sqrt(level / len(counts))
    low, high = test.usual_range(images)
    assert 0.945 < np.mean((low <= counts) & (counts <= high)) < 0.985


@pytest.mark.parametrize("images", [100, 1000])
def test_a_fifth_of_ood_is_found_and_the_bound_stays_under_it(images):
    counts = flagged_counts(images, share=0.2, trials=1000)
    assert np.mean([TEST.alarm(count, images) for count in counts]) > 0.85
    bounds = np.array([TEST.share_at_least(count, images) for count in counts])
    assert np.mean(bounds > 0.2) <= 0.01 and np.median(bounds) > 0.05


@pytest.mark.parametrize(("flagged", "images"), [(0, 10), (1, 1), (9, 100), (700, 10_000), (90, 100)])
def test_the_p_value_is_fishers(flagged, images):
    expected = stats.fisher_exact([[flagged, images - flagged], [19, 381]], alternative="greater").pvalue
    assert TEST.p_value(flagged, images) == pytest.approx(expected, rel=1e-8, abs=0)


def test_the_bound_joins_two_exact_limits():
    q = stats.binomtest(30, 100).proportion_ci(0.99).low
    u = stats.beta(20, 381).ppf(0.995)
    assert TEST.share_at_least(30, 100) == pytest.approx((q - u) / (1 - u))


@pytest.mark.parametrize("test", [TEST, DriftTest(12, 3), DriftTest(400, 20, min_share=0.3)])
def test_an_alarm_starts_at_alarm_from(test):
    for images in (0, 1, 2, 3, 10, 57):
        alarmed = [count for count in range(images + 1) if test.alarm(count, images)]
        least = test.alarm_from(images)
        assert alarmed == ([] if least is None else list(range(least, images + 1)))
    assert test.alarm_from(2) is None and test.alarm_from(57)


@pytest.mark.parametrize("wrong", [{"level": 0}, {"level": np.nan}, {"min_share": 20}, {"rank": 0}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(InputError, match="must"):
        DriftTest(**{"calibration": 400, "rank": 20} | wrong)
