"""`embed`: the first steps of a study, for one data set and one model, kept by a pin in place of a run."""

import contextlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from farfield._utils.display import showing_progress
from farfield._utils.names import TRAIN
from farfield._utils.options import Location, Options
from farfield.errors import InputError, RunFailedError, abbreviate, pluralise, require_posix
from farfield.features.data.fingerprints import find_rows
from farfield.features.data.options import Dataset
from farfield.flows.local import run_locally
from farfield.flows.plan import Plan
from farfield.flows.state import Run
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Index, RowIndex, add_indexes
from farfield.steps.embedding import Embed, add_embeddings
from farfield.steps.networks import Resolve, ResolvedNetwork
from farfield.steps.rows import Embedding
from farfield.storage.leases import Lease
from farfield.storage.ordering import begin_reading
from farfield.storage.pins import MONITOR, Pin, list_pins, pin_paths, write_pin
from farfield.storage.store import Store
from farfield.study import Model, load_study
from farfield.study.entries import EntryLike, parse_dataset, parse_model, read_single_set
from farfield.study.inputs import StudyInputs, identify
from farfield.study.loading import validate
from farfield.study.readings import Reading

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)


class SingleSet(Options):
    data: Dataset
    model: Model
    store: Location

    @property
    def path(self) -> str:
        return self.data.path or ""

    @property
    def name(self) -> str:
        """What to call the set. A model that is to be trained learns from it, as from a study's train set."""
        return TRAIN if self.model.training else PurePosixPath(self.path).name or self.path

    @property
    def model_text(self) -> str:
        """The one spelling of the model, which `embed` accepts again."""
        fields = self.model.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
        if fields.keys() == {"timm"}:
            return str(self.model.timm)
        return f"hf:{self.model.hf}" if fields.keys() == {"hf"} else json.dumps(fields, sort_keys=True)


def load_single_set(
    data: EntryLike, model: EntryLike, store: str | os.PathLike[str], on_error: str | None = None
) -> SingleSet:
    fields = {"data": parse_dataset(data, on_error), "model": parse_model(model), "store": store}
    return validate(SingleSet, fields, "embed")


def scan_single_set(single: SingleSet) -> StudyInputs:
    study = load_study(
        {"store": single.store, "models": [single.model], "train": single.data, "val": single.data}
    )
    read_at = begin_reading(Store(study.store), study.name)
    network = identify(single.model, study)
    image_set, notes = read_single_set(single.data, for_training=bool(single.model.training))
    named = tuple(f"{single.name}: {note}" for note in notes)
    return StudyInputs(
        study, read_at, {single.name: image_set}, {}, {single.model.name: network}, {}, {}, {}, named
    )


def embed(
    data: EntryLike,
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
        A path, or a mapping with `path` and a data set's options. It needs no labels.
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
    The lazy Dataset that `Results.features` gives.
    """
    single = load_single_set(data, model, store, on_error)
    with contextlib.nullcontext() if quiet else showing_progress(verbose=verbose):
        cached = cache_features(single, Compute(scheduler, workers, device), verbose=verbose)
    return cached.features()


@dataclass(frozen=True)
class CachedFeatures:
    single: SingleSet
    embedding: Embedding
    index: RowIndex
    resolved: ResolvedNetwork
    images_embedded: int
    reading: Reading
    notes: tuple[str, ...]

    def features(self) -> "xr.Dataset":
        from farfield.query.arrays import as_features

        return as_features(
            self.single.model.name, self.single.name, self.embedding, self.index, self.resolved
        )


@dataclass(kw_only=True)
class _EmbedRun(Run):
    """A run that stops at the embedding."""

    single: SingleSet

    def plan(self, *, fresh: bool = False) -> Plan:
        if fresh or self._plan is None:
            graph = Graph(self.inputs.store, self.inputs.store.keys())
            add_embeddings(graph, self.inputs, self.single.model, add_indexes(graph, self.inputs.images))
            missing = [job for job in graph.jobs if job.key not in graph.done]
            self._plan = Plan(graph, [] if self.failed else missing)
        return self._plan

    def pin(self) -> Pin:
        graph = self.plan().graph
        (embedding,) = graph.jobs_of(Embed)
        return Pin(self.single.path, self.single.model_text, embedding.key, [job.key for job in graph.jobs])

    def publish(self, lease: Lease | None = None) -> None:
        if lease and not self.failed:
            lease.check()
            write_pin(self.inputs.store, self.pin())
            _unpin_superseded(self.inputs.store, self.pin())


def cache_features(single: SingleSet, compute: Compute, *, verbose: bool = False) -> CachedFeatures:
    """Embed what the store lacks, and pin it. With nothing to do, it writes nothing and loads no network."""
    require_posix("Embedding into a store")
    state = _EmbedRun(scan_single_set(single), single=single)
    store = state.inputs.store
    (reading,) = state.inputs.readings
    for line in reading.text().splitlines():
        log.info(line)
    state.check_models()
    if state.plan().todo:
        run_locally(state, compute, verbose=verbose)
    elif not store.backend.exists(state.pin().path):
        run_locally(state, Compute(workers=1))  # only to pin, under a lease, what a study has embedded
    if state.failed:
        job, error = next(iter(state.failed.values()))
        raise RunFailedError(f"{job.title} failed: {error}", dict(state.record()))

    graph = state.plan().graph
    index = next(graph.jobs_of(Index)).step.ref.load(store)
    notes = tuple(state.record()["notes"])
    if index.skipped_count and index.skipped is not None:
        left_out = f"{pluralise(index.skipped_count, 'undecodable image')} left out"
        notes += (f"{single.name}: {left_out}: {abbreviate(index.skipped['path'].tolist())}.",)
        log.warning(notes[-1])
    embedding = next(graph.jobs_of(Embed)).step.ref.load(store)
    resolved = next(graph.jobs_of(Resolve)).step.ref.load(store)
    return CachedFeatures(single, embedding, index, resolved, state.images_embedded, reading, notes)


def _unpin_superseded(store: Store, pin: Pin) -> None:
    """Unpin the earlier versions of a set whose rows are all in this one, so that gc may take them."""
    new = Embedding.load(store.open(pin.embedding))
    for earlier in list_pins(store, pin.data, pin.model):
        if earlier.path == pin.path or not store.has(earlier.embedding):
            continue
        old = Embedding.load(store.open(earlier.embedding))
        if old.extractor != new.extractor or old.digests is None or new.digests is None:
            continue
        if (find_rows(old.digests[:], new.digests[:]) >= 0).all():
            store.backend.delete(earlier.path)


def forget(single: SingleSet) -> None:
    """Unpin every version of a data set under a model. The set need not exist any longer."""
    store = Store(single.store)
    paths = pin_paths(store, single.path, single.model_text) if store.exists() else []
    if not paths:
        pins = [pin for pin in list_pins(store) if not pin.model.startswith(MONITOR)]
        pinned = sorted({f"{pin.data} with {pin.model}" for pin in pins})
        raise InputError(
            f"`embed` has not cached {single.path} with {single.model_text} in {store.location}. It has "
            f"cached {abbreviate(pinned, separator='; ') or 'nothing there'}."
        )
    for path in paths:
        store.backend.delete(path)
