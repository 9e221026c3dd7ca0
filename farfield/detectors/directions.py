"""Attributing a detector's scores to the eigen-directions of the covariances.

In the eigenbasis, direction i adds (u_i'(z - mu_k))^2 / lambda_i to a distance. The directions are cut
into bands. One product for each band, added to a running total, gives the distances for every prefix of
the bands, so an ablation needs one pass forwards and one backwards and not a scoring for each size.
"""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.detectors.gaussians import Distances, covariances, whitening_basis
from farfield.geometry.devices import DeviceArray, as_array, fetch, namespace, tile_rows, zeros
from farfield.geometry.moments import Moments
from farfield.geometry.spectra import CUT

ORDERS = ("forward", "backward")
_CLASS_CHUNK = 1024


@dataclass(frozen=True)
class Contributions:
    """The result of `Directions.analyse`. Axes of length 3 follow `VARIANTS`: `md`, `rmd`, `mmd`.

    `terms` (3, rank) holds each direction's part of the squared distance, summed over the rows. `scores` (N,
    2, sizes, 3) holds the scores from only the first m directions, and from only the last m, for each m in
    `Directions.sizes`.
    """

    terms: Array
    scores: Array


class Directions:
    """Splits Mahalanobis distances by the eigenvectors of the within-class and total covariances, Sw and C.

    Directions are ordered by eigenvalue, the largest first. It computes on the device that holds the moments.

    Parameters
    ----------
    moments
        The `Moments` of the train rows.
    shrinkage
        How far to shrink Sw towards a multiple of the identity, from 0 to 1.
    steps
        About how many ablation sizes to try, evenly spaced from 1 to the rank.
    cut
        Eigenvalues under this fraction of the largest are dropped.

    Attributes
    ----------
    rank, sizes
        The number of directions, and how many of them each step of the ablation keeps.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> directions = Directions(Moments.of(X, np.arange(200) % 2), steps=2)
    >>> directions.sizes.tolist(), directions.analyse(X[:10]).scores.shape
    ([1, 4], (10, 2, 2, 3))
    """

    def __init__(
        self, moments: Moments, shrinkage: float = 0.0, *, steps: int = 32, cut: float = CUT
    ) -> None:
        self._mean = moments.mean()
        self._within, self._total = (
            whitening_basis(matrix, max_rank, self._mean, cut)
            for matrix, max_rank in covariances(moments, shrinkage)
        )
        self._centres = (moments.means - self._mean) @ self._within
        self.rank = max(self._within.shape[1], self._total.shape[1], 1)
        self.sizes = np.unique(np.linspace(1, self.rank, steps).round().astype(int))
        self._bands = [self._split(self._centres), self._split(_reversed(self._centres))]

    def analyse(self, rows: DeviceArray) -> Contributions:
        """Split the distances of rows (N, d) by direction. They need the train rows' radial map."""
        rows = as_array(rows)
        xp = namespace(rows)
        class_terms, mean_terms = np.zeros((2, self.rank))
        scores = np.empty((len(rows), len(ORDERS), len(self.sizes), 3))
        for span in spans(len(rows), tile_rows(4 * self.rank, like=rows, min_rows=512)):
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
        """Return the slice of directions in each band."""
        return list(map(slice, [0, *self.sizes[:-1].tolist()], self.sizes.tolist()))

    def _split(self, centres: DeviceArray) -> list[DeviceArray]:
        """Split centres (K, rank) into a matrix (size + 1, K) for each band, ending in -|m_k|^2 / 2."""
        xp = namespace(centres)
        bands = [centres[:, columns].T for columns in self._columns()]
        return [xp.concat([band, -xp.sum(band * band, axis=0, keepdims=True) / 2]) for band in bands]

    def _prefix_sums(self, squares: DeviceArray) -> DeviceArray:
        """Sum `squares` (n, rank) over the first band, the first two, and so on, into (n, bands)."""
        xp = namespace(squares)
        return xp.cumsum(xp.stack([xp.sum(squares[:, band], axis=1) for band in self._columns()], axis=1), 1)

    def _prefix_closeness(
        self, whitened: DeviceArray, bands: list[DeviceArray]
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return max_k (y'm_k - |m_k|^2 / 2) by prefix, (n, bands), and the nearest class, (n,)."""
        xp = namespace(whitened)
        ones = zeros((len(whitened), 1), like=whitened) + 1
        padded = [xp.concat([whitened[:, columns], ones], axis=1) for columns in self._columns()]
        best = zeros((len(whitened), len(bands)), like=whitened) - xp.inf
        nearest = xp.zeros(len(whitened), dtype=xp.int64, device=whitened.device)
        for classes in spans(len(self._centres), _CLASS_CHUNK):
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
