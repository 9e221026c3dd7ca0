"""The moments of phi(z) at every beta, from two Gram products in place of one for each beta.

Write z = exp(t) v with |v| = 1. Then phi(z) = exp((1 - beta) t) v, so the second moment at beta is the
sum of w(t) v v' with w(t) = exp(2 (1 - beta) t). Only the weights depend on beta.

Lay a fine grid of nodes over t. A row between two nodes gives a share p of v v' to one and q = 1 - p to
the other, and each node's Gram matrix is computed once. The moment at any beta is then the sum of those
matrices, weighted by w at the nodes. The shares are chosen to be exact at beta = 0 and beta = 1, where
embeddings are thin (LayerNorm's hyperplane, and the sphere). Elsewhere a row's weight is off by at most
|beta (beta - 1)| h^2 / 3 for nodes h apart. The class sums use the square root of the same weight, so
the result is exact for rows rescaled by a hair, and subtracting the means stays safe.

All sums are taken about a fixed pivot c, near the mean of v. With u = v - c and a = |phi(z)| in units of its
typical value, a row is a u + (a - 1) c + c. Both varying terms are small, so nothing large is subtracted.
"""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.geometry.devices import Device, DeviceArray, as_float64, namespace, send, tile_rows, zeros
from farfield.geometry.products import Packing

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
    """A grid that is fine enough for this block, or None if direct products would be cheaper or safer."""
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
    """What the sums are relative to: the `pivot` c, and the typical log-norm."""

    pivot: DeviceArray
    log_norm: float

    @classmethod
    def of(cls, rows: DeviceArray, norms: DeviceArray) -> "Origin":
        """An origin among these rows, none of which is zero."""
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
        self.rows_above = np.bincount(node, minlength=len(cells))  # of each node, in NumPy
        self.weights = send(weights, like=rows)
        self.node = send(node, like=rows)
        self.share = send(grid.share, like=rows)

    def centred(self, chosen: DeviceArray) -> DeviceArray:
        """u for the chosen rows."""
        centred = as_float64(self.rows[chosen])
        centred *= self._inverse_norms[chosen][..., None]
        centred -= self._pivot
        return centred

    def lengths(self, chosen: DeviceArray, betas: slice) -> DeviceArray:
        """a for the chosen rows, with a last axis for those betas."""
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
        xp = namespace(block.rows)
        order = xp.argsort(block.node, stable=True)
        pieces = _node_pieces(block.rows_above, tile_rows(self._packing.width, like=order, least=2048))
        betas, entries = self._sums.shape
        if self._node_grams is None:
            count = min(len(pieces), max(2 * self._device.threads, self._device.memory // (5 * 8 * entries)))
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
        for span in spans(len(pieces), len(grams)):
            self._device.map(write_gram, zip(pieces[span], grams, strict=False))
            weights = block.weights[send(np.array([node for node, _ in pieces[span]]), like=order)]
            self._device.map(mix, [(weights, part) for part in parts])

    def at(self, index: int) -> tuple[DeviceArray, DeviceArray]:
        """Both sums at one beta: (d, d) and (d,)."""
        return self._packing.unpack(self._sums[index]), self._sums[index, self._packing.size :]


def _node_pieces(rows_above: Array, most_rows: int) -> list[tuple[int, slice]]:
    """Each node with the rows on both sides of it, as positions in order of node, cut into pieces."""
    stops = np.cumsum(rows_above).tolist()
    starts = [0, 0, *stops]
    return [
        (node, slice(start, min(start + most_rows, stop)))
        for node, stop in enumerate(stops)
        for start in range(starts[node], stop, most_rows)
    ]
