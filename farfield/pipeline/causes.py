"""Why each missing job is missing: the root cause, found by comparing with the study's last catalog."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farfield._utils.hashing import canonical_json
from farfield.errors import FarfieldError, abbreviate, pluralise
from farfield.features.datasets.listing import Listing
from farfield.pipeline.jobs import Job, Slot
from farfield.pipeline.planning import CROSS_MODEL, Plan
from farfield.pipeline.publishing import last_catalog
from farfield.pipeline.survey import Survey
from farfield.storage.catalog import Catalog, Entry
from farfield.storage.records import Recipe

_CHANGES = {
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


def explain_plan(survey: Survey, plan: Plan) -> list[Planned]:
    earlier = last_catalog(survey)
    causes = _Causes(survey, plan, earlier)
    grouped: dict[tuple[str, str | None, str | None, str], list[str]] = {}
    for job in plan.todo:
        grouped.setdefault((*job.slot[:3], causes.of(job)), []).extend(filter(None, [job.part]))
    lines = [
        Planned(step, model, dataset, tuple(parts), why)
        for (step, model, dataset, why), parts in grouped.items()
    ]
    todo = {job.key for job in plan.todo}
    for model, gates in plan.graph.waiting.items():
        if gates := [gate for gate in gates if gate.key in todo]:
            steps = " and ".join(dict.fromkeys(gate.step for gate in gates))
            lines.append(
                Planned(
                    "embed and all later steps", model, None, (), f"after {steps} ({causes.of(gates[0])})"
                )
            )
    return lines


class _Causes:
    def __init__(self, survey: Survey, plan: Plan, earlier: Catalog | None) -> None:
        self._survey, self._earlier = survey, earlier
        self._entries: Mapping[Slot, Entry] = (
            {entry.slot: entry for entry in earlier.entries} if earlier else {}
        )
        self._todo = {job.key: job for job in plan.todo}
        self._found: dict[str, str] = {}
        self._differences: dict[str, str] = {}

    def of(self, job: Job) -> str:
        if job.key not in self._found:
            self._found[job.key] = self._find(job)
        return self._found[job.key]

    def _find(self, job: Job) -> str:
        if self._earlier is None:
            return "new model" if job.model else "new study"
        outline, entry = self._earlier.outline, self._entries.get(job.slot)
        if job.model and job.model not in outline["models"]:
            return "new model"
        if job.dataset and job.dataset not in outline["datasets"]:
            found = (
                self._survey.images.get(job.dataset) or self._survey.embeddings[job.model or ""][job.dataset]
            )
            return f"new {'OOD' if found.role == 'ood' else 'data'} set {job.dataset}"
        if entry and entry.key == job.key:
            return {
                "done": "missing from the store",
                "failed": "failed last time",
                "pending": "not finished last time",
            }[entry.state]
        if "beta" in job.settings and job.settings["beta"] not in outline["betas"]:
            return "new beta"
        if entry and (changed := self._changed(job, entry)):
            return changed
        if inherited := [self.of(self._todo[key]) for key in job.inputs.values() if key in self._todo]:
            return inherited[0]
        if entry:
            return (
                "the study's models, sets or betas changed"
                if job.step in CROSS_MODEL
                else "its inputs changed"
            )
        return "new detector" if job.step.startswith("rival") else "not computed yet"

    def _changed(self, job: Job, entry: Entry) -> str | None:
        try:
            old: Recipe = self._survey.store.open(entry.key or "").manifest.recipe
        except FarfieldError:
            return None
        if old.version != job.recipe.version:
            return "this release computes the step differently"
        names = [
            name
            for name in {**old.settings, **job.settings}
            if canonical_json(old.settings.get(name)) != canonical_json(job.settings.get(name))
        ]
        if not names:
            return None
        if {"images", "labels", "paths", "skipped"} & set(names) and job.model not in self._survey.embeddings:
            return self._difference(job.dataset or "train")
        if names[0] in ("file", "labels"):
            return f"the {names[0]} of {job.dataset or 'train'} changed"
        return _CHANGES.get(names[0], f"{abbreviate(names)} changed")

    def _difference(self, dataset: str) -> str:
        if dataset not in self._differences:
            try:
                old = self._survey.store.open(self._entries["index", None, dataset, None].key or "")
                self._differences[dataset] = _compare(
                    old.table("samples"), self._survey.images[dataset].listing, dataset
                )
            except (FarfieldError, KeyError):
                self._differences[dataset] = f"{dataset} changed"
        return self._differences[dataset]


def _compare(old: Any, new: Listing, dataset: str) -> str:
    before = dict(zip(old["path"], zip(old["digest"], old["label"].fillna(""), strict=True), strict=True))
    after = {
        path: (digest.tobytes(), label or "")
        for path, digest, label in zip(new.paths, new.digests, new.labels, strict=True)
    }
    both = before.keys() & after.keys()
    gone, come = (Counter(side[path][0] for path in side.keys() - both) for side in (before, after))
    counts = {
        "changed": sum(before[path][0] != after[path][0] for path in both),
        "added": (come - gone).total(),
        "removed": (gone - come).total(),
        "moved": (come & gone).total(),
        "relabelled": sum(before[path][1] != after[path][1] for path in both),
    }
    parts = [f"{pluralise(count, 'file')} {verb}" for verb, count in counts.items() if count]
    return f"{', '.join(parts) or 'files reordered'} in {dataset}"
