"""A worker's part in embedding: it keeps networks loaded between tasks, and fills blocks with their rows."""

import contextlib
import dataclasses
import itertools
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import digest_json
from farfield.errors import RUN_WIDE_ERRORS, InputError, explain
from farfield.features.backbone import Backbone
from farfield.features.data.fingerprints import as_items
from farfield.features.data.listing import Listing
from farfield.steps.core.base import RunContext
from farfield.steps.networks import NETWORK_LOCK
from farfield.steps.rows import ROWS

if TYPE_CHECKING:
    from farfield.features.extraction.extractor import Extractor
    from farfield.features.extraction.extractor_group import EmbeddedBlock, ExtractorGroup
    from farfield.features.networks.network import Network
    from farfield.storage.blocks import Blocks

log = logging.getLogger(__name__)

_IDLE_SECONDS = 30  # after which a worker, or a notebook, gives the networks' memory back


@dataclass(frozen=True)
class Failure:
    """Why one network stopped. It is text, since a user's exception may not be picklable."""

    message: str
    out_of_memory: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        from farfield.features.extraction.devices import is_out_of_memory

        log.debug("A network failed.", exc_info=error)
        return cls(explain(error), is_out_of_memory(error))


@dataclass(frozen=True)
class RowSources:
    """Where one feature's rows come from.

    Row i is row `rows[i]` of `cached[origin[i]]`, or is new if `origin[i]` is -1.
    """

    target: "Blocks"
    cached: Sequence["Blocks"]
    origin: Array
    rows: Array

    def take(self, rows: Array | slice) -> "RowSources":
        return RowSources(self.target, self.cached, self.origin[rows], self.rows[rows])

    def write(self, blocks: Sequence[int], new_rows: Array | None = None) -> None:
        """Write the blocks that these rows make up. Of `new_rows` (N, d), only the new ones are used."""
        layout = self.target.layout
        values = np.full((len(self.origin), layout.shape[1]), np.nan, np.float32)
        if new_rows is not None:
            values[:] = new_rows
        for number in np.unique(self.origin[self.origin >= 0]):
            copied = self.origin == number
            values[copied] = self.cached[number].array(ROWS).take(self.rows[copied])
        for block, span in zip(blocks, spans(len(values), layout.chunk_rows), strict=True):
            self.target.write(block, {ROWS: values[span]})


@dataclass(frozen=True)
class BlockTask:
    """Some blocks for a group of networks. `listing` and `sources` have just those blocks' rows."""

    blocks: Sequence[int]
    listing: Listing
    backbones: Sequence[Backbone]
    sources: Mapping[str, Sequence[RowSources]]
    """By the backbone's digest, one for each of its features."""
    freeze: bool


@dataclass(frozen=True)
class BlockReport:
    """A finished block: how many images each network embedded, on what, and which networks have failed."""

    block: int
    embedded: Mapping[str, int]
    device: str | None
    failures: Mapping[str, Failure]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class _PlannedBlock:
    """One block's work. Its distinct new images come in `parts`, each with the networks that need it."""

    block: int
    listing: Listing
    sources: Mapping[str, Sequence[RowSources]]
    parts: Sequence[tuple[Array, list[str]]]
    first_copy: Array
    """For each row, the first row that has the same image."""


def copy_blocks(source: RowSources, blocks: Sequence[int]) -> None:
    if not all(map(source.target.has, blocks)):
        source.write(blocks)


def embed_task(task: BlockTask, ctx: RunContext) -> list[BlockReport]:
    return list(embed_blocks(task, ctx))


def embed_blocks(task: BlockTask, ctx: RunContext) -> Iterator[BlockReport]:
    """Embed a task's blocks. Each is written before the next is begun, so that a crash loses one at most."""
    with loaded_group(task.backbones, ctx, freeze=task.freeze) as (group, failures):
        if group is None:
            yield from (BlockReport(block, {}, None, failures) for block in task.blocks)
            return
        device = next(iter(group.extractors.values())).device_name
        ahead, planned = itertools.tee(_plan_blocks(task, failures))
        results = group.embed_some(
            (plan.listing.take(rows), [name for name in names if name not in failures])
            for plan in ahead
            for rows, names in plan.parts
        )
        for plan in planned:
            embedded = _write_block(plan, [next(results) for _ in plan.parts], failures)
            warnings = [text for extractor in group.extractors.values() for text in extractor.warnings]
            yield BlockReport(plan.block, embedded, device, dict(failures), warnings)


def _plan_blocks(task: BlockTask, failures: Mapping[str, Failure]) -> Iterator[_PlannedBlock]:
    block_rows = next(iter(task.sources.values()))[0].target.layout.chunk_rows
    for block, span in zip(task.blocks, spans(len(task.listing), block_rows), strict=True):
        listing = task.listing.take(span)
        _, distinct, copy_of = np.unique(as_items(listing.digests), return_index=True, return_inverse=True)
        sources = {
            name: [source.take(span) for source in features]
            for name, features in task.sources.items()
            # Another run, or an earlier try, may have written it.
            if name not in failures and not all(source.target.has(block) for source in features)
        }
        is_new = {name: np.any([item.origin < 0 for item in items], 0) for name, items in sources.items()}
        by_need: dict[tuple[str, ...], list[int]] = {}
        for row in np.sort(distinct).tolist():
            if names := tuple(name for name in sources if is_new[name][row]):
                by_need.setdefault(names, []).append(row)
        parts = [(np.array(rows), list(names)) for names, rows in by_need.items()]
        yield _PlannedBlock(block, listing, sources, parts, distinct[copy_of])


def _write_block(
    plan: _PlannedBlock, results: Sequence["EmbeddedBlock"], failures: dict[str, Failure]
) -> dict[str, int]:
    """Write the block of each network that has not failed, and count the images that each embedded."""
    for (_, names), result in zip(plan.parts, results, strict=True):
        errors = dict(result.failures)
        if result.unreadable:
            errors = dict.fromkeys(names, _with_remedy(result.unreadable[min(result.unreadable)])) | errors
        for name, error in errors.items():
            failures.setdefault(name, Failure.of(error))
    counts = {}
    for name, sources in plan.sources.items():
        if name in failures:
            continue
        features = [
            np.zeros((len(plan.listing), item.target.layout.shape[1]), np.float32) for item in sources
        ]
        counts[name] = 0
        for (rows, names), result in zip(plan.parts, results, strict=True):
            if name in names:
                counts[name] += len(rows)
                for values, embedded in zip(features, result.embeddings[name], strict=True):
                    values[rows] = embedded
        if not (finite := np.all([np.isfinite(values).all(1) for values in features], 0)).all():
            failures[name] = Failure(
                f"The network gave NaN or infinity for {plan.listing.describe(int(finite.argmin()))}. "
                "Check its weights, or use a higher `precision:`."
            )
            continue
        for source, values in zip(sources, features, strict=True):
            source.write([plan.block], values[plan.first_copy])
    return counts


def _with_remedy(error: InputError) -> InputError:
    from farfield.features.data.decoding import UndecodableError

    if isinstance(error, UndecodableError):
        return InputError(f"{error} Mend or remove it, or set `on_error: skip`.")
    return error


class _Cache:
    """The networks that this process has loaded. Use it under `NETWORK_LOCK`."""

    def __init__(self) -> None:
        self.extractors: dict[str, Extractor] = {}
        self.weight_bytes: dict[str, int] = {}
        self.group: ExtractorGroup | None = None
        self.timer: threading.Timer | None = None

    def close_group(self) -> None:
        if self.group:
            self.group.close()
        self.group = None

    def keep_only(self, keys: Sequence[str]) -> None:
        from farfield.features.extraction.devices import free_cached_memory

        if dropped := [key for key in self.extractors if key not in keys]:
            self.close_group()
            for device in {self.extractors.pop(key).device for key in dropped}:
                free_cached_memory(device)


_cache = _Cache()


def first_group(backbones: Sequence[Backbone], ctx: RunContext) -> tuple[list[str], dict[str, Failure]]:
    """Load networks in order while their weights fit together. Return their digests, and any failures."""
    from farfield.features.extraction.devices import choose_device, room_for_weights

    chosen: list[Backbone] = []
    failures: dict[str, Failure] = {}
    with _using_cache():
        room = room_for_weights(choose_device(ctx.compute.device))
        for backbone in backbones:
            with _recording_failure(backbone, failures):
                network = None if backbone.digest in _cache.weight_bytes else _load(backbone)
                room -= _cache.weight_bytes[backbone.digest]
                if chosen and room < 0:
                    break
                if _cache_key(backbone, ctx) not in _cache.extractors:  # an earlier group may still be there
                    _cache.keep_only([_cache_key(earlier, ctx) for earlier in chosen])
                _extractor(backbone, ctx, network)
                chosen.append(backbone)
    return [backbone.digest for backbone in chosen], failures


@contextlib.contextmanager
def loaded_group(
    backbones: Sequence[Backbone], ctx: RunContext, *, freeze: bool
) -> Iterator[tuple["ExtractorGroup | None", dict[str, Failure]]]:
    """Yield the group of those networks that load, if any do, and the failures of the others."""
    from farfield.features.extraction.extractor_group import ExtractorGroup

    extractors: dict[str, Extractor] = {}
    failures: dict[str, Failure] = {}
    with _using_cache():
        _cache.keep_only([_cache_key(backbone, ctx) for backbone in backbones])
        for backbone in backbones:
            with _recording_failure(backbone, failures):
                extractors[backbone.digest] = _extractor(backbone, ctx)
                extractors[backbone.digest].freeze |= freeze
        if not _cache.group or _cache.group.extractors != extractors:
            _cache.close_group()
            _cache.group = ExtractorGroup(extractors) if extractors else None
        yield _cache.group, failures


def stop_loader() -> None:
    """End this process's decoding workers, if it has any."""
    with NETWORK_LOCK:
        _cache.close_group()


def release_networks() -> None:
    with NETWORK_LOCK:
        _cache.keep_only([])


@contextlib.contextmanager
def _using_cache() -> Iterator[None]:
    with NETWORK_LOCK:
        if _cache.timer:
            _cache.timer.cancel()
        try:
            yield
        finally:
            _cache.timer = threading.Timer(_IDLE_SECONDS, release_networks)
            _cache.timer.daemon = True
            _cache.timer.start()


@contextlib.contextmanager
def _recording_failure(backbone: Backbone, failures: dict[str, Failure]) -> Iterator[None]:
    try:
        yield
    except RUN_WIDE_ERRORS:
        raise
    except Exception as error:
        failures[backbone.digest] = Failure.of(error)


def _load(backbone: Backbone) -> "Network":
    network = backbone.load()
    tensors = (*network.module.parameters(), *network.module.buffers())
    _cache.weight_bytes[backbone.digest] = sum(tensor.nbytes for tensor in tensors)
    return network


def _cache_key(backbone: Backbone, ctx: RunContext) -> str:
    features = [dataclasses.asdict(feature) for feature in backbone.features]
    # In two stores, one digest may stand for two networks of a factory.
    return digest_json([backbone.digest, backbone.probes, features, ctx.compute.device, ctx.compute.compile])


def _extractor(backbone: Backbone, ctx: RunContext, network: "Network | None" = None) -> "Extractor":
    """Return the backbone's cached extractor, or make one from `network`, which is loaded if need be."""
    if (key := _cache_key(backbone, ctx)) not in _cache.extractors:
        network = network or _load(backbone)
        _cache.extractors[key] = backbone.extractor(network, ctx.compute.device, compile=ctx.compute.compile)
    return _cache.extractors[key]
