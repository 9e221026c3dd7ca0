"""Seeded bootstrap replicates of the OOD metrics.

A replicate is a count of how often each sample is drawn. The counts depend only on a set's size and side,
so replicate r is the same draw for every model, detector and beta, and differences can be paired.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, spans
from farfield.evaluation.ood import at_least_95_percent

REPLICATES = 200
BOOTSTRAPPED = ("auroc", "fpr95", "fpr95_openood")
_TILE_ROWS = 512


@functools.lru_cache(maxsize=16)
def _draws(count: int, side: int) -> Array:
    """Shape (count, REPLICATES)."""
    generator = np.random.default_rng([side, count])
    columns = [np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(REPLICATES)]
    return np.stack([column.astype(np.uint8) for column in columns], 1)


@dataclass(frozen=True)
class Resampled:
    """Ascending scores, each one's `draws`, and in row i of `below` the draws of the i lowest."""

    scores: Array
    draws: Array
    below: Array

    @classmethod
    def of(cls, scores: Array, *, is_id: bool) -> "Resampled":
        order = np.argsort(scores)
        draws = _draws(len(scores), int(is_id)).take(order, axis=0)
        below = np.empty((len(scores) + 1, REPLICATES), np.int32)
        below[0] = 0
        below[1:] = draws
        _accumulate(below)
        return cls(scores[order], draws, below)

    def lowest(self, rank: int) -> Array:
        """Each replicate's score at `rank`, counted from 1, by bisection."""
        low, high = np.zeros(REPLICATES, int), np.full(REPLICATES, len(self.scores))
        while (high - low > 1).any():
            middle = (low + high) // 2
            reached = self.below[middle, np.arange(REPLICATES)] >= rank
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return self.scores[low]

    def share_below(self, thresholds: Array, *, inclusive: bool) -> Array:
        positions = np.searchsorted(self.scores, thresholds, "right" if inclusive else "left")
        shares: Array = self.below[positions, np.arange(REPLICATES)] / len(self.scores)
        return shares


def _accumulate(counts: Array) -> None:
    """A cumulative sum down the rows, in place. NumPy's own walks each column, at a tenth of this speed."""
    stride = max(1, int(np.sqrt(len(counts))))
    for offset in range(1, stride):
        later = counts[offset::stride]
        later += counts[offset - 1 :: stride][: len(later)]
    for start in range(stride, len(counts), stride):
        counts[start : start + stride] += counts[start - 1]


def replicate_metrics(id_draws: Resampled, ood_draws: Resampled) -> Array:
    """Shape (3, REPLICATES), in the order of `BOOTSTRAPPED`."""
    n, m = len(id_draws.scores), len(ood_draws.scores)
    auroc = 1 - _twice_the_inversions(id_draws, ood_draws) / (2 * n * m)
    fpr = 1 - ood_draws.share_below(id_draws.lowest(n - at_least_95_percent(n) + 1), inclusive=False)
    fpr_openood = id_draws.share_below(ood_draws.lowest(at_least_95_percent(m)), inclusive=True)
    return np.stack([auroc, fpr, fpr_openood])


def _twice_the_inversions(id_draws: Resampled, ood_draws: Resampled) -> Array:
    """For each replicate, twice the pairs in which the ID score is the lower, plus those that are tied."""
    lower = np.searchsorted(id_draws.scores, ood_draws.scores, "left")
    not_higher = np.searchsorted(id_draws.scores, ood_draws.scores, "right")
    tied = np.flatnonzero(lower != not_higher)
    inversions = _weighted_sums(id_draws, lower, ood_draws.draws)
    with_ties = _weighted_sums(id_draws, not_higher[tied], ood_draws.draws[tied])
    without_ties = _weighted_sums(id_draws, lower[tied], ood_draws.draws[tied])
    total: Array = 2 * inversions + with_ties - without_ties
    return total


def _weighted_sums(id_draws: Resampled, positions: Array, weights: Array) -> Array:
    """The sum of `below[positions] * weights`, a few rows at a time, so that they stay in cache."""
    largest = _TILE_ROWS * len(id_draws.scores) * int(weights.max(initial=0))
    dtype = np.int32 if largest < 2**31 else np.int64
    sums = np.zeros(REPLICATES, np.int64)
    for span in spans(len(positions), _TILE_ROWS):
        products: Array = id_draws.below.take(positions[span], axis=0).astype(dtype, copy=False)
        products *= weights[span]
        sums += products.sum(0, dtype=dtype)
    return sums


def interval(replicates: Array) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.quantile(replicates, [0.025, 0.975])
    return float(low), float(high)


def bootstrap_intervals(id_scores: ArrayLike, ood_scores: ArrayLike) -> dict[str, tuple[float, float]]:
    """95% intervals for `auroc`, `fpr95` and `fpr95_openood`, from resampling both sets."""
    id_draws = Resampled.of(np.asarray(id_scores, float), is_id=True)
    ood_draws = Resampled.of(np.asarray(ood_scores, float), is_id=False)
    return dict(zip(BOOTSTRAPPED, map(interval, replicate_metrics(id_draws, ood_draws)), strict=True))
