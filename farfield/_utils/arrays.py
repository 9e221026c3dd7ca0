"""Small helpers that all the array code shares."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from farfield.errors import InputError

Array = NDArray[Any]


def spans(total: int, size: int) -> Iterator[slice]:
    """Consecutive slices of at most `size` that cover `range(total)`."""
    for start in range(0, total, size):
        yield slice(start, min(start + size, total))


def even_spans(total: int, most: int) -> list[slice]:
    """As few slices of at most `most`, or of 1, as cover `range(total)`, all of about one size."""
    count = -(-total // max(most, 1))
    return [slice(total * part // count, total * (part + 1) // count) for part in range(count)]


def require_finite(rows: Array, what: str, first_row: int = 0) -> None:
    """Raise `InputError` that names the first row with a NaN or an infinity."""
    for span in spans(len(rows), 1 << 12):  # so that the mask stays small
        block = rows[span].reshape(span.stop - span.start, -1)
        if not (finite := np.isfinite(block)).all():
            row, column = np.argwhere(~finite)[0]
            value = "NaN" if np.isnan(block[row, column]) else "an infinite value"
            raise InputError(
                f"{what} has {value} in row {first_row + span.start + row}, column {column} (counted from 0)."
            )


def as_rows(values: ArrayLike, what: str = "X") -> Array:
    """`values` as a finite, non-empty (N, d) array of float32 or float64."""
    rows = np.asarray(values)
    if rows.ndim != 2 or 0 in rows.shape:
        raise InputError(f"{what} must have the shape (rows, width) and not be empty, but has {rows.shape}.")
    if rows.dtype != np.float32:
        rows = rows.astype(np.float64, copy=False)
    require_finite(rows, what)
    return rows


def squared_norms(rows: Array) -> Array:
    """Each row's squared length, summed in float64."""
    squares: Array = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return squares
