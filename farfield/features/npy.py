"""Reading `.npy` data without unpickling, and without loading more than is asked for."""

from typing import IO, Any

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.datasets.listing import Labels, class_name
from farfield.features.datasets.streams import opened


def read_header(stream: IO[bytes], what: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is by column, and the type. The stream is left at the data."""
    try:
        first = np.lib.format.read_magic(stream) == (1, 0)
        header = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
            stream
        )
    except ValueError as error:
        raise InputError(f"{what} is not a NumPy array: {error}.") from None
    if header[2].hasobject:
        raise InputError(
            f"{what} holds Python objects, which farfield does not unpickle. Save numbers, or text by "
            "`.astype(str)`."
        )
    return header


def read_whole(stream: IO[bytes], what: str) -> Array:
    shape, by_column, dtype = read_header(stream, what)
    try:
        return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if by_column else "C")
    except ValueError:
        raise InputError(f"{what} is cut short.") from None


def load_small(file: str) -> Array:
    with opened(file) as stream:
        return read_whole(stream, file)


def label_names(values: Array, what: str) -> Labels:
    """Integers, whole floats, bytes or text as class names. -1 means no label."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(f"The labels of {what} must have the shape (N,), not {values.shape}.")
    if values.dtype.kind == "f":
        if not (whole := np.isfinite(values) & (values == values.round())).all():
            raise InputError(
                f"The label of {what} in row {whole.argmin()} is {values[whole.argmin()]}, not a class."
            )
        values = values.astype(np.int64)
    distinct, codes = np.unique(values, return_inverse=True)
    texts = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in distinct.tolist()
    ]
    named = Labels.of([None if text == "-1" else class_name(text) for text in texts])
    return Labels(named.names, named.codes[codes])
