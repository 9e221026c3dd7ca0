"""Per-sample results as labelled arrays."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield._utils.hashing import DIGEST_BYTES
from farfield._utils.names import FUSED, INNER_LAYER, TRAIN, VAL, VARIANTS, beta_name
from farfield.errors import InputError, NotComputedError, require_known
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map
from farfield.query.selection import Features, find_labels
from farfield.query.view import View
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import Head, StoredHead
from farfield.steps.networks import Resolve, ResolvedNetwork
from farfield.steps.rivals import ScoreRival
from farfield.steps.rows import Embedding
from farfield.steps.scores import Score
from farfield.storage.zarrs import StoredArray


def samples(view: View, model: str, dataset: str) -> pd.DataFrame:
    """Each row's `label` and `path`. Precomputed embeddings have no paths."""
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


def _lazy(array: StoredArray, name: str) -> Any:
    chunks, meta = (array.layout.chunk_rows, -1), np.empty((0, 0), array.dtype)
    return da.from_array(array, chunks=chunks, name=name, meta=meta, fancy=False)


def features(view: View, model: str, dataset: str) -> xr.Dataset:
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
    """Lazy rows with what is known of each. Logits are the stored ones, or the network's, or the `head`'s."""
    embedding = _lazy(stored.values, f"embedding-{stored.artifact.key}")
    rows = Features(
        {"embedding": (("sample", "feature"), embedding)},
        attrs={"model": model, "dataset": dataset, "zarr": stored.zarr},
    )
    for name, texts in (
        ("label", index.labels.per_row()),
        ("path", _paths(index)),
        ("digest", _hex_digests(stored)),
    ):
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
    if detector is not None:
        require_known("detector", detector, [*VARIANTS, *view.summary.detectors])
    if detector is None or detector in VARIANTS:
        betas = view.summary.betas
        values = np.stack([view.load(Score, model, dataset, beta_name(beta)).score for beta in betas], 1)
        sweep = xr.DataArray(
            values, {"detector": list(VARIANTS), "beta": betas}, ("detector", "beta", "sample"), "score"
        )
        return sweep if detector is None else sweep.sel(detector=detector)
    view.check_names(model, dataset)
    is_fused = view.summary.detectors[detector] == FUSED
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


def find_row(view: View, model: str, dataset: str, sample: int | str) -> Array:
    """The embedding (1, d) of a sample, by its number or its path."""
    rows = view.embedding(model, dataset).values
    if isinstance(sample, str):
        sample = int(find_labels("path", sample, _paths(view.index(model, dataset)), dataset))
    if not 0 <= sample < len(rows):
        raise InputError(f"{dataset} has the samples 0 to {len(rows) - 1}, not {sample}.")
    return rows[sample : sample + 1]


def neighbours(view: View, model: str, query: ArrayLike, k: int, beta: float) -> pd.DataFrame:
    train = view.embedding(model, TRAIN)
    query = as_rows(np.atleast_2d(query), "The embedding")
    if query.shape != (1, train.width) or k < 1:
        raise InputError(
            f"Give one embedding of width {train.width} and a k of at least 1, not {query.shape} and {k}."
        )
    distances, rows = nearest_in_blocks(
        radial_map(query, beta), (radial_map(block, beta) for _, block in train.blocks()), k
    )
    named = samples(view, model, TRAIN).take(rows[0])
    return named.rename_axis("sample").reset_index().assign(distance=distances[0])
