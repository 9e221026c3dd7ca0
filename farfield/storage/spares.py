"""Keeping apart the rows that exist only in embeddings which are about to go.

Spare rows are stored and registered like any embedding, so an image that comes back is copied from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES, digest_bytes
from farfield.storage.blocks import Blocks, register
from farfield.storage.records import Recipe
from farfield.storage.store import Store
from farfield.storage.zarrs import Layout

SPARE_ROWS = "spare_rows"
_CHUNK_ROWS = 2048
_ITEM = f"S{DIGEST_BYTES}"  # a digest as one item, so that NumPy can sort and compare them


@dataclass(frozen=True)
class _Rows:
    """Some rows of an embedding, by their ascending `numbers`, with a digest for each."""

    blocks: Blocks
    numbers: Array
    digests: Array

    def distinct_outside(self, known: Array) -> "_Rows":
        first = np.sort(np.unique(self.digests, return_index=True)[1])
        chosen = first[~np.isin(self.digests[first], known)]
        return _Rows(self.blocks, self.numbers[chosen], self.digests[chosen])


def rescue_rows(store: Store, extractor: str, going: Sequence[Blocks], staying: Sequence[Blocks]) -> set[str]:
    """Keep apart each row of `going` that `staying` lacks, and return the keys that may now be removed.

    An embedding that shares no row with the others stays as it is, since a copy would save nothing. Small
    sets of spare rows are merged into the new one, so that their number does not grow with each run.
    """
    small = [blocks for blocks in staying if _is_small_spare(blocks)]
    known = np.concatenate([np.empty(0, _ITEM), *(_stored_rows(blocks).digests for blocks in staying)])
    removable, rescued = set(), []
    for blocks in going:
        stored = _stored_rows(blocks)
        unique = stored.distinct_outside(known)
        if not len(stored.numbers) or np.isin(stored.digests, known).any():
            removable.add(blocks.key)
            rescued.append(unique)
        known = np.concatenate([known, unique.digests])
    if any(len(rows.numbers) for rows in rescued):
        _write_spares(store, extractor, [*rescued, *map(_stored_rows, small)])
        removable |= {blocks.key for blocks in small}
    return removable


def _is_small_spare(blocks: Blocks) -> bool:
    if blocks.layout.shape[0] >= _CHUNK_ROWS or not blocks.store.has(blocks.key):
        return False
    return blocks.store.open(blocks.key).manifest.recipe.step == SPARE_ROWS


def _stored_rows(blocks: Blocks) -> _Rows:
    """The written rows. Each is known by its image's digest, or if imported by that of its values."""
    layout = blocks.layout
    written = np.setdiff1d(np.arange(layout.blocks), blocks.missing())
    numbers = np.flatnonzero(np.isin(np.arange(layout.shape[0]) // layout.chunk_rows, written))
    if blocks.has_digests:
        return _Rows(blocks, numbers, blocks.array("digest")[:].view(_ITEM).ravel()[numbers])
    arrays = [blocks.array(name) for name in blocks.layouts]
    digests = []
    for block in written:
        values = np.hstack([array[layout.rows_of(block)] for array in arrays])
        digests += [digest_bytes(row.tobytes()) for row in values]
    return _Rows(blocks, numbers, np.array(digests, _ITEM))


def _write_spares(store: Store, extractor: str, sources: Sequence[_Rows]) -> None:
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
    register(target, extractor)
