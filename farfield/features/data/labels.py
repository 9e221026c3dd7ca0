"""Turning raw values into class names, by one rule for every container."""

import functools
import importlib.util
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes, digest_json
from farfield.errors import InputError
from farfield.features.data.names import natural_order, normalise_name

NO_LABEL = "-1"
"""The raw label of a sample that has no class on purpose. An empty one is missing instead."""
FOLDER_SOURCES = {
    "top_folder": "each image's top folder",
    "parent_folder": "the folder that holds each image",
    "folder_path": "each image's folder path",
}
"""The values of `labels_from` that take labels from folders, each with its description."""

_MINUS_ONE = re.compile(r"[-\u2212]1([.,]0+)?")
_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_WITH_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE][+-][0-9]{2}")  # as `np.savetxt` writes


def to_label(value: object) -> str | None:
    """Convert a raw value to a class name, or to None if it is -1, empty or NaN.

    Text stays as written, apart from the spaces around it. A whole float becomes its integer.

    >>> [to_label(value) for value in (3, "3.0", "10,000", "007", -1, "")]
    ['3', '3', '10,000', '007', None, None]
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    text = normalise_name(text).strip()
    if whole := _WHOLE_FLOAT.fullmatch(text):
        text = "0" if whole[1] == "-0" else whole[1]
    elif _WITH_EXPONENT.fullmatch(text) and float(text).is_integer():
        text = str(int(float(text)))
    return None if not text or _MINUS_ONE.fullmatch(text) else text


def objects(values: Iterable[Any]) -> Array:
    """Collect values into a 1-D array of Python objects."""
    return np.fromiter(values, object)


@dataclass(frozen=True)
class Labels:
    """Class `names` in natural order, and `codes` (N,): each row's index among them, or -1 for no label."""

    names: tuple[str, ...]
    codes: Array

    @classmethod
    def of(cls, labels: Sequence[str | None] | Array) -> "Labels":
        """Encode labels that are class names already."""
        return cls._encode(labels, {label: label for label in set(labels)})

    @classmethod
    def parse(cls, raw: Sequence[str | None] | Array) -> "Labels":
        """Encode raw labels, calling `to_label` once for each distinct one."""
        return cls._encode(raw, {value: to_label(value) for value in set(raw)})

    @classmethod
    def _encode(
        cls, values: Sequence[str | None] | Array, name_of: Mapping[str | None, str | None]
    ) -> "Labels":
        names = sorted({name for name in name_of.values() if name is not None}, key=natural_order)
        code_of_name = {None: -1} | {name: code for code, name in enumerate(names)}
        code_of = {value: code_of_name[name] for value, name in name_of.items()}
        return cls(tuple(names), np.fromiter(map(code_of.__getitem__, values), np.int32, len(values)))

    @functools.cached_property
    def digest(self) -> str:
        return digest_json([self.names, digest_bytes(self.codes.astype("<i4").tobytes()).hex()])

    def per_row(self) -> Array:
        """Return each row's class name or None, as an array (N,) of objects."""
        labels: Array = objects([*self.names, None])[self.codes]
        return labels


def folder_labels(paths: Sequence[str] | Array, source: str = "top_folder") -> list[str]:
    """Return each image's raw label by one of `FOLDER_SOURCES`. An image in no folder gets `NO_LABEL`."""
    if source == "top_folder":
        return [path.partition("/")[0] if "/" in path else NO_LABEL for path in paths]
    folders = [path.rpartition("/")[0].strip("/") or NO_LABEL for path in paths]
    return folders if source == "folder_path" else [folder.rpartition("/")[2] for folder in folders]


def array_labels(values: Array, what: str) -> Array:
    """Return the raw labels (N,) in an array of shape (N,) or (N, 1), or in a one-hot array (N, K)."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and values.dtype.kind in "fiub" and _is_one_hot(values):
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise InputError(
            f"The labels of {what} must be one class for each row, of shape (N,) or one-hot. They "
            f"have the shape {values.shape}."
        )
    if values.dtype.kind == "f" and not (whole := np.isfinite(values) & (values == values.round())).all():
        raise InputError(
            f"The label of {what} in row {whole.argmin()} is {values[whole.argmin()]}, not a class."
        )
    distinct, codes = np.unique(values, return_inverse=True)
    texts = objects(
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        for value in distinct.tolist()
    )
    labels: Array = texts[codes]
    return labels


def _is_one_hot(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())


def lookalikes(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of names that differ only in letter case, spacing, leading zeros or a final dot."""
    seen: dict[str, str] = {}
    for name in names:
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        key = re.sub(r"^\+?0*(?=[0-9])|(?<=\w)\.$", "", folded)
        if (first := seen.setdefault(key, name)) != name:
            yield first, name


def is_integer(label: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", label))


@functools.cache
def imagenet_synsets() -> list[str]:
    """Return ImageNet-1k's WordNet ids in class order. They come from timm, which is not imported."""
    timm = importlib.util.find_spec("timm")
    assert timm and timm.origin
    return (Path(timm.origin).parent / "data/_info/imagenet_synsets.txt").read_text().split()


def name_integers(labels: Labels, names: Sequence[str] | Mapping[int, str], what: str) -> Labels:
    """Replace each integer label by its name. `what` names the data set in errors."""
    by_number = names if isinstance(names, Mapping) else dict(enumerate(names))
    for label in filter(is_integer, labels.names):
        if int(label) not in by_number:
            first, last = min(by_number), max(by_number)
            message = f"{what} has the label {label}, but the classes run from {first} to {last}."
            if int(label) == len(by_number) and "0" not in labels.names:
                message += " If the labels start at 1, number the names in a file, as in `1 cat`."
            raise InputError(message)
    renamed = [by_number[int(label)] if is_integer(label) else label for label in labels.names]
    merged = Labels.of([*(normalise_name(name).strip() or None for name in renamed), None])
    return Labels(merged.names, merged.codes[labels.codes])
