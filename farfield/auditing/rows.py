"""Reading a set's rows at length 1, in memory that does not grow with its width times its size."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from farfield._utils.arrays import Array
from farfield.geometry.radial import radial_scales, row_norms

Blocks = Callable[[], Iterable[Array]]
"""Yields a set's rows in order, in blocks (n, d). Each call starts again."""

_SKETCH_BYTES = 512 << 20
_MIN_SKETCH_WIDTH = 128


def unit_blocks(blocks: Blocks) -> Iterator[tuple[slice, Array]]:
    """Yield each block at length 1 in float32, after the slice of rows that it holds."""
    start = 0
    for block in blocks():
        scaled = np.multiply(block, radial_scales(row_norms(block), 1)[:, None], dtype=np.float32)
        yield slice(start, start + len(block)), scaled
        start += len(block)


def unit_rows(blocks: Blocks, mask: Array) -> Array:
    """Collect the rows of a mask (N,), at length 1."""
    return np.concatenate([block[mask[span]] for span, block in unit_blocks(blocks)])


def sample_of_each_class(codes: Array, most: int) -> Array:
    """Return a mask (N,) of a seeded sample, with at most `most` rows of each class."""
    return places_in_class(codes) < most


def places_in_class(codes: Array) -> Array:
    """Number the rows of each class from 0, in a seeded random order."""
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
    places = np.empty(len(codes), int)
    places[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return places


def sketch(blocks: Blocks, shape: tuple[int, int], total_rows: int) -> Array:
    """Collect a set of this `shape` at length 1, projected to fewer dimensions if it is large.

    The projection is random, so it keeps squared distances to about 10%. Sets that are given the same
    `total_rows` get the same one.
    """
    count, width = shape
    kept = min(width, max(_MIN_SKETCH_WIDTH, _SKETCH_BYTES // (4 * total_rows)))
    rows = np.empty((count, kept), np.float32)
    projection = None
    if kept < width:
        basis, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((width, kept)))
        projection = (basis * np.sqrt(width / kept)).astype(np.float32)
    for span, block in unit_blocks(blocks):
        rows[span] = block if projection is None else block @ projection
    return rows
