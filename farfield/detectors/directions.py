"""Which eigen-directions a detector's scores come from.

In the eigenbasis, direction i adds (u_i'(z - mu_k))^2 / lambda_i to a distance. The directions are cut
into bands. One product for each band, added to a running total, gives the distances for every prefix of
the bands, so an ablation needs one pass forwards and one backwards and not a scoring for each size.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from farfield._utils.arrays import Array, spans
from farfield.detectors.gaussians import covariances, whitening_basis
from farfield.detectors.scoring import Distances
from farfield.geometry.moments import Moments
from farfield.geometry.spectra import CUT

ORDERS = ("forward", "backward")
_TILE = 1 << 17


@dataclass(frozen=True)
class Contributions:
    """`terms` (3, rank) holds each variant's distance by direction, summed over the rows.

    `scores` (N, 2, sizes, 3) holds each variant's score from the first, and from the last, m directions.
    """

    terms: Array
    scores: Array


class Directions:
    """The eigenbases of Sw and C, the largest eigenvalue first, and about `steps` ablation `sizes`."""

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
        self._bands = [self._split(self._centres[:, ::step]) for step in (1, -1)]

    def analyse(self, rows: Array) -> Contributions:
        """Analyse rows (N, d) that have been through the same radial map as the moments."""
        terms = np.zeros((2, self.rank))
        scores = np.empty((len(rows), len(ORDERS), len(self.sizes), 3))
        for span in spans(len(rows), 1024):
            centred = rows[span] - self._mean
            whitened, marginal = centred @ self._within, np.square(centred @ self._total)
            for order, step in enumerate((1, -1)):
                to_class, nearest = self._prefix_distances(whitened[:, ::step], self._bands[order])
                to_mean = self._prefix_sums(marginal[:, ::step])
                scores[span, order] = Distances(to_class, to_mean, nearest).scores().transpose(1, 2, 0)
            terms[0, : whitened.shape[1]] += np.square(whitened - self._centres[nearest]).sum(0)
            terms[1, : marginal.shape[1]] += marginal.sum(0)
        return Contributions(-Distances(terms[0], terms[1], np.empty(0)).scores(), scores)

    def _split(self, centres: Array) -> list[tuple[slice, Array]]:
        """Each band's columns, and its centres with a last column that adds -|m_k|^2 / 2."""
        columns = map(slice, [0, *self.sizes[:-1]], self.sizes)
        return [(band, np.c_[centres[:, band], -np.square(centres[:, band]).sum(1) / 2]) for band in columns]

    def _prefix_sums(self, squares: Array) -> Array:
        sums: Array = np.c_[np.zeros(len(squares)), squares.cumsum(1)][
            :, self.sizes.clip(max=squares.shape[1])
        ]
        return sums

    def _prefix_distances(self, whitened: Array, bands: list[tuple[slice, Array]]) -> tuple[Array, Array]:
        """The least distance within each prefix, and the nearest class under the full distance."""
        best, nearest = np.empty((len(whitened), len(bands))), np.empty(len(whitened), int)
        padded = [np.c_[whitened[:, band], np.ones(len(whitened))] for band, _ in bands]
        for span in spans(len(whitened), max(32, _TILE // len(self._centres))):
            closeness = np.zeros((span.stop - span.start, len(self._centres)))
            for index, (_, centres) in enumerate(bands):
                left, right = np.ascontiguousarray(centres), np.ascontiguousarray(padded[index][span])
                blas.dgemm(1.0, left.T, right.T, 1.0, closeness.T, trans_a=True, overwrite_c=True)
                best[span, index] = closeness.max(1)
            nearest[span] = closeness.argmax(1)
        return self._prefix_sums(np.square(whitened)) - 2 * best, nearest
