"""`plan`: what a run would compute, and the root cause of each job, found by comparing with the last run."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.display import html_view
from farfield._utils.hashing import canonical_json
from farfield._utils.names import REVIEWED, TRAIN
from farfield._utils.notes import by_urgency
from farfield.errors import FarfieldError, abbreviate, pluralise
from farfield.features.data.listing import Listing
from farfield.features.networks.description import ModelDescription
from farfield.flows.factories import assume_last_networks, factory_models
from farfield.flows.graph import plan_study
from farfield.flows.run import Plan
from farfield.flows.takeover import scan_own_inputs
from farfield.steps.core.base import AnyJob, Ref
from farfield.steps.datasets import Contents, Index, RowIndex, describe_difference
from farfield.steps.fits import Fit, SumMoments
from farfield.steps.networks import Resolve
from farfield.steps.precomputed import Import
from farfield.steps.reviews import NearestClasses
from farfield.storage.catalog import Catalog, Entry
from farfield.storage.records import Recipe
from farfield.study import StudyLike, load_study
from farfield.study.inputs import StudyInputs
from farfield.study.ownership import latest_catalog
from farfield.study.summary import Reading, StudySummary

HEADER = ("model", "step", "data sets", "why")
_STATES = {
    "done": "missing from the store",
    "failed": "failed last time",
    "pending": "not finished last time",
}
_REVIEWS_CHANGED = "the reviews changed"
_OF_SETS = {"images", "labels", "paths"}
_CHANGES = {
    "reviews": _REVIEWS_CHANGED,
    "checkpoint": "the checkpoint changed",
    "name": "the network changed",
    "weights": "the weights changed",
    "extractor": "the network, its preprocessing or the decoding changed",
    "network": "the network changed",
    "detector": "the detector changed",
    "columns": "the classes changed",
}


@dataclass(frozen=True)
class Planned:
    """One line of a plan: a step, for the `parts` that share a cause."""

    step: str
    model: str | None
    dataset: str | None
    parts: tuple[str, ...]
    why: str
    per_beta: bool = False


@dataclass(frozen=True, repr=False)
class StudyPlan:
    """The `steps` that a run would compute, each with its root cause, and the `notes` that it would give."""

    study: str
    steps: Sequence[Planned]
    notes: Sequence[str]
    """They begin with the `errors`."""
    errors: Sequence[str]
    """Why each model that cannot run cannot."""
    datasets: Sequence[Reading]
    models: Mapping[str, ModelDescription]

    def __repr__(self) -> str:
        return f"The study {self.study} has {pluralise(len(self.steps), 'step')} to compute."

    def _repr_html_(self) -> str:
        import pandas as pd

        tables = {"To compute": pd.DataFrame(plan_rows(self.steps), columns=list(HEADER))}
        ask = ["farfield.run(study)" if self.steps else "farfield.open_store(study)"]
        return html_view(repr(self), self.notes, tables, ask)


def plan(study: StudyLike, *, models: Sequence[str] = (), reread: bool = False) -> StudyPlan:
    """Say what `farfield.run` would compute, and why. It computes nothing.

    Parameters
    ----------
    study, models, reread
        As in `farfield.run`.

    Examples
    --------
    >>> [(line.step, line.why) for line in farfield.plan("study.yaml").steps]  # doctest: +SKIP
    [('index', '2 files added in train'), ('embed', '2 files added in train'), ...]
    """
    models = [models] if isinstance(models, str) else models
    with tempfile.TemporaryDirectory(prefix="farfield-") as spool:
        inputs, _ = scan_own_inputs(load_study(study, Path(spool)), reread=reread)
    inputs = assume_last_networks(inputs)
    planned = plan_study(inputs, models)
    unchecked = [
        f"{name}: its steps are certain only after the check that a run makes of its factory. This plan "
        "assumes that the network has not changed."
        for name in factory_models(inputs, models)
        if name not in planned.graph.waiting
    ]
    errors = [f"The model {name}: {error}" for name, error in inputs.faults.items()]
    return StudyPlan(
        inputs.study.name,
        explain_plan(inputs, planned),
        [*errors, *by_urgency([*inputs.notes, *planned.graph.notes, *unchecked])],
        errors,
        inputs.readings,
        {name: text for name, text in planned.graph.descriptions.items() if not models or name in models},
    )


def plan_rows(steps: Sequence[Planned]) -> list[tuple[str, str, str, str]]:
    """Lay out the plan as a table under `HEADER`, merging the data sets that share a step and its cause."""
    merged: dict[tuple[str, str, str], list[str]] = {}
    for line in steps:
        parts = (
            pluralise(len(line.parts), "beta")
            if line.per_beta and len(line.parts) > 4
            else abbreviate(line.parts)
        )
        step = f"{line.step} ({parts})" if parts else line.step
        merged.setdefault((line.model or "", step, line.why), []).extend(filter(None, [line.dataset]))
    return [(model, step, abbreviate(sets, 3), why) for (model, step, why), sets in merged.items()]


def explain_plan(inputs: StudyInputs, plan: Plan) -> list[Planned]:
    """Group the jobs to do by step, model, data set and root cause."""
    causes = _Causes(inputs, plan, latest_catalog(inputs.store, inputs.study.name))
    grouped: dict[tuple[str, str | None, str | None, str], list[AnyJob]] = {}
    for job in plan.todo:
        grouped.setdefault((*job.slot[:3], causes.of(job)), []).append(job)
    lines = [
        Planned(step, model, dataset, tuple(job.part for job in jobs if job.part), why, jobs[0].step.per_beta)
        for (step, model, dataset, why), jobs in grouped.items()
    ]
    todo = {job.key: job for job in plan.todo}
    for model, refs in plan.graph.waiting.items():
        if awaited := [todo[ref.key] for ref in refs if ref.key in todo]:
            steps = " and ".join(dict.fromkeys(job.step.name for job in awaited))
            why = f"after {steps} ({causes.of(awaited[0])})"
            if all(isinstance(job.step, Resolve) and job.step.released for job in awaited):
                lines.append(Planned("later steps, if any", model, None, (), f"after {steps}"))
            elif isinstance(awaited[0].step, NearestClasses):
                lines.append(Planned("all later steps", model, None, (), why))
            else:
                lines.append(Planned("embed and all later steps", model, None, (), why))
    return lines


class _Causes:
    """Finds why each job is missing. A job whose input is missing inherits that input's cause."""

    def __init__(self, inputs: StudyInputs, plan: Plan, earlier: Catalog | None) -> None:
        self._inputs = inputs
        self._summary = StudySummary.from_json(earlier.outline) if earlier else None
        self._has_new_reviews = bool(self._summary and self._summary.reviews != inputs.reviews_digest)
        self._entries = {entry.slot: entry for entry in earlier.entries} if earlier else {}
        self._todo = {job.key: job for job in plan.todo}
        self._causes: dict[str, str] = {}
        self._differences: dict[str, str] = {}

    def of(self, job: AnyJob) -> str:
        if job.key not in self._causes:
            self._causes[job.key] = self._find(job)
        return self._causes[job.key]

    def _find(self, job: AnyJob) -> str:
        earlier, entry, step = self._summary, self._entries.get(job.slot), job.step
        if earlier is None:
            return "new model" if job.model else "new study"
        if job.model and job.model not in earlier.models:
            return "new model"
        if job.dataset and job.dataset not in earlier.datasets:
            new = {**self._inputs.embeddings.get(job.model or "", {}), **self._inputs.images}.get(job.dataset)
            if new is None or (job.dataset == REVIEWED and self._inputs.study.reviews):
                return _REVIEWS_CHANGED
            return f"new {'OOD' if new.info.role == 'ood' else 'data'} set {job.dataset}"
        if entry and entry.key == job.key:
            return _STATES[entry.state]
        if isinstance(step, SumMoments | Fit) and step.beta not in earlier.betas:
            return "new beta"
        if entry and (changed := self._changed(job, entry)):
            return changed
        if inherited := [self.of(self._todo[key]) for key in step.inputs if key in self._todo]:
            return inherited[0]
        if entry:
            return (
                "the study's models, sets or betas changed" if step.crosses_models else "its inputs changed"
            )
        return _REVIEWS_CHANGED if isinstance(step, Index) and job.model else step.cause_when_new

    def _changed(self, job: AnyJob, entry: Entry) -> str | None:
        """Name the setting or version that differs from the last run's job in the same slot, if any does."""
        try:
            old: Recipe = self._inputs.store.open(entry.key or "").manifest.recipe
        except FarfieldError:
            return None
        if cause := job.step.cause_when_changed(old):
            return _REVIEWS_CHANGED if self._has_new_reviews and isinstance(job.step, Import) else cause
        if old.version != job.step.recipe.version:
            return "this release computes the step differently"
        names = [
            name
            for name in {**old.settings, **job.step.recipe.settings}
            if canonical_json(old.settings.get(name)) != canonical_json(job.step.recipe.settings.get(name))
        ]
        if not names:
            return None
        if self._has_new_reviews and _OF_SETS.issuperset(names):
            return _REVIEWS_CHANGED
        if {"images", "labels", "paths", "skipped"} & set(names) and job.model not in self._inputs.embeddings:
            return self._difference(job.dataset or TRAIN) + self._new_reading(job, None)
        if names[0] in ("file", "labels"):
            return f"the {names[0]} of {job.dataset or 'train'} changed" + self._new_reading(job, job.model)
        return _CHANGES.get(names[0], f"{abbreviate(names)} changed")

    def _new_reading(self, job: AnyJob, model: str | None) -> str:
        """Describe a set's format and the source of its labels, if they changed since the last run."""
        wanted = (job.dataset or TRAIN, model)
        old, new = (
            next((reading for reading in readings if (reading.dataset, reading.model) == wanted), None)
            for readings in (self._summary.readings if self._summary else (), self._inputs.readings)
        )
        if new is None or (old and (old.format, old.labels_from) == (new.format, new.labels_from)):
            return ""
        labels = f"labels from {new.labels_from}" if new.labels_from else "no labels"
        return f", which is now read as {new.format} with {labels}"

    def _difference(self, dataset: str) -> str:
        """Describe how an image set differs from the last run's."""
        if dataset not in self._differences:
            try:
                key = self._entries[Index.name, None, dataset, None].key or ""
                before = Ref(key, RowIndex).load(self._inputs.store).by_path()
                after = _contents(self._inputs.images[dataset].listing)
                self._differences[dataset] = f"{describe_difference(before, after)} in {dataset}"
            except (FarfieldError, KeyError):
                self._differences[dataset] = f"{dataset} changed"
        return self._differences[dataset]


def _contents(listing: Listing) -> Contents:
    rows = zip(listing.paths, listing.digests, listing.labels, strict=True)
    return {path: (digest.tobytes(), label or "") for path, digest, label in rows}
