"""Removing what no kept run needs."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from farfield.errors import require_known
from farfield.storage.backend import SCRATCH, Stored
from farfield.storage.blocks import HEADER
from farfield.storage.catalog import PublishedRun, current_runs, list_runs
from farfield.storage.inventory import StoredArtifact, attempt_of, take_inventory
from farfield.storage.leases import Lease, collector_lock
from farfield.storage.provenance import parse_time
from farfield.storage.store import SHARED, Store, manifest_path


@dataclass(frozen=True)
class Garbage:
    """What goes. `spared` holds unused embeddings and networks, which go only when asked for."""

    runs: Sequence[PublishedRun]
    artifacts: Sequence[StoredArtifact]
    leftovers: Sequence[Stored]
    spared: Sequence[StoredArtifact]

    @property
    def size(self) -> int:
        return sum(item.size for item in self.artifacts) + sum(item.size for item in self.leftovers)


def collect(
    store: Store,
    *,
    delete: bool = False,
    embeddings: bool = False,
    drop: Collection[str] = (),
    older_than: timedelta | None = None,
) -> Garbage:
    """Find the garbage, and with `delete` remove it. Age never drops a study's current run."""
    with collector_lock(store) if delete else contextlib.nullcontext() as lock:
        garbage = _find(store, embeddings, drop, older_than)
        if lock:
            gone = {stored.key for stored in garbage.artifacts}
            files = [file.path for stored in garbage.artifacts for file in stored.files]
            # Whatever names a thing goes before the thing, so a crash at any point leaves a sound store.
            for path in (
                *(run.path for run in garbage.runs),
                *(manifest_path(key) for key in sorted(gone)),
                *(item.path for item in store.backend.list("extractors") if item.path.split("/")[-1] in gone),
                *sorted(files, key=lambda path: not path.endswith(HEADER)),
                *(item.path for item in garbage.leftovers),
                *_expired_leases(store, lock),
            ):
                lock.check()
                store.backend.delete(path)
    return garbage


def _expired_leases(store: Store, lock: Lease) -> set[str]:
    listed = {item.path for item in store.backend.list("leases")}
    return listed - {
        lock.path,
        *lock.others(),
    }  # in this order, so that a job which arrives in between is spared


def _find(store: Store, embeddings: bool, drop: Collection[str], older_than: timedelta | None) -> Garbage:
    runs = list_runs(store)
    for name in drop:
        require_known("run", name, (run.id for run in runs))
    latest = current_runs(runs)
    dropped = [
        run
        for run in runs
        if run.id in drop
        or (
            older_than is not None
            and run not in latest
            and datetime.now(UTC) - parse_time(run.published_at) > older_than
        )
    ]
    artifacts, spared = [], []
    leftovers = store.backend.list(SCRATCH) + (store.backend.list("set-aside") if embeddings else [])
    for stored in take_inventory(store, [run for run in runs if run not in dropped]):
        if not stored.uses and (embeddings or not stored.expensive):
            artifacts.append(stored)
            continue
        if not stored.uses:
            spared.append(stored)
        kept = {stored.manifest.attempt} if stored.manifest else {SHARED}
        if not embeddings:
            kept.add(SHARED)
        leftovers += [file for file in stored.files if attempt_of(file) not in kept]
    return Garbage(dropped, artifacts, leftovers, spared)
