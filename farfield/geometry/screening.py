"""Narrowing a search for the largest products of queries and rows to a few candidates, at float32's speed.

Queries and rows are at most 1 long, so one number bounds the rounding of every product. Each query has a
floor, just under its k-th largest product so far, and only what passes the floor is kept.

Most of a product is often not needed. Split both vectors into their head, along the first principal axes,
and their tail. By Cauchy and Schwarz, q.x <= q_head.x_head + |q_tail| |x_tail|, which is one narrow matrix
product. Only the pairs whose bound passes the floor are then multiplied in full.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from farfield._utils.arrays import Array, even_spans, spans

_TILE_QUERIES = 1024
_HEAD_EIGHTHS = (1, 2, 3, 4, 5)  # the widths that a head may have, in eighths of the whole
_PAIR_COST = 18  # of multiplying one pair on its own, in entries of a matrix product
_MAX_COST = 0.95  # as a share of the plain product's, above which a bound is not worth its risk
_PROBE_QUERIES, _PROBE_ROWS = 128, 256
_MIN_PRUNED_WIDTH = 128
_MIN_PAIRS_FOR_AXES = 100  # for each entry of the covariance, whose eigenvectors cost about 15


@dataclass(frozen=True)
class Candidates:
    """Pairs of a query and a row, by their numbers (P,), that include each query's `k` largest products.

    `certain` (P,) marks the pairs whose product is above the k-th however it was rounded. The queries that
    `unresolved` (M,) marks have no pairs, since too many of their products tie with the k-th in float32.
    `levels` (M,) lie just under each query's k-th product.
    """

    query: Array
    row: Array
    certain: Array
    unresolved: Array
    levels: Array


def product_error(width: int) -> float:
    """Bound the error of a product of two vectors no longer than 1, rounded and multiplied in float32."""
    return (width + 8) * float(np.finfo(np.float32).eps) / 2


def screen(
    queries: Array,
    blocks: Iterable[tuple[Array, Array]],
    k: int,
    axes: Array | None = None,
    zero_product: float = 0.0,
    floors: Array | None = None,
) -> Candidates:
    """Find the candidates for the `k` largest products of each query (M, d) with at least `k` rows.

    `blocks` yields the numbers (n,) of some rows and the rows (n, d), in float32. `axes` are those of
    `principal_axes`, and affect only the speed. A zero row's products all count as `zero_product`.
    `floors` (M,) guesses a level under each query's k-th product. One that is too high leaves it unresolved.
    """
    rounded = queries.astype(np.float32)
    tiles = even_spans(len(queries), _TILE_QUERIES)
    leaders = _Leaders(len(queries), k, product_error(queries.shape[1]))
    if floors is not None:
        leaders.floors[:] = floors
    bound = None if axes is None else _Bound(queries, axes)
    for numbers, rows in blocks:
        zero_rows = np.flatnonzero(~rows.any(1)) if zero_product else np.empty(0, int)
        survivors = bound.prepare(rows, leaders.floors) if bound and not len(zero_rows) else None
        products = np.empty((min(len(queries), _TILE_QUERIES), len(rows)), np.float32)
        for tile in tiles:
            out = products[: tile.stop - tile.start]
            if survivors and (pairs := survivors(tile, out)) is not None:
                query, column = np.divmod(pairs, len(rows))
                values = _pair_products(rounded[tile], query, rows, column)
                passed = values > leaders.floors[tile][query]
                leaders.offer(tile, query[passed], numbers[column[passed]], values[passed])
            else:
                np.matmul(rounded[tile], rows.T, out=out)
                out[:, zero_rows] = zero_product
                leaders.offer_all(tile, numbers, out)
    return leaders.candidates()


def principal_axes(queries: Array, rows: int, sample: Callable[[], Array]) -> Array | None:
    """Find the axes (d, d) for `screen`, the longest first, or return None for a search too small to gain.

    `rows` counts the rows to search, and `sample()` reads some (n, d) of them.
    """
    count, width = queries.shape
    if width < _MIN_PRUNED_WIDTH or 2 * count < width or count * rows < _MIN_PAIRS_FOR_AXES * width**2:
        return None
    second_moment = sum((part.T @ part).astype(np.float64) for part in (queries, sample()))
    return np.linalg.eigh(second_moment)[1][:, ::-1]


def _pair_products(queries: Array, query: Array, rows: Array, column: Array) -> Array:
    """Multiply pairs (P,) of a query and a row, by their indices. `query` ascends."""
    products = np.empty(len(query), np.float32)
    starts = np.searchsorted(query, np.arange(len(queries) + 1)).tolist()
    for vector, start, stop in zip(queries, starts, starts[1:], strict=False):
        if start < stop:
            np.dot(rows.take(column[start:stop], 0), vector, out=products[start:stop])
    return products


class _Leaders:
    """Each query's largest products so far, unordered. No product that is left out exceeds its floor."""

    def __init__(self, queries: int, k: int, error: float) -> None:
        self._k, self._margin = k, np.float32(2 * error)
        self._kept = k + 16 + k // 8
        self._values = np.full((queries, self._kept + 2 + k // 4), -np.inf, np.float32)
        self._rows = np.zeros(self._values.shape, np.uint32)
        self._counts = np.zeros(queries, int)
        self.floors = np.full(queries, -np.inf, np.float32)

    def offer_all(self, tile: slice, numbers: Array, products: Array) -> None:
        """Take in the products (m, n) of a tile of queries with the rows that have these numbers (n,)."""
        floors = self.floors[tile]
        if len(numbers) >= self._k and np.isinf(floors).all():
            floors[:] = self._under_kth(products)
        pairs = np.flatnonzero(products > floors[:, None])
        query, column = np.divmod(pairs, len(numbers))
        self.offer(tile, query, numbers[column], products.reshape(-1)[pairs])

    def offer(self, tile: slice, query: Array, row: Array, value: Array) -> None:
        """Take in single products (P,). `query` ascends, and counts from the start of the tile."""
        values, rows, counts = self._values[tile], self._rows[tile], self._counts[tile]
        room, kept = values.shape[1], self._kept
        added = np.bincount(query, minlength=len(counts))
        slot = np.arange(len(query)) + (counts - np.cumsum(added) + added)[query]
        counts += added
        fits = slot < room
        values[query[fits], slot[fits]], rows[query[fits], slot[fits]] = value[fits], row[fits]
        if not len(full := np.flatnonzero(counts > room)):
            return
        all_values = np.full((len(full), counts.max()), -np.inf, np.float32)
        all_rows = np.zeros(all_values.shape, rows.dtype)
        all_values[:, :room], all_rows[:, :room] = values[full], rows[full]
        places = np.searchsorted(full, query[~fits]), slot[~fits]
        all_values[places], all_rows[places] = value[~fits], row[~fits]
        best = np.argpartition(all_values, -kept, axis=1)[:, -kept:]
        largest = np.take_along_axis(all_values, best, 1)
        values[full, :kept], values[full, kept:] = largest, -np.inf
        rows[full, :kept], counts[full] = np.take_along_axis(all_rows, best, 1), kept
        self.floors[tile][full] = np.maximum(self._under_kth(largest), largest.min(1))

    def candidates(self) -> Candidates:
        under = np.concatenate([self._under_kth(self._values[span]) for span in spans(len(self.floors), 256)])
        unresolved = self.floors > under
        chosen = self._values > np.where(unresolved, np.inf, under)[:, None]
        certain = self._values > (under + 2 * self._margin)[:, None]
        query = np.repeat(np.arange(len(under), dtype=np.int32), chosen.sum(1))
        return Candidates(query, self._rows[chosen], certain[chosen], unresolved, under)

    def _under_kth(self, values: Array) -> Array:
        """Compute for each line (m, n) the level under which rounding cannot hide one of its `k` largest."""
        level: Array = np.partition(values, -self._k, axis=1)[:, -self._k] - self._margin
        return level


@dataclass(frozen=True)
class _Split:
    """Vectors along the principal axes. Column 0 of `columns` (n, 1 + h) is for the length of a tail."""

    columns: Array
    squares: Array

    @classmethod
    def of(cls, vectors: Array, axes: Array) -> Self:
        columns = np.zeros((len(vectors), 1 + axes.shape[1]), vectors.dtype)
        np.matmul(vectors, axes, out=columns[:, 1:])
        return cls(columns, np.vecdot(vectors, vectors))

    def tails(self, head: int, slack: float) -> Array:
        """Bound the length (n,) of all but the first `head` coordinates. `slack` covers squares' rounding."""
        heads = self.columns[:, 1 : 1 + head]
        lengths: Array = np.sqrt(np.maximum(self.squares - np.vecdot(heads, heads), 0) + slack)
        return lengths

    def cut(self, head: int, slack: float) -> Array:
        """Return each vector's tail length and head (n, 1 + head)."""
        self.columns[:, 0] = self.tails(head, slack)
        return self.columns[:, : 1 + head]


class _Bound:
    """The queries' side of the bound by heads and tails."""

    def __init__(self, queries: Array, axes: Array) -> None:
        self._heads = [len(axes) * eighths // 8 for eighths in _HEAD_EIGHTHS]
        axes = np.ascontiguousarray(axes[:, : self._heads[-1]])
        # A row's head has that many rounded products. The queries are split in float64.
        self._slack = float(np.sqrt(self._heads[-1]) + 2) * product_error(len(axes))
        self._axes = axes.astype(np.float32)
        split = _Split.of(queries, axes)
        self._tails = {head: split.tails(head, 1e-9) for head in self._heads}
        self._columns = split.columns.astype(np.float32)

    def prepare(self, rows: Array, floors: Array) -> Callable[[slice, Array], Array | None] | None:
        """Return a function that bounds a tile's products with these rows, or None if that would not pay.

        That function overwrites a matrix (m, n), and returns the flat indices of the pairs that may pass
        their floors, or None if they are too many.
        """
        if len(rows) < 4 * _PROBE_ROWS or not (head := self._cheapest_head(rows, floors)):
            return None
        cut = _Split.of(rows, self._axes[:, :head]).cut(head, 2 * self._slack)

        def survivors(tile: slice, out: Array) -> Array | None:
            np.matmul(self._cut(tile, head), cut.T, out=out)
            pairs = np.flatnonzero(out > floors[tile, None] - self._slack)
            return pairs if _PAIR_COST * len(pairs) < out.size else None

        return survivors

    def _cut(self, chosen: slice, head: int) -> Array:
        self._columns[chosen, 0] = self._tails[head][chosen]
        return self._columns[chosen, : 1 + head]

    def _cheapest_head(self, rows: Array, floors: Array) -> int:
        """Try each width of head on a few queries and rows. Return the cheapest, or 0 for a plain product."""
        chosen = slice(None, None, 1 + len(floors) // _PROBE_QUERIES)
        probe, width = _Split.of(rows[:: len(rows) // _PROBE_ROWS], self._axes), rows.shape[1]
        costs = {0: _MAX_COST}
        for head in self._heads:
            bounds = self._cut(chosen, head) @ probe.cut(head, 2 * self._slack).T
            passing = float(np.mean(bounds > floors[chosen, None] - self._slack))
            costs[head] = head / width + head / len(floors) + _PAIR_COST * passing
        return min(costs, key=costs.__getitem__)
