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

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES, digest_bytes, digest_json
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
from farfield.storage.records import Recipe
from farfield.storage.store import Artifact, Store, register
from farfield.storage.upkeep.gc import last_good_runs, remove_artifacts
from farfield.storage.upkeep.inventory import measure
from farfield.storage.zarrs import Layout

if TYPE_CHECKING:
    import pandas as pd

SPARE_ROWS = "spare_rows"
_CHUNK_ROWS = 2048
_DIGEST_DTYPE = f"S{DIGEST_BYTES}"  # a digest as one item, so that NumPy can sort and compare them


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
    pinned = {key for pin in list_pins(store) for key in pin.keys}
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
    removable += measure(store, _save_rows_by_extractor(store, embeddings, unneeded, needed))
    remove_artifacts(store, removable, lock)


def _save_rows_by_extractor(
    store: Store, embeddings: Sequence[Blocks], unneeded: Mapping[str, Entry], needed: Mapping[str, Entry]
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
        removable |= save_unique_rows(store, extractor, deleted, kept)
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


@dataclass(frozen=True)
class _Rows:
    """Some rows of an embedding, by their ascending `numbers`, with a digest for each."""

    blocks: Blocks
    numbers: Array
    digests: Array

    def distinct_outside(self, known: Array) -> "_Rows":
        """Select one row for each digest that is not in `known`."""
        first = np.sort(np.unique(self.digests, return_index=True)[1])
        chosen = first[~np.isin(self.digests[first], known)]
        return _Rows(self.blocks, self.numbers[chosen], self.digests[chosen])


def save_unique_rows(
    store: Store, extractor: str, deleted: Sequence[Blocks], kept: Sequence[Blocks]
) -> set[str]:
    """Copy the rows that exist only in `deleted`, and not in `kept`, into a new artifact.

    Returns the keys that are now safe to delete. An embedding that shares no row with the others is not among
    them, since a copy would save nothing. Small artifacts of spare rows are merged into the new one, so that
    their number does not grow with each run.
    """
    small = [blocks for blocks in kept if _is_small_spare(blocks)]
    known = np.concatenate([np.empty(0, _DIGEST_DTYPE), *(_stored_rows(blocks).digests for blocks in kept)])
    removable, to_copy = set(), []
    for blocks in deleted:
        stored = _stored_rows(blocks)
        unique = stored.distinct_outside(known)
        if not len(stored.numbers) or np.isin(stored.digests, known).any():
            removable.add(blocks.key)
            to_copy.append(unique)
        known = np.concatenate([known, unique.digests])
    if any(len(rows.numbers) for rows in to_copy):
        _write_spares(store, extractor, [*to_copy, *map(_stored_rows, small)])
        removable |= {blocks.key for blocks in small}
    return removable


def _is_small_spare(blocks: Blocks) -> bool:
    """Check whether this is a finished artifact of spare rows that fills less than one chunk."""
    if blocks.layout.shape[0] >= _CHUNK_ROWS or not blocks.store.has(blocks.key):
        return False
    return blocks.store.open(blocks.key).manifest.recipe.step == SPARE_ROWS


def _stored_rows(blocks: Blocks) -> _Rows:
    """List the written rows, each with its image's digest, or if imported with the digest of its values."""
    layout = blocks.layout
    written = np.setdiff1d(np.arange(layout.blocks), blocks.missing())
    numbers = np.flatnonzero(np.isin(np.arange(layout.shape[0]) // layout.chunk_rows, written))
    if blocks.has_digests:
        return _Rows(blocks, numbers, blocks.array("digest")[:].view(_DIGEST_DTYPE).ravel()[numbers])
    arrays = [blocks.array(name) for name in blocks.layouts]
    digests = []
    for block in written:
        values = np.hstack([array[layout.rows_of(block)] for array in arrays])
        digests += [digest_bytes(row.tobytes()) for row in values]
    return _Rows(blocks, numbers, np.array(digests, _DIGEST_DTYPE))


def _write_spares(store: Store, extractor: str, sources: Sequence[_Rows]) -> None:
    """Copy these rows into one new artifact of spare rows, and register it under the extractor."""
    digests = np.concatenate([rows.digests for rows in sources])
    numbers = np.concatenate([rows.numbers for rows in sources])
    origins = np.repeat(np.arange(len(sources)), [len(rows.numbers) for rows in sources])
    recipe = Recipe(SPARE_ROWS, 1, {"extractor": extractor, "images": digest_bytes(digests.tobytes()).hex()})
    count = len(digests)
    layouts = {
        name: Layout(layout.dimensions, (count, *layout.shape[1:]), layout.dtype, min(count, _CHUNK_ROWS))
        for name, layout in sources[0].blocks.layouts.items()
    }
    as_bytes = digests.view(np.uint8).reshape(count, DIGEST_BYTES)
    target = Blocks.begin(store, recipe.key, layouts, {"digest": (("sample", "byte"), as_bytes)})
    for block in target.missing():
        span = target.layout.rows_of(block)
        parts = [
            (sources[origin].blocks, numbers[span][origins[span] == origin])
            for origin in np.unique(origins[span])
        ]
        target.write(
            block,
            {name: np.concatenate([old.array(name).take(rows) for old, rows in parts]) for name in layouts},
        )
    target.finish(recipe, {"rows": count, "width": target.layout.shape[1]})
    register(store, extractor, target.key)
