"""`keep_runs`: older runs keep their tables, and lose the arrays that no kept run needs.

A run is thinned in four stages, and a crash between any two loses nothing:

1. A marker says that its artifacts are still to be removed.
2. Its pack is written, and then its catalog is deleted, so no catalog ever names a missing artifact.
3. The rows that exist only in its embeddings are copied into an artifact of spare rows. That is registered
   like any embedding, so an image that comes back is copied from it.
4. Its artifacts are deleted, and then the marker. The next thinning finishes any run that still has one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farfield._utils.hashing import digest_json
from farfield.storage.blocks import Blocks, registered
from farfield.storage.catalog import (
    Catalog,
    Entry,
    PublishedRun,
    current,
    list_runs,
    read_catalog,
    runs_to_finish,
)
from farfield.storage.leases import Lease, collector_lock
from farfield.storage.packs import encode_pack, tables_of
from farfield.storage.pins import list_pins
from farfield.storage.store import Artifact, Store
from farfield.storage.upkeep.gc import last_good_runs, remove_artifacts
from farfield.storage.upkeep.inventory import measure
from farfield.storage.upkeep.spares import save_unique_rows
from farfield.storage.upkeep.versions import maybe_in_use

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Kept:
    """The remains of a thinned run: some `files` of each artifact, and `tables` made from its arrays."""

    files: Callable[[Artifact], Mapping[str, bytes]] = tables_of
    tables: Callable[[Catalog], Mapping[str, "pd.DataFrame"]] = lambda _: {}


def thin(store: Store, study: str, keep_runs: int, kept: Kept) -> list[PublishedRun]:
    """Thin all of a study's runs but `keep_runs` and its last good ones, and return those that were thinned.

    Raises `StoreBusyError`, with nothing changed, while any job holds a lease.
    """
    if not _surplus(store, study, keep_runs) and not runs_to_finish(store, study):
        return []
    with collector_lock(store) as lock:
        for run in _surplus(store, study, keep_runs):
            _pack(store, run, kept, lock)
        thinned = runs_to_finish(store, study)
        _remove_unneeded(store, thinned, lock)
        for run in thinned:
            store.backend.delete(run.marker_path)
    return thinned


def _surplus(store: Store, study: str, keep_runs: int) -> list[PublishedRun]:
    """List the runs to thin: all whole ones but the current one, the newest others and the last good ones."""
    runs = list_runs(store, study)
    latest = current(runs)
    others = [run for run in runs if not run.thinned and run != latest]
    older = others[: max(0, len(others) - (keep_runs - 1))]
    good = last_good_runs(store, runs) if older else set()  # so most calls read no catalog
    return [run for run in older if run not in good]


def _pack(store: Store, run: PublishedRun, kept: Kept, lock: Lease) -> None:
    """Write a run's marker and pack, and then delete its catalog."""
    store.backend.delete(run.pack_path)  # one left by a crash may since have been damaged
    catalog = read_catalog(store, run)
    keys = {entry.key for entry in catalog.entries if entry.key and entry.state == "done"}
    artifacts = (store.open(key) for key in sorted(keys) if store.has(key))
    contents = ((artifact.manifest, kept.files(artifact)) for artifact in artifacts)
    pack = encode_pack(store.backend.read(run.catalog_path) or b"", kept.tables(catalog), contents)
    lock.check()
    store.backend.create(run.marker_path, b"")
    store.backend.create(run.pack_path, pack)
    store.backend.delete(run.catalog_path)


def _entries(store: Store, runs: Sequence[PublishedRun]) -> dict[str, Entry]:
    """Map each key of these runs to an entry that names it. The keys of the newest run come first."""
    catalogs = (read_catalog(store, run) for run in reversed(runs))
    return {entry.key: entry for catalog in catalogs for entry in catalog.entries if entry.key}


def _remove_unneeded(store: Store, thinned: Sequence[PublishedRun], lock: Lease) -> None:
    """Delete the thinned runs' artifacts that no whole run or pin needs. Networks and unique rows stay."""
    needed = _entries(store, [run for run in list_runs(store) if not run.thinned])
    pinned = {key for pin in list_pins(store) for key in pin.keys} | maybe_in_use(store)
    unneeded = {
        key: entry
        for key, entry in _entries(store, thinned).items()
        if key not in needed and key not in pinned
    }
    artifacts = {stored.key: stored for stored in measure(store, unneeded)}
    embeddings = [
        blocks for key in unneeded if artifacts[key].has_blocks and (blocks := Blocks.find(store, key))
    ]
    removable = [stored for stored in artifacts.values() if not stored.has_blocks and not stored.is_network]
    removable += measure(store, _save_rows_by_extractor(store, embeddings, unneeded, needed, pinned))
    remove_artifacts(store, removable, lock)


def _save_rows_by_extractor(
    store: Store,
    embeddings: Sequence[Blocks],
    unneeded: Mapping[str, Entry],
    needed: Mapping[str, Entry],
    pinned: Collection[str],
) -> set[str]:
    """Call `save_unique_rows` for each extractor of these embeddings, and return the keys safe to delete."""
    markers = (item.path.split("/") for item in store.backend.list("extractors"))
    extractors = {parts[-1]: parts[1] for parts in markers}
    removable = set()
    by_extractor = defaultdict(list)
    for blocks in embeddings:
        if not blocks.has_digests:
            by_extractor[_importer(blocks, unneeded[blocks.key])].append(blocks)
        elif blocks.key in extractors:
            by_extractor[extractors[blocks.key]].append(blocks)
        else:  # it was never filled, or an earlier thinning had begun to remove it
            removable.add(blocks.key)
    for extractor, deleted in by_extractor.items():
        kept = [blocks for blocks in registered(store, extractor) if blocks.key not in unneeded]
        if not deleted[0].has_digests:
            kept += _imports(store, extractor, {unneeded[blocks.key].step for blocks in deleted}, needed)
        removable |= save_unique_rows(store, extractor, deleted, kept, pinned=pinned).removable
    return removable


def _importer(blocks: Blocks, entry: Entry) -> str:
    """Identify precomputed embeddings by the model's name and the widths of its arrays."""
    return digest_json([entry.model, {name: layout.shape[1:] for name, layout in blocks.layouts.items()}])


def _imports(
    store: Store, importer: str, steps: Collection[str], needed: Mapping[str, Entry]
) -> list[Blocks]:
    """Find the needed embeddings that were imported for the same model."""
    candidates = (Blocks.find(store, key) for key, entry in needed.items() if entry.step in steps)
    return [blocks for blocks in candidates if blocks and _importer(blocks, needed[blocks.key]) == importer]
