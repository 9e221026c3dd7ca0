"""The end of a study's run: publishing its catalog, and thinning the earlier runs."""

import contextlib
import dataclasses
import functools
import logging
import platform
from collections.abc import Mapping
from typing import TYPE_CHECKING

from farfield._utils.hashing import JsonObject, canonical_json, digest_json
from farfield._utils.names import INNER_LAYER, REVIEWED, TRAIN
from farfield._utils.notes import by_urgency
from farfield.errors import FarfieldError, NotComputedError, pluralise
from farfield.flows.run import Plan
from farfield.steps.embedding.planner import Embed
from farfield.steps.networks import Resolve
from farfield.steps.precomputed import Import
from farfield.storage import provenance
from farfield.storage.catalog import Catalog, Entry, date_run, write_catalog
from farfield.storage.leases import StoreBusyError
from farfield.storage.store import Store
from farfield.study import Study
from farfield.study.inputs import StudyInputs
from farfield.study.ownership import Owner, latest_catalog
from farfield.study.schema import describe_arguments
from farfield.study.summary import DatasetInfo, StudySummary

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


def unchanged_run(inputs: StudyInputs, plan: Plan, errors: Mapping[str, str] | None = None) -> str | None:
    """Return the id of the study's current run, if publishing now would only repeat its catalog."""
    earlier = latest_catalog(inputs.store, inputs.study.name)
    if earlier is None or earlier.run.thinned:
        return None
    same_entries = list(earlier.entries) == _entries(inputs, plan, errors or {}, earlier)
    same_outline = canonical_json(earlier.outline) == canonical_json(_outline(inputs, plan))
    return earlier.run.id if same_entries and same_outline else None


def publish_catalog(inputs: StudyInputs, plan: Plan, errors: Mapping[str, str]) -> str:
    """Publish the state of every job, unless that is unchanged, and return the run's id. Hold a lease."""
    if run_id := unchanged_run(inputs, plan, errors):
        return run_id
    store, name = inputs.store, inputs.study.name
    earlier = latest_catalog(store, name)
    entries = _entries(inputs, plan, errors, earlier)
    run = date_run(store, name, inputs.read_at, version_of(inputs))
    made = {"versions": provenance.versions(), "platform": f"{platform.system()} {platform.machine()}"}
    write_catalog(
        store, Catalog(run, _outline(inputs, plan), entries, made, earlier.sizes if earlier else {})
    )
    return run.id


def _outline(inputs: StudyInputs, plan: Plan) -> JsonObject:
    return dataclasses.replace(
        summarise(inputs),
        notes=by_urgency([*inputs.notes, *plan.graph.notes]),
        trimmed=plan.graph.trimmed or None,
        confirmed=plan.graph.confirmed or None,
    ).to_json()


def fault_entries(inputs: StudyInputs) -> list[Entry]:
    """Make a failed first entry for each model that could not start."""
    return [
        Entry(
            (Resolve if model in inputs.networks else Import).name, model, None, None, None, "failed", fault
        )
        for model, fault in inputs.faults.items()
    ]


def _entries(
    inputs: StudyInputs, plan: Plan, errors: Mapping[str, str], earlier: Catalog | None
) -> list[Entry]:
    if earlier:  # a failure stands until it is tried again, also when this run was for other models
        standing = {entry.key: entry.error for entry in earlier.entries if entry.key and entry.error}
        errors = {**standing, **errors}
    entries = [
        Entry(*job.slot, job.key, "done")
        if job.key in plan.graph.done
        else Entry(*job.slot, job.key, "failed" if job.key in errors else "pending", errors.get(job.key))
        for job in plan.graph.jobs
    ]
    entries += [Entry(Embed.name, model, None, None, None, "pending") for model in plan.graph.waiting]
    return entries + fault_entries(inputs)


def summarise(inputs: StudyInputs) -> StudySummary:
    study = inputs.study
    datasets = {name: image_set.info for name, image_set in inputs.images.items()}
    if inputs.reviewed.outcome.outliers:
        datasets[REVIEWED] = DatasetInfo("learn")
    for sets in inputs.embeddings.values():
        for name, given in sets.items():
            known = datasets.get(name, given.info)
            group = (study.ood[name].group if name in study.ood else None) or known.group or given.info.group
            datasets[name] = dataclasses.replace(known, group=group)
    return StudySummary(
        models=[model.name for model in study.models],
        training={
            model.name: model.training.settings(len(inputs.images[TRAIN].listing))
            for model in study.models
            if model.training
        },
        datasets=datasets,
        detectors={rival.name: rival.detector for rival in study.rivals} | study.fused | study.few_shot,
        notes=list(inputs.notes),
        readings=tuple(inputs.readings),
        reviews=inputs.reviews_digest,
        betas=study.betas,
        metric=study.metric,
        shrinkage=study.shrinkage,
        cut=study.cut,
        whiten_first=study.whiten_first,
        definition=study.definition,
        grids={
            entry.name: [
                describe_arguments({key: point.arguments[key] for key in entry.grid}) for point in points
            ]
            for entry in study.detectors
            if (points := entry.candidates())
        }
        or None,
    )


def version_of(inputs: StudyInputs) -> str:
    """Return a digest of the study and its inputs as they were read. What was computed stays out of it."""
    images = {
        name: [item.listing.content, item.listing.classes.digest, item.listing.naming, item.skips_undecodable]
        for name, item in inputs.images.items()
    }
    files = {
        model: {name: [item.file.content, item.file.labels.digest] for name, item in sets.items()}
        for model, sets in inputs.embeddings.items()
    }
    networks = {model: identity for model, (_, identity) in inputs.networks.items()}
    features = {model.name: model.feature.settings() for model in inputs.study.models}
    features |= {
        f"{model.name} {INNER_LAYER}": model.inner_feature.settings()
        for model in inputs.study.models
        if model.fuse
    }
    rest = inputs.study.model_dump(
        mode="json", include={"detectors", "linear_probe", "sensitivity", "label_space"}
    )
    if samples := inputs.reviewed.found.samples:
        rest["reviewed"] = [sample.hash for sample in samples]
    summary = summarise(inputs).to_json()
    return digest_json(
        [summary, images, files, networks, features, inputs.head_classes, inputs.plugins, rest]
    )[:12]


def thin_earlier_runs(study: Study, owner: Owner | None = None) -> None:
    """Apply `keep_runs`, or that of the file which owns the name if it keeps more.

    If the store is busy or damaged, that is left to the next run.
    """
    owning = owner.study if owner else study
    if study.keep_runs is None or owning is None or owning.keep_runs is None:
        return
    from farfield.steps.metrics import kept_files
    from farfield.storage.upkeep.thinning import Kept, thin

    store = Store(study.store)
    kept = Kept(kept_files, functools.partial(_tables, store))
    try:
        if thinned := thin(store, study.name, max(study.keep_runs, owning.keep_runs), kept):
            log.info("Thinned %s, as `keep_runs` asks.", pluralise(len(thinned), "earlier run"))
    except StoreBusyError:
        log.info("The store is in use by another job, so a later run will thin the earlier ones.")
    except FarfieldError as error:
        log.warning("Thinning the earlier runs is left to a later run. %s", error)


def _tables(store: Store, catalog: Catalog) -> dict[str, "pd.DataFrame"]:
    """Compute the leaderboard to keep, since its intervals need the replicates that thinning removes."""
    from farfield.query.results import Results
    from farfield.query.view import View

    with contextlib.suppress(NotComputedError):  # a repair has set part of the run aside
        return {"leaderboard": Results(View(store, catalog)).leaderboard()}
    return {}
