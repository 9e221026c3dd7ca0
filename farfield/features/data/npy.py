"""Reading `.npy` data without unpickling, and without loading more than is asked for."""

import re
import tokenize
from pathlib import Path
from typing import IO, Any

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.data.columns import LABEL_COLUMNS, is_among, split_in, suggests_labels
from farfield.features.data.listing import Labels, class_name
from farfield.features.data.streams import opened


def read_header(stream: IO[bytes], what: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is by column, and the type. The stream is left at the data."""
    try:
        first = np.lib.format.read_magic(stream) == (1, 0)
        header = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
            stream
        )
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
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


def load_small(file: str, member: str | None = None) -> Array:
    with opened(file, member) as stream:
        return read_whole(stream, file)


def is_label_array(name: str) -> bool:
    """Whether an array is named as one label for each row is: `Labels`, `y_train`, `label_list`."""
    words = [
        word
        for word in re.split(r"[\W_]+", name.lower())
        if not split_in(word) and word not in ("list", "all")
    ]
    return is_among("".join(words), (*LABEL_COLUMNS, ("y", "ys", "targets", "classids", "labelids")))


def label_arrays_beside(file: str) -> list[str]:
    """The `.npy` files in a file's folder that are named like labels."""
    beside = Path(file).parent.glob("*.npy")
    return sorted(item.name for item in beside if suggests_labels(item.name) and item.name != Path(file).name)


def label_names(values: Array, what: str) -> Labels:
    """Integers, whole floats, bytes or text as class names. -1 means no label. One-hot rows count too."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif (
        values.ndim == 2
        and values.dtype.kind in "fiub"
        and np.isin(values, (0, 1)).all()
        and (values.sum(axis=1) == 1).all()
    ):
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise InputError(
            f"The labels of {what} must be one class for each row, of shape (N,) or one-hot. They "
            f"have the shape {values.shape}."
        )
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
