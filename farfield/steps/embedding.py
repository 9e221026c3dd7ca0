"""Embedding images, block by block. A row that the same extractor has made before is copied."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Self

import numpy as np

from farfield._utils.hashing import Json, JsonObject, digest_json
from farfield._utils.names import INNER_LAYER, TRAIN
from farfield.errors import JobsFailedError
from farfield.features.data.fingerprints import find_rows
from farfield.features.data.listing import Listing
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TrainedSource
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.datasets import IndexedSets, sample_files
from farfield.steps.embedding_blocks import RowSources
from farfield.steps.embedding_groups import NetworkWork, fill
from farfield.steps.loaded_networks import NetworkSpec
from farfield.steps.networks import Backbone, Resolve, ResolvedNetwork, add_resolve
from farfield.steps.rows import DIGESTS, ROWS, EmbeddedSet, Embedding, LogitSource, ModelGraph
from farfield.steps.training import add_training
from farfield.storage.records import Recipe
from farfield.study import Model
from farfield.study.inputs import StudyInputs


class Embed(Step[Embedding], name="embed"):
    """Embed a set's images. An extractor is a network with its feature, precision and decoding."""

    exclusive = "network"

    extractor: str
    images: str
    network: str = unkeyed()
    """The digest of what `resolved` recorded of the network."""
    resolved: Ref[ResolvedNetwork] = unkeyed()
    backbone: Backbone = unkeyed()
    feature: Feature = unkeyed()
    listing: Listing = unkeyed()
    correction: str | None = unkeyed()
    """Why the rows that release 0.1.0 stored for this model were wrong."""

    def cause_when_changed(self, old: Recipe) -> str | None:
        return self.correction if old.settings["extractor"] != self.extractor else None

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return dataset  # all networks share the decoding, and the features of one share its forward pass

    def files(self) -> list[str]:
        return [*self.backbone.source.files(), *sample_files(self.listing)]

    def imports(self) -> list[str]:
        return [self.backbone.source.loader]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Embed one data set for all its networks. One that fails leaves the others going."""
        sources = {job.key: _find_cached_rows(job.step, ctx) for job in jobs}
        # An embedding that is resumed keeps its first size of block, and only equal blocks go together.
        passes: dict[int, dict[str, list[Job[Self]]]] = {}
        for job in jobs:
            by_network = passes.setdefault(sources[job.key].target.layout.chunk_rows, {})
            by_network.setdefault(job.step.network, []).append(job)
        errors: dict[str, str] = {}
        for by_network in passes.values():
            works = {name: _network_work(same, sources) for name, same in by_network.items()}
            fill(list(works.values()), jobs[0].step.listing, jobs[0].dataset, ctx)
            for name, work in works.items():
                for job in by_network[name]:
                    target = sources[job.key].target
                    if work.failure and target.missing():
                        errors[job.key] = work.failure.message
                        continue
                    rows, width = target.layout.shape
                    output = Embedding(rows=rows, width=width, devices=sorted(work.devices))
                    target.finish(job.step.recipe, output.record())
        if errors:
            raise JobsFailedError(errors)


def _network_work(jobs: Sequence[Job[Embed]], sources: Mapping[str, RowSources]) -> NetworkWork:
    first, distinct = jobs[0].step, list({job.key: sources[job.key] for job in jobs}.values())
    spec = NetworkSpec(
        first.network, first.backbone, first.resolved, tuple(item.feature for item in distinct)
    )
    return NetworkWork(spec, list(dict.fromkeys(job.model or "" for job in jobs)), distinct)


def chunk_rows(count: int) -> int:
    """Rows in a block: few, to keep workers busy and lose little to a crash, yet enough to scan fast."""
    return min(count, int(np.clip(1 << (count // 64).bit_length(), 64, 2048)))


def _find_cached_rows(step: Embed, ctx: RunContext) -> RowSources:
    """Begin or resume the embedding, and look each image up among the extractor's other embeddings."""
    from farfield.storage.blocks import Blocks, register, registered
    from farfield.storage.zarrs import Layout

    listing, key = step.listing, step.recipe.key
    shape = len(listing), ctx.load(step.resolved).width
    layout = Layout(("sample", "feature"), shape, "float32", chunk_rows(len(listing)))
    target = Blocks.begin(ctx.store, key, {ROWS: layout}, {DIGESTS: (("sample", "byte"), listing.digests)})
    register(target, step.extractor)
    origin, rows = np.full(len(listing), -1), np.zeros(len(listing), np.int64)
    cached: list[Blocks] = []
    for other in registered(ctx.store, step.extractor):
        wanted = np.flatnonzero(origin < 0)
        if other.key == key or not len(wanted):
            continue
        block_of_row = np.arange(other.layout.shape[0]) // other.layout.chunk_rows
        filled = np.flatnonzero(~np.isin(block_of_row, other.missing()))
        places = find_rows(listing.digests[wanted], other.array(DIGESTS)[:][filled])
        if (hit := places >= 0).any():
            origin[wanted[hit]] = len(cached)
            rows[wanted[hit]] = filled[places[hit]]
            cached.append(other)
    return RowSources(target, step.feature, cached, origin, rows)


def add_embeddings(
    graph: Graph, inputs: StudyInputs, model: Model, indexed: IndexedSets
) -> ModelGraph | None:
    """Add a network's steps up to its embeddings. None while they await `screen`, `train` or `resolve`."""
    if (located := _add_backbone(graph, inputs, model, indexed)) is None:
        return None
    backbone, identity = located
    resolve = add_resolve(graph, model.name, backbone, identity, model.feature)
    if (resolved := graph.finished(resolve)) is None:
        graph.waiting[model.name] = [resolve, *indexed.unscreened]
        return None
    if indexed.unscreened:
        graph.waiting[model.name] = [*indexed.unscreened]
        return None

    network = resolved.digest
    feature = resolved.feature
    sets = {}
    for name, (listing, index) in indexed.sets.items():
        embed = Embed(
            extractor=extractor_digest(network, feature, listing),
            images=listing.content,
            network=network,
            resolved=resolve,
            backbone=backbone,
            feature=feature,
            correction=resolved.correction,
            listing=listing,
        )
        sets[name] = EmbeddedSet(
            inputs.images[name].info, graph.add(embed, model.name, name), index, listing.classes
        )
    logits = (
        LogitSource(resolved.logits, resolved.head_classes, resolve, network) if resolved.logits else None
    )
    return ModelGraph(graph, inputs, model.name, sets, logits, resolved)


def add_inner_embeddings(model: ModelGraph, feature: Feature) -> dict[str, Ref[Embedding]] | None:
    """Add an inner layer's rows of train and of the scored sets. None while they await its `resolve`.

    They come from the forward pass that makes the model's embeddings.
    """
    graph = model.graph
    main = next(job.step for job in graph.jobs_of(Resolve) if job.model == model.name)
    backbone, identity = main.backbone, main.identity
    if model.resolved and (commit := model.resolved.revision):  # the hub may have moved on since
        source = dataclasses.replace(backbone.source, revision=commit)
        backbone, identity = Backbone(source), {**identity, "revision": commit}
    resolve = add_resolve(graph, model.name, backbone, identity, feature, INNER_LAYER)
    if (resolved := graph.finished(resolve)) is None:
        graph.waiting[model.name] = [resolve]
        return None
    wanted = {TRAIN, *model.scored_sets}
    inner = {}
    for job in list(graph.jobs_of(Embed)):
        if job.model == model.name and job.dataset and job.dataset in wanted:
            embed = dataclasses.replace(
                job.step,
                extractor=extractor_digest(job.step.network, resolved.feature, job.step.listing),
                resolved=resolve,
                feature=resolved.feature,
                correction=None,
            )
            inner[job.dataset] = graph.add(embed, model.name, job.dataset, INNER_LAYER)
    return inner


def extractor_digest(network: str, feature: Feature, listing: Listing) -> str:
    decoding: dict[str, Json] = {
        "exif_rotation": listing.decoding.exif_rotation,
        "corruption": listing.corruption,
    }
    if listing.decoding.pixel_range:
        decoding["pixel_range"] = listing.decoding.pixel_range
    return digest_json([network, feature.settings(), decoding])


def _add_backbone(
    graph: Graph, inputs: StudyInputs, model: Model, indexed: IndexedSets
) -> tuple[Backbone, JsonObject] | None:
    """The network and what identifies it. None while it is still to be trained."""
    source, identity = inputs.networks[model.name]
    if not model.training:
        return Backbone(source), identity
    if TRAIN not in indexed.sets:
        graph.waiting[model.name] = [*indexed.unscreened]
        return None
    training = add_training(graph, model, source, indexed.sets[TRAIN][0])
    if (trained := graph.finished(training)) is None:
        graph.waiting[model.name] = [training]
        return None
    identity = {"kind": TrainedSource.kind, "weights": trained.digest, "precision": source.precision}
    if source.decoding != "exact":
        identity["decoding"] = source.decoding
    embedding = TrainedSource(source.name, precision=source.precision, decoding=source.decoding)
    return Backbone(embedding, training), identity
