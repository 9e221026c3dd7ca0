"""Permutation tests of whether the latest batches hold more than their share of some images.

A pool of N images is tested. Each has an age: 0 in the newest batch, 1 in the one before, and so on. A window
of w batches holds the images younger than w. Ages are permuted within each class, so a change in the mix of
classes is no evidence. Each test takes its strongest window, and its p-value allows for that choice.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from farfield._utils.arrays import Array

_EXCEEDANCES, _MAX_PERMUTATIONS = 6, 8192  # there are enough permutations for the level to allow 6
_FIRST_ROUND, _LONGEST_ROUND = 12, 512
_HOPELESS = 3  # the least number of exceedances at which a test may stop early
_WEIGHT_OF_SHORT_WINDOWS = 10
_TINY = np.float32(1e-6)

Evidence = Callable[[Array], Array]
"""Maps memberships (..., W, N) to the evidence (..., W, S) for each window and each of S hypotheses.

Under the null hypothesis, each entry exceeds t with a probability of at most exp(-t).
"""


@dataclass(frozen=True)
class Strongest:
    """A test's p-value, with the window and the hypothesis that gave the most evidence."""

    p_value: float
    window: int
    hypothesis: int


class Permutations:
    """Tests on one pool.

    Parameters
    ----------
    ages, classes
        Integers (N,) for each image. Classes are numbered from 0.
    windows
        The numbers of batches (W,) to test together.
    seed
        Seeds the permutations.
    """

    def __init__(self, ages: Array, classes: Array, windows: Sequence[int], seed: int) -> None:
        self._ages, self._classes, self._seed = ages.astype(np.int16), classes, seed
        self._windows = np.array(windows, np.int16)
        self._strata = [np.flatnonzero(classes == name) for name in np.unique(classes)]
        self._shares = np.zeros((len(windows), len(ages)), np.float32)
        """Each image's chance (W, N) of being in each window, given its class."""
        for rows in self._strata:
            self._shares[:, rows] = self._members(self._ages[rows]).mean(-1, keepdims=True)
        # A window that outnumbers the rest is a test of those few, which would recur in every batch.
        is_most = (self._windows > 1) & (self._shares.mean(1) > 0.5)
        self._handicaps = np.float32(np.log(_WEIGHT_OF_SHORT_WINDOWS)) * is_most[:, None]

    def test_sets(self, rows: Array, sets: Array, level: float) -> Strongest:
        """Test whether a window has too many of the images in any set.

        `sets` is a mask (S, U) over the images numbered `rows` (U,). The evidence is Chernoff's bound for
        the count, which holds for draws without replacement too.
        """
        weights = sets.T.astype(np.float32)
        sizes = np.maximum(weights.sum(0), 1)
        expected = self._shares[:, rows] @ weights

        def evidence(members: Array) -> Array:
            counts = (members.reshape(-1, len(rows)) @ weights).reshape(*members.shape[:-1], -1)
            return excess_evidence(counts, expected, sizes)

        return self._test(evidence, rows, level)

    def test_ranks(self, values: Array, level: float) -> Strongest:
        """Test whether a window's `values` (N,) are too high, by their ranks within each class."""
        ranks = np.zeros(len(values), np.float32)
        variances = np.full(len(self._windows), _TINY)
        for rows in self._strata:
            ranks[rows] = rankdata(values[rows]) / (len(rows) + 1) - 0.5
            shares = self._shares[:, rows[0]]
            variances += shares * (1 - shares) * len(rows) ** 2 / (12 * (len(rows) + 1))

        def evidence(members: Array) -> Array:
            # Van Elteren's statistic. A sum of ranks is sub-Gaussian with its own variance.
            return np.asarray(np.maximum(members @ ranks, 0) ** 2 / (2 * variances))[..., None]

        return self._test(evidence, np.arange(len(values)), level)

    def _members(self, ages: Array) -> Array:
        return np.asarray(ages[..., None, :] < self._windows[:, None], np.float32)

    def _test(self, evidence: Evidence, rows: Array, level: float) -> Strongest:
        """Compare the greatest evidence with that of permuted ages. A p-value over `level` is given as 1."""
        observed = evidence(self._members(self._ages[rows])) - self._handicaps
        window, hypothesis = np.unravel_index(observed.argmax(), observed.shape)
        greatest = float(observed.max())
        # The union bound gets a fiftieth of the level. It settles gross cases at once, at any level.
        p_value = 50 * observed.size * float(np.exp(-greatest))
        if p_value >= level:
            p_value = self._permutation_p_value(evidence, rows, greatest, level) / 0.98
        return Strongest(p_value if p_value < level else 1.0, int(self._windows[window]), int(hypothesis))

    def _permutation_p_value(self, evidence: Evidence, rows: Array, greatest: float, level: float) -> float:
        """Estimate the p-value, or return 1 once it is unlikely to end under `level`, which is cautious."""
        generator, done, exceeded = np.random.default_rng(self._seed), 0, 0
        total = min(math.ceil(_EXCEEDANCES / (0.98 * level)), _MAX_PERMUTATIONS)
        while count := min(max(_FIRST_ROUND, 2 * done), _LONGEST_ROUND, total - done):
            ages = np.empty((count, len(self._ages)), np.int16)
            for stratum in self._strata:
                ages[:, stratum] = generator.permuted(np.tile(self._ages[stratum], (count, 1)), axis=1)
            permuted = (evidence(self._members(ages[:, rows])) - self._handicaps).max((1, 2))
            done, exceeded = done + count, exceeded + int((permuted >= greatest * 0.9999 - _TINY).sum())
            if exceeded >= min(_HOPELESS + 3 * level * done, level * total):
                return 1.0
        return (1 + exceeded) / (1 + done)


def excess_evidence(counts: Array, expected: Array, sizes: Array) -> Array:
    """Compute minus the log of Chernoff's bound on `counts` of `sizes`, or 0 if more are `expected`."""
    counts = np.maximum(counts, expected)
    rest = np.maximum(sizes - counts, 0)
    inside = counts * np.log((counts + _TINY) / (expected + _TINY))
    return np.asarray(inside + rest * np.log((rest + _TINY) / (np.maximum(sizes - expected, 0) + _TINY)))
