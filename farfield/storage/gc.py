"""Removing what no kept run and no pin needs."""

import contextlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from farfield.errors import require_known
from farfield.storage import provenance
from farfield.storage.backend import OWN_SCRATCH, SCRATCH, Stored
from farfield.storage.catalog import PublishedRun, current_runs, list_runs, read_catalog
from farfield.storage.inventory import StoredArtifact, attempt_of, measure, stored_keys
from farfield.storage.last_good import last_good_runs
from farfield.storage.leases import Lease, collector_lock
from farfield.storage.ordering import CLOCK_TOLERANCE
from farfield.storage.pins import list_pins
from farfield.storage.provenance import STAMP, parse_time
from farfield.storage.store import HEADER, SHARED, Store, manifest_path

_SET_ASIDE = re.compile(f"set-aside/{STAMP}/")


@dataclass(frozen=True)
class Garbage:
    """What goes. `spared` holds unused embeddings and networks, which go only when asked for."""

    runs: Sequence[PublishedRun]
    artifacts: Sequence[StoredArtifact]
    leftovers: Sequence[Stored]
    spared: Sequence[StoredArtifact]

    @property
    def size(self) -> int:
        sizes = [
            *(run.size for run in self.runs),
            *(stored.size for stored in self.artifacts),
            *(file.size for file in self.leftovers),
        ]
        return sum(sizes)


def collect(
    store: Store,
    *,
    delete: bool = False,
    embeddings: bool = False,
    drop: Collection[str] = (),
    older_than: timedelta | None = None,
) -> Garbage:
    """Find the garbage, and with `delete` remove it. Age drops no current or last good run of a study."""
    for name in drop:
        require_known("run", name, (run.id for run in list_runs(store)))
    with collector_lock(store) if delete else contextlib.nullcontext() as lock:
        runs = list_runs(store)
        expired = set()
        if older_than is not None:
            now = parse_time(provenance.now())
            if lock:  # by the slower clock, so that no more goes than a dry run showed
                stored = datetime.fromtimestamp(lock.stored_at(), UTC)
                now = stored if now - stored > CLOCK_TOLERANCE else now
            expired = _expired(runs, now, older_than)
            for study in {run.study for run in expired}:
                left = [run for run in runs if run.study == study and run.id not in drop]
                expired -= last_good_runs(store, left)
        dropped = [run for run in runs if run.id in drop or run in expired]
        needed = {key for pin in list_pins(store) for key in pin.keys}
        for run in set(runs) - set(dropped):
            if not run.thinned:
                needed.update(entry.key for entry in read_catalog(store, run).entries if entry.key)
        garbage = find_garbage(store, measure(store, stored_keys(store)), needed, dropped, embeddings)
        if lock:
            # Whatever names a thing goes before the thing, so a crash at any point leaves a sound store.
            for run in dropped:
                _delete(store, (run.marker_path, run.pack_path, run.catalog_path), lock)
            remove_artifacts(store, garbage.artifacts, lock)
            _delete(store, [*(file.path for file in garbage.leftovers), *lock.expired()], lock)
    return garbage


def find_garbage(
    store: Store,
    inventory: Iterable[StoredArtifact],
    needed: Collection[str],
    dropped: Sequence[PublishedRun] = (),
    embeddings: bool = False,
) -> Garbage:
    """Sort these artifacts into those that go and those that are spared, and find the lost attempts."""
    artifacts, spared = [], []
    leftovers = [file for file in store.backend.list(SCRATCH) if file.path.startswith(OWN_SCRATCH)]
    if embeddings:
        leftovers += [file for file in store.backend.list("set-aside") if _SET_ASIDE.match(file.path)]
    for stored in inventory:
        if stored.key not in needed:
            if embeddings or not stored.expensive:
                artifacts.append(stored)
                continue
            spared.append(stored)
        kept = {stored.manifest.attempt} if stored.manifest else {SHARED}
        if not embeddings:
            kept.add(SHARED)
        leftovers += [file for file in stored.files if attempt_of(file) not in kept]
    return Garbage(list(dropped), artifacts, leftovers, spared)


def remove_artifacts(store: Store, artifacts: Sequence[StoredArtifact], lock: Lease) -> None:
    """Delete artifacts: first their manifests, registrations and headers, and then their data."""
    keys = {stored.key for stored in artifacts}
    markers = [item.path for item in store.backend.list("extractors") if item.path.split("/")[-1] in keys]
    files = [file.path for stored in artifacts for file in stored.files]
    files.sort(key=lambda path: not path.endswith(HEADER))
    _delete(store, [*map(manifest_path, sorted(keys)), *markers, *files], lock)


def _delete(store: Store, paths: Iterable[str], lock: Lease) -> None:
    for path in paths:
        lock.check()
        store.backend.delete(path)


def _expired(runs: Sequence[PublishedRun], now: datetime, age: timedelta) -> set[PublishedRun]:
    """The runs older than `age`, apart from each study's current one.

    Release 0.1.0 dated a run by its machine's clock. If a current run is dated later than its file was
    written, the runs written after it may be the newer ones, and they stay too.
    """
    latest = {run.study: run for run in current_runs(runs)}
    expired = set()
    for run in runs:
        newest = latest[run.study]
        misdated = (parse_time(newest.published_at) - CLOCK_TOLERANCE).timestamp() > newest.stored_at
        may_be_newest = run == newest or (misdated and run.stored_at > newest.stored_at)
        if not may_be_newest and now - parse_time(run.published_at) > age:
            expired.add(run)
    return expired
