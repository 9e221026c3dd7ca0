"""`md`, `rmd` and `mmd` together, in float64: two triangular products and one with the class centres."""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.names import VARIANTS
from farfield.detectors.gaussians import Gaussians
from farfield.geometry.devices import DeviceArray, as_float64, fetch, namespace, tile_rows
from farfield.geometry.products import times_lower
from farfield.geometry.radial import radial_scales, row_norms, row_squares


@dataclass(frozen=True)
class Distances:
    """For each row: min_k MD_k, MD_0, and the k that attains the minimum."""

    to_class: Array
    to_mean: Array
    nearest: Array

    @classmethod
    def empty(cls, count: int) -> "Distances":
        return cls(np.empty(count), np.empty(count), np.empty(count, np.int32))

    def assign(self, rows: slice | Array, other: "Distances") -> None:
        self.to_class[rows] = other.to_class
        self.to_mean[rows] = other.to_mean
        self.nearest[rows] = other.nearest

    def scores(self) -> Array:
        """Shape (3, N), in the order of `VARIANTS`. Higher means more in-distribution."""
        by_name = {"md": -self.to_class, "rmd": self.to_mean - self.to_class, "mmd": -self.to_mean}
        return np.stack([by_name[name] for name in VARIANTS])


class Scorer:
    """Scores rows against fitted Gaussians, on the device that holds both. The distances are NumPy's."""

    def __init__(self, gaussians: Gaussians) -> None:
        self._fit = gaussians
        self._centres = as_float64(gaussians.centres)
        self._halves = row_squares(self._centres) / 2

    def __call__(self, rows: DeviceArray, norms: DeviceArray | None = None) -> Distances:
        scales = radial_scales(row_norms(rows) if norms is None else norms, self._fit.beta)
        distances = Distances.empty(len(rows))
        for span in spans(len(rows), tile_rows(max(self._centres.shape), like=rows, least=512)):
            centred = rows[span] * scales[span, None]
            centred -= self._fit.mean
            distances.assign(span, self._score_centred(centred))
        return distances

    def _score_centred(self, centred: DeviceArray) -> Distances:
        whitened = times_lower(centred, self._fit.within_factor)
        nearest = nearest_centres(whitened, self._centres, self._halves)
        whitened -= self._centres[nearest]
        to_class = fetch(row_squares(whitened))
        if len(self._centres) == 1:  # Sw is C, so `rmd` is zero and not rounding noise
            return Distances(to_class, to_class, fetch(nearest))
        to_mean = row_squares(times_lower(centred, self._fit.total_factor))
        return Distances(to_class, fetch(to_mean), fetch(nearest))


def nearest_centres(whitened: DeviceArray, centres: DeviceArray, halves: DeviceArray) -> DeviceArray:
    """The index of each row's nearest centre. `halves` holds half of each centre's squared length."""
    closeness = whitened @ centres.T
    closeness -= halves  # (|y|^2 - |y - m_k|^2) / 2
    return namespace(closeness).argmax(closeness, axis=1)
