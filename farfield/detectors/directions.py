"""Attributing a detector's scores to the eigen-directions of the covariances.

In the eigenbasis, direction i adds (u_i'(z - mu_k))^2 / lambda_i to a distance. The directions are cut
into bands. One product for each band, added to a running total, gives the distances for every prefix of
the bands, so an ablation needs one pass forwards and one backwards and not a scoring for each size.

With many classes, those products are float32 in NumPy. As in the sweep, a row whose rounding error might be
too large is done again in float64.
"""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, even_spans, spans
from farfield.detectors.gaussians import Distances, covariances, whitening_basis
from farfield.detectors.sweep.float32 import ALLOWED_ERROR, rounding_error
from farfield.geometry.devices import DeviceArray, as_array, fetch, namespace, tile_rows, zeros
from farfield.geometry.moments import Moments
from farfield.geometry.spectra import CUT

ORDERS = ("forward", "backward")
_CLASS_CHUNK = 256
_MIN_CLASSES_FOR_FLOAT32 = 128  # with fewer, whitening is nearly all of the work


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
                to_class, nearest = self._to_classes(coordinates, self._bands[order])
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
        """Split centres (K, rank) into a matrix (K, size + 1) for each band, ending in -|m_k|^2 / 2."""
        xp = namespace(centres)
        bands = [centres[:, columns] for columns in self._columns()]
        return [xp.concat([band, -xp.sum(band * band, axis=1, keepdims=True) / 2], axis=1) for band in bands]

    def _prefix_sums(self, squares: DeviceArray) -> DeviceArray:
        """Sum `squares` (n, rank) over the first band, the first two, and so on, into (n, bands)."""
        xp = namespace(squares)
        return xp.cumsum(xp.stack([xp.sum(squares[:, band], axis=1) for band in self._columns()], axis=1), 1)

    def _to_classes(self, whitened: DeviceArray, bands: list[DeviceArray]) -> tuple[DeviceArray, DeviceArray]:
        """Return the squared distance to the nearest class by prefix, (n, bands), and that class, (n,)."""
        squares = self._prefix_sums(namespace(whitened).square(whitened))
        if not isinstance(whitened, np.ndarray) or len(self._centres) < _MIN_CLASSES_FOR_FLOAT32:
            closeness, nearest = self._prefix_closeness(whitened, bands)
            return squares - 2 * closeness, nearest
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = [band.astype(np.float32) for band in bands]
            closeness, nearest = self._prefix_closeness(whitened.astype(np.float32), rounded)
            to_class = squares - 2 * closeness
            # A class that may be the nearest is no longer than the row plus its distance.
            reach = 2 * np.sqrt(squares) + np.sqrt(to_class.clip(0))
            errors = reach**2 * [rounding_error(size) for size in self.sizes]
            accurate = np.isfinite(to_class) & (errors <= ALLOWED_ERROR * np.maximum(to_class, 1))
        if len(again := np.flatnonzero(~accurate.all(1))):
            closeness, nearest[again] = self._prefix_closeness(whitened[again], bands)
            to_class[again] = squares[again] - 2 * closeness
        return to_class, nearest

    def _prefix_closeness(
        self, whitened: DeviceArray, bands: list[DeviceArray]
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return max_k (y'm_k - |m_k|^2 / 2) by prefix, (n, bands), and the nearest class, (n,)."""
        xp = namespace(whitened)
        ones = xp.ones((1, len(whitened)), dtype=whitened.dtype, device=whitened.device)
        padded = [xp.concat([whitened[:, columns].T, ones]) for columns in self._columns()]
        best = zeros((len(bands), len(whitened)), like=whitened) - xp.inf
        nearest = xp.zeros(len(whitened), dtype=xp.int64, device=whitened.device)
        for classes in even_spans(len(self._centres), _CLASS_CHUNK):
            count = classes.stop - classes.start
            for span in even_spans(len(whitened), tile_rows(4 * count, like=whitened)):
                shape = count, span.stop - span.start
                closeness = xp.zeros(shape, dtype=whitened.dtype, device=whitened.device)
                product = xp.empty_like(closeness)
                maxima = []
                for rows, centres in zip(padded, bands, strict=True):
                    closeness += xp.matmul(centres[classes], rows[:, span], out=product)
                    maxima.append(xp.max(closeness, axis=0))
                better = maxima[-1] > best[-1, span]
                nearest[span] = xp.where(better, xp.argmax(closeness, axis=0) + classes.start, nearest[span])
                best[:, span] = xp.maximum(best[:, span], xp.stack(maxima))
        return best.T, nearest


def _reversed(rows: DeviceArray) -> DeviceArray:
    return namespace(rows).flip(rows, axis=1)
