"""Products of triangular and symmetric matrices, at about half the work of general ones.

They are built from general products of blocks. Unlike SciPy's BLAS, those run on any device, and let other
threads run meanwhile.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from farfield._utils.arrays import spans
from farfield.geometry.devices import DeviceArray, cholesky, namespace, zeros

_PANEL = 96  # columns. Narrower panels skip more zeros, but multiply less efficiently
_BLOCK = 192


def times_lower(rows: DeviceArray, lower: DeviceArray) -> DeviceArray:
    """Compute `rows @ lower`, for a matrix that is zero above its diagonal. It need not be square."""
    xp = namespace(rows)
    width = lower.shape[1]
    product = xp.empty((len(rows), width), dtype=rows.dtype, device=rows.device)
    for panel in spans(width, max(_PANEL, width // 16)):
        xp.matmul(rows[:, panel.start :], lower[panel.start :, panel], out=product[:, panel])
    return product


def inverse_root(matrix: DeviceArray) -> DeviceArray | None:
    """Return the lower-triangular T with T T' = inv(matrix), or None if it is not positive definite."""
    xp = namespace(matrix)
    lower = zeros(matrix.shape, like=matrix)
    # Cholesky's method from the last row up gives L' L, so that the inverse of L is T.
    for band in reversed(list(spans(len(matrix), _PANEL))):
        below = lower[band.stop :, : band.stop]
        rest = matrix[band, : band.stop] - below[:, band].T @ below
        reversed_corner = cholesky(xp.flip(rest[:, band], axis=(0, 1)))
        if reversed_corner is None:
            return None
        corner = xp.flip(reversed_corner, axis=(0, 1))
        lower[band, band] = corner.T
        lower[band, : band.start] = xp.linalg.solve(corner, rest[:, : band.start])
    return invert_lower_in_place(lower)


def invert_lower_in_place(lower: DeviceArray) -> DeviceArray:
    """Overwrite a lower-triangular matrix with its inverse, and return it."""
    xp = namespace(lower)
    for band in spans(len(lower), _PANEL):
        before = slice(0, band.start)
        corner = xp.linalg.inv(lower[band, band].T).T  # transposed, so that the solver only substitutes
        lower[band, before] = -corner @ times_lower(lower[band, before], lower[before, before])
        lower[band, band] = corner
    return lower


@dataclass(frozen=True)
class _PackedBlock:
    """A block's `rows` and `columns` in the matrix, and its `entries` in the packed vector."""

    rows: slice
    columns: slice
    entries: slice

    def view(self, packed: DeviceArray) -> DeviceArray:
        """Return this block of `packed` as a matrix that shares its memory."""
        return packed[self.entries].reshape(self.rows.stop - self.rows.start, -1)


class Packing:
    """A symmetric matrix laid out as a vector of `size` entries: its blocks on and below the diagonal."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.size = 0
        self._blocks: list[_PackedBlock] = []
        for band in spans(width, math.ceil(width / math.ceil(width / _BLOCK))):
            for columns in (slice(0, band.start), band):
                if entries := (band.stop - band.start) * (columns.stop - columns.start):
                    self._blocks.append(_PackedBlock(band, columns, slice(self.size, self.size + entries)))
                    self.size += entries

    def write_gram(self, rows: DeviceArray, packed: DeviceArray) -> None:
        """Write `rows.T @ rows` into `packed`."""
        xp = namespace(rows)
        for block in self._blocks:
            xp.matmul(rows[:, block.rows].T, rows[:, block.columns], out=block.view(packed))

    def unpack(self, packed: DeviceArray) -> DeviceArray:
        """Rebuild the whole symmetric matrix (width, width)."""
        matrix = zeros((self.width, self.width), like=packed)
        for block in self._blocks:
            matrix[block.rows, block.columns] = block.view(packed)
            if block.rows != block.columns:
                matrix[block.columns, block.rows] = block.view(packed).T
        return matrix


def gram(tiles: Iterable[DeviceArray], *, like: DeviceArray) -> DeviceArray:
    """Sum `tile.T @ tile` over tiles (n, d). `like` is any vector (d,) on their device."""
    packing = Packing(len(like))
    total = zeros((packing.size,), like=like)
    part = zeros((packing.size,), like=like)
    for tile in tiles:
        packing.write_gram(tile, part)
        total += part
    return packing.unpack(total)
