"""Catalogs: what a run publishes. They alone map names to keys.

The order of runs must not depend on one machine's clock, so a run's times go by the storage's clock. They are
also later than those of every run that it could see, so the order holds even where that clock, or an earlier
writer's, was ahead.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote, unquote

from farfield._utils.hashing import digest_json
from farfield.errors import NotComputedError, require_known
from farfield.storage import provenance
from farfield.storage.backend import scratch_path
from farfield.storage.packs import Pack
from farfield.storage.provenance import STAMP, format_time, parse_time
from farfield.storage.records import seal, unseal
from farfield.storage.store import THINNED, Artifact, Store, list_files

if TYPE_CHECKING:
    import pandas as pd

State = Literal["done", "failed", "pending"]

CLOCK_TOLERANCE = timedelta(seconds=5)
"""Clocks that differ by less are taken to agree. S3 gives whole seconds, and a request takes time."""

_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class Entry:
    """One artifact of a study. `part` tells apart several of one step, such as its betas."""

    step: str
    model: str | None
    dataset: str | None
    part: str | None
    key: str | None
    state: State
    error: str | None = None

    @property
    def slot(self) -> tuple[str, str | None, str | None, str | None]:
        """Return the entry's place in a catalog, which is the same from run to run."""
        return self.step, self.model, self.dataset, self.part


@dataclass(frozen=True)
class PublishedRun:
    """The name of a published catalog. A listing gives all of this, so choosing a run reads no file.

    `stored_at` and `size` are those of its file: the catalog, or the pack of a `thinned` run.
    """

    study: str
    read_at: str
    version: str
    published_at: str
    thinned: bool = field(default=False, compare=False)
    stored_at: float = field(default=0.0, compare=False)
    size: int = field(default=0, compare=False)

    @property
    def id(self) -> str:
        identity = {name: getattr(self, name) for name in ("study", "read_at", "version", "published_at")}
        return f"{self.published_at[:15]}-{digest_json(identity)[:6]}"

    @property
    def path(self) -> str:
        """Return the path of the run's file: its pack if it is thinned, and otherwise its catalog."""
        return self.pack_path if self.thinned else self.catalog_path

    @property
    def catalog_path(self) -> str:
        return f"runs/{self._name}.json"

    @property
    def pack_path(self) -> str:
        return f"{THINNED}/{self._name}.zip"

    @property
    def marker_path(self) -> str:
        """Return the path of the file that exists while the run is being thinned."""
        return f"{THINNED}/{self._name}.todo"

    @property
    def _name(self) -> str:
        return f"{study_folder(self.study)}/{self.read_at}_{self.version}_{self.published_at}"


@dataclass(frozen=True)
class Catalog:
    """The entries of one run. `outline` describes the study's models, data sets and settings, without paths.

    `sizes` gives the bytes under each finished key, so that sizing up old runs needs no listing.
    """

    run: PublishedRun
    outline: Mapping[str, Any]
    entries: Sequence[Entry]
    provenance: Mapping[str, Any]
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RunStore(Store):
    """A store as one run sees it: an artifact that thinning removed is opened from the run's pack."""

    run: PublishedRun

    @functools.cached_property
    def _pack(self) -> Pack:
        return Pack(Store(self.location), self.run.pack_path, self.run.id)

    def open(self, key: str) -> Artifact:
        try:
            return Store(self.location).open(key)
        except NotComputedError:
            # Asked now, since the run may have been thinned after it was opened.
            if self.backend.exists(self.run.pack_path) and self._pack.has(key):
                return self._pack.open(key)
            raise


def study_folder(study: str) -> str:
    """Spell a study's name in characters that every bucket and file system leaves alone."""
    return quote(study, safe="").replace("~", "%7E").replace(".", "%2E").replace("%", "=")


def _listed(store: Store, top: str, study: str | None, suffix: str) -> Iterator[PublishedRun]:
    """Yield the runs that have a file with this suffix in the folder `top`, for one study or for all."""
    for item in store.backend.list(top if study is None else f"{top}/{study_folder(study)}"):
        folder, _, name = item.path.removeprefix(f"{top}/").partition("/")
        if match := re.fullmatch(f"({STAMP})_([^_/]+)_({STAMP}){re.escape(suffix)}", name):
            read_at, version, published_at = match.groups()
            name = unquote(folder.replace("=", "%"))
            yield PublishedRun(name, read_at, version, published_at, top == THINNED, item.modified, item.size)


def list_runs(store: Store, study: str | None = None) -> list[PublishedRun]:
    """List the runs of one study or of all, whole or thinned, the oldest first."""
    runs = set(_listed(store, "runs", study, ".json"))
    runs.update(_listed(store, THINNED, study, ".zip"))  # a run that has both files is still whole
    return sorted(runs, key=lambda run: (run.published_at, run.path))


def runs_to_finish(store: Store, study: str) -> list[PublishedRun]:
    """List the thinned runs whose artifacts are still to be removed, the oldest first."""
    marked = set(_listed(store, THINNED, study, ".todo"))
    return [run for run in list_runs(store, study) if run.thinned and run in marked] if marked else []


def current(runs: Sequence[PublishedRun]) -> PublishedRun | None:
    """Pick the run that queries show: the newest one of the version of the study that was read last.

    So a slow run of an old version cannot hide the run of a newer one.
    """
    if not runs:
        return None
    version = max(runs, key=lambda run: run.read_at).version
    return max((run for run in runs if run.version == version), key=lambda run: run.published_at)


def current_runs(runs: Sequence[PublishedRun]) -> set[PublishedRun]:
    """Pick the current run of each study."""
    studies = {run.study for run in runs}
    latest = (current([run for run in runs if run.study == study]) for study in studies)
    return {run for run in latest if run}


def read_catalog(store: Store, run: PublishedRun) -> Catalog:
    """Read a run's catalog, from its pack if it is thinned. Raise `NotComputedError` if it was dropped."""
    data = store.backend.read(run.catalog_path)
    if data is None:
        if not store.backend.exists(run.pack_path):
            raise NotComputedError(f"Run {run.id} has been dropped from {store.location}.")
        data = Pack(store, run.pack_path, run.id).catalog
    fields = unseal(data, f"The catalog of run {run.id}")
    entries = [Entry(**entry) for entry in fields["entries"]]
    return Catalog(run, fields["outline"], entries, fields["provenance"], fields.get("sizes", {}))


def kept_table(store: Store, run: PublishedRun, name: str) -> "pd.DataFrame | None":
    """Read a table that thinning computed from the run's arrays, or return None if there is none."""
    return Pack(store, run.pack_path, run.id).table(name) if store.backend.exists(run.pack_path) else None


def find_catalog(store: Store, study: str, run_id: str | None = None) -> Catalog | None:
    """Read the catalog of `run_id` or else of the current run. Return None if the study has no run."""
    runs = list_runs(store, study)
    if run_id is not None:
        by_id = {run.id: run for run in runs}
        require_known("run", run_id, by_id)
        return read_catalog(store, by_id[run_id])
    latest = current(runs)
    return read_catalog(store, latest) if latest else None


def write_catalog(store: Store, catalog: Catalog) -> None:
    """Publish a catalog. The finished keys that `catalog.sizes` lacks are measured."""
    finished = {entry.key for entry in catalog.entries if entry.key and entry.state == "done"}
    sizes = {key: size for key, size in catalog.sizes.items() if key in finished}
    for key, files in list_files(store, finished - sizes.keys()).items():
        sizes[key] = sum(file.size for file in files)
    fields = {
        "outline": catalog.outline,
        "entries": [vars(entry) for entry in catalog.entries],
        "provenance": catalog.provenance,
        "sizes": sizes,
    }
    store.backend.create(catalog.run.catalog_path, seal(fields))


@dataclass(frozen=True)
class ReadTime:
    """When a study was read: at `time` by this machine's clock, and after the read times in `earlier`."""

    time: str
    earlier: tuple[str, ...]


def begin_reading(store: Store, study: str) -> ReadTime:
    """Record the moment before a study's inputs are read. This writes nothing."""
    store.exists()  # a store of a newer format is refused before anything is read
    readings = sorted(run.read_at for run in list_runs(store, study))
    return ReadTime(provenance.now(), tuple(readings[-1:]))


def date_run(store: Store, study: str, read: ReadTime, version: str) -> PublishedRun:
    """Timestamp a run by the storage's clock, later than every earlier run."""
    offset = clock_offset(store)
    read_at = _after(parse_time(read.time) + offset, read.earlier)
    published = [run.published_at for run in list_runs(store, study)]
    published_at = _after(parse_time(provenance.now()) + offset, published)
    return PublishedRun(study, read_at, version, published_at)


def clock_offset(store: Store) -> timedelta:
    """Measure how far the storage's clock is ahead of this machine's, by writing a file."""
    folder = scratch_path()
    store.backend.touch(f"{folder}/probe")
    local = parse_time(provenance.now())
    offsets = [datetime.fromtimestamp(probe.modified, UTC) - local for probe in store.backend.list(folder)]
    store.backend.delete(f"{folder}/probe")
    return offsets[0] if offsets and abs(offsets[0]) > CLOCK_TOLERANCE else timedelta(0)


def _after(time: datetime, stamps: Iterable[str]) -> str:
    """Format `time`, moved forward if need be so that it follows all `stamps`."""
    return format_time(max([time, *(parse_time(stamp) + _TICK for stamp in stamps)]))
