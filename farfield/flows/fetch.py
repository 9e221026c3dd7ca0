"""Downloading all that a study needs from the network."""

import dataclasses
from collections.abc import Collection, Iterator

from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS
from farfield.errors import InputError, explain, require_known
from farfield.features.data import published
from farfield.features.networks.loading import load_network
from farfield.steps.core.base import Ref
from farfield.steps.networks import Resolve, ResolvedNetwork
from farfield.storage.catalog import find_catalog
from farfield.storage.store import Store
from farfield.study import Study
from farfield.study.ownership import possible_names


def fetch_all(study: Study, models: Collection[str] = ()) -> Iterator[str]:
    """Download the weights and named data sets, and yield a line about each. It reads none of the images."""
    for name in models:
        require_known("model", name, [model.name for model in study.models])
    probes = [dataset for probe in study.probes.values() for dataset in (probe.train, *probe.test.values())]
    for dataset in (
        study.train,
        study.val,
        study.calibration,
        *study.ood.values(),
        *study.shifted.values(),
        *probes,
    ):
        if dataset and dataset.path and dataset.path.startswith(published.PREFIX):
            yield f"{dataset.path}: {published.local_copy(dataset.path, download=True)}"
    pinned, errors = _pinned_revisions(study), []
    for model in study.models:
        if model.embeddings or (models and model.name not in models):
            continue
        source = model.source(study.folder)
        if source.checkpoint or not source.pretrained or source.name in SMALL_IMAGE_NETWORKS:
            continue
        try:
            revision = pinned.get((source.name, source.revision), source.revision)
            network = load_network(dataclasses.replace(source, revision=revision))
            yield f"{model.name}: {source.name}" + (f" at {network.revision}" if network.revision else "")
        except Exception as error:  # the others are still worth having
            errors.append(f"The model {model.name}: {explain(error)}")
    if errors:
        raise InputError("\n".join(errors))


def _pinned_revisions(study: Study) -> dict[tuple[str | None, str | None], str | None]:
    """Find the commits that earlier runs pinned, which may no longer be the hub's latest."""
    store = Store(study.store)
    catalog = find_catalog(store, possible_names(study)[0].name) if store.exists() else None
    entries = Resolve.entries(catalog) if catalog else []
    networks = [
        Ref(entry.key, ResolvedNetwork).load(store)
        for entry in entries
        if entry.key and entry.state == "done"
    ]
    return {(network.name, network.source.revision): network.revision for network in networks}
