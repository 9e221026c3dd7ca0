"""The eigenvalues of the covariances, their summary metrics, and the table of all geometry metrics."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array
from farfield.geometry.devices import DeviceArray, fetch, namespace
from farfield.geometry.dimension import dimension_metrics
from farfield.geometry.moments import Moments

if TYPE_CHECKING:
    import pandas as pd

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


def rank_of(descending: Array, max_rank: int, mean: Array, cut: float = CUT) -> int:
    """Count the eigenvalues above the cut, up to `max_rank`.

    Identical rows leave eigenvalues that are only the rounding of their `mean` (d,), and those never count.
    """
    floor = max(cut * descending[0], 1e-28 * float(mean @ mean))
    return max(0, min(int(np.count_nonzero(descending > floor)), max_rank))


def spectra(moments: Moments) -> dict[str, Array]:
    """Compute the eigenvalues of the total, within-class and between-class covariances.

    Parameters
    ----------
    moments
        The `Moments` of the rows.

    Returns
    -------
    dict
        Under `C`, `Sw` and `Sb`, the eigenvalues (rank,) above 1e-8 of the largest, in descending order.

    Examples
    --------
    >>> moments = Moments.of([[0.0], [2.0], [10.0], [12.0]], ["cat", "cat", "dog", "dog"])
    >>> {name: values.round(9).tolist() for name, values in spectra(moments).items()}
    {'C': [26.0], 'Sw': [1.0], 'Sb': [25.0]}
    """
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


def _kept_eigenvalues(matrix: DeviceArray, max_rank: int, mean: Array) -> Array:
    values = fetch(namespace(matrix).linalg.eigvalsh(matrix))[::-1]
    return values[: rank_of(values, max_rank, mean)].copy()


def spectrum_metrics(eigenvalues: ArrayLike) -> dict[str, float]:
    """Summarise one spectrum by each of `SPECTRUM_METRICS`. One that needs a higher rank is NaN.

    Parameters
    ----------
    eigenvalues
        Shape (rank,), in any order.

    Examples
    --------
    >>> metrics = spectrum_metrics([4, 2, 1, 1])
    >>> metrics["effective_rank"], metrics["condition_number"]
    (2.0, 4.0)
    """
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
    """Divide one descending spectrum by another, rank by rank, up to the length of the shorter."""
    shared = min(len(numerator), len(denominator))
    ratio: Array = numerator[:shared] / denominator[:shared]
    return ratio


def spectral_shift(spectrum: Array, reference: Array) -> Array:
    """Compute each eigenvalue's relative change, (lambda - lambda_reference) / lambda_reference.

    Parameters
    ----------
    spectrum, reference
        Eigenvalues in descending order, of shapes (m,) and (n,). The result has the shape (min(m, n),).

    Examples
    --------
    >>> spectral_shift(np.array([6.0, 1.0, 0.5]), np.array([4.0, 2.0])).tolist()
    [0.5, -0.5]
    """
    return spectral_ratio(spectrum, reference) - 1


def describe(X: ArrayLike, y: ArrayLike | None = None) -> "pd.DataFrame":
    """Tabulate all geometry metrics of a set of embeddings.

    Parameters
    ----------
    X, y
        Embeddings (N, d), and their labels (N,). Without labels there is one class.

    Returns
    -------
    DataFrame
        The columns are matrix, metric and value. `matrix` is `C`, `Sw` or `Sb` for the `spectrum_metrics`,
        and `none` for the rest.

    Examples
    --------
    >>> table = describe([[0.0], [2.0], [10.0], [12.0]], ["cat", "cat", "dog", "dog"])
    >>> round(table.query("metric == 'fisher_ratio'")["value"].item())
    25
    """
    return tabulate(spectra(Moments.of(X, y)), dimension_metrics(X))


def tabulate(eigenvalues: Mapping[str, Array], dimensions: Mapping[str, float]) -> "pd.DataFrame":
    """Build the table of `describe` from whichever `spectra` and `dimension_metrics` are given."""
    import pandas as pd  # planning imports this package, and stays light

    metrics = {matrix: spectrum_metrics(values) for matrix, values in eigenvalues.items()}
    overall = dict(dimensions)
    if "Sw" in metrics:
        within, between = metrics["Sw"]["total_variance"], metrics["Sb"]["total_variance"]
        overall["fisher_ratio"] = between / within if within else np.nan
        if dimensions:
            overall["lid_slope"] = dimensions["lid_25"] * metrics["Sw"]["slope"]
    rows = [
        (matrix, name, value)
        for matrix, values in (metrics | {"none": overall}).items()
        for name, value in values.items()
    ]
    return pd.DataFrame(rows, columns=["matrix", "metric", "value"])
