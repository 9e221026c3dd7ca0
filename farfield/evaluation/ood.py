"""How well scores separate in-distribution (ID) from out-of-distribution (OOD) samples, with intervals.

Every metric is exact, with ties handled as in scikit-learn. A higher score means more in-distribution.

A bootstrap replicate is a count of how often each sample is drawn. The counts are seeded, and depend only on
a set's size and on whether it is ID. So replicate r is the same draw for every model, detector and beta, and
differences can be paired.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, require_finite, spans
from farfield.errors import InputError

REPLICATES = 200
BOOTSTRAPPED = ("auroc", "fpr95", "fpr95_openood")
_TILE_ROWS = 512


def at_least_95_percent(count: int) -> int:
    """Return 95% of `count`, rounded up."""
    return (95 * count + 99) // 100  # in integers, since 0.95 * count can land just above a whole number


def ood_metrics(id_scores: ArrayLike, ood_scores: ArrayLike) -> dict[str, float]:
    """Measure how well scores separate ID from OOD samples.

    Parameters
    ----------
    id_scores, ood_scores
        Shapes (N,) and (M,). Higher means more in-distribution.

    Returns
    -------
    dict
        `auroc`, `aupr_in`, `aupr_out`, `fpr95` (the OOD accepted when 95% of ID is) and `fpr95_openood` (the
        ID flagged when 95% of OOD is). All are fractions.

    Examples
    --------
    >>> metrics = ood_metrics(np.arange(1, 101), np.arange(1.5, 21))
    >>> metrics["auroc"], metrics["fpr95"], metrics["fpr95_openood"]
    (0.895, 0.75, 0.19)
    """
    id_sorted, ood_sorted = _ascending(id_scores, "id_scores"), _ascending(ood_scores, "ood_scores")
    beaten = np.searchsorted(ood_sorted, id_sorted, "left") + np.searchsorted(ood_sorted, id_sorted, "right")
    return {
        "auroc": float(beaten.sum() / (2 * len(id_sorted) * len(ood_sorted))),
        "aupr_in": _average_precision(id_sorted, ood_sorted),
        "aupr_out": _average_precision(-ood_sorted[::-1], -id_sorted[::-1]),
        **false_positive_rates(id_sorted, ood_sorted),
    }


def false_positive_rates(id_scores: Array, ood_scores: Array) -> dict[str, float]:
    """Compute the false-positive rate at 95% recall, with ID and then with OOD as the positive class."""
    return {"fpr95": _fpr(id_scores, ood_scores), "fpr95_openood": _fpr(-ood_scores, -id_scores)}


def _ascending(scores: ArrayLike, what: str) -> Array:
    """Validate and sort scores. `what` names them in errors."""
    values = np.asarray(scores, float)
    if values.ndim != 1 or not len(values):
        raise InputError(f"{what} must be one or more numbers in a row, but has the shape {values.shape}.")
    require_finite(values, what)
    return np.sort(values)


def accepting_threshold(positives: Array) -> float:
    """Return the highest threshold that at least 95% of these scores reach."""
    rank = len(positives) - at_least_95_percent(len(positives))
    return float(np.partition(positives, rank)[rank])


def _fpr(positives: Array, negatives: Array) -> float:
    return float(np.mean(negatives >= accepting_threshold(positives)))


def _average_precision(positives: Array, negatives: Array) -> float:
    """Average the precision at each positive's own score. Both arrays must be in ascending order."""
    true = len(positives) - np.searchsorted(positives, positives)
    false = len(negatives) - np.searchsorted(negatives, positives)
    return float(np.mean(true / (true + false)))


@functools.lru_cache(maxsize=16)
def _draws(count: int, side: int) -> Array:
    """Return how often each replicate draws each sample, as (count, REPLICATES). `side` is 1 for ID."""
    generator = np.random.default_rng([side, count])
    columns = [np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(REPLICATES)]
    return np.stack([column.astype(np.uint8) for column in columns], 1)


@dataclass(frozen=True)
class Resampled:
    """The bootstrap replicates of one set's scores.

    `scores` (N,) ascend, and `draws` (N, REPLICATES) counts each one's draws. Row i of `below` (N + 1,
    REPLICATES) counts the draws of the i lowest.
    """

    scores: Array
    draws: Array
    below: Array

    @classmethod
    def of(cls, scores: Array, *, is_id: bool) -> "Resampled":
        """Resample scores (N,)."""
        order = np.argsort(scores)
        draws = _draws(len(scores), int(is_id)).take(order, axis=0)
        below = np.empty((len(scores) + 1, REPLICATES), np.int32)
        below[0] = 0
        below[1:] = draws
        _accumulate(below)
        return cls(scores[order], draws, below)

    def lowest(self, rank: int) -> Array:
        """Find each replicate's `rank`-th lowest score, counted from 1, by bisection."""
        low, high = np.zeros(REPLICATES, int), np.full(REPLICATES, len(self.scores))
        while (high - low > 1).any():
            middle = (low + high) // 2
            reached = self.below[middle, np.arange(REPLICATES)] >= rank
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return self.scores[low]

    def share_below(self, thresholds: Array, *, inclusive: bool) -> Array:
        """Compute the fraction of each replicate that lies below its own entry of `thresholds`."""
        positions = np.searchsorted(self.scores, thresholds, "right" if inclusive else "left")
        shares: Array = self.below[positions, np.arange(REPLICATES)] / len(self.scores)
        return shares


def _accumulate(counts: Array) -> None:
    """Sum cumulatively down the rows, in place. `np.cumsum` walks each column, at a tenth of this speed."""
    stride = max(1, int(np.sqrt(len(counts))))
    for offset in range(1, stride):
        later = counts[offset::stride]
        later += counts[offset - 1 :: stride][: len(later)]
    for start in range(stride, len(counts), stride):
        counts[start : start + stride] += counts[start - 1]


def replicate_metrics(id_draws: Resampled, ood_draws: Resampled) -> Array:
    """Compute the metrics of every replicate, as (3, REPLICATES) in the order of `BOOTSTRAPPED`."""
    n, m = len(id_draws.scores), len(ood_draws.scores)
    auroc = 1 - _twice_the_inversions(id_draws, ood_draws) / (2 * n * m)
    fpr = 1 - ood_draws.share_below(id_draws.lowest(n - at_least_95_percent(n) + 1), inclusive=False)
    fpr_openood = id_draws.share_below(ood_draws.lowest(at_least_95_percent(m)), inclusive=True)
    return np.stack([auroc, fpr, fpr_openood])


def _twice_the_inversions(id_draws: Resampled, ood_draws: Resampled) -> Array:
    """Count each replicate's (ID, OOD) pairs: twice if the ID score is the lower, and once if they tie."""
    lower = np.searchsorted(id_draws.scores, ood_draws.scores, "left")
    not_higher = np.searchsorted(id_draws.scores, ood_draws.scores, "right")
    tied = np.flatnonzero(lower != not_higher)
    inversions = _weighted_sums(id_draws, lower, ood_draws.draws)
    with_ties = _weighted_sums(id_draws, not_higher[tied], ood_draws.draws[tied])
    without_ties = _weighted_sums(id_draws, lower[tied], ood_draws.draws[tied])
    total: Array = 2 * inversions + with_ties - without_ties
    return total


def _weighted_sums(id_draws: Resampled, positions: Array, weights: Array) -> Array:
    """Sum `below[positions] * weights` over the rows, a few at a time, so that they stay in cache."""
    largest = _TILE_ROWS * len(id_draws.scores) * int(weights.max(initial=0))
    dtype = np.int32 if largest < 2**31 else np.int64
    sums = np.zeros(REPLICATES, np.int64)
    for span in spans(len(positions), _TILE_ROWS):
        products: Array = id_draws.below.take(positions[span], axis=0).astype(dtype, copy=False)
        products *= weights[span]
        sums += products.sum(0, dtype=dtype)
    return sums


def interval(replicates: Array) -> tuple[float, float]:
    """Return the 95% percentile interval of the replicates."""
    low, high = np.quantile(replicates, [0.025, 0.975])
    return float(low), float(high)


def bootstrap_intervals(id_scores: ArrayLike, ood_scores: ArrayLike) -> dict[str, tuple[float, float]]:
    """Compute 95% intervals for `auroc`, `fpr95` and `fpr95_openood`, from 200 resamplings of both sets.

    Parameters
    ----------
    id_scores, ood_scores
        Shapes (N,) and (M,). Higher means more in-distribution.

    Examples
    --------
    >>> low, high = bootstrap_intervals(np.arange(1, 101), np.arange(1.5, 21))["auroc"]
    >>> low < 0.895 < high
    True
    """
    id_draws = Resampled.of(np.asarray(id_scores, float), is_id=True)
    ood_draws = Resampled.of(np.asarray(ood_scores, float), is_id=False)
    return dict(zip(BOOTSTRAPPED, map(interval, replicate_metrics(id_draws, ood_draws)), strict=True))
