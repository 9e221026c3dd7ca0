"""All geometry metrics of one set of embeddings, as a tidy table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array
from farfield.geometry.dimension import dimension_metrics
from farfield.geometry.moments import Moments
from farfield.geometry.spectra import spectra, spectrum_metrics

if TYPE_CHECKING:
    import pandas as pd


def describe(X: ArrayLike, y: ArrayLike | None = None) -> "pd.DataFrame":
    """The geometry of rows (N, d) with optional labels. Columns: matrix, metric, value."""
    return tabulate(spectra(Moments.of(X, y)), dimension_metrics(X))


def tabulate(eigenvalues: Mapping[str, Array], dimensions: Mapping[str, float]) -> "pd.DataFrame":
    """The table for whichever spectra and `dimension_metrics` are given."""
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
