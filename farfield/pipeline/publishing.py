"""The catalog of a run: the whole study as it was read, with the state of every entry."""

import platform
from collections.abc import Mapping
from typing import Any

from farfield._utils.hashing import canonical_json, digest_json
from farfield._utils.names import TRAIN
from farfield.errors import DamagedArtifactError
from farfield.pipeline.planning import Plan, make_plan
from farfield.pipeline.survey import Survey
from farfield.storage import provenance
from farfield.storage.catalog import Catalog, Entry, PublishedRun, find_catalog, write_catalog
from farfield.storage.leases import Lease, job_lease


def last_catalog(survey: Survey) -> Catalog | None:
    try:
        return find_catalog(survey.store, survey.study.name)
    except DamagedArtifactError:
        return None  # the next one takes its place


def publish(survey: Survey, plan: Plan, errors: Mapping[str, str], lease: Lease | None) -> str:
    """Publish the catalog unless readers already get the same one, and return the run's id."""
    store, outline = survey.store, _outline(survey)
    earlier = last_catalog(survey)
    entries = _entries(survey, plan, errors, earlier)
    if (
        earlier
        and list(earlier.entries) == entries
        and canonical_json(earlier.outline) == canonical_json(outline)
    ):
        return earlier.run.id
    if lease is None:
        store.initialise()
        with job_lease(store) as own:
            return publish(survey, make_plan(survey), errors, own)  # gc may have run in between
    lease.check()
    run = PublishedRun(survey.study.name, survey.read_at, _version(survey, outline), provenance.now())
    made = {"versions": provenance.versions(), "platform": f"{platform.system()} {platform.machine()}"}
    write_catalog(store, Catalog(run, outline, entries, made))
    return run.id


def _entries(survey: Survey, plan: Plan, errors: Mapping[str, str], earlier: Catalog | None) -> list[Entry]:
    # A failure stands until it is tried again, also when this run was for other models.
    errors = (
        {entry.key: entry.error for entry in earlier.entries if entry.key and entry.error} | dict(errors)
        if earlier
        else errors
    )
    entries = [
        Entry(*job.slot, job.key, "done")
        if job.key in plan.graph.done
        else Entry(*job.slot, job.key, "failed" if job.key in errors else "pending", errors.get(job.key))
        for job in plan.graph.jobs
    ]
    entries += [Entry("embed", model, None, None, None, "pending") for model in plan.graph.waiting]
    for model, fault in survey.faults.items():
        entries.append(
            Entry(
                "resolve" if model in survey.networks else "import", model, None, None, None, "failed", fault
            )
        )
    return entries


def _outline(survey: Survey) -> dict[str, Any]:
    study, datasets = survey.study, dict[str, dict[str, Any]]()
    for name, images in survey.images.items():
        datasets[name] = {"role": images.role, "exif_rotation": images.listing.exif_rotation, **images.about}
    for sets in survey.embeddings.values():
        for name, found in sets.items():
            declared = {"group": study.ood[name].group} if name in study.ood and study.ood[name].group else {}
            known = datasets.setdefault(name, {"role": found.role, **found.about, **declared})
            known |= {key: value for key, value in found.about.items() if known.get(key) is None}
    return {
        "models": [model.name for model in study.models],
        "training": {
            model.name: model.training.settings(len(survey.images[TRAIN].listing))
            for model in study.models
            if model.training
        },
        "datasets": datasets,
        "detectors": {rival.name: rival.detector for rival in study.rivals},
        "notes": list(survey.notes),
        **study.model_dump(mode="json", include={"betas", "metric", "shrinkage", "cut", "whiten_first"}),
    }


def _version(survey: Survey, outline: Mapping[str, Any]) -> str:
    """A digest of the study and its inputs as they were read. It does not depend on what has been
    computed."""
    images = {
        name: [
            s.listing.content,
            s.listing.classes.digest,
            s.listing.naming,
            s.skips_undecodable,
        ]
        for name, s in survey.images.items()
    }
    files = {
        model: {name: [s.file.content, s.file.labels.digest] for name, s in sets.items()}
        for model, sets in survey.embeddings.items()
    }
    networks = {model: identity for model, (_, identity) in survey.networks.items()}
    features = {model.name: model.feature.settings() for model in survey.study.models}
    rest = survey.study.model_dump(
        mode="json", include={"detectors", "linear_probe", "sensitivity", "label_space"}
    )
    return digest_json(
        [outline, images, files, networks, features, survey.head_classes, survey.plugins, rest]
    )[:12]
