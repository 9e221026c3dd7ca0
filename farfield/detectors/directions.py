"""Which eigen-directions a detector's scores come from.

In the eigenbasis, direction i adds (u_i'(z - mu_k))^2 / lambda_i to a distance. The directions are cut
into bands. One product for each band, added to a running total, gives the distances for every prefix of
the bands, so an ablation needs one pass forwards and one backwards and not a scoring for each size.
"""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.detectors.gaussians import covariances, whitening_basis
from farfield.detectors.scoring import Distances
from farfield.geometry.devices import DeviceArray, as_array, fetch, namespace, tile_rows, zeros
from farfield.geometry.moments import Moments
from farfield.geometry.spectra import CUT

ORDERS = ("forward", "backward")
_CLASSES_AT_ONCE = 1024


@dataclass(frozen=True)
class Contributions:
    """`terms` (3, rank) holds each variant's distance by direction, summed over the rows.

    `scores` (N, 2, sizes, 3) holds each variant's score from the first, and from the last, m directions.
    """

    terms: Array
    scores: Array


class Directions:
    """The eigenbases of Sw and C, the largest eigenvalue first, and about `steps` ablation `sizes`.

    It computes on the device that holds the moments.
    """

    def __init__(
        self, moments: Moments, shrinkage: float = 0.0, *, steps: int = 32, cut: float = CUT
    ) -> None:
        self._mean = moments.mean()
        self._within, self._total = (
            whitening_basis(matrix, most, self._mean, cut) for matrix, most in covariances(moments, shrinkage)
        )
        self._centres = (moments.means - self._mean) @ self._within
        self.rank = max(self._within.shape[1], self._total.shape[1], 1)
        self.sizes = np.unique(np.linspace(1, self.rank, steps).round().astype(int))
        self._bands = [self._split(self._centres), self._split(_reversed(self._centres))]

    def analyse(self, rows: DeviceArray) -> Contributions:
        """Analyse rows (N, d) that have been through the same radial map as the moments."""
        rows = as_array(rows)
        xp = namespace(rows)
        class_terms, mean_terms = np.zeros((2, self.rank))
        scores = np.empty((len(rows), len(ORDERS), len(self.sizes), 3))
        for span in spans(len(rows), tile_rows(4 * self.rank, like=rows, least=512)):
            centred = rows[span] - self._mean
            whitened = centred @ self._within
            marginal = xp.square(centred @ self._total)
            ordered = [(whitened, marginal), (_reversed(whitened), _reversed(marginal))]
            for order, (coordinates, squares) in enumerate(ordered):
                closeness, nearest = self._prefix_closeness(coordinates, self._bands[order])
                to_class = self._prefix_sums(xp.square(coordinates)) - 2 * closeness
                distances = Distances(fetch(to_class), fetch(self._prefix_sums(squares)), fetch(nearest))
                scores[span, order] = distances.scores().transpose(1, 2, 0)
            residuals = whitened - self._centres[nearest]
            class_terms[: whitened.shape[1]] += fetch(xp.sum(xp.square(residuals), axis=0))
            mean_terms[: marginal.shape[1]] += fetch(xp.sum(marginal, axis=0))
        return Contributions(-Distances(class_terms, mean_terms, np.empty(0)).scores(), scores)

    def _columns(self) -> list[slice]:
        """The columns of each band."""
        return list(map(slice, [0, *self.sizes[:-1].tolist()], self.sizes.tolist()))

    def _split(self, centres: DeviceArray) -> list[DeviceArray]:
        """Each band of the centres as columns, with a last row that adds -|m_k|^2 / 2."""
        xp = namespace(centres)
        bands = [centres[:, columns].T for columns in self._columns()]
        return [xp.concat([band, -xp.sum(band * band, axis=0, keepdims=True) / 2]) for band in bands]

    def _prefix_sums(self, squares: DeviceArray) -> DeviceArray:
        xp = namespace(squares)
        return xp.cumsum(xp.stack([xp.sum(squares[:, band], axis=1) for band in self._columns()], axis=1), 1)

    def _prefix_closeness(
        self, whitened: DeviceArray, bands: list[DeviceArray]
    ) -> tuple[DeviceArray, DeviceArray]:
        """The largest y'm_k - |m_k|^2 / 2 within each prefix, and the best k over all directions."""
        xp = namespace(whitened)
        ones = zeros((len(whitened), 1), like=whitened) + 1
        padded = [xp.concat([whitened[:, columns], ones], axis=1) for columns in self._columns()]
        best = zeros((len(whitened), len(bands)), like=whitened) - xp.inf
        nearest = xp.zeros(len(whitened), dtype=xp.int64, device=whitened.device)
        for classes in spans(len(self._centres), _CLASSES_AT_ONCE):
            count = classes.stop - classes.start
            for span in spans(len(whitened), tile_rows(2 * count, like=whitened)):
                closeness = zeros((span.stop - span.start, count), like=whitened)
                product = xp.empty_like(closeness)
                maxima = []
                for rows, centres in zip(padded, bands, strict=True):
                    closeness += xp.matmul(rows[span], centres[:, classes], out=product)
                    maxima.append(xp.max(closeness, axis=1))
                better = maxima[-1] > best[span, -1]
                nearest[span] = xp.where(better, xp.argmax(closeness, axis=1) + classes.start, nearest[span])
                best[span] = xp.maximum(best[span], xp.stack(maxima, axis=1))
        return best, nearest


def _reversed(rows: DeviceArray) -> DeviceArray:
    return namespace(rows).flip(rows, axis=1)
