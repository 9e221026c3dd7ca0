"""Catalogs: what a run publishes. They alone map names to keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote, unquote

from farfield._utils.hashing import digest_json
from farfield.errors import NotComputedError, require_known
from farfield.storage.records import seal, unseal
from farfield.storage.store import Store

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
    """A published catalog. All of this is in its file name, so choosing one needs no reading."""

    study: str
    read_at: str
    version: str
    published_at: str

    @property
    def id(self) -> str:
        return f"{self.published_at[:15]}-{digest_json(vars(self))[:6]}"

    @property
    def path(self) -> str:
        return f"runs/{_folder(self.study)}/{self.read_at}_{self.version}_{self.published_at}.json"


@dataclass(frozen=True)
class Catalog:
    """`outline` describes the study: its models, data sets and settings, without any path."""

    run: PublishedRun
    outline: Mapping[str, Any]
    entries: Sequence[Entry]
    provenance: Mapping[str, Any]


def _folder(study: str) -> str:
    # Only characters that every bucket and file system leaves alone.
    return quote(study, safe="").replace("~", "%7E").replace(".", "%2E").replace("%", "=")


def list_runs(store: Store, study: str | None = None) -> list[PublishedRun]:
    """The runs of one study or of all, the oldest first."""
    runs = []
    for item in store.backend.list("runs" if study is None else f"runs/{_folder(study)}"):
        folder, _, name = item.path.removeprefix("runs/").partition("/")
        if name.endswith(".json") and not name.startswith(".") and name.count("_") == 2:
            runs.append(
                PublishedRun(unquote(folder.replace("=", "%")), *name.removesuffix(".json").split("_"))
            )
    return sorted(runs, key=lambda run: run.published_at)


def current(runs: Sequence[PublishedRun]) -> PublishedRun | None:
    """The last published run of the last read version of a study, so a slow old run cannot hide a new one."""
    if not runs:
        return None
    version = max(runs, key=lambda run: run.read_at).version
    return max((run for run in runs if run.version == version), key=lambda run: run.published_at)


def current_runs(runs: Sequence[PublishedRun]) -> set[PublishedRun | None]:
    """The current run of each study."""
    return {current([run for run in runs if run.study == study]) for study in {run.study for run in runs}}


def read_catalog(store: Store, run: PublishedRun) -> Catalog:
    data = store.backend.read(run.path)
    if data is None:
        raise NotComputedError(f"Run {run.id} has been dropped from {store.location}.")
    fields = unseal(data, f"The catalog of run {run.id}")
    return Catalog(
        run, fields["outline"], [Entry(**entry) for entry in fields["entries"]], fields["provenance"]
    )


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
    entries = [vars(entry) for entry in catalog.entries]
    fields = {"outline": catalog.outline, "entries": entries, "provenance": catalog.provenance}
    store.backend.create(catalog.run.path, seal(fields))
