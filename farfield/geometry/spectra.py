"""Eigenvalues of the scatter matrices, and the numbers that summarise them."""

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array
from farfield.geometry.devices import DeviceArray, fetch, namespace
from farfield.geometry.moments import Moments

CUT = 1e-8
"""Eigenvalues under this share of the largest count as zero. A final LayerNorm leaves one of 1e-15 to
1e-9, which is rounding and would otherwise be inverted."""

SPECTRUM_METRICS = (
    "total_variance",
    "effective_rank",
    "participation_ratio",
    "condition_number",
    "spectral_gap",
    "entropy",
    "log_decay_top20",
    "slope",
    "power_law_exponent",
    "dim90",
)


def rank_of(descending: Array, most: int, mean: Array, cut: float = CUT) -> int:
    """How many eigenvalues count. Identical rows leave only the rounding of their `mean`, which does not."""
    floor = max(cut * descending[0], 1e-28 * float(mean @ mean))
    return max(0, min(int(np.count_nonzero(descending > floor)), most))


def spectra(moments: Moments) -> dict[str, Array]:
    """The eigenvalues of `C`, `Sw` and `Sb` that lie above the cut, the largest first."""
    mean = fetch(moments.mean())
    within = _kept_eigenvalues(moments.within(), moments.rows - moments.classes, mean)
    if moments.classes == 1:
        return {"C": within.copy(), "Sw": within, "Sb": np.empty(0)}
    root = moments.between_root()
    between = root.T @ root
    smaller = root @ root.T if len(root) < moments.width else between  # with the same nonzero eigenvalues
    return {
        "C": _kept_eigenvalues(moments.within() + between, moments.rows - 1, mean),
        "Sw": within,
        "Sb": _kept_eigenvalues(smaller, moments.classes - 1, mean),
    }


def _kept_eigenvalues(matrix: DeviceArray, most: int, mean: Array) -> Array:
    values = fetch(namespace(matrix).linalg.eigvalsh(matrix))[::-1]
    return values[: rank_of(values, most, mean)].copy()


def spectrum_metrics(eigenvalues: ArrayLike) -> dict[str, float]:
    """Each of `SPECTRUM_METRICS` for one spectrum. One that is undefined at its rank is NaN."""
    values = np.sort(np.asarray(eigenvalues, float))[::-1]
    metrics = dict.fromkeys(SPECTRUM_METRICS, np.nan)
    if not len(values) or values[0] <= 0:
        return metrics | {"total_variance": 0.0}
    values = values[values > CUT * values[0]]
    total, logs, ranks = values.sum(), np.log(values), np.arange(1, len(values) + 1)
    shares = values / total
    metrics |= {
        "total_variance": total,
        "effective_rank": total / values[0],
        "participation_ratio": 1 / (shares @ shares),
        "condition_number": values[0] / values[-1],
        "entropy": -shares @ np.log(shares),
        "dim90": int(np.searchsorted(shares.cumsum(), 0.9 - 1e-12)) + 1,
    }
    if len(values) >= 2:
        metrics["slope"] = np.polyfit(ranks, logs, 1)[0]
        metrics["power_law_exponent"] = -np.polyfit(np.log(ranks), logs, 1)[0]
    if len(values) >= 6:
        metrics["spectral_gap"] = values[0] - values[5]
    if len(values) >= 20:
        metrics["log_decay_top20"] = (logs[0] - logs[19]) / 19
    return {name: float(value) for name, value in metrics.items()}


def spectral_ratio(numerator: Array, denominator: Array) -> Array:
    """The ratio of two spectra, rank by rank, as far as both reach."""
    shared = min(len(numerator), len(denominator))
    ratio: Array = numerator[:shared] / denominator[:shared]
    return ratio


def spectral_shift(spectrum: Array, reference: Array) -> Array:
    """(lambda - lambda_reference) / lambda_reference, rank by rank, as far as both reach."""
    return spectral_ratio(spectrum, reference) - 1
