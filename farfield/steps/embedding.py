"""Embedding images, block by block. A row that the same extractor has made before is copied."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import JsonObject, digest_json
from farfield._utils.names import TRAIN
from farfield._utils.progress import tracking
from farfield.errors import InputError
from farfield.features.backbones.options import Feature
from farfield.features.backbones.sources import TrainedSource
from farfield.features.datasets.listing import Listing
from farfield.features.fingerprints import as_items, find_rows
from farfield.steps.base import Job, Ref, RunContext, Step, label, unkeyed
from farfield.steps.datasets import IndexedSets, sample_files
from farfield.steps.graph import Graph
from farfield.steps.networks import NETWORK_LOCK, Backbone, ResolvedNetwork, add_resolve
from farfield.steps.rows import DIGESTS, ROWS, EmbeddedSet, Embedding, LogitSource, ModelGraph
from farfield.steps.training import add_training
from farfield.storage.records import Recipe
from farfield.study import Model
from farfield.study.inputs import StudyInputs

if TYPE_CHECKING:
    from farfield.features.extractor import Extractor
    from farfield.storage.blocks import Blocks

_COPY_BYTES = 128 << 20
_WORTH_FREEZING = 200  # images for each worker
_extractors: dict[str, "Extractor"] = {}  # the one in use, kept between a worker's tasks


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
        return self.network, dataset  # the features of one network share a forward pass

    def files(self) -> list[str]:
        return [*self.backbone.source.files(), *sample_files(self.listing)]

    def imports(self) -> list[str]:
        return [self.backbone.source.loader]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Embed one data set for one or more features of one network."""
        sources = [_find_cached_rows(job.step, ctx) for job in jobs]
        by_layout: dict[int, list[RowSources]] = {}
        for source in sources:
            by_layout.setdefault(source.target.layout.chunk_rows, []).append(source)
        title = label(cls.name, " + ".join(job.model or "" for job in jobs), jobs[0].dataset)
        devices = {
            name for together in by_layout.values() for name in _fill(together, jobs[0].step, title, ctx)
        }
        for job, source in zip(jobs, sources, strict=True):
            rows, width = source.target.layout.shape
            source.target.finish(
                job.step.recipe, Embedding(rows=rows, width=width, devices=sorted(devices)).record()
            )


@dataclass(frozen=True)
class RowSources:
    """Where a feature's rows come from: row i is `cached[origin[i]][rows[i]]`, or new if that is -1."""

    target: "Blocks"
    feature: Feature
    cached: Sequence["Blocks"]
    origin: Array
    rows: Array

    def take(self, rows: Array) -> "RowSources":
        return RowSources(self.target, self.feature, self.cached, self.origin[rows], self.rows[rows])


@dataclass(frozen=True)
class _Task:
    """Some blocks to fill, with the images among them that need a forward pass."""

    blocks: Sequence[int]
    sources: Sequence[RowSources]
    images: Listing
    backbone: Backbone
    resolved: Ref[ResolvedNetwork]
    freeze: bool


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


def _fill(sources: Sequence[RowSources], step: Embed, title: str, ctx: RunContext) -> set[str]:
    """Fill the missing blocks, and return the names of the devices that embedded."""
    layout = sources[0].target.layout
    missing = sorted({block for source in sources for block in source.target.missing()})
    new = np.any([source.origin < 0 for source in sources], 0)
    to_embed = [block for block in missing if new[layout.rows_of(block)].any()]
    to_copy = sorted(set(missing) - set(to_embed))
    # After a reordering every block draws on every cached chunk, so copies go many blocks at a time.
    copied_at_once = max(1, _COPY_BYTES // (4 * layout.chunk_rows * layout.shape[1]))
    groups = [[block] for block in to_embed] + [to_copy[span] for span in spans(len(to_copy), copied_at_once)]
    total = sum(int(new[layout.rows_of(block)].sum()) for block in to_embed)
    freeze = total >= _WORTH_FREEZING * ctx.workers.count

    tasks = []
    for group in groups:
        rows = np.concatenate([np.r_[layout.rows_of(block)] for block in group])
        images, parts = step.listing.take(rows[new[rows]]), [source.take(rows) for source in sources]
        tasks.append(_Task(group, parts, images, step.backbone, step.resolved, freeze))
    devices = set()
    with tracking(title, total, "images") as advance:
        for number, (count, device) in ctx.workers.map(
            _fill_blocks, [(task, ctx) for task in tasks], gpu=True
        ):
            ctx.images_embedded.append(count)
            advance(len(tasks[number].images))
            if device:
                devices.add(device)
    return devices


def _fill_blocks(task: _Task, ctx: RunContext) -> tuple[int, str | None]:
    """Write the blocks, and say how many images went through the network, and on what."""
    if all(source.target.has(block) for source in task.sources for block in task.blocks):
        return 0, None  # another run, or an earlier try, wrote them
    count, device_name, outputs = 0, None, []
    if len(task.images):
        _, first, twin = np.unique(as_items(task.images.digests), return_index=True, return_inverse=True)
        with NETWORK_LOCK:
            extractor = _extractor(task, ctx)
            outputs = [values[twin] for values in _embed(extractor, task.images.take(first))]
        count, device_name = len(first), extractor.device_name
    new = np.any([source.origin < 0 for source in task.sources], 0)
    for index, source in enumerate(task.sources):
        layout = source.target.layout
        values = np.full((len(new), layout.shape[1]), np.nan, np.float32)
        if outputs:
            values[new] = outputs[index]
        for number in np.unique(source.origin[source.origin >= 0]):
            copied = source.origin == number
            values[copied] = source.cached[number].array(ROWS).take(source.rows[copied])
        for block, span in zip(task.blocks, spans(len(values), layout.chunk_rows), strict=True):
            source.target.write(block, {ROWS: values[span]})
    return count, device_name


def _extractor(task: _Task, ctx: RunContext) -> "Extractor":
    from farfield.features.extractor import Extractor, choose_device

    resolved, features = ctx.load(task.resolved), [source.feature for source in task.sources]
    name = digest_json([resolved.network, [feature.settings() for feature in features], ctx.compute.device])
    if name not in _extractors or (task.freeze and not _extractors[name].freezes):
        _extractors.clear()
        network, device = task.backbone.load(ctx.store, resolved), choose_device(ctx.compute.device)
        _extractors[name] = Extractor(
            network, features, device, task.backbone.source.precision, freeze=task.freeze
        )
    return _extractors[name]


def _embed(extractor: "Extractor", listing: Listing) -> list[Array]:
    """One array for each feature, in the listing's order."""
    from farfield.features.datasets.reading import picture, read_bytes
    from farfield.features.decoding import UndecodableError

    order: list[int] = []

    def items() -> Iterator[tuple[int, bytes]]:
        for row, data in read_bytes(listing):
            order.append(row)
            yield row, data

    try:
        outputs = extractor.embed(items(), lambda item: picture(listing, *item))
    except UndecodableError as error:
        raise InputError(f"{error} Mend or remove it, or set `on_error: skip`.") from None
    outputs = [values[np.argsort(order)] for values in outputs]
    for values in outputs:
        if not (finite := np.isfinite(values).all(1)).all():
            raise InputError(
                f"The network gave NaN or infinity for {listing.describe(int(finite.argmin()))}. Check its "
                "weights, or use a higher `precision:`."
            )
    return outputs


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
        decoding = {"exif_rotation": listing.exif_rotation, "corruption": listing.corruption}
        embed = Embed(
            extractor=digest_json([network, feature.settings(), decoding]),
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
    return Backbone(TrainedSource(source.name, precision=source.precision), training), identity
