"""`embed`: the rows of one data set under one model. A pin keeps them, as a catalog keeps a study's."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from farfield._utils.display import showing_progress
from farfield._utils.hashing import digest_json
from farfield._utils.names import TRAIN
from farfield._utils.options import Location, Options
from farfield.errors import InputError, abbreviate, pluralise, require_posix
from farfield.features.data.options import Dataset
from farfield.flows.engines import execute
from farfield.flows.factories import probing_workers
from farfield.flows.run import Plan, Run
from farfield.steps.core.base import AnyJob, Ref
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Index, RowIndex, add_indexes
from farfield.steps.embedding.planner import Embed, add_embeddings
from farfield.steps.embedding.recognition import recognise_factory
from farfield.steps.networks import Resolve, ResolvedNetwork
from farfield.steps.rows import EmbeddedSet, Embedding
from farfield.storage.pins import MONITOR, Pin, list_pins, pin_paths, write_pin
from farfield.storage.store import Store
from farfield.storage.upkeep.versions import BEING_READ, pinned_versions, supersede
from farfield.study import Model
from farfield.study.entries import DataLike, EntryLike, parse_dataset, parse_model, read_single_set
from farfield.study.loading import validate
from farfield.study.sets import ImageSet
from farfield.study.summary import Reading

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)


def embed(
    data: DataLike,
    model: EntryLike,
    store: str | os.PathLike[str] = "store",
    *,
    on_error: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    quiet: bool = False,
    verbose: bool = False,
) -> "xr.Dataset":
    """Return the features of a data set, embedding only the images that the store has not seen.

    Parameters
    ----------
    data
        A path or a pattern, a mapping with `path` and a data set's options, or a list of image files.
        It needs no labels.
    model
        A timm name, `hf:NAME`, or a study's model entry.
    store
        A folder or an `s3://` address. Studies that use it share these rows.
    on_error
        `skip` leaves out the images that cannot be decoded.
    scheduler, workers, device, quiet, verbose
        As in `farfield.run`.

    Returns
    -------
    A lazy Dataset with `embedding` (sample, feature), and `path`, `label` and `digest` (sample).

    Examples
    --------
    >>> features = farfield.embed("photos/", model="resnet18.a1_in1k")  # doctest: +SKIP
    >>> features.sel(path="ash/0001.png").embedding.shape  # doctest: +SKIP
    (512,)
    """
    request = EmbedRequest.parse(data, model, store, on_error)
    with contextlib.nullcontext() if quiet else showing_progress(verbose=verbose):
        cached = cache_features(request, Compute(scheduler, workers, device, verbose=verbose))
    return cached.features()


class EmbedRequest(Options):
    """The data set, model and store of one call of `embed`."""

    data: Dataset
    model: Model
    store: Location

    @classmethod
    def parse(
        cls, data: DataLike, model: EntryLike, store: str | os.PathLike[str], on_error: str | None = None
    ) -> "EmbedRequest":
        """Validate the arguments of `embed`, without reading any data."""
        fields = {"data": parse_dataset(data, on_error), "model": parse_model(model), "store": store}
        return validate(cls, fields, "embed")

    @property
    def path(self) -> str:
        return self.data.path or ""

    @property
    def name(self) -> str:
        """Return the set's name: `train` if the model trains on it, and otherwise its path's last part."""
        return TRAIN if self.model.training else PurePosixPath(self.path).name or self.path

    @property
    def selection(self) -> str:
        """Digest the data set's options, or return nothing if it has none."""
        options = self.data.model_dump(mode="json", exclude={"path", "on_error"}, exclude_defaults=True)
        return digest_json(options) if options else ""

    @property
    def model_text(self) -> str:
        """Spell the model in one canonical way, which `embed` accepts again."""
        fields = self.model.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
        if fields.keys() == {"timm"}:
            return str(self.model.timm)
        return f"hf:{self.model.hf}" if fields.keys() == {"hf"} else json.dumps(fields, sort_keys=True)


@dataclass(frozen=True)
class CachedFeatures:
    """The stored rows that answer a request, and what it took to get them."""

    request: EmbedRequest
    embedding: Embedding
    index: RowIndex
    resolved: ResolvedNetwork
    images_embedded: int
    reading: Reading
    notes: tuple[str, ...]
    images: ImageSet
    jobs: Sequence[AnyJob]

    @property
    def embedded(self) -> EmbeddedSet:
        """Refer to the rows and their index, for further steps."""
        rows, index = Ref(self.embedding.artifact.key, Embedding), Ref(self.index.artifact.key, RowIndex)
        return EmbeddedSet(self.images.info, rows, index, self.index.labels)

    def features(self) -> "xr.Dataset":
        from farfield.query.arrays import as_features

        BEING_READ[self.embedding.values] = self.embedding.artifact.key
        return as_features(
            self.request.model.name, self.request.name, self.embedding, self.index, self.resolved
        )


def cache_features(request: EmbedRequest, compute: Compute) -> CachedFeatures:
    """Embed what the store lacks, and pin it. With nothing to do, it loads no network but a factory's."""
    require_posix("Embedding into a store")
    store, model, name = Store(request.store), request.model, request.name
    store.exists()  # a store of a newer format is refused before anything is read
    source = model.source(os.getcwd())  # noqa: PTH109
    source_settings = source.identity()
    images, warnings = read_single_set(request.data, for_training=bool(model.training))
    reading = Reading.of(name, len(images.listing), images.listing.classes.names, images.listing.report)
    for line in reading.text().splitlines():
        log.info(line)
    notes = [f"{name}: {warning}" for warning in warnings]
    for note in notes:
        log.warning(note)

    def build(failed: Collection[str]) -> Plan:
        graph = Graph(store, store.keys())
        add_embeddings(graph, model, source, source_settings, add_indexes(graph, {name: images}))
        return Plan(graph, []) if failed else Plan.of(graph)

    run = Run(name, store, compute, build, publish=functools.partial(_publish_pin, request))
    if model.factory:
        with probing_workers(run) as workers:
            source_settings = workers.call(
                recognise_factory, store, source, source_settings, [model.feature], [images.listing], gpu=True
            )
    for job in run.plan(fresh=True).todo:
        job.step.check()
    is_new = bool(run.plan().todo) or not store.backend.exists(_pin(request, run.plan().graph).path)
    if is_new:
        execute(run)
    run.raise_first_failure(notes)

    graph = run.plan().graph
    index = next(graph.jobs_of(Index)).step.ref.load(store)
    if index.skipped_count and index.skipped is not None:
        left_out = f"{pluralise(index.skipped_count, 'undecodable image')} left out"
        notes.append(f"{name}: {left_out}: {abbreviate(index.skipped['path'].tolist())}.")
        log.warning(notes[-1])
    embedding = next(graph.jobs_of(Embed)).step.ref.load(store)
    resolved = next(graph.jobs_of(Resolve)).step.ref.load(store)
    if is_new:
        supersede(store, _pin(request, graph), next(graph.jobs_of(Embed)).step.extractor)
    return CachedFeatures(
        request, embedding, index, resolved, run.images_embedded, reading, tuple(notes), images, graph.jobs
    )


def _pin(request: EmbedRequest, graph: Graph) -> Pin:
    (embedding,) = graph.jobs_of(Embed)
    return Pin(
        request.path, request.model_text, embedding.key, [job.key for job in graph.jobs], request.selection
    )


def _publish_pin(request: EmbedRequest, run: Run) -> None:
    if not run.failed:
        pin = _pin(request, run.plan().graph)
        # A pin of spare rows has no other key, and nobody reads those rows lazily.
        replaced = {earlier.embedding for earlier in pinned_versions(run.store, pin) if len(earlier.keys) > 1}
        write_pin(run.store, replace(pin, replaced=sorted(replaced)))


def forget(request: EmbedRequest) -> None:
    """Unpin every version of a data set under a model. The set need not exist any longer."""
    store = Store(request.store)
    paths = pin_paths(store, request.path, request.model_text) if store.exists() else []
    if not paths:
        pins = [pin for pin in list_pins(store) if not pin.model.startswith(MONITOR)]
        pinned = sorted({f"{pin.data} with {pin.model}" for pin in pins})
        raise InputError(
            f"`embed` has not cached {request.path} with {request.model_text} in {store.location}. It has "
            f"cached {abbreviate(pinned, separator='; ') or 'nothing there'}."
        )
    for path in paths:
        store.backend.delete(path)
