"""Reading a set's rows at length 1, in memory that does not grow with its width times its size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from farfield._utils.arrays import Array
from farfield.geometry.radial import radial_scales, row_norms

Blocks = Callable[[], Iterable[Array]]
"""Yields a set's rows in order, in blocks (n, d). Each call starts again."""

_SKETCH_BYTES = 512 << 20
_MIN_SKETCH_WIDTH = 128
_JOINED_BYTES = 192 << 20


def unit_blocks(blocks: Blocks) -> Iterator[tuple[slice, Array]]:
    """Yield each block at length 1 in float32, after the slice of rows that it holds."""
    return ((span, _units(block)) for span, block in _numbered(blocks))


def joined(blocks: Iterable[tuple[slice, Array]], shape: tuple[int, int]) -> Iterator[tuple[slice, Array]]:
    """Join the float32 blocks of a set of this `shape` into large ones. Each overwrites the one before."""
    count, width = shape
    large, start = np.empty((min(count, max(1, _JOINED_BYTES // (4 * width))), width), np.float32), 0
    for span, block in blocks:
        done = span.start
        while done < span.stop:
            stop = min(span.stop, start + len(large))
            large[done - start : stop - start] = block[done - span.start : stop - span.start]
            done = stop
            if stop in (start + len(large), count):
                yield slice(start, stop), large[: stop - start]
                start = stop


def unit_rows(blocks: Blocks, mask: Array) -> Array:
    """Collect the rows of a mask (N,), at length 1."""
    return np.concatenate([_units(block[mask[span]]) for span, block in _numbered(blocks)])


def _numbered(blocks: Blocks) -> Iterator[tuple[slice, Array]]:
    start = 0
    for block in blocks():
        yield slice(start, start + len(block)), block
        start += len(block)


def _units(rows: Array) -> Array:
    scales = radial_scales(row_norms(rows), 1).astype(np.float32)
    units: Array = np.multiply(rows, scales[:, None], dtype=np.float32)
    return units


def rows_by_code(codes: Array, count: int) -> list[Array]:
    """List the numbers of the rows that have each code from 0 to `count` - 1. A code of -1 is left out."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.searchsorted(codes[order], np.arange(count)))[1:]


def sample_of_each_class(codes: Array, most: int) -> Array:
    """Return a mask (N,) of a seeded sample, with at most `most` rows of each class."""
    return places_in_class(codes) < most


def places_in_class(codes: Array) -> Array:
    """Number the rows of each class from 0, in a seeded random order."""
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
    places = np.empty(len(codes), int)
    places[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return places


@dataclass(frozen=True)
class Sketch:
    """A set's rows at length 1, projected to `width` dimensions if the set is large.

    The projection is random, so it keeps squared distances to about 10%.
    """

    blocks: Blocks
    rows: int
    width: int
    projection: Array | None

    @classmethod
    def of(cls, blocks: Blocks, shape: tuple[int, int], total_rows: int) -> Self:
        """Sketch a set of this `shape`. Sets that are given the same `total_rows` are projected alike."""
        count, width = shape
        kept = min(width, max(_MIN_SKETCH_WIDTH, _SKETCH_BYTES // (4 * total_rows)))
        if kept == width:
            return cls(blocks, count, width, None)
        basis, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((width, kept)))
        return cls(blocks, count, kept, (basis * np.sqrt(width / kept)).astype(np.float32))

    def whole(self) -> Array:
        """Collect all rows."""
        rows = np.empty((self.rows, self.width), np.float32)
        for span, block in unit_blocks(self.blocks):
            rows[span] = self._project(block)
        return rows

    def take(self, numbers: Array) -> Array:
        """Collect the rows with these distinct numbers, in that order."""
        mask = np.zeros(self.rows, bool)
        mask[numbers] = True
        parts = [self._project(_units(block[mask[span]])) for span, block in _numbered(self.blocks)]
        return np.asarray(np.concatenate(parts)[np.argsort(np.argsort(numbers))])

    def large_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the rows as `joined` does."""
        blocks = ((span, self._project(block)) for span, block in unit_blocks(self.blocks))
        return joined(blocks, (self.rows, self.width))

    def _project(self, units: Array) -> Array:
        return units if self.projection is None else units @ self.projection
