import itertools

import numpy as np
import pytest
from scipy.stats import hypergeom, mannwhitneyu

from farfield.evaluation import DriftTest
from farfield.evaluation.permutation import Permutations, excess_evidence
from farfield.evaluation.sequence import Sample, SequenceTest

WIDTH, CLASSES = 24, 3


def draw(generator, count, *, mix=None, shift=0.0, newcomers=0, burst=0):
    """Gaussian classes, of which the last scores far lower. Newcomers lie apart, and score a little lower."""
    classes = generator.choice(CLASSES, count, p=mix)
    rows = generator.normal(6 * np.eye(CLASSES, WIDTH)[classes])
    scores = generator.normal(-shift - 1.5 * (classes == CLASSES - 1))
    rows[:newcomers, -1] += 8
    scores[:newcomers] -= 1.2
    if burst:
        rows[-burst:] = generator.normal(rows[-1], 0.05, (burst, WIDTH))
        scores[-burst:], classes[-burst:] = generator.normal(-3.6, 0.01, burst), classes[-1]
    return Sample.of(rows, scores, classes, generator.random(count))


def signs(seed, days, level=0.01, *, size=100, has_reference=True):
    generator = np.random.default_rng(seed)
    reference, *batches = [draw(generator, 200), *(draw(generator, size, **day) for day in days)]
    test = SequenceTest(
        DriftTest(200, 10, level),
        np.sort(reference.scores),
        lambda: reference if has_reference else None,
        batches.__getitem__,
    )
    return [{item.sign for item in test.add(place, f"{seed} {place}").findings} for place in range(len(days))]


def test_one_set_or_one_class_gives_the_exact_p_value():
    ages = np.repeat([0, 1], [20, 40])
    permutations = Permutations(ages, np.zeros(60, int), [1], seed=0)
    inside = np.isin(np.arange(60), np.r_[:7, 20:23])
    result = permutations.test_sets(np.arange(60), inside[None], level=0.03)
    assert result.p_value == pytest.approx(hypergeom.sf(6, 60, 20, 10), abs=0.015)
    values = np.random.default_rng(0).normal(1.0 * (ages == 0))
    exact = mannwhitneyu(values[:20], values[20:], alternative="greater", method="exact").pvalue
    assert exact < 0.02 and permutations.test_ranks(values, 0.03).p_value == pytest.approx(exact, abs=0.015)


def test_the_evidence_bounds_the_exact_tail():
    for size, drawn in itertools.product((8, 32), (5, 50, 95)):
        counts = np.arange(size + 1.0)
        bound = np.exp(-excess_evidence(counts, np.array(size * drawn / 100), np.array(size)))
        assert (hypergeom.sf(counts - 1, 100, drawn, size) <= bound * 1.001).all()


@pytest.mark.parametrize("day", [{}, {"burst": 25}, {"mix": [0, 0, 1]}], ids=["plain", "burst", "one class"])
def test_false_alarms_are_within_the_level(day):
    alarms = [bool(found) for seed in range(60) for found in signs(seed, [{}, day, day], 0.1)[1:]]
    assert np.mean(alarms) <= 0.1


def test_a_group_is_found_and_followed_until_it_leaves():
    found = signs(0, [{}, {}, {"newcomers": 20}, {"newcomers": 10}, {}])
    assert found[:2] == [set(), set()] and "group" in found[2] and "same group" in found[3] and not found[4]


def test_a_small_shift_adds_up_over_days():
    histories = [signs(seed, [{}] * 3 + [{"shift": 0.33}] * 5, size=60) for seed in range(12)]
    first_day, any_day = (sum(any(found[3:stop]) for found in histories) for stop in (4, 8))
    assert first_day <= 4 and any_day >= 9


def test_a_slow_drift_does_not_become_the_usual():
    assert any(signs(0, [{"shift": 0.02 * day} for day in range(30)], size=40))


def test_a_bad_day_casts_no_shadow_and_neither_do_train_images():
    assert [bool(found) for found in signs(0, [{"shift": 2}, {}, {"shift": -3}, {}])] == [
        True,
        False,
        False,
        False,
    ]


def test_a_tiny_level_still_finds_gross_drift():
    assert "shift" in signs(0, [{"shift": 2}], 1e-9)[0]


def test_without_a_reference_the_count_and_the_quiet_batches_serve():
    found = signs(0, [{"shift": 1.5}, {"burst": 25}, {}, {"newcomers": 20}], has_reference=False)
    assert found[:3] == [{"count"}, set(), set()] and "group" in found[3]
