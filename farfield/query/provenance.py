"""Where a run's results came from."""

import dataclasses
from collections.abc import Sequence
from typing import TypedDict

import pandas as pd

from farfield._utils.hashing import Json, JsonObject
from farfield._utils.names import INNER_LAYER, TRAIN, beta_name
from farfield.query.view import View
from farfield.steps.datasets import Index
from farfield.steps.embedding.planner import Embed
from farfield.steps.fits import Fit
from farfield.steps.networks import Resolve
from farfield.steps.precomputed import Import
from farfield.storage.provenance import parse_time
from farfield.study.summary import Reading


class Settings(TypedDict):
    betas: Sequence[float]
    metric: str
    shrinkage: str | float
    cut: str | float
    whiten_first: bool


class Provenance(TypedDict):
    study: str
    run: str
    published: str
    versions: dict[str, str]
    platform: str
    settings: Settings
    models: dict[str, JsonObject]
    datasets: dict[str, JsonObject]


def provenance(view: View) -> Provenance:
    """Collect the versions, settings, models and data sets of a run."""
    run, summary = view.catalog.run, view.summary
    return Provenance(
        study=run.study,
        run=run.id,
        published=parse_time(run.published_at).isoformat(timespec="seconds"),
        versions=view.catalog.provenance["versions"],
        platform=view.catalog.provenance["platform"],
        settings=Settings(
            betas=summary.betas,
            metric=summary.metric,
            shrinkage=summary.shrinkage,
            cut=summary.cut,
            whiten_first=summary.whiten_first,
        ),
        models={model: _of_model(view, model) for model in summary.models},
        datasets=_of_datasets(view),
    )


def inputs_table(view: View) -> pd.DataFrame:
    """Tabulate how each data set was read."""
    rows = [
        vars(reading)
        | {"class_names": ", ".join(reading.class_names), "left_out": "; ".join(reading.left_out)}
        for reading in view.summary.readings
    ]
    return pd.DataFrame(rows, columns=[field.name for field in dataclasses.fields(Reading)])


def _of_model(view: View, model: str) -> JsonObject:
    """Collect what the run recorded about a model's network, embeddings and fit."""
    facts: dict[str, Json] = {}
    if resolved := view.find(Resolve, model):
        facts |= {"name": resolved.name, "revision": resolved.revision, **resolved.identity.to_json()}
        facts |= {"embedding": resolved.embedding, "logits": resolved.logits, "no_head": resolved.no_head}
    if inner := view.find(Resolve, model, None, INNER_LAYER):
        facts["inner_layer"] = inner.feature.layer
    embeddings = {
        entry.dataset or "": rows
        for step in (Embed, Import)
        for entry, rows in view.each(step, model)
        if not entry.part
    }
    if embeddings:
        facts["width"] = next(iter(embeddings.values())).width
        facts["devices"] = sorted({device for rows in embeddings.values() for device in rows.devices or ()})
    if train := embeddings.get(TRAIN):
        facts["embedded_with"] = train.artifact.manifest.made["versions"]
    if files := {name: rows.file for name, rows in embeddings.items() if rows.file}:
        facts["files"] = files
    if fit := view.find(Fit, model, TRAIN, beta_name(0)):
        facts |= {"within_rank": fit.within_rank, "total_rank": fit.total_rank, "shrinkage": fit.shrinkage}
    return facts


def _of_datasets(view: View) -> dict[str, JsonObject]:
    """Collect each data set's role, counts and digest."""
    datasets = {name: info.to_json() for name, info in view.summary.datasets.items()}
    for entry, index in view.each(Index):
        facts = datasets[entry.dataset or ""]
        facts |= {
            "rows": index.rows,
            "classes": len(index.classes),
            # A model's own index of train, which reviews give it, follows the shared one and skips none.
            "skipped": index.skipped_count or facts.get("skipped", 0),
            "digest": index.images,
        }
    return dict(datasets)
