"""Selecting the rows of a features Dataset by path or by digest."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES
from farfield.errors import InputError, UnknownNameError

_MOST_CANDIDATES = 1000


class Features(xr.Dataset):  # type: ignore[no-untyped-call]
    """A Dataset whose `sel` also takes `path` and `digest`, each one or many.

    They stay data variables. As indexes they would make arithmetic between two sets align rows by path.
    """

    __slots__ = ()

    def sel(
        self,
        indexers: Mapping[Any, Any] | None = None,
        method: str | None = None,
        tolerance: int | float | Iterable[int | float] | None = None,
        drop: bool = False,
        **indexers_kwargs: Any,
    ) -> Self:
        """Select by label. Of several rows with one path or digest, which are equal, the first is taken."""
        labels, selected = {**(indexers or {}), **indexers_kwargs}, self
        for name in ("path", "digest"):
            if name in labels and name in self.data_vars:
                column = selected[name]
                if column.ndim != 1:
                    raise InputError(f"This is one row already, so it cannot be selected by {name}.")
                rows = find_labels(
                    name, labels.pop(name), column.values, self.attrs.get("dataset", "the set")
                )
                selected = selected.isel({column.dims[0]: rows})
        return super(Features, selected).sel(labels, method, tolerance, drop)


def find_labels(kind: str, wanted: object, column: Array, dataset: str) -> int | Array:
    """The row of one path or digest, or the rows of many in their order."""
    if isinstance(wanted, xr.DataArray | np.ndarray):
        wanted = wanted.to_numpy().tolist() if isinstance(wanted, xr.DataArray) else wanted.tolist()
    if isinstance(wanted, str | bytes) or not isinstance(wanted, Iterable):
        return int(_find_rows(kind, [_as_text(kind, wanted)], column, dataset)[0])
    return _find_rows(kind, [_as_text(kind, label) for label in wanted], column, dataset)


def _as_text(kind: str, label: object) -> str:
    if kind == "path" and isinstance(label, str | os.PathLike):
        return str(os.fspath(label))
    if kind == "digest" and isinstance(label, str | bytes):
        text = label.hex() if isinstance(label, bytes) else label.lower()
        return text[: 2 * DIGEST_BYTES] if len(text) == 64 else text  # a whole SHA-256 starts with it
    raise InputError(f"A {kind} is text, not {label!r:.60}. To select by number, use `.isel(sample=...)`.")


def _find_rows(kind: str, wanted: Sequence[str], column: Array, dataset: str) -> Array:
    if len(column) and column[0] is None:
        raise InputError(
            f"The rows of {dataset} are precomputed and have no {kind}. Use `.isel(sample=...)`."
        )
    matches = np.flatnonzero(pd.Index(column, dtype=object).isin(wanted))
    first_row = {column[row]: row for row in matches[::-1]}
    if unknown := [label for label in wanted if label not in first_row]:
        others = f", nor {len(unknown) - 1:,} more of those given" if len(unknown) > 1 else ""
        message = f"{dataset} has no image with the {kind} {unknown[0]!r}{others}."
        if nearest := _nearest(unknown[0], column):
            message += f" Did you mean {nearest!r}?"
        raise UnknownNameError(message)
    return np.array([first_row[label] for label in wanted], np.int64)


def _nearest(label: str, column: Array) -> str | None:
    """The most similar label, among those that share the longest start or end with this one."""
    known = pa.array(column, pa.string())
    label = label.encode(errors="replace").decode()
    candidates = [
        *_longest_match(known, len(label), lambda some, size: pc.starts_with(some, label[:size])),
        *_longest_match(known, len(label), lambda some, size: pc.ends_with(some, label[-size:])),
    ]
    if within := [path for path in candidates if label.endswith(f"/{path}")]:  # it was given from higher up
        return max(within, key=len)
    return next(iter(difflib.get_close_matches(label, candidates, n=1, cutoff=0)), None)


def _longest_match(known: pa.Array, longest: int, matching: Callable[[pa.Array, int], pa.Array]) -> list[str]:
    """Narrow the labels down a character at a time, until they are few or the next would leave none."""
    for size in range(1, longest + 1):
        if len(known) <= _MOST_CANDIDATES or not len(narrower := known.filter(matching(known, size))):
            break
        known = narrower
    return list(known[:_MOST_CANDIDATES].to_pylist())
