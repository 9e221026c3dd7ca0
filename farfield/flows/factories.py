"""Keying factories by what they compute: a run checks that, and `plan` assumes what the last run found."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

from farfield._utils.hashing import digest_json
from farfield.errors import NotComputedError
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import FactorySource
from farfield.flows.run import Run
from farfield.steps.core.workers import InProcess, Workers
from farfield.steps.embedding.recognition import BROKEN, recognise_factory
from farfield.steps.networks import OUTPUTS, Resolve
from farfield.study.inputs import StudyInputs
from farfield.study.ownership import latest_catalog


def factory_models(inputs: StudyInputs, models: Collection[str] = ()) -> list[str]:
    """List the factories that can run, among `models` if there are any."""
    return [
        name
        for name, (source, _) in inputs.networks.items()
        if isinstance(source, FactorySource) and name not in inputs.faults and (name in models or not models)
    ]


def assume_last_networks(inputs: StudyInputs) -> StudyInputs:
    """Key each factory as the last run did, unless its settings have changed since. No network is loaded."""
    names, networks = factory_models(inputs), dict(inputs.networks)
    catalog = latest_catalog(inputs.store, inputs.study.name) if names else None
    for entry in Resolve.entries(catalog) if catalog else ():
        if entry.model in names and entry.key and not entry.part:
            source, settings = networks[entry.model]
            if entry.state == "failed":
                networks[entry.model] = source, {**settings, OUTPUTS: BROKEN}
            with contextlib.suppress(NotComputedError):
                last = inputs.store.open(entry.key).manifest.recipe.settings
                if OUTPUTS in last and digest_json(
                    {name: last.get(name) for name in settings}
                ) == digest_json(settings):
                    networks[entry.model] = source, {**settings, OUTPUTS: last[OUTPUTS]}
    return dataclasses.replace(inputs, networks=networks)


def check_factories(inputs: StudyInputs, models: Collection[str], run: Run) -> StudyInputs:
    """Load and probe the factories among `models`, and key each by the network that it gives now."""
    names, networks = factory_models(inputs, models), dict(assume_last_networks(inputs).networks)
    features: dict[str, list[Feature]] = {}  # by the settings, since models with equal ones share a network
    sharing: dict[str, list[str]] = {}
    for model in inputs.study.models:
        if model.name in names:
            key = digest_json(inputs.networks[model.name][1])
            features.setdefault(key, []).extend(
                [model.feature, model.inner_feature] if model.fuse else [model.feature]
            )
            sharing.setdefault(key, []).append(model.name)
    listings = [images.listing for images in inputs.images.values()]
    with probing_workers(run) if names else contextlib.nullcontext(InProcess()) as workers:
        for key, together in sharing.items():
            source, settings = inputs.networks[together[0]]
            found = workers.call(
                recognise_factory, inputs.store, source, settings, features[key], listings, gpu=True
            )
            networks |= dict.fromkeys(together, (source, found))
    return dataclasses.replace(inputs, networks=networks)


@contextlib.contextmanager
def probing_workers(run: Run) -> Iterator[Workers]:
    """Yield this process, or a scheduler's workers, which alone may have what a factory imports."""
    if not run.compute.scheduler:
        yield InProcess()
        return
    from farfield.flows.dask.cluster import open_context

    with open_context(run) as (ctx, _):
        yield ctx.workers
