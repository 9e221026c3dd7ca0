"""Exact nearest neighbours, in memory that does not grow with the square of the rows.

Matrix products choose candidates, and float64 differences measure them. In NumPy the products are float32,
with a bound on their rounding. Tensors are searched on their device in float64, since torch may be set to
round float32 further.
"""

from collections.abc import Iterable

import numpy as np

from farfield._utils.arrays import spans
from farfield.errors import InputError
from farfield.geometry.devices import (
    DeviceArray,
    as_float64,
    in_threads,
    namespace,
    smallest_columns,
    tile_rows,
    zeros,
)
from farfield.geometry.radial import row_squares

_MATRIX_ENTRIES = 1 << 24  # of the distance matrix, held at once by each thread
_EXTRA_CANDIDATES = 16  # candidates kept beyond k, so that rounding rarely decides who is in

Neighbours = tuple[DeviceArray, DeviceArray]
"""Distances and indices, each of shape (queries, k), the nearest first."""


def nearest_neighbours(
    queries: DeviceArray, reference: DeviceArray, k: int, *, threads: int = 1
) -> Neighbours:
    """Find each query's `k` nearest reference rows, exactly, by Euclidean distance.

    Parameters
    ----------
    queries, reference
        NumPy arrays or torch tensors, of the shapes (M, d) and (N, d).
    k
        How many neighbours, from 1 to N.
    threads
        How many threads search, in NumPy.

    Returns
    -------
    distances, indices
        Both of shape (M, k), the nearest first.

    Examples
    --------
    >>> distances, indices = nearest_neighbours(np.array([[4.0]]), np.array([[0.0], [3.0], [6.0]]), k=2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 2.0]], [[1, 2]])
    """
    if not 1 <= k <= len(reference):
        raise InputError(f"Cannot find {k} neighbours among {len(reference)} rows.")
    distances, indices, exact = _Search(reference).nearest(queries, k, threads)
    if isinstance(reference, np.ndarray) and not exact.all():
        again = _Search(reference, float64=True).nearest(queries[~exact], k, threads)
        distances[~exact], indices[~exact], _ = again
    return distances, indices


def nearest_in_blocks(queries: DeviceArray, blocks: Iterable[DeviceArray], k: int) -> Neighbours:
    """Find `nearest_neighbours` among consecutive blocks of rows, with one block in memory at a time."""
    xp = namespace(queries)
    distances = zeros((len(queries), 0), like=queries)
    indices = xp.astype(distances, xp.int64)
    seen = 0
    for block in blocks:
        if distances.shape[1] < k:
            block_distances, block_indices = nearest_neighbours(queries, block, min(k, len(block)))
            distances, indices = _merged((distances, indices), (block_distances, block_indices + seen), k)
        else:
            search = _Search(block)
            for span in search.tiles(len(queries)):
                block_distances, block_indices = search.within(queries[span], distances[span, -1], k)
                so_far = distances[span], indices[span]
                distances[span], indices[span] = _merged(so_far, (block_distances, block_indices + seen), k)
        seen += len(block)
    return distances, indices


def _merged(first: Neighbours, second: Neighbours, k: int) -> Neighbours:
    """Keep each query's `k` nearest of two sets of neighbours."""
    xp = namespace(first[0])
    return _nearest_first(
        xp.concat([first[0], second[0]], axis=1), xp.concat([first[1], second[1]], axis=1), k
    )


def _nearest_first(distances: DeviceArray, indices: DeviceArray, k: int) -> Neighbours:
    """Sort each query's candidates by distance, and keep `k`."""
    xp = namespace(distances)
    best = xp.argsort(distances, axis=1, stable=True)[:, :k]
    return xp.take_along_axis(distances, best, axis=1), xp.take_along_axis(indices, best, axis=1)


class _Search:
    """Reference rows, centred and rounded for the products."""

    def __init__(self, reference: DeviceArray, *, float64: bool = False) -> None:
        xp = namespace(reference)
        self._reference = reference
        self._dtype = xp.float32 if xp is np and not float64 else xp.float64
        self._centre = xp.sum(reference, axis=0, dtype=xp.float64) / len(reference)
        self._centred = xp.empty(reference.shape, dtype=self._dtype, device=reference.device)
        for span in spans(len(reference), tile_rows(reference.shape[1], like=reference)):
            self._centred[span] = reference[span] - self._centre
        self._half_squares = xp.astype(row_squares(self._centred) / 2, self._dtype)

    def tiles(self, queries: int) -> Iterable[slice]:
        """Split this many queries into slices whose distance matrices fit in memory."""
        count = len(self._reference)
        return spans(queries, tile_rows(count, like=self._reference, host_entries=_MATRIX_ENTRIES))

    def nearest(
        self, queries: DeviceArray, k: int, threads: int
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return distances and indices (M, k), and a mask (M,) of the results that are certainly exact."""
        xp = namespace(queries)
        kept = min(k + _EXTRA_CANDIDATES, len(self._reference))
        distances = zeros((len(queries), k), like=queries)
        indices = xp.astype(distances, xp.int64)
        exact = xp.ones(len(queries), dtype=xp.bool, device=queries.device)

        def search(span: slice) -> None:
            half_gaps, squares = self._half_gaps(queries[span])
            candidates = smallest_columns(half_gaps, kept)
            distances[span], indices[span] = _nearest_first(
                self._measure(queries[span], candidates), candidates, k
            )
            if kept < len(self._reference):
                last_kept = xp.max(xp.take_along_axis(half_gaps, candidates, axis=1), axis=1)
                exact[span] = last_kept >= self._threshold(squares, distances[span, -1])

        in_threads(search, self.tiles(len(queries)), threads if xp is np else 1)
        return distances, indices, exact

    def within(self, queries: DeviceArray, radii: DeviceArray, k: int) -> Neighbours:
        """Find candidates for each query's `k` nearest within its radius, unordered and padded by inf."""
        xp = namespace(queries)
        half_gaps, squares = self._half_gaps(queries)
        may_be_within = ~(half_gaps > xp.astype(self._threshold(squares, radii), self._dtype)[:, None])
        if int(xp.count_nonzero(may_be_within)) > 2 * (k + _EXTRA_CANDIDATES) * len(queries):
            return nearest_neighbours(queries, self._reference, min(k, len(self._reference)))
        (pairs,) = xp.nonzero(may_be_within.reshape(-1))
        query, column = pairs // half_gaps.shape[1], pairs % half_gaps.shape[1]
        counts = xp.bincount(query, minlength=len(queries))
        slot = xp.arange(len(pairs), device=pairs.device) - (xp.cumsum(counts, 0) - counts)[query]
        distances = zeros((len(queries), int(counts.max())), like=queries)
        indices = xp.astype(distances, xp.int64)
        distances += xp.inf
        indices[query, slot] = column
        for span in spans(len(pairs), tile_rows(4 * queries.shape[1], like=queries)):
            distances[query[span], slot[span]] = self._measure(queries[query[span]], column[span, None])[:, 0]
        return distances, indices

    def _half_gaps(self, queries: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Compute (|x - q|^2 - |q|^2) / 2 for each query q and row x, as (M, N), and each |q|^2, as (M,)."""
        xp = namespace(queries)
        centred = xp.astype(queries - self._centre, self._dtype)
        half_gaps = centred @ self._centred.T
        xp.subtract(self._half_squares, half_gaps, out=half_gaps)
        return half_gaps, row_squares(centred)

    def _threshold(self, squares: DeviceArray, radii: DeviceArray) -> DeviceArray:
        """Bound `_half_gaps` from above, rounding included, for any row within each query's radius.

        The bound uses that such a row is no longer than |q| plus the radius.
        """
        xp = namespace(squares)
        unit = (self._reference.shape[1] + 6) * float(xp.finfo(self._dtype).eps) / 2
        return (radii**2 - squares + unit * (2 * xp.sqrt(squares) + radii) ** 2) / 2

    def _measure(self, queries: DeviceArray, candidates: DeviceArray) -> DeviceArray:
        """Compute each query's exact distances to its candidates (M, c), from differences in float64."""
        xp = namespace(queries)
        squares = zeros(candidates.shape, like=queries)
        for span in spans(len(queries), tile_rows(2 * candidates.shape[1] * queries.shape[1], like=queries)):
            differences = as_float64(self._reference[candidates[span]])
            differences -= as_float64(queries[span, None])
            squares[span] = xp.linalg.vecdot(differences, differences)
        return xp.sqrt(squares)
