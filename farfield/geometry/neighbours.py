"""Exact nearest neighbours, in memory that does not grow with the square of the rows."""

from collections.abc import Iterable

import numpy as np

from farfield._utils.arrays import spans
from farfield.errors import InputError
from farfield.geometry.devices import DeviceArray, namespace, smallest_columns, tile_rows, zeros
from farfield.geometry.radial import row_squares

_MATRIX_ENTRIES = 1 << 25  # of the distance matrix, held at once
_SPARE = 16  # candidates kept beyond k, so that rounding rarely decides who is in


def nearest_neighbours(
    queries: DeviceArray, reference: DeviceArray, k: int
) -> tuple[DeviceArray, DeviceArray]:
    """The Euclidean distances and indices of each query's `k` nearest reference rows, the nearest first.

    Matrix products choose candidates, and float64 differences measure them. In NumPy the products are
    float32, and a query is searched again in float64 unless the rounding bound proves that no other row could
    be nearer. Tensors are searched on their device in float64, since torch may round float32 further.
    """
    if not 1 <= k <= len(reference):
        raise InputError(f"Cannot find {k} neighbours among {len(reference)} rows.")
    xp = namespace(reference)
    distances, indices, sure = _search(queries, reference, k, xp.float32 if xp is np else xp.float64)
    if xp is np and not sure.all():
        distances[~sure], indices[~sure], _ = _search(queries[~sure], reference, k, xp.float64)
    return distances, indices


def nearest_in_blocks(
    queries: DeviceArray, blocks: Iterable[DeviceArray], k: int
) -> tuple[DeviceArray, DeviceArray]:
    """`nearest_neighbours` among consecutive blocks of rows, with one block in memory at a time."""
    xp = namespace(queries)
    distances = zeros((len(queries), 0), like=queries)
    indices = xp.astype(distances, xp.int64)
    seen = 0
    for block in blocks:
        block_distances, block_indices = nearest_neighbours(queries, block, min(k, len(block)))
        distances, indices = _nearest_first(
            xp.concat([distances, block_distances], axis=1),
            xp.concat([indices, block_indices + seen], axis=1),
            k,
        )
        seen += len(block)
    return distances, indices


def _nearest_first(distances: DeviceArray, indices: DeviceArray, k: int) -> tuple[DeviceArray, DeviceArray]:
    xp = namespace(distances)
    best = xp.argsort(distances, axis=1, stable=True)[:, :k]
    return xp.take_along_axis(distances, best, axis=1), xp.take_along_axis(indices, best, axis=1)


def _search(
    queries: DeviceArray, reference: DeviceArray, k: int, dtype: object
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Distances, indices, and whether rounding in `dtype` cannot have hidden a nearer row."""
    xp = namespace(reference)
    count, width = reference.shape
    centre = xp.sum(reference, axis=0, dtype=xp.float64) / count
    centred = xp.empty(reference.shape, dtype=dtype, device=reference.device)
    for span in spans(count, tile_rows(width, like=reference)):
        centred[span] = reference[span] - centre
    half_squares = xp.astype(row_squares(centred) / 2, dtype)
    kept = min(k + _SPARE, count)
    distances = zeros((len(queries), k), like=reference)
    indices = xp.astype(distances, xp.int64)
    sure = xp.ones(len(queries), dtype=xp.bool, device=reference.device)
    for span in spans(len(queries), tile_rows(count, like=reference, least=max(1, _MATRIX_ENTRIES // count))):
        tile = xp.astype(queries[span] - centre, dtype)
        halves = tile @ centred.T
        xp.subtract(half_squares, halves, out=halves)  # half of |x - q|^2 - |q|^2
        candidates = smallest_columns(halves, kept)
        nearest, indices[span] = _nearest_first(_measure(queries[span], reference, candidates), candidates, k)
        distances[span] = xp.sqrt(nearest)
        if kept < count:
            squares = row_squares(tile)
            first_left_out = 2 * xp.max(xp.take_along_axis(halves, candidates, axis=1), axis=1) + squares
            # A row that belongs among the k nearest is no longer than |q| plus the k-th distance.
            reach = 2 * xp.sqrt(squares) + distances[span, -1]
            rounding = (width + 4) * float(xp.finfo(dtype).eps) / 2 * reach**2
            sure[span] = first_left_out - rounding >= nearest[:, -1]
    return distances, indices, sure


def _measure(queries: DeviceArray, reference: DeviceArray, candidates: DeviceArray) -> DeviceArray:
    """Each query's squared distances to its candidates, from differences in float64."""
    xp = namespace(reference)
    squares = zeros(candidates.shape, like=reference)
    for span in spans(len(queries), tile_rows(2 * candidates.shape[1] * reference.shape[1], like=reference)):
        differences = xp.astype(reference[candidates[span]], xp.float64, copy=False)
        differences -= xp.astype(queries[span, None], xp.float64)
        squares[span] = xp.linalg.vecdot(differences, differences)
    return squares
