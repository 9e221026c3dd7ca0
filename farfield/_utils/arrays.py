"""Small helpers that all the array code shares."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from farfield.errors import InputError

Array = NDArray[Any]


def spans(total: int, size: int) -> Iterator[slice]:
    """Split `range(total)` into consecutive slices of `size`. The last may be shorter."""
    for start in range(0, total, size):
        yield slice(start, min(start + size, total))


def even_spans(total: int, max_size: int) -> list[slice]:
    """Split `range(total)` into the fewest slices of about equal size, none above `max(max_size, 1)`."""
    return equal_spans(total, -(-total // max(max_size, 1)))


def equal_spans(total: int, count: int) -> list[slice]:
    """Split `range(total)` into `count` slices of about equal size, or fewer if some would be empty."""
    count = min(max(count, 1), total)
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
    """Convert `values` to an (N, d) array of float32 or float64, and refuse it if empty or not finite."""
    rows = np.asarray(values)
    if rows.ndim != 2 or 0 in rows.shape:
        raise InputError(f"{what} must have the shape (rows, width) and not be empty, but has {rows.shape}.")
    if rows.dtype != np.float32:
        rows = rows.astype(np.float64, copy=False)
    require_finite(rows, what)
    return rows


def squared_norms(rows: Array) -> Array:
    """Compute the squared length (N,) of each row (N, d), summed in float64."""
    squares: Array = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return squares
