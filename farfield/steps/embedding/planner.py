"""The step `embed`: finding cached rows, and handing the other images to workers, block by block.

A row that the same extractor has made before is copied. Networks run in groups that fit in memory, and a
group decodes each image once.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import JsonObject
from farfield._utils.names import INNER_LAYER, TRAIN
from farfield._utils.progress import tracking
from farfield.errors import RUN_WIDE_ERRORS, FarfieldError, InputError, JobsFailedError, explain
from farfield.features.backbone import Backbone, ReadWeights
from farfield.features.data.fingerprints import find_rows
from farfield.features.data.listing import Listing
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import Source, TrainedSource
from farfield.steps.core.base import Job, Ref, RunContext, Step, label, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import InProcess
from farfield.steps.datasets import IndexedSets, sample_files
from farfield.steps.embedding.worker import (
    BlockReport,
    BlockTask,
    Failure,
    RowSources,
    copy_blocks,
    embed_blocks,
    embed_task,
    first_group,
    stop_loader,
)
from farfield.steps.networks import Resolve, ResolvedNetwork, StoredWeights, add_resolve
from farfield.steps.rows import DIGESTS, ROWS, Embedding, ModelGraph
from farfield.steps.training import add_training
from farfield.storage.factories import mark_checked
from farfield.storage.records import Recipe
from farfield.storage.store import Store, registered_keys
from farfield.study import Model

if TYPE_CHECKING:
    from farfield.storage.blocks import Blocks

log = logging.getLogger(__name__)

_COPY_BYTES = 128 << 20
_MIN_IMAGES_TO_FREEZE = 200  # images for each worker
_MAX_GPU_TASK_IMAGES = 16_384  # progress and Ctrl-C take effect only between tasks


class Embed(Step[Embedding], name="embed"):
    """Embed a set's images. An extractor is a network with its feature, precision and decoding."""

    exclusive = "network"

    extractor: str
    images: str
    backbone: Backbone = unkeyed()
    """It has one feature, of this `width`."""
    width: int = unkeyed()
    listing: Listing = unkeyed()
    correction: str | None = unkeyed()
    """Why the rows that release 0.1.0 stored for this model were wrong."""
    after: Mapping[int, Ref[Embedding]] = unkeyed()
    """The embeddings that cache the rows of those of its images which have no file."""

    holders: Sequence[str] | None = field(default=None, metadata={"keyed": False})
    """The keys of the only embeddings to copy rows from, if the caller has searched the store already."""

    @classmethod
    def of(cls, backbone: Backbone, width: int, listing: Listing, correction: str | None = None) -> Self:
        """Make the step that embeds a listing with a backbone's first feature."""
        assert backbone.decoding == listing.decoding
        return cls(
            extractor=backbone.extractor_digest(listing.corruption),
            images=listing.content,
            backbone=backbone,
            width=width,
            listing=listing,
            correction=correction,
            after={},
        )

    def of_feature(self, resolved: ResolvedNetwork) -> Self:
        """Make the step that takes another feature of the same network from the same images."""
        other = self.of(self.backbone.replace(features=(resolved.feature,)), resolved.width, self.listing)
        return dataclasses.replace(other, after=self.after)

    def cause_when_changed(self, old: Recipe) -> str | None:
        return self.correction if old.settings["extractor"] != self.extractor else None

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        # All networks share the decoding, and the features of one share its forward pass.
        return dataset, self.images

    def files(self) -> list[str]:
        return [*self.backbone.source.files(), *sample_files(self.listing)]

    def imports(self) -> list[str]:
        return [self.backbone.source.loader]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Embed one data set with all its networks. A network that fails does not stop the others."""
        sources = {job.key: _find_cached_rows(job.step, ctx) for job in jobs}
        # A resumed embedding keeps its original block size, and one pass needs equal blocks.
        passes: dict[int, dict[str, list[Job[Self]]]] = {}
        for job in jobs:
            by_network = passes.setdefault(sources[job.key].target.layout.chunk_rows, {})
            by_network.setdefault(job.step.backbone.digest, []).append(job)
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


def _network_work(jobs: Sequence[Job[Embed]], sources: Mapping[str, RowSources]) -> "NetworkWork":
    """Combine the jobs of one network, whose features all come from one forward pass."""
    steps = {job.key: job.step for job in jobs}
    features = tuple(step.backbone.features[0] for step in steps.values())
    models = list(dict.fromkeys(job.model or "" for job in jobs))
    return NetworkWork(
        jobs[0].step.backbone.replace(features=features), models, [sources[key] for key in steps]
    )


def chunk_rows(count: int) -> int:
    """Choose the rows in a block: few enough to spread over workers, but enough to scan fast."""
    return min(count, int(np.clip(1 << (count // 64).bit_length(), 64, 2048)))


def _find_cached_rows(step: Embed, ctx: RunContext) -> RowSources:
    """Begin or resume the embedding, and look each image up among the extractor's other embeddings."""
    from farfield.storage.blocks import Blocks, registered
    from farfield.storage.store import register
    from farfield.storage.zarrs import Layout

    listing, key = step.listing, step.recipe.key
    shape = len(listing), step.width
    layout = Layout(("sample", "feature"), shape, "float32", chunk_rows(len(listing)))
    target = Blocks.begin(ctx.store, key, {ROWS: layout}, {DIGESTS: (("sample", "byte"), listing.digests)})
    if step.backbone.probes and step.backbone.digest == step.backbone.identity.digest:
        mark_checked(ctx.store, step.backbone.digest, key)
    register(ctx.store, step.extractor, key)
    origin, rows = np.full(len(listing), -1), np.zeros(len(listing), np.int64)
    cached: list[Blocks] = []
    named = (Blocks.find(ctx.store, holder) for holder in step.holders or ())
    for other in registered(ctx.store, step.extractor) if step.holders is None else filter(None, named):
        wanted = np.flatnonzero(origin < 0)
        if other.key == key or not len(wanted):
            continue
        filled = _filled_rows(other)
        places = find_rows(listing.digests[wanted], other.array(DIGESTS)[:][filled])
        if (hit := places >= 0).any():
            origin[wanted[hit]] = len(cached)
            rows[wanted[hit]] = filled[places[hit]]
            cached.append(other)
    return RowSources(target, cached, origin, rows)


def _filled_rows(blocks: "Blocks") -> Array:
    block_of_row = np.arange(blocks.layout.shape[0]) // blocks.layout.chunk_rows
    return np.flatnonzero(~np.isin(block_of_row, blocks.missing()))


def is_cached(store: Store, step: Embed) -> Array:
    """Return a mask (N,) of a step's images, which must be distinct, whose rows the store has."""
    from farfield.storage.blocks import Blocks

    found = np.zeros(len(step.listing), bool)
    keys = registered_keys(store, step.extractor)
    for key in sorted(keys, key=lambda key: key != step.recipe.key):
        if not found.all() and (blocks := Blocks.find(store, key)):
            places = find_rows(blocks.array(DIGESTS)[:][_filled_rows(blocks)], step.listing.digests)
            found[places[places >= 0]] = True
    return found


@dataclass(frozen=True)
class ModelNetwork:
    """A model's resolved network, and what to load it from."""

    resolve: Ref[ResolvedNetwork]
    resolved: ResolvedNetwork
    source: Source
    read_weights: ReadWeights | None

    def embed(self, listing: Listing) -> Embed:
        backbone = self.resolved.backbone(self.source, listing.decoding, self.read_weights)
        return Embed.of(backbone, self.resolved.width, listing, self.resolved.correction)


@dataclass(frozen=True)
class ModelEmbeddings:
    """A model's resolved network, and its rows of each data set."""

    resolve: Ref[ResolvedNetwork]
    resolved: ResolvedNetwork
    rows: Mapping[str, Ref[Embedding]]


def add_embeddings(
    graph: Graph, model: Model, source: Source, source_settings: JsonObject, indexed: IndexedSets
) -> ModelEmbeddings | None:
    """Add a network's steps up to its embeddings. Return None while they await screen, train or resolve."""
    if (network := add_network(graph, model, source, source_settings, indexed)) is None:
        return None
    rows = {
        name: graph.add(network.embed(listing), model.name, name)
        for name, (listing, _) in indexed.sets.items()
    }
    return ModelEmbeddings(network.resolve, network.resolved, rows)


def add_network(
    graph: Graph, model: Model, source: Source, source_settings: JsonObject, indexed: IndexedSets
) -> ModelNetwork | None:
    """Add the steps that train and resolve a network. Return None until they, and every screen, have run."""
    read_weights = None
    if model.training:
        if TRAIN not in indexed.sets:
            graph.waiting[model.name] = [*indexed.unscreened]
            return None
        training = add_training(graph, model, source, indexed.sets[TRAIN][0])
        if (trained := graph.finished(training)) is None:
            graph.waiting[model.name] = [training]
            return None
        source = TrainedSource(source.name, precision=source.precision, decoding=source.decoding)
        source_settings, read_weights = (
            _trained_settings(source, trained.digest),
            StoredWeights(graph.store, training),
        )
    resolve = add_resolve(graph, model.name, source, source_settings, read_weights, model.feature)
    if (resolved := graph.finished(resolve)) is None:
        graph.waiting[model.name] = [resolve, *indexed.unscreened]
        return None
    if indexed.unscreened:
        graph.waiting[model.name] = [*indexed.unscreened]
        return None
    return ModelNetwork(resolve, resolved, source, read_weights)


def inner_resolve(
    graph: Graph, model: str, resolved: ResolvedNetwork | None, feature: Feature
) -> Ref[ResolvedNetwork]:
    """Add the step that resolves an inner layer of a model's network."""
    main = next(job.step for job in graph.jobs_of(Resolve) if job.model == model)
    source, settings = main.source, main.source_settings
    if resolved and (commit := resolved.revision):  # the hub may have moved on since
        source, settings = dataclasses.replace(source, revision=commit), {**settings, "revision": commit}
    return add_resolve(graph, model, source, settings, main.read_weights, feature, INNER_LAYER)


def add_inner_embeddings(model: ModelGraph, feature: Feature) -> dict[str, Ref[Embedding]] | None:
    """Add an inner layer's rows of train and of the scored sets. Return None while they await its resolve.

    They come from the forward pass that makes the model's embeddings.
    """
    graph = model.graph
    resolve = inner_resolve(graph, model.name, model.resolved, feature)
    if (resolved := graph.finished(resolve)) is None:
        graph.waiting[model.name] = [resolve]
        return None
    wanted = {TRAIN, *model.scored_sets}
    inner = {}
    for job in list(graph.jobs_of(Embed)):
        if job.model == model.name and job.dataset and job.dataset in wanted:
            inner[job.dataset] = graph.add(
                job.step.of_feature(resolved), model.name, job.dataset, INNER_LAYER
            )
    return inner


def _trained_settings(source: Source, weights_digest: str) -> JsonObject:
    settings = {"kind": source.kind, "weights": weights_digest, "precision": source.precision}
    return settings if source.decoding == "exact" else {**settings, "decoding": source.decoding}


@dataclass(eq=False)
class NetworkWork:
    """One network's part in embedding a data set, and how it went. `sources` has one for each feature."""

    backbone: Backbone
    models: Sequence[str]
    sources: Sequence[RowSources]
    devices: set[str] = field(default_factory=set)
    failure: Failure | None = None

    def rows_to_embed(self) -> Array:
        """Return a mask of the rows that, for some feature, are neither stored nor cached."""
        masks = []
        for source in self.sources:
            block_of_row = np.arange(len(source.origin)) // source.target.layout.chunk_rows
            masks.append((source.origin < 0) & np.isin(block_of_row, source.target.missing()))
        return np.asarray(np.any(masks, 0))


def fill(works: Sequence[NetworkWork], listing: Listing, dataset: str | None, ctx: RunContext) -> None:
    """Fill the missing blocks, which must all have one size. A network that fails gets its `failure`."""
    _copy([source for work in works for source in work.sources], ctx)
    waiting = [work for work in works if work.rows_to_embed().any()]
    while waiting:
        tried = waiting
        try:
            tried = _next_group(waiting, ctx)
            _embed([work for work in tried if not work.failure], listing, dataset, ctx)
            to_retry_alone = [work for work in tried if work.failure and work.failure.out_of_memory]
        except RUN_WIDE_ERRORS:
            raise
        except Exception as error:
            if ctx.stop.is_set():
                raise
            for work in tried:
                work.failure = work.failure or Failure(explain(error))
            # A worker that died does not say which network killed it.
            to_retry_alone = [] if isinstance(error, InputError) else tried
        for work in to_retry_alone if len(tried) > 1 else ():
            work.failure = None
            fill([work], listing, dataset, ctx)
        waiting = [work for work in waiting if work not in tried]


def _copy(sources: Sequence[RowSources], ctx: RunContext) -> None:
    """Write the blocks whose rows are all cached."""
    calls = []
    for source in sources:
        layout = source.target.layout
        blocks = [
            block for block in source.target.missing() if source.origin[layout.rows_of(block)].min() >= 0
        ]
        # After a reordering every block draws on every cached chunk, so copies go many blocks at a time.
        at_once = max(1, _COPY_BYTES // (4 * layout.chunk_rows * layout.shape[1]))
        for span in spans(len(blocks), at_once):
            calls.append((source.take(_rows_of(blocks[span], source)), blocks[span]))
    list(ctx.workers.map(copy_blocks, calls))


def _rows_of(blocks: Sequence[int], source: RowSources) -> Array:
    return np.concatenate([np.r_[source.target.layout.rows_of(block)] for block in blocks])


def _next_group(waiting: list[NetworkWork], ctx: RunContext) -> list[NetworkWork]:
    """Choose the first networks that fit in a worker together. Those that fail to load are included."""
    if len(waiting) == 1:
        return waiting
    names, failures = ctx.workers.call(first_group, [work.backbone for work in waiting], ctx, gpu=True)
    for work in waiting:
        work.failure = failures.get(work.backbone.digest)
    return [work for work in waiting if work.failure or work.backbone.digest in names]


def _embed(group: Sequence[NetworkWork], listing: Listing, dataset: str | None, ctx: RunContext) -> None:
    if not group:
        return
    first = group[0].sources[0]
    new_rows = np.flatnonzero(np.any([work.rows_to_embed() for work in group], 0))
    images_in_block = np.bincount(new_rows // first.target.layout.chunk_rows)
    freeze = len(new_rows) >= _MIN_IMAGES_TO_FREEZE * ctx.workers.count
    tasks = []
    for blocks in _group_into_tasks(
        np.flatnonzero(images_in_block).tolist(), first.target.layout.chunk_rows, ctx
    ):
        rows = _rows_of(blocks, first)
        sources = {work.backbone.digest: [source.take(rows) for source in work.sources] for work in group}
        tasks.append(
            BlockTask(blocks, listing.take(rows), [work.backbone for work in group], sources, freeze)
        )

    title = label("embed", " + ".join(model for work in group for model in work.models), dataset)
    with tracking(title, len(new_rows), "images") as advance, contextlib.closing(_run(tasks, ctx)) as reports:
        for report in reports:
            advance(int(images_in_block[report.block]))
            ctx.images_embedded.extend(report.embedded.values())
            for work in group:
                work.failure = work.failure or report.failures.get(work.backbone.digest)
                if report.device and report.embedded.get(work.backbone.digest):
                    work.devices.add(report.device)
            if all(work.failure for work in group):
                return
            if ctx.stop.is_set():
                raise FarfieldError("The run was stopped.")


def _group_into_tasks(blocks: list[int], block_rows: int, ctx: RunContext) -> list[list[int]]:
    """Group blocks into tasks: long ones for GPUs, and single blocks for CPU workers.

    Decoding runs ahead only within a task, which a GPU needs and a CPU does not. With several GPUs the tasks
    shrink towards the end, so that all finish together.
    """
    if isinstance(ctx.workers, InProcess):
        return [blocks] if blocks else []
    gpus, tasks = ctx.workers.gpus, []
    while blocks:
        share = len(blocks) if gpus == 1 else math.ceil(len(blocks) / (2 * gpus)) if gpus else 1
        size = max(1, min(share, _MAX_GPU_TASK_IMAGES // block_rows))
        tasks.append(blocks[:size])
        blocks = blocks[size:]
    return tasks


def _run(tasks: Sequence[BlockTask], ctx: RunContext) -> Generator[BlockReport, None, None]:
    if isinstance(ctx.workers, InProcess):  # which can report each block as it ends
        try:
            for task in tasks:
                yield from embed_blocks(task, ctx)
        finally:
            stop_loader()  # this is the user's own process
        return
    shown: set[str] = set()
    for _, reports in ctx.workers.map(embed_task, [(task, ctx) for task in tasks], gpu=True):
        for warning in set(reports[-1].warnings) - shown:
            log.warning(warning)
            shown.add(warning)
        yield from reports
