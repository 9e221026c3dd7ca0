"""The networks that a worker holds between its tasks, and how many of them fit in its memory."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farfield._utils.hashing import digest_json
from farfield.errors import FAULTS_OF_THE_RUN, explain
from farfield.features.networks.options import Feature
from farfield.steps.core.base import Ref, RunContext
from farfield.steps.networks import NETWORK_LOCK, Backbone, ResolvedNetwork

if TYPE_CHECKING:
    from farfield.features.extraction.extractor import Extractor
    from farfield.features.extraction.extractor_group import ExtractorGroup
    from farfield.features.networks.network import Network

_IDLE_SECONDS = 30  # after which a worker, or a notebook, gives the networks' memory back

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NetworkSpec:
    """A network with the features that are wanted of it. `name` is the digest of its resolved record."""

    name: str
    backbone: Backbone
    resolved: Ref[ResolvedNetwork]
    features: tuple[Feature, ...]

    def cache_key(self, ctx: RunContext) -> str:
        features = [dataclasses.asdict(feature) for feature in self.features]
        return digest_json([self.name, features, ctx.compute.device, ctx.compute.compile])


@dataclass(frozen=True)
class Failure:
    """Why one network stopped. It is text, since a user's exception may not survive the way from a worker."""

    message: str
    out_of_memory: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        from farfield.features.extraction.devices import is_out_of_memory

        log.debug("A network failed.", exc_info=error)
        return cls(explain(error), is_out_of_memory(error))


class _Cache:
    """What this process holds. Use it under `NETWORK_LOCK`."""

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


def first_group(networks: Sequence[NetworkSpec], ctx: RunContext) -> tuple[list[str], dict[str, Failure]]:
    """Load networks in order while their weights fit together. Return their names, and those that failed."""
    from farfield.features.extraction.devices import choose_device, room_for_weights

    chosen: list[NetworkSpec] = []
    failures: dict[str, Failure] = {}
    with _using_cache():
        room = room_for_weights(choose_device(ctx.compute.device))
        for spec in networks:
            with _blaming(spec, failures):
                network = None if spec.name in _cache.weight_bytes else _load(spec, ctx)
                room -= _cache.weight_bytes[spec.name]
                if chosen and room < 0:
                    break
                if spec.cache_key(ctx) not in _cache.extractors:  # an earlier group may still be there
                    _cache.keep_only([earlier.cache_key(ctx) for earlier in chosen])
                _extractor(spec, ctx, network)
                chosen.append(spec)
    return [spec.name for spec in chosen], failures


@contextlib.contextmanager
def loaded_group(
    networks: Sequence[NetworkSpec], ctx: RunContext, *, freeze: bool
) -> Iterator[tuple["ExtractorGroup | None", dict[str, Failure]]]:
    """Yield the group of those networks that load, if any do, and the failures of the others."""
    from farfield.features.extraction.extractor_group import ExtractorGroup

    extractors: dict[str, Extractor] = {}
    failures: dict[str, Failure] = {}
    with _using_cache():
        _cache.keep_only([spec.cache_key(ctx) for spec in networks])
        for spec in networks:
            with _blaming(spec, failures):
                extractors[spec.name] = _extractor(spec, ctx)
                extractors[spec.name].freeze |= freeze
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
def _blaming(spec: NetworkSpec, failures: dict[str, Failure]) -> Iterator[None]:
    try:
        yield
    except FAULTS_OF_THE_RUN:
        raise
    except Exception as error:
        failures[spec.name] = Failure.of(error)


def _load(spec: NetworkSpec, ctx: RunContext) -> "Network":
    network = spec.backbone.load(ctx.store, ctx.load(spec.resolved))
    tensors = (*network.module.parameters(), *network.module.buffers())
    _cache.weight_bytes[spec.name] = sum(tensor.nbytes for tensor in tensors)
    return network


def _extractor(spec: NetworkSpec, ctx: RunContext, network: "Network | None" = None) -> "Extractor":
    from farfield.features.extraction.devices import choose_device
    from farfield.features.extraction.extractor import Extractor

    if (key := spec.cache_key(ctx)) not in _cache.extractors:
        source = spec.backbone.source
        _cache.extractors[key] = Extractor(
            network or _load(spec, ctx),
            spec.features,
            choose_device(ctx.compute.device),
            source.precision,
            source.decoding,
            compile=ctx.compute.compile,
        )
    return _cache.extractors[key]
