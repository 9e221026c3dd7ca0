"""The fused score: `md` and `rmd` at beta = 1, of the last layer and of an inner one, on one scale.

    u(s)  = (s - median) / (95th percentile - median),  both over ID rows that the fit has not seen
    fused = -( u(md, last) + u(rmd, last) + (u(md, inner) + u(rmd, inner)) / 2 )

`md` finds far outliers and `rmd` near ones. The inner layer sees texture and style that the last has
discarded, but knows less of the classes, so it counts half.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.gaussians import (
    Gaussians,
    Scorer,
)
from farfield.errors import InputError, pluralise

BETA = 1.0
_LAYER_WEIGHTS = (1.0, 0.5)


def layer_distances(fit: Gaussians, rows: Array) -> Array:
    """Compute the `md` and `rmd` distances (N, 2) of one layer's rows (N, d)."""
    distances = Scorer(fit)(rows)
    return np.stack([distances.to_class, distances.to_class - distances.to_mean], 1)


@dataclass(frozen=True)
class Fusion:
    """The scales of the fused score: each distance's median, and its layer's weight divided by its spread.

    Both have the shape (layers, 2).
    """

    medians: Array
    weights: Array

    @classmethod
    def of(cls, layers: Sequence[Array]) -> "Fusion":
        """Set the scales from each layer's `layer_distances` of ID rows that the fit has not seen."""
        medians, tails = np.quantile(np.stack(layers, 1), [0.5, 0.95], axis=0)
        spreads = tails - medians
        if not (spreads[:, 0] > 0).all():
            raise InputError(
                f"`fused` sets its scales on {pluralise(len(layers[0]), 'held-out ID row')}, whose distances "
                "do not vary. It needs more rows, which differ from each other."
            )
        weights = np.array(_LAYER_WEIGHTS[: len(layers)])[:, None]
        # With one class `rmd` is zero everywhere, and drops out.
        return cls(medians, np.divide(weights, spreads, out=np.zeros(spreads.shape), where=spreads > 0))

    def scores(self, layers: Sequence[Array]) -> Array:
        """Combine each layer's `layer_distances` into scores (N,). Higher means more in-distribution."""
        return np.asarray(((self.medians - np.stack(layers, 1)) * self.weights).sum((1, 2)))
