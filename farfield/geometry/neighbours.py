"""Exact nearest neighbours, in memory that does not grow with the square of the rows."""

from collections.abc import Iterable

import numpy as np

from farfield._utils.arrays import Array, spans, squared_norms
from farfield.errors import InputError

_TILE = 1 << 25  # entries of the distance matrix held at once
_SPARE = 16  # candidates kept beyond k, so that rounding rarely decides who is in


def nearest_neighbours(queries: Array, reference: Array, k: int) -> tuple[Array, Array]:
    """The Euclidean distances and indices of each query's `k` nearest reference rows, the nearest first.

    float32 products choose candidates and float64 differences measure them. A query is searched again in
    float64 unless the rounding bound proves that no other row could be nearer.
    """
    if not 1 <= k <= len(reference):
        raise InputError(f"Cannot find {k} neighbours among {len(reference)} rows.")
    distances, indices, sure = _search(queries, reference, k, np.float32)
    if not sure.all():
        distances[~sure], indices[~sure], _ = _search(queries[~sure], reference, k, np.float64)
    return distances, indices


def nearest_in_blocks(queries: Array, blocks: Iterable[Array], k: int) -> tuple[Array, Array]:
    """`nearest_neighbours` among consecutive blocks of rows, with one block in memory at a time."""
    distances, indices, seen = np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64), 0
    for block in blocks:
        near, where = nearest_neighbours(queries, block, min(k, len(block)))
        distances, indices = np.hstack([distances, near]), np.hstack([indices, where + seen])
        best = np.argsort(distances, axis=1, kind="stable")[:, :k]
        distances, indices = np.take_along_axis(distances, best, 1), np.take_along_axis(indices, best, 1)
        seen += len(block)
    return distances, indices


def _search(queries: Array, reference: Array, k: int, dtype: type[np.floating]) -> tuple[Array, Array, Array]:
    count, width = reference.shape
    centre = reference.mean(0, dtype=np.float64)
    centred = np.empty(reference.shape, dtype)
    np.subtract(reference, centre, out=centred, casting="same_kind")
    squares = squared_norms(centred)
    half_squares, kept = (squares / 2).astype(dtype), min(k + _SPARE, count)
    distances, indices = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
    sure = np.ones(len(queries), bool)
    for span in spans(len(queries), max(1, _TILE // count)):
        block = (queries[span] - centre).astype(dtype)
        halves = block @ centred.T
        np.subtract(half_squares, halves, out=halves)  # half of |x - q|^2 - |q|^2
        candidates = _smallest(halves, kept)
        exact = np.empty(candidates.shape)
        for few in spans(len(block), max(1, (1 << 17) // (kept * width))):
            differences = np.subtract(reference[candidates[few]], queries[span][few, None], dtype=np.float64)
            exact[few] = np.vecdot(differences, differences)
        best = np.argsort(exact, axis=1, kind="stable")[:, :k]
        nearest = np.take_along_axis(exact, best, 1)
        distances[span], indices[span] = np.sqrt(nearest), np.take_along_axis(candidates, best, 1)
        if kept < count:
            own = squared_norms(block)
            first_left_out = 2 * np.take_along_axis(halves, candidates, 1).max(1) + own
            # A row that belongs among the k nearest is no longer than |q| plus the k-th distance.
            rounding = (width + 4) * np.finfo(dtype).eps / 2 * (2 * np.sqrt(own) + distances[span, -1]) ** 2
            sure[span] = first_left_out - rounding >= nearest[:, -1]
    return distances, indices, sure


def _smallest(values: Array, count: int) -> Array:
    """The columns of each row's `count` smallest values.

    Selecting is ten times as slow as taking minima. So the columns are dealt into small groups, and only the
    `count` groups with the lowest minima, which must hold the answer, are searched.
    """
    size = int(np.sqrt(values.shape[1] / count))
    if size < 3:
        return np.argpartition(values, count - 1, axis=1)[:, :count]
    groups = values.shape[1] // size
    minima = values[:, : groups * size].reshape(len(values), size, groups).min(1)
    best = np.argpartition(minima, count - 1, axis=1)[:, :count]
    rest = np.tile(np.arange(groups * size, values.shape[1]), (len(values), 1))
    columns = np.hstack([*(best + member * groups for member in range(size)), rest])
    within = np.argpartition(np.take_along_axis(values, columns, 1), count - 1, axis=1)[:, :count]
    return np.take_along_axis(columns, within, 1)
