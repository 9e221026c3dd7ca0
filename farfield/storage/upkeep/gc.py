"""Garbage collection: deleting what no kept run and no pin needs, and finding the runs that must be kept."""

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

from farfield.errors import DamagedArtifactError, NotComputedError, require_known
from farfield.storage import provenance
from farfield.storage.catalog import (
    CLOCK_TOLERANCE,
    Catalog,
    PublishedRun,
    current,
    current_runs,
    list_runs,
    read_catalog,
)
from farfield.storage.leases import Lease, collector_lock
from farfield.storage.pins import list_pins
from farfield.storage.provenance import parse_time
from farfield.storage.store import FACTORIES, HEADER, Store, manifest_path
from farfield.storage.upkeep.inventory import (
    Garbage,
    StoredArtifact,
    find_garbage,
    measure,
    stored_keys,
)


def collect(
    store: Store,
    *,
    delete: bool = False,
    embeddings: bool = False,
    drop: Collection[str] = (),
    older_than: timedelta | None = None,
) -> Garbage:
    """Find the garbage, and with `delete` remove it.

    `embeddings` includes unused embeddings and trained networks. The runs whose ids are in `drop` are
    dropped, and so are those `older_than` an age, apart from each study's current and last good runs.
    """
    for name in drop:
        require_known("run", name, (run.id for run in list_runs(store)))
    with collector_lock(store) if delete else contextlib.nullcontext() as lock:
        runs = list_runs(store)
        expired = set()
        if older_than is not None:
            now = parse_time(provenance.now())
            if lock:  # by the slower clock, so that no more is deleted than a dry run showed
                stored = datetime.fromtimestamp(lock.stored_at(), UTC)
                now = stored if now - stored > CLOCK_TOLERANCE else now
            expired = _expired(runs, now, older_than)
            for study in {run.study for run in expired}:
                left = [run for run in runs if run.study == study and run.id not in drop]
                expired -= last_good_runs(store, left)
        dropped = [run for run in runs if run.id in drop or run in expired]
        needed = needed_keys(store, set(runs) - set(dropped))
        garbage = find_garbage(store, measure(store, stored_keys(store)), needed, dropped, embeddings)
        if lock:
            # References are deleted before their targets, so a crash at any point leaves a valid store.
            for run in dropped:
                _delete(store, (run.marker_path, run.pack_path, run.catalog_path), lock)
            remove_artifacts(store, garbage.artifacts, lock)
            _delete(store, [*(file.path for file in garbage.leftovers), *lock.expired()], lock)
    return garbage


def needed_keys(store: Store, runs: Iterable[PublishedRun]) -> set[str]:
    """Collect the keys that any pin, or a whole one of these runs, names."""
    needed = {key for pin in list_pins(store) for key in pin.keys}
    for run in runs:
        if not run.thinned:
            needed.update(entry.key for entry in read_catalog(store, run).entries if entry.key)
    return needed


def remove_artifacts(store: Store, artifacts: Sequence[StoredArtifact], lock: Lease) -> None:
    """Delete artifacts: first their manifests, registrations and headers, and then their data."""
    keys = {stored.key for stored in artifacts}
    registered = (*store.backend.list("extractors"), *store.backend.list(FACTORIES))
    markers = [item.path for item in registered if item.path.split("/")[-1] in keys]
    files = [file.path for stored in artifacts for file in stored.files]
    files.sort(key=lambda path: not path.endswith(HEADER))
    _delete(store, [*map(manifest_path, sorted(keys)), *markers, *files], lock)


def _delete(store: Store, paths: Iterable[str], lock: Lease) -> None:
    """Delete files in order, and stop if the lock is lost."""
    for path in paths:
        lock.check()
        store.backend.delete(path)


def _expired(runs: Sequence[PublishedRun], now: datetime, age: timedelta) -> set[PublishedRun]:
    """Select the runs older than `age`, apart from each study's current one.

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


def last_good_runs(store: Store, runs: Sequence[PublishedRun]) -> set[PublishedRun]:
    """Select the runs that neither `keep_runs` nor age removes, since later runs lack some of their results.

    A model's best run is the newest in which it finished. If there is none, as when one of its detectors
    always fails, it is the newest of those in which most of its entries are done.

    These are a study's newest complete run, and the best run for each model of the current one.
    """
    models: set[str] | None = None
    best: dict[str, tuple[float, PublishedRun]] = {}
    complete: set[PublishedRun] = set()
    for catalog in _newest_first(store, runs):
        if models is None:
            models = {entry.model for entry in catalog.entries if entry.model}
        done = Counter(entry.model for entry in catalog.entries if entry.state == "done")
        unfinished = {entry.model for entry in catalog.entries if entry.state != "done"}
        for model in models & done.keys():
            progress = done[model] if model in unfinished else math.inf
            if model not in best or progress > best[model][0]:
                best[model] = progress, catalog.run
        if not unfinished and not complete:
            complete.add(catalog.run)
        if complete and all(model in best and best[model][0] == math.inf for model in models):
            break
    return complete | {run for _, run in best.values()}


def _newest_first(store: Store, runs: Sequence[PublishedRun]) -> Iterator[Catalog]:
    """Yield the readable catalogs of the whole runs, starting with the current one."""
    latest = current(runs)
    for run in sorted(runs, key=lambda run: (run == latest, run.published_at), reverse=True):
        if not run.thinned:
            with contextlib.suppress(DamagedArtifactError, NotComputedError):
                yield read_catalog(store, run)
