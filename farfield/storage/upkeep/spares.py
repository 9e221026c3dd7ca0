"""Spare rows: those of images that have left their set, kept without the embeddings that held them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES, digest_bytes
from farfield.storage.blocks import Blocks
from farfield.storage.records import Recipe
from farfield.storage.store import Store, register
from farfield.storage.zarrs import Layout

SPARE_ROWS = "spare_rows"
_CHUNK_ROWS = 2048
_DIGEST_DTYPE = f"S{DIGEST_BYTES}"  # a digest as one item, so that NumPy can sort and compare them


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


@dataclass(frozen=True)
class SavedRows:
    """The keys that are now safe to delete, and that of the new artifact of spare rows if there is one."""

    removable: set[str]
    spare: str | None = None


def save_unique_rows(
    store: Store,
    extractor: str,
    deleted: Sequence[Blocks],
    kept: Sequence[Blocks],
    *,
    pinned: Collection[str] = (),
    min_shared: float = 0,
) -> SavedRows:
    """Copy the rows that exist only in `deleted`, and not in `kept`, into a new artifact.

    An embedding that shares no row with the others, or less than the fraction `min_shared` of its rows, is
    not removable, since a copy would save too little. Small artifacts of spare rows that are not `pinned` are
    merged into the new one, so that their number does not grow with each run.
    """
    small = [
        blocks
        for blocks in kept
        if blocks.layout.shape[0] < _CHUNK_ROWS and blocks.key not in pinned and is_spare(blocks)
    ]
    known = _digests(kept)
    removable, to_copy = set(), []
    for blocks in deleted:
        stored = _stored_rows(blocks)
        unique = stored.distinct_outside(known)
        shared = np.isin(stored.digests, known)
        if not len(shared) or (shared.any() and shared.mean() >= min_shared):
            removable.add(blocks.key)
            to_copy.append(unique)
        known = np.concatenate([known, unique.digests])
    if not any(len(rows.numbers) for rows in to_copy):
        return SavedRows(removable)
    spare = _write_spares(store, extractor, [*to_copy, *map(_stored_rows, small)])
    return SavedRows(removable | {blocks.key for blocks in small}, spare)


def redundant(embeddings: Sequence[Blocks], kept: Sequence[Blocks]) -> set[str]:
    """Return the keys of those embeddings whose every row is also in one of `kept`."""
    if not embeddings:
        return set()
    digests = [_stored_rows(blocks).digests for blocks in embeddings]
    is_kept = np.isin(np.concatenate(digests), _digests(kept))
    parts = np.split(is_kept, np.cumsum([len(part) for part in digests[:-1]], dtype=int))
    return {blocks.key for blocks, part in zip(embeddings, parts, strict=True) if part.all()}


def is_spare(blocks: Blocks) -> bool:
    """Check whether this is a finished artifact of spare rows."""
    return blocks.store.has(blocks.key) and blocks.store.open(blocks.key).manifest.recipe.step == SPARE_ROWS


def _digests(embeddings: Sequence[Blocks]) -> Array:
    return np.concatenate(
        [np.empty(0, _DIGEST_DTYPE), *(_stored_rows(blocks).digests for blocks in embeddings)]
    )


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


def _write_spares(store: Store, extractor: str, sources: Sequence[_Rows]) -> str:
    """Copy these rows into one new artifact of spare rows, registered under the extractor. Return its key."""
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
    return target.key
