"""The moments of phi(z) at every beta, from two Gram products in place of one for each beta.

Write z = exp(t) v with |v| = 1. Then phi(z) = exp((1 - beta) t) v, so the second moment at beta is the
sum of w(t) v v' with w(t) = exp(2 (1 - beta) t). Only the weights depend on beta.

Lay a fine grid of nodes over t. A row between two nodes gives a share p of v v' to one and q = 1 - p to
the other, and each node's Gram matrix is computed once. The moment at any beta is then the sum of those
matrices, weighted by w at the nodes. The shares are chosen to be exact at beta = 0 and beta = 1, where
embeddings are thin (LayerNorm's hyperplane, and the sphere). Elsewhere a row's weight is off by at most
|beta (beta - 1)| h^2 / 3 for nodes h apart. The class sums use the square root of the same weight, so
the result is exact for rows rescaled by a hair, and subtracting the means stays safe.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.geometry.arithmetic import Arithmetic
from farfield.geometry.moments import Moments

_WEIGHT_ERROR = 4e-5
_NODE_COST = 80  # a node's matrix costs as much to write and mix as this many rows of a Gram product
_TILE_ROWS = 2048
_BATCH_BYTES = 80 << 20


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


class ShellSums:
    """Sums about a fixed pivot c, near the mean of v, from which each beta's moments follow.

    With u = v - c and a = |phi(z)| in units of its typical value, a row is a u + (a - 1) c + c. Both
    varying terms are small, so nothing large is ever subtracted.
    """

    def __init__(
        self, betas: Array, classes: int, first: Array, norms: Array, arithmetic: Arithmetic
    ) -> None:
        width = first.shape[1]
        self._betas, self._arithmetic = betas, arithmetic
        self._typical = float(np.median(np.log(norms)))
        every = max(1, len(first) // _TILE_ROWS)
        self._pivot = (first[::every] / norms[::every, None]).mean(0)
        self._counts = np.zeros(classes, np.int64)
        self._sums = np.zeros((classes, len(betas), width))  # of a u, by class
        self._excess = np.zeros((classes, len(betas)))  # of a - 1, by class
        self._cross = np.zeros((len(betas), width))  # of a (a - 1) u
        self._square = np.zeros(len(betas))  # of (a - 1)^2
        self._grams = arithmetic.symmetric_zeros(len(betas), width)  # of a^2 u u'

    def add(self, rows: Array, codes: Array, norms: Array, grid: Grid) -> None:
        below, above = self._weights(grid.cell, grid), self._weights(grid.cell + 1, grid)
        lengths = np.sqrt(below + grid.share[:, None] * (above - below))  # a, of shape (rows, betas)
        self._counts += np.bincount(codes, minlength=len(self._counts))
        self._square += np.square(lengths - 1).sum(0)
        self._add_class_sums(rows, codes, norms, lengths)
        self._add_grams(rows, norms, grid)

    def moments(self, index: int) -> Moments:
        """The moments at `betas[index]`."""
        pivot, present = self._pivot, np.maximum(self._counts, 1)[:, None]
        offsets = (self._sums[:, index] + np.outer(self._excess[:, index], pivot)) / present
        cross = np.outer(self._cross[index] + self._square[index] / 2 * pivot, pivot)
        weighted = offsets * np.sqrt(self._counts)[:, None]
        scatter = (
            self._arithmetic.unpack(self._grams[index], len(pivot)) + cross + cross.T - weighted.T @ weighted
        )
        unit = np.exp((1 - self._betas[index]) * self._typical)
        offsets += pivot
        offsets *= unit * (self._counts > 0)[:, None]
        return Moments(self._counts, offsets, scatter * unit**2)

    def _weights(self, nodes: Array, grid: Grid) -> Array:
        """w at each node and beta, less the mean error of interpolating it."""
        bias = self._betas * (self._betas - 1) * grid.spacing**2 / 3
        weights: Array = np.exp(np.outer(nodes * grid.spacing - self._typical, 2 * (1 - self._betas))) / (
            1 + bias
        )
        return weights

    def _centred(self, rows: Array, norms: Array, chosen: Array) -> Array:
        """u for the chosen rows."""
        centred: Array = rows[chosen].astype(np.float64, copy=False)
        centred *= 1 / norms[chosen][..., None]
        centred -= self._pivot
        return centred

    def _add_class_sums(self, rows: Array, codes: Array, norms: Array, lengths: Array) -> None:
        for classes, chosen, real in _class_tiles(codes):
            centred = self._centred(rows, norms, chosen)  # (classes, tile, d)
            weights = lengths[chosen] * real[..., None]  # (classes, tile, betas)
            excess = weights - real[..., None]
            self._sums[classes] += weights.mT @ centred
            self._excess[classes] += excess.sum(1)
            self._cross += (weights * excess).reshape(chosen.size, -1).T @ centred.reshape(chosen.size, -1)

    def _add_grams(self, rows: Array, norms: Array, grid: Grid) -> None:
        order = np.argsort(grid.cell, kind="stable")
        cells = grid.cell[order]
        pieces = [
            (node, order[start : min(start + _TILE_ROWS, stop)])
            for node in np.union1d(cells, cells + 1)
            for first, stop in [np.searchsorted(cells, [node - 1, node + 1])]
            for start in range(first, stop, _TILE_ROWS)
        ]
        width, arithmetic = rows.shape[1], self._arithmetic
        batch = min(len(pieces), max(4, _BATCH_BYTES // (4 * width**2)))
        grams = arithmetic.symmetric_zeros(batch, width)
        for span in spans(len(pieces), batch):
            for slot, (node, chosen) in enumerate(pieces[span]):
                share = np.where(grid.cell[chosen] == node, 1 - grid.share[chosen], grid.share[chosen])
                centred = self._centred(rows, norms, chosen)
                centred *= np.sqrt(share)[:, None]
                arithmetic.gram(arithmetic.put(centred), grams[slot])
            weights = self._weights(np.array([node for node, _ in pieces[span]]), grid)
            arithmetic.add_product(self._grams, arithmetic.put(weights.T.copy()), grams[: len(weights)])


def _class_tiles(codes: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Rows grouped by class in padded rectangles, so that one batched product sums many classes.

    Yields distinct classes (C,), row indices (C, T) and a mask (C, T) that is False on padding.
    """
    order = np.argsort(codes, kind="stable")
    classes, starts, left = np.unique(codes[order], return_index=True, return_counts=True)
    while len(classes):
        by_size = np.argsort(-left, kind="stable")  # neighbours of like size need little padding
        classes, starts, left = classes[by_size], starts[by_size], left[by_size]
        first = 0
        while first < len(classes):
            steps = np.arange(min(left[first], _TILE_ROWS))
            group = slice(first, first + min(64, max(1, 512 // len(steps))))
            real = steps < left[group, None]
            yield classes[group], order[starts[group, None] + steps * real], real
            first = group.stop
        unfinished = left > _TILE_ROWS
        classes, starts, left = (
            classes[unfinished],
            starts[unfinished] + _TILE_ROWS,
            left[unfinished] - _TILE_ROWS,
        )
