"""The catalog of a run: the whole study as it was read, with the state of every entry."""

import dataclasses
import platform
from collections.abc import Mapping

from farfield._utils.hashing import canonical_json, digest_json
from farfield._utils.names import INNER_LAYER, TRAIN
from farfield.flows.plan import Plan, make_plan
from farfield.steps.embedding import Embed
from farfield.steps.networks import Resolve
from farfield.steps.precomputed import Import
from farfield.storage import provenance
from farfield.storage.catalog import Catalog, Entry, write_catalog
from farfield.storage.leases import Lease, job_lease
from farfield.storage.ordering import date_run
from farfield.study.inputs import StudyInputs
from farfield.study.ownership import latest_catalog
from farfield.study.schema import describe_arguments
from farfield.study.summary import StudySummary


def last_catalog(inputs: StudyInputs) -> Catalog | None:
    return latest_catalog(inputs.store, inputs.study.name)


def publish(inputs: StudyInputs, plan: Plan, errors: Mapping[str, str], lease: Lease | None) -> str:
    """Publish the catalog unless readers already get the same one, and return the run's id."""
    store = inputs.store
    summary = dataclasses.replace(summarise(inputs), notes=[*inputs.notes, *plan.graph.notes]).to_json()
    earlier = last_catalog(inputs)
    entries = _entries(inputs, plan, errors, earlier)
    if (
        earlier
        and not earlier.run.thinned
        and list(earlier.entries) == entries
        and canonical_json(earlier.outline) == canonical_json(summary)
    ):
        return earlier.run.id
    if lease is None:
        with job_lease(store) as lease:
            return publish(inputs, make_plan(inputs), errors, lease)  # gc may have run in between
    lease.check()
    run = date_run(store, inputs.study.name, inputs.read_at, version_of(inputs))
    made = {"versions": provenance.versions(), "platform": f"{platform.system()} {platform.machine()}"}
    write_catalog(store, Catalog(run, summary, entries, made, earlier.sizes if earlier else {}))
    return run.id


def fault_entries(inputs: StudyInputs) -> list[Entry]:
    """A failed first step for each model that could not start."""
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
        errors = {entry.key: entry.error for entry in earlier.entries if entry.key and entry.error} | dict(
            errors
        )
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
        detectors={rival.name: rival.detector for rival in study.rivals} | study.fused,
        notes=list(inputs.notes),
        readings=tuple(inputs.readings),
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
    summary = summarise(inputs).to_json()
    return digest_json(
        [summary, images, files, networks, features, inputs.head_classes, inputs.plugins, rest]
    )[:12]
