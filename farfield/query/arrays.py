"""Per-sample results as labelled arrays."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield._utils.names import TRAIN, VARIANTS, beta_name
from farfield.errors import InputError, NotComputedError, require_known
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map
from farfield.pipeline.stored import Head, blocks, read_labels
from farfield.query.view import View
from farfield.storage.store import Artifact


def samples(view: View, model: str, dataset: str) -> pd.DataFrame:
    """Each row's `label` and `path`. Precomputed embeddings have no paths."""
    index = view.index(model, dataset)
    has_paths = "samples.parquet" in index.manifest.files
    paths = index.table("samples")["path"].to_numpy(object) if has_paths else None
    return pd.DataFrame(
        {
            "label": pd.Series(read_labels(index).per_row(), dtype=object),
            "path": pd.Series(paths, index=range(index.record["rows"]), dtype=object),
        }
    )


def _lazy(artifact: Artifact, name: str) -> Any:
    array = artifact.array(name)
    chunks, meta = (array.layout.chunk_rows, -1), np.empty((0, 0), array.dtype)
    return da.from_array(array, chunks=chunks, name=f"{name}-{artifact.key}", meta=meta, fancy=False)


def features(view: View, model: str, dataset: str) -> xr.Dataset:
    embedded, named = view.embedding(model, dataset), samples(view, model, dataset)
    embedding = _lazy(embedded, "embedding")
    found = xr.Dataset(
        {
            "embedding": (("sample", "feature"), embedding),
            **{name: ("sample", named[name].to_numpy()) for name in named},
        },
        attrs={
            "model": model,
            "dataset": dataset,
            "zarr": f"{view.store.location}/{embedded.folder}/arrays.zarr",
        },
    )
    resolved, probe = view.find("resolve", model), view.find("head", model)
    classes = None
    if embedded.has_array("logits"):
        logits = _lazy(embedded, "logits")
    elif resolved and resolved.record["logits"]:
        logits, classes = (
            embedding @ resolved.array("weight")[:].T + resolved.array("bias")[:],
            resolved.record["head_classes"],
        )
    elif probe and (linear := (head := Head.read(probe)).linear):
        logits, classes = embedding @ linear[0].T + linear[1], head.classes
    else:
        return found
    return found.assign(
        logits=xr.DataArray(logits, dims=("sample", "logit"), coords={"logit": classes} if classes else None)
    )


def scores(view: View, model: str, dataset: str, detector: str | None) -> xr.DataArray:
    if detector is not None:
        require_known("detector", detector, [*VARIANTS, *view.outline["detectors"]])
    if detector is None or detector in VARIANTS:
        betas = view.outline["betas"]
        values = np.stack(
            [view.get("score", model, dataset, beta_name(beta)).array("score")[:] for beta in betas], 1
        )
        found = xr.DataArray(
            values, {"detector": list(VARIANTS), "beta": betas}, ("detector", "beta", "sample"), "score"
        )
        return found if detector is None else found.sel(detector=detector)
    view.check_names(model, dataset)
    if view.find("score", model, dataset, beta_name(0)) and not view.entry(
        "rival_score", model, dataset, detector
    ):
        raise NotComputedError(
            f"{detector} needs logits, and {model} has none for the train classes. `linear_probe: "
            "true` gives it some."
        )
    artifact = view.get("rival_score", model, dataset, detector)
    if reason := artifact.record.get("skipped"):
        raise NotComputedError(f"{detector} was left out for {model}: {reason}")
    return xr.DataArray(artifact.array("score")[:], {"detector": detector}, ("sample",), "score")


def find_row(view: View, model: str, dataset: str, sample: int | str) -> Array:
    """The embedding (1, d) of a sample, by its number or its path."""
    rows = view.embedding(model, dataset).array("embedding")
    if isinstance(sample, str):
        paths: list[str] = samples(view, model, dataset)["path"].dropna().tolist()
        if sample not in paths:
            require_known(f"image in {dataset}", sample, paths[:5000])
        sample = paths.index(sample)
    if not 0 <= sample < len(rows):
        raise InputError(f"{dataset} has the samples 0 to {len(rows) - 1}, not {sample}.")
    return rows[sample : sample + 1]


def neighbours(view: View, model: str, query: ArrayLike, k: int, beta: float) -> pd.DataFrame:
    train, query = (
        view.embedding(model, TRAIN).array("embedding"),
        as_rows(np.atleast_2d(query), "The embedding"),
    )
    if query.shape != (1, train.shape[1]) or k < 1:
        raise InputError(
            f"Give one embedding of width {train.shape[1]} and a k of at least 1, not {query.shape} and {k}."
        )
    distances, rows = nearest_in_blocks(
        radial_map(query, beta), (radial_map(block, beta) for _, block in blocks(train)), k
    )
    named = samples(view, model, TRAIN).iloc[rows[0]]
    return named.rename_axis("sample").reset_index().assign(distance=distances[0])
