"""The moments of phi(z) at every beta, from two Gram products in place of one for each beta.

Write z = exp(t) v with |v| = 1. Then phi(z) = exp((1 - beta) t) v, so the second moment at beta is the
sum of w(t) v v' with w(t) = exp(2 (1 - beta) t). Only the weights depend on beta.

Lay a fine grid of nodes over t. A row between two nodes gives a share p of v v' to one and q = 1 - p to
the other, and each node's Gram matrix is computed once. The moment at any beta is then the sum of those
matrices, weighted by w at the nodes. The shares are chosen to be exact at beta = 0 and beta = 1, where
embeddings are thin (LayerNorm's hyperplane, and the sphere). Elsewhere a row's weight is off by at most
|beta (beta - 1)| h^2 / 3 for nodes h apart. The class sums use the square root of the same weight, so
the result is exact for rows rescaled very slightly, and subtracting the means stays safe.

All sums are taken about a fixed pivot c, near the mean of v. With u = v - c and a = |phi(z)| in units of its
typical value, a row is a u + (a - 1) c + c. Both varying terms are small, so nothing large is subtracted.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.geometry.devices import Device, DeviceArray, as_float64, namespace, send, tile_rows, zeros
from farfield.geometry.moments import Moments
from farfield.geometry.products import Packing, gram

_WEIGHT_ERROR = 4e-5
_NODE_COST = 80  # a node's matrix costs as much to write and mix as this many rows of a Gram product
_PIVOT_ROWS = 2048


@dataclass(frozen=True)
class Grid:
    """Where a block's rows lie among the nodes: row i is `share[i]` of the way from `cell[i]` to the next."""

    spacing: float
    cell: Array
    share: Array


def lay_grid(norms: Array, codes: Array, betas: Array) -> Grid | None:
    """Lay a grid over a block's log-norms, or return None if direct products are cheaper or safer."""
    t = np.log(norms)
    counts = np.bincount(codes)
    deviation = t - (np.bincount(codes, t) / np.maximum(counts, 1))[codes]
    spread = float(np.sqrt(deviation @ deviation / max(len(t) - int(np.count_nonzero(counts)), 1)))
    if spread <= 1e-3 * t.std():  # classes this tight would lose their scatter to cancellation
        return None
    curvature = max(float(np.abs(betas * (betas - 1)).max()), 0.25)
    # Each class must span many cells, or the rescaling would move its mean rather than average out.
    spacing = float(np.clip(spread / 20, 1e-6, np.sqrt(3 * _WEIGHT_ERROR / curvature)))
    cell = np.floor(t / spacing).astype(np.int64)
    nodes = len(np.union1d(cell, cell + 1))
    if 2.5 * len(t) + _NODE_COST * nodes > len(betas) * len(t):
        return None
    share = np.expm1(2 * (t - cell * spacing)) / np.expm1(2 * spacing)
    return Grid(spacing, cell, share.clip(0, 1))


@dataclass(frozen=True)
class Origin:
    """The centre and the log-norm from which the sums are measured."""

    pivot: DeviceArray
    log_norm: float

    @classmethod
    def of(cls, rows: DeviceArray, norms: DeviceArray) -> "Origin":
        """Choose the pivot and the typical log-norm from rows (n, d), none of which is zero."""
        xp = namespace(rows)
        every = max(1, len(rows) // _PIVOT_ROWS)
        pivot = xp.mean(rows[::every] / norms[::every, None], axis=0)
        return cls(pivot, float(xp.log(xp.sort(norms)[len(norms) // 2])))


class ShellBlock:
    """A block of rows on its grid. `weights` (nodes, betas) holds w, less the mean error of interpolating it.

    Row i lies `share[i]` of the way from node `node[i]` to the next.
    """

    def __init__(
        self, rows: DeviceArray, norms: DeviceArray, grid: Grid, origin: Origin, betas: Array
    ) -> None:
        self.rows = rows
        self._inverse_norms = 1 / norms
        self._pivot = origin.pivot
        cells = np.union1d(grid.cell, grid.cell + 1)
        bias = betas * (betas - 1) * grid.spacing**2 / 3
        weights = np.exp(np.outer(cells * grid.spacing - origin.log_norm, 2 * (1 - betas))) / (1 + bias)
        node = np.searchsorted(cells, grid.cell)
        self.rows_above = np.bincount(
            node, minlength=len(cells)
        )  # how many rows lie between each node and the next
        self.weights = send(weights, like=rows)
        self.node = send(node, like=rows)
        self.share = send(grid.share, like=rows)

    def centred(self, chosen: DeviceArray) -> DeviceArray:
        """Compute u, of shape (..., d), for the rows whose indices are `chosen`."""
        centred = as_float64(self.rows[chosen])
        centred *= self._inverse_norms[chosen][..., None]
        centred -= self._pivot
        return centred

    def lengths(self, chosen: DeviceArray, betas: slice) -> DeviceArray:
        """Compute a, of shape (..., betas), for the rows whose indices are `chosen`."""
        node = self.node[chosen]
        below, above = self.weights[node, betas], self.weights[node + 1, betas]
        return namespace(below).sqrt(below + self.share[chosen][..., None] * (above - below))


class ShellGrams:
    """The sums of a^2 u u' and of a^2 u at every beta.

    There is one copy of the sums. Threads take a node each, and then a part of the entries each.
    """

    def __init__(self, betas: int, origin: Origin, device: Device) -> None:
        width = len(origin.pivot)
        self._device = device
        self._packing = Packing(width)
        self._sums = zeros((betas, self._packing.size + width), like=origin.pivot)
        self._node_grams: DeviceArray | None = None  # kept between blocks, since fresh memory is slow

    def add(self, block: ShellBlock) -> None:
        """Compute each node's Gram matrix, and add it to every beta's sums by its weight."""
        xp = namespace(block.rows)
        order = xp.argsort(block.node, stable=True)
        chunks = _node_chunks(block.rows_above, tile_rows(self._packing.width, like=order, min_rows=2048))
        betas, entries = self._sums.shape
        if self._node_grams is None:
            count = min(len(chunks), max(2 * self._device.threads, self._device.memory // (5 * 8 * entries)))
            self._node_grams = xp.empty((count, entries), dtype=xp.float64, device=order.device)
        grams = self._node_grams

        def write_gram(task: tuple[tuple[int, slice], DeviceArray]) -> None:
            (node, span), gram = task
            chosen = order[span]
            share = block.share[chosen]
            roots = xp.sqrt(xp.where(block.node[chosen] == node, 1 - share, share))
            scaled = block.centred(chosen)
            scaled *= roots[:, None]
            self._packing.write_gram(scaled, gram)
            gram[self._packing.size :] = roots @ scaled

        def mix(task: tuple[DeviceArray, slice]) -> None:
            weights, part = task
            self._sums[:, part] += weights.T @ grams[: len(weights), part]

        parts = list(spans(entries, tile_rows(2 * betas, like=order)))
        for span in spans(len(chunks), len(grams)):
            self._device.map(write_gram, zip(chunks[span], grams, strict=False))
            weights = block.weights[send(np.array([node for node, _ in chunks[span]]), like=order)]
            self._device.map(mix, [(weights, part) for part in parts])

    def at(self, index: int) -> tuple[DeviceArray, DeviceArray]:
        """Return the sums of a^2 u u' (d, d) and of a^2 u (d,), at the beta of this index."""
        return self._packing.unpack(self._sums[index]), self._sums[index, self._packing.size :]


def _node_chunks(rows_above: Array, max_rows: int) -> list[tuple[int, slice]]:
    """List (node, slice) pairs that cover the rows on both sides of each node, in chunks of `max_rows`.

    The slices index the rows once they are sorted by node.
    """
    stops = np.cumsum(rows_above).tolist()
    starts = [0, 0, *stops]
    return [
        (node, slice(start, min(start + max_rows, stop)))
        for node, stop in enumerate(stops)
        for start in range(starts[node], stop, max_rows)
    ]


class ClassSums:
    """Each class's sums of a u, a - 1 and (a - 1)^2 at the betas `chosen`. Threads take distinct classes."""

    def __init__(self, chosen: slice, classes: int, origin: Origin, device: Device) -> None:
        self._chosen = chosen
        self._origin = origin
        self._device = device
        betas = chosen.stop - chosen.start
        self._counts = np.zeros(classes, np.int64)
        self._sums = zeros((betas, classes, len(origin.pivot)), like=origin.pivot)
        self._excess = zeros((classes, betas), like=origin.pivot)
        self._squared_excess = zeros((classes, betas), like=origin.pivot)

    def add(self, block: ShellBlock, codes: Array) -> None:
        """Add a block's rows, whose class codes are `codes` (n,)."""
        xp = namespace(block.rows)
        counts = np.bincount(codes, minlength=len(self._counts))
        self._counts += counts
        order = send(np.argsort(codes, kind="stable"), like=block.rows)
        sizes = send(counts, like=order)
        starts = xp.cumsum(sizes, 0) - sizes
        max_rows = tile_rows(block.rows.shape[1], like=order, min_rows=256)

        def add_classes(group: Array) -> None:
            """Add these classes' rows, padded to one length so that one batched product sums them all."""
            classes = send(group, like=order)
            for span in spans(int(counts[group[0]]), max_rows):
                steps = xp.arange(span.start, span.stop, device=order.device)
                real = steps < sizes[classes, None]
                chosen = order[starts[classes, None] + steps * real]  # (classes, rows)
                lengths = block.lengths(chosen, self._chosen) * real[..., None]  # (classes, rows, betas)
                excess = lengths - as_float64(real[..., None])
                self._sums[:, classes] += xp.permute_dims(lengths.mT @ block.centred(chosen), (1, 0, 2))
                self._excess[classes] += xp.sum(excess, axis=1)
                self._squared_excess[classes] += xp.sum(excess * excess, axis=1)

        self._device.map(add_classes, _classes_of_like_size(counts, max_rows, len(self._sums)))

    def take_moments(self, index: int, beta: float, grams: ShellGrams) -> Moments:
        """Compute the moments at the beta of this index. This overwrites its sums, so call it once."""
        pivot = self._origin.pivot
        xp = namespace(pivot)
        column = index - self._chosen.start
        sums, excess = self._sums[column], self._excess[:, column]
        counts = send(self._counts, like=pivot)
        rows = int(self._counts.sum())
        total = xp.sum(sums, axis=0)
        offset = (total + xp.sum(excess) * pivot) / rows  # of the overall mean from the pivot
        unit = float(np.exp((1 - beta) * self._origin.log_norm))

        def weighted_offsets(span: slice) -> DeviceArray:
            """Turn these classes' sums into means, and return their weighted offsets from the mean."""
            sizes = as_float64(counts[span, None])
            means = sums[span]
            means += excess[span, None] * pivot
            means /= xp.clip(sizes, 1, None)
            weighted = means - offset
            weighted *= xp.sqrt(sizes)
            means += pivot
            means *= unit * xp.clip(sizes, None, 1)
            return weighted

        tiles = spans(len(sums), tile_rows(len(pivot), like=pivot, min_rows=1024))
        between = gram(map(weighted_offsets, tiles), like=pivot)

        # The sum of (a u + (a - 1) c) times its transpose, less the overall mean's part and the classes'.
        scatter, weighted_total = grams.at(index)
        cross = weighted_total - total + xp.sum(self._squared_excess[:, column]) / 2 * pivot
        scatter += xp.stack([cross, pivot, offset], axis=1) @ xp.stack([pivot, cross, -rows * offset])
        scatter -= between
        scatter *= unit * unit
        between *= unit * unit / rows
        return Moments(counts, sums, scatter, between)


def _classes_of_like_size(counts: Array, max_rows: int, min_size: int) -> Iterator[Array]:
    """Yield the classes that have rows, the largest first, in groups that pad to about `max_rows` rows."""
    classes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    negated = -counts[classes]
    first = 0
    while first < len(classes):
        largest = int(counts[classes[first]])
        half_as_large = int(np.searchsorted(negated, -largest / 2, "right"))
        stop = min(half_as_large, first + max(1, max_rows // max(largest, min_size)))
        yield classes[first:stop]
        first = stop
