"""Dating runs so that their order does not depend on one machine's clock.

A run's times go by the storage's clock. They are also later than those of every run that it could see, so
the order holds even where that clock, or an earlier writer's, was ahead.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from farfield.storage import provenance
from farfield.storage.backend import scratch_path
from farfield.storage.catalog import PublishedRun, list_runs
from farfield.storage.provenance import format_time, parse_time
from farfield.storage.store import Store

CLOCK_TOLERANCE = timedelta(seconds=5)
"""Clocks that differ by less are taken to agree. S3 gives whole seconds, and a request takes time."""

_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class ReadTime:
    """When a study was read: at `time` by this machine's clock, and after the `earlier` readings."""

    time: str
    earlier: tuple[str, ...]


def begin_reading(store: Store, study: str) -> ReadTime:
    """Note the moment before a study's inputs are read. This writes nothing."""
    store.exists()  # a store of a newer format is refused before anything is read
    readings = sorted(run.read_at for run in list_runs(store, study))
    return ReadTime(provenance.now(), tuple(readings[-1:]))


def date_run(store: Store, study: str, read: ReadTime, version: str) -> PublishedRun:
    """The name under which to publish a run now."""
    offset = clock_offset(store)
    read_at = _after(parse_time(read.time) + offset, read.earlier)
    published = [run.published_at for run in list_runs(store, study)]
    published_at = _after(parse_time(provenance.now()) + offset, published)
    return PublishedRun(study, read_at, version, published_at)


def clock_offset(store: Store) -> timedelta:
    """How far the storage's clock is ahead of this machine's, measured by writing a file."""
    folder = scratch_path()
    store.backend.touch(f"{folder}/probe")
    local = parse_time(provenance.now())
    offsets = [datetime.fromtimestamp(probe.modified, UTC) - local for probe in store.backend.list(folder)]
    store.backend.delete(f"{folder}/probe")
    return offsets[0] if offsets and abs(offsets[0]) > CLOCK_TOLERANCE else timedelta(0)


def _after(time: datetime, stamps: Iterable[str]) -> str:
    return format_time(max([time, *(parse_time(stamp) + _TICK for stamp in stamps)]))
