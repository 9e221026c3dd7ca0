"""The earlier versions of a set that changes, each of which has a whole copy of its rows.

Like thinning, this needs the store to itself. If it is busy or damaged, the work is left to the next change.
"""

import contextlib
import logging
import weakref
from collections.abc import Collection, Iterator

from farfield.errors import FarfieldError
from farfield.storage.blocks import Blocks, registered
from farfield.storage.catalog import list_runs
from farfield.storage.leases import Lease, StoreBusyError, collector_lock
from farfield.storage.pins import Pin, list_pins, write_pin
from farfield.storage.store import Store
from farfield.storage.upkeep.gc import needed_keys, remove_artifacts
from farfield.storage.upkeep.inventory import measure
from farfield.storage.upkeep.spares import is_spare, redundant, save_unique_rows

_MIN_SHARED = 0.5  # below this, copying a version's own rows writes more than removing it frees

BEING_READ: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()
"""The arrays behind this process's lazy Datasets, with the keys of their embeddings, which stay."""

log = logging.getLogger(__name__)


def pinned_versions(store: Store, pin: Pin) -> list[Pin]:
    """List the stored pins of the same images as `pin`, under the same model."""
    return [other for other in list_pins(store, pin.data, pin.model) if other.selection == pin.selection]


def maybe_in_use(store: Store) -> set[str]:
    """Return the keys of the embeddings that a lazy Dataset may be reading, in this process or another."""
    return {*BEING_READ.values(), *(key for pin in list_pins(store) for key in pin.replaced)}


def supersede(store: Store, pin: Pin, extractor: str) -> None:
    """Unpin the earlier versions of a pin's set, and pin the rows that only they hold as spare rows.

    Then remove copies as `remove_copies` does. The versions that the pin has `replaced` stay until the set's
    next change, since someone may still be reading them.
    """
    if all(other.path == pin.path for other in pinned_versions(store, pin)):
        return
    with _leaving_for_later(), collector_lock(store) as lock:
        _unpin_earlier(store, pin, extractor, lock)
        _remove_copies(store, [extractor], lock)


def remove_copies(store: Store, extractors: Collection[str]) -> None:
    """Delete these extractors' unused embeddings whose every row is in one that a run or a pin needs.

    Call it after a run, once that has released its lease.
    """
    with _leaving_for_later(), collector_lock(store) as lock:
        _remove_copies(store, extractors, lock)


@contextlib.contextmanager
def _leaving_for_later() -> Iterator[None]:
    try:
        yield
    except StoreBusyError:
        log.debug("The store is in use by another job, so earlier copies of these rows stay for now.")
    except FarfieldError as error:
        log.warning("Earlier copies of these rows stay for now. %s", error)


def _unpin_earlier(store: Store, pin: Pin, extractor: str, lock: Lease) -> None:
    """Replace the pins of earlier versions by one of spare rows."""
    pins = pinned_versions(store, pin)
    pinned = {other.embedding for other in pins}
    embeddings = {blocks.key: blocks for blocks in _finished(store, extractor) if blocks.key in pinned}
    if pin.path not in {other.path for other in pins} or pin.embedding not in embeddings:
        return  # another job has superseded or forgotten it meanwhile
    current = embeddings.pop(pin.embedding)
    spares = {key: blocks for key, blocks in embeddings.items() if is_spare(blocks)}
    versions = {key: blocks for key, blocks in embeddings.items() if key not in spares}
    returned = redundant(list(spares.values()), [current])
    kept = [current, *(blocks for key, blocks in spares.items() if key not in returned)]
    saved = save_unique_rows(store, extractor, list(versions.values()), kept, min_shared=_MIN_SHARED)
    lock.check()
    if saved.spare:  # before any pin goes, so that a crash leaves no row without one
        write_pin(store, Pin(pin.data, pin.model, saved.spare, [saved.spare], pin.selection))
    superseded = {*saved.removable, *returned, pin.embedding}
    for other in pins:
        if other.embedding in superseded and other.path != pin.path:
            store.backend.delete(other.path)


def _remove_copies(store: Store, extractors: Collection[str], lock: Lease) -> None:
    keep, needed = maybe_in_use(store), needed_keys(store, list_runs(store))
    for extractor in extractors:
        embeddings = _finished(store, extractor)
        unused = [blocks for blocks in embeddings if blocks.key not in needed and blocks.key not in keep]
        if copies := redundant(unused, [blocks for blocks in embeddings if blocks.key in needed]):
            remove_artifacts(store, measure(store, copies), lock)


def _finished(store: Store, extractor: str) -> list[Blocks]:
    return [blocks for blocks in registered(store, extractor) if store.has(blocks.key)]
