"""Per-sample results as labelled arrays, and finding a sample by its path or digest."""

import difflib
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES
from farfield._utils.names import FEW_SHOT, FUSED, INNER_LAYER, VAL, VARIANTS, beta_name
from farfield.errors import InputError, NotComputedError, UnknownNameError, abbreviate, require_known
from farfield.query.view import View
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import Head, StoredHead
from farfield.steps.networks import Resolve, ResolvedNetwork
from farfield.steps.rivals import ScoreRival
from farfield.steps.rows import Embedding
from farfield.steps.scores import Score
from farfield.storage.zarrs import StoredArray

_MAX_CANDIDATES = 1000  # compared with an unknown path, to suggest the nearest


def labels_and_paths(view: View, model: str, dataset: str) -> pd.DataFrame:
    """Tabulate each row's `label` and `path`. Precomputed embeddings have no paths."""
    index = view.index(model, dataset)
    return pd.DataFrame({"label": index.labels.per_row(), "path": _paths(index)}, dtype=object)


def _paths(index: RowIndex) -> Array:
    if "samples.parquet" not in index.artifact.manifest.files:
        return np.full(index.rows, None)
    return index.artifact.table("samples", ["path"])["path"].to_numpy(object)


def _hex_digests(stored: Embedding) -> Array:
    if stored.digests is None:
        return np.full(stored.rows, None)
    return np.array(stored.digests[:].tobytes().hex(" ", DIGEST_BYTES).split(), object)


def text_columns(stored: Embedding, index: RowIndex) -> dict[str, Array]:
    """Collect each row's `label`, `path` and `digest`."""
    return {"label": index.labels.per_row(), "path": _paths(index), "digest": _hex_digests(stored)}


def _lazy(array: StoredArray, name: str) -> Any:
    """Wrap a stored array in a Dask array, which reads a chunk only when it is needed."""
    chunks, meta = (array.layout.chunk_rows, -1), np.empty((0, 0), array.dtype)
    return da.from_array(array, chunks=chunks, name=name, meta=meta, fancy=False)


def features(view: View, model: str, dataset: str) -> xr.Dataset:
    """Open one model's embeddings of one data set. See `Results.features`."""
    stored, index = view.embedding(model, dataset), view.index(model, dataset)
    return as_features(model, dataset, stored, index, view.find(Resolve, model), view.find(Head, model))


def as_features(
    model: str,
    dataset: str,
    stored: Embedding,
    index: RowIndex,
    resolved: ResolvedNetwork | None,
    head: StoredHead | None = None,
) -> xr.Dataset:
    """Build a lazy Dataset of embeddings (N, d), with each row's label, path and digest.

    Its logits (N, K) are the stored ones, or else those of the network's head, or else those of `head`.
    """
    embedding = _lazy(stored.values, f"embedding-{stored.artifact.key}")
    rows = Features(
        {"embedding": (("sample", "feature"), embedding)},
        attrs={"model": model, "dataset": dataset, "zarr": stored.zarr},
    )
    for name, texts in text_columns(stored, index).items():
        rows[name] = xr.Variable("sample", texts, fastpath=True)  # or xarray would look for dates in them
    if stored.logits:
        logits, classes = _lazy(stored.logits, f"logits-{stored.artifact.key}"), None
    elif resolved and resolved.weight is not None:
        logits, classes = embedding @ resolved.weight.T + resolved.bias, resolved.head_classes
    elif head and head.weight is not None:
        logits, classes = embedding @ head.weight.T + head.bias, head.classes
    else:
        return rows
    coordinates = {"logit": classes} if classes else None
    return rows.assign(logits=xr.DataArray(logits, dims=("sample", "logit"), coords=coordinates))


def scores(view: View, model: str, dataset: str, detector: str | None) -> xr.DataArray:
    """Load the scores of one data set, or say why there are none. See `Results.scores`."""
    if detector is not None:
        require_known("detector", detector, [*VARIANTS, *view.summary.kinds])
    if detector is None or detector in VARIANTS:
        betas = view.summary.betas
        values = np.stack([view.load(Score, model, dataset, beta_name(beta)).score for beta in betas], 1)
        sweep = xr.DataArray(
            values, {"detector": list(VARIANTS), "beta": betas}, ("detector", "beta", "sample"), "score"
        )
        return sweep if detector is None else sweep.sel(detector=detector)
    view.check_names(model, dataset)
    if detector not in view.summary.detectors and not view.entry(ScoreRival, model, VAL, detector):
        raise NotComputedError(
            f"{model} has no {detector}: its train set has no strays, or another detector is better."
        )
    if view.summary.kinds[detector] == FEW_SHOT and not view.entry(ScoreRival, model, VAL, detector):
        raise NotComputedError(
            f"{model} has no known outliers, which few_shot learns from. Mark some as `out`."
        )
    is_fused = view.summary.kinds[detector] == FUSED
    if (
        is_fused
        and not view.entry(ScoreRival, model, VAL, detector)
        and not view.entry(Resolve, model, None, INNER_LAYER)
    ):
        raise NotComputedError(
            f"There are no fused scores of {model}. Give it `fuse: true`, and run the study."
        )
    if (
        not is_fused
        and view.find(Score, model, dataset, beta_name(0))
        and not view.entry(ScoreRival, model, dataset, detector)
    ):
        raise NotComputedError(
            f"{detector} needs logits, and {model} has none for the train classes. `linear_probe: "
            "true` gives it some."
        )
    rival = view.load(ScoreRival, model, dataset, detector)
    if rival.score is None:
        raise NotComputedError(f"{detector} was left out for {model}: {rival.skipped}")
    return xr.DataArray(rival.score, {"detector": detector}, ("sample",), "score")


class Features(xr.Dataset):  # type: ignore[no-untyped-call]
    """A Dataset whose `sel` also takes `path` and `digest`, each one or many.

    They stay data variables. As xarray indexes they would make arithmetic between two sets align rows by
    path, and an unknown path would raise a bare `KeyError`.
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
        """Select by label, as `xarray.Dataset.sel` does, or by `path` or `digest`.

        Of identical files, a digest selects the first. A path that different images share is refused.
        """
        labels, selected = {**(indexers or {}), **indexers_kwargs}, self
        for name in ("path", "digest"):
            if name in labels and name in self.data_vars:
                column = selected[name]
                if column.ndim != 1:
                    raise InputError(f"This is one row already, so it cannot be selected by {name}.")
                columns = {
                    key: selected[key].values for key in ("path", "label", "digest") if key in selected
                }
                rows = locate_samples(name, labels.pop(name), columns, self.attrs.get("dataset", "the set"))
                selected = selected.isel({column.dims[0]: rows})
        return super(Features, selected).sel(labels, method, tolerance, drop)


def locate_samples(kind: str, wanted: object, columns: Mapping[str, Array], dataset: str) -> int | Array:
    """Find the row number of one path or digest, or the numbers of many in their order.

    `kind` is "path" or "digest". `columns` holds each row's `path`, `label` and `digest`, as far as known.
    """
    if isinstance(wanted, xr.DataArray | np.ndarray):
        wanted = np.asarray(wanted).tolist()
    if isinstance(wanted, str | bytes) or not isinstance(wanted, Iterable):
        return int(_find_rows(kind, [_as_text(kind, wanted)], columns, dataset)[0])
    return _find_rows(kind, [_as_text(kind, label) for label in wanted], columns, dataset)


def _as_text(kind: str, label: object) -> str:
    """Convert a path or a digest to the text that the column holds."""
    if kind == "path" and isinstance(label, str | os.PathLike):
        return str(os.fspath(label))
    if kind == "digest" and isinstance(label, str | bytes):
        text = label.hex() if isinstance(label, bytes) else label.lower()
        return text[: 2 * DIGEST_BYTES] if len(text) == 64 else text  # a whole SHA-256 starts with it
    raise InputError(f"A {kind} is text, not {label!r:.60}. To select by number, use `.isel(sample=...)`.")


def _find_rows(kind: str, wanted: Sequence[str], columns: Mapping[str, Array], dataset: str) -> Array:
    """Find the first row of each wanted text, and refuse one that is unknown or ambiguous."""
    column = columns[kind]
    if len(column) and column[0] is None:
        raise InputError(
            f"The rows of {dataset} are precomputed and have no {kind}. Use `.isel(sample=...)`."
        )
    matches = _matching_rows(wanted, column)
    if unknown := [label for label in wanted if label not in matches]:
        others = f", nor {len(unknown) - 1:,} more of those given" if len(unknown) > 1 else ""
        message = f"{dataset} has no image with the {kind} {unknown[0]!r}{others}."
        if nearest := _nearest(unknown[0], column):
            message += f" Did you mean {nearest!r}?"
        raise UnknownNameError(message)
    if kind == "path":
        for path, rows in matches.items():
            if len(rows) > 1 and not _are_one_image(rows, columns):
                raise InputError(
                    f"{len(rows):,} images of {dataset} have the path {path!r}: the samples "
                    f"{abbreviate(rows)}. Choose one by its number, as in `.isel(sample=...)`."
                )
    return np.array([matches[label][0] for label in wanted], np.int64)


def _matching_rows(wanted: Sequence[str], column: Array) -> dict[str, list[int]]:
    """Map each wanted text to the rows that hold it, or else to those that differ only in Unicode form.

    macOS stores an accent as a character of its own (NFD), and keyboards give one character (NFC).
    """
    matches = _equal_rows(wanted, column)
    if missing := {text: unicodedata.normalize("NFC", text) for text in wanted if text not in matches}:
        composed = np.array([unicodedata.normalize("NFC", text) for text in column], object)
        equivalent = _equal_rows(list(missing.values()), composed)
        matches |= {text: equivalent[form] for text, form in missing.items() if form in equivalent}
    return matches


def _equal_rows(wanted: Sequence[str], column: Array) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row in np.flatnonzero(pd.Index(column, dtype=object).isin(wanted)).tolist():
        rows.setdefault(column[row], []).append(row)
    return rows


def _are_one_image(rows: list[int], columns: Mapping[str, Array]) -> bool:
    """Check that rows repeat one file with one label. Older runs gave one path to files of two archives."""
    if "digest" not in columns or columns["digest"][rows[0]] is None:
        return False
    return all(len(set(columns[name][rows])) == 1 for name in ("digest", "label") if name in columns)


def _nearest(label: str, column: Array) -> str | None:
    """Find the most similar text, among those that share the longest prefix or suffix with `label`."""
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
    """Narrow `known` down a character at a time, until few are left or the next would leave none."""
    for size in range(1, longest + 1):
        if len(known) <= _MAX_CANDIDATES or not len(narrower := known.filter(matching(known, size))):
            break
        known = narrower
    return list(known[:_MAX_CANDIDATES].to_pylist())
