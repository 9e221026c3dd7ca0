"""The fused score: `md` and `rmd` at beta = 1, of the last layer and of an inner one, on one scale.

    u(s)  = (s - median) / (95th percentile - median),  both over ID rows that the fit has not seen
    fused = -( u(md, last) + u(rmd, last) + (u(md, inner) + u(rmd, inner)) / 2 )

`md` finds far outliers and `rmd` near ones. The inner layer sees texture and style that the last has
discarded, but knows less of the classes, so it counts half.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.gaussians import (
    Gaussians,
    Shrinkage,
    fit_gaussians,
    relative_cut,
    shrinkage_intensity,
)
from farfield.detectors.scoring import Scorer
from farfield.errors import InputError, pluralise
from farfield.geometry.sweep import MomentSweep

BETA = 1.0
_LAYER_WEIGHTS = (1.0, 0.5)


def fit_layer(
    blocks: Callable[[], Iterable[tuple[Array, Array]]], classes: int, shrinkage: Shrinkage, cut: float | str
) -> Gaussians:
    """Fit one layer's Gaussians. `blocks` gives its train rows and their class codes."""
    sweep = MomentSweep([BETA], classes)
    for rows, codes in blocks():
        sweep.add(rows, codes)
    (moments,) = sweep.results()
    intensity = shrinkage_intensity(shrinkage, moments, BETA, blocks)
    return fit_gaussians(moments, BETA, intensity, relative_cut(cut, moments.width))


def layer_distances(fit: Gaussians, rows: Array) -> Array:
    """The `md` and `rmd` distances of one layer's rows, of shape (N, 2)."""
    distances = Scorer(fit)(rows)
    return np.stack([distances.to_class, distances.to_class - distances.to_mean], 1)


@dataclass(frozen=True)
class Fusion:
    """Each distance's median, and its weight over its spread. Both have the shape (layers, 2)."""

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
        """One score for each row of the `layer_distances`. Higher means more in-distribution."""
        return np.asarray(((self.medians - np.stack(layers, 1)) * self.weights).sum((1, 2)))
