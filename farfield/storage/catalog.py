"""Catalogs: what a run publishes. They alone map names to keys."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote, unquote

from farfield._utils.hashing import digest_json
from farfield.errors import NotComputedError, require_known
from farfield.storage.inventory import list_files
from farfield.storage.packs import Pack
from farfield.storage.provenance import STAMP
from farfield.storage.records import seal, unseal
from farfield.storage.store import THINNED, Artifact, Store

if TYPE_CHECKING:
    import pandas as pd

State = Literal["done", "failed", "pending"]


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
        return self.step, self.model, self.dataset, self.part


@dataclass(frozen=True)
class PublishedRun:
    """A published catalog. All of this comes from a listing, so choosing one needs no reading.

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
        return self.pack_path if self.thinned else self.catalog_path

    @property
    def catalog_path(self) -> str:
        return f"runs/{self._name}.json"

    @property
    def pack_path(self) -> str:
        return f"{THINNED}/{self._name}.zip"

    @property
    def marker_path(self) -> str:
        """A file that exists while the run is being thinned."""
        return f"{THINNED}/{self._name}.todo"

    @property
    def _name(self) -> str:
        return f"{study_folder(self.study)}/{self.read_at}_{self.version}_{self.published_at}"


@dataclass(frozen=True)
class Catalog:
    """`outline` describes the study: its models, data sets and settings, without any path.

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
    for item in store.backend.list(top if study is None else f"{top}/{study_folder(study)}"):
        folder, _, name = item.path.removeprefix(f"{top}/").partition("/")
        if match := re.fullmatch(f"({STAMP})_([^_/]+)_({STAMP}){re.escape(suffix)}", name):
            read_at, version, published_at = match.groups()
            name = unquote(folder.replace("=", "%"))
            yield PublishedRun(name, read_at, version, published_at, top == THINNED, item.modified, item.size)


def list_runs(store: Store, study: str | None = None) -> list[PublishedRun]:
    """The runs of one study or of all, whole or thinned, the oldest first."""
    runs = set(_listed(store, "runs", study, ".json"))
    runs.update(_listed(store, THINNED, study, ".zip"))  # a run that has both files is still whole
    return sorted(runs, key=lambda run: (run.published_at, run.path))


def runs_to_finish(store: Store, study: str) -> list[PublishedRun]:
    """The thinned runs whose artifacts are still to be removed, the oldest first."""
    marked = set(_listed(store, THINNED, study, ".todo"))
    return [run for run in list_runs(store, study) if run.thinned and run in marked] if marked else []


def current(runs: Sequence[PublishedRun]) -> PublishedRun | None:
    """The last published run of the last read version of a study, so a slow old run cannot hide a new one."""
    if not runs:
        return None
    version = max(runs, key=lambda run: run.read_at).version
    return max((run for run in runs if run.version == version), key=lambda run: run.published_at)


def current_runs(runs: Sequence[PublishedRun]) -> set[PublishedRun]:
    """The current run of each study."""
    studies = {run.study for run in runs}
    latest = (current([run for run in runs if run.study == study]) for study in studies)
    return {run for run in latest if run}


def read_catalog(store: Store, run: PublishedRun) -> Catalog:
    data = store.backend.read(run.catalog_path)
    if data is None:
        if not store.backend.exists(run.pack_path):
            raise NotComputedError(f"Run {run.id} has been dropped from {store.location}.")
        data = Pack(store, run.pack_path, run.id).catalog
    fields = unseal(data, f"The catalog of run {run.id}")
    entries = [Entry(**entry) for entry in fields["entries"]]
    return Catalog(run, fields["outline"], entries, fields["provenance"], fields.get("sizes", {}))


def kept_table(store: Store, run: PublishedRun, name: str) -> "pd.DataFrame | None":
    """A table that thinning kept, since it cannot be made again without the run's arrays."""
    return Pack(store, run.pack_path, run.id).table(name) if store.backend.exists(run.pack_path) else None


def find_catalog(store: Store, study: str, run_id: str | None = None) -> Catalog | None:
    """The study's current catalog, or that of an earlier run."""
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
