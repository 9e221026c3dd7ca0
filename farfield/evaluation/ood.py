"""How well scores separate in-distribution (ID) from out-of-distribution (OOD) samples.

Every figure is exact, with ties handled as in scikit-learn. A higher score means more in-distribution.
"""

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, require_finite
from farfield.errors import InputError


def at_least_95_percent(count: int) -> int:
    return (95 * count + 99) // 100  # in integers, since 0.95 * count can land just above a whole number


def ood_metrics(id_scores: ArrayLike, ood_scores: ArrayLike) -> dict[str, float]:
    """`auroc`, `aupr_in`, `aupr_out`, `fpr95` and `fpr95_openood`.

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
    """Both conventions of the false-positive rate at 95% recall."""
    return {"fpr95": _fpr(id_scores, ood_scores), "fpr95_openood": _fpr(-ood_scores, -id_scores)}


def _ascending(scores: ArrayLike, what: str) -> Array:
    values = np.asarray(scores, float)
    if values.ndim != 1 or not len(values):
        raise InputError(f"{what} must be one or more numbers in a row, but has the shape {values.shape}.")
    require_finite(values, what)
    return np.sort(values)


def accepting_threshold(positives: Array) -> float:
    """The strictest threshold that at least 95% of these scores reach."""
    rank = len(positives) - at_least_95_percent(len(positives))
    return float(np.partition(positives, rank)[rank])


def _fpr(positives: Array, negatives: Array) -> float:
    return float(np.mean(negatives >= accepting_threshold(positives)))


def _average_precision(positives: Array, negatives: Array) -> float:
    """The mean, over the positives, of the precision at their own score. Both arrays ascend."""
    true = len(positives) - np.searchsorted(positives, positives)
    false = len(negatives) - np.searchsorted(negatives, positives)
    return float(np.mean(true / (true + false)))
