"""An index of which embeddings hold some images, so that many small sets need not each search the store."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import digest_json
from farfield.features.data.fingerprints import cached
from farfield.steps.embedding.planner import Embed
from farfield.steps.rows import DIGESTS
from farfield.storage.store import Store, registered_keys

_KEYS_CACHED_TOGETHER = 12
_MAX_HOLDERS = 4  # of one image that are still to be embedded


class RowHolders:
    """Finds the embeddings that hold the images of `digests` (N, 16), in one pass for each extractor."""

    def __init__(self, store: Store, digests: Array) -> None:
        self._store, self._wanted = store, np.unique(_hashes(digests.tobytes()))
        self._finished: dict[str, dict[int, str]] = {}
        self._unfinished: dict[str, dict[int, list[str]]] = {}

    def has_rows(self, extractor: str, digests: Array) -> Array:
        """Mask the images of `digests` (M, 16) that a finished embedding holds."""
        self._search(extractor)
        return np.array(
            [image in self._finished[extractor] for image in _hashes(digests.tobytes()).tolist()], bool
        )

    def narrow(self, step: Embed, done: Collection[str]) -> Embed:
        """Tell a step which embeddings to copy from: stored ones, and those of the steps that came before."""
        self._search(step.extractor)
        finished, unfinished = self._finished[step.extractor], self._unfinished[step.extractor]
        if step.recipe.key in done:
            finished |= dict.fromkeys(step.listing.hashes.tolist(), step.recipe.key)
            return step
        keys: dict[str, None] = {}
        for image in step.listing.hashes.tolist():
            if image in finished:
                keys[finished[image]] = None
                continue
            keys |= dict.fromkeys(unfinished[image])
            if step.recipe.key not in unfinished[image] and len(unfinished[image]) < _MAX_HOLDERS:
                unfinished[image].append(step.recipe.key)
        return dataclasses.replace(step, holders=list(keys))

    def _search(self, extractor: str) -> None:
        if extractor in self._finished:
            return
        finished, unfinished = dict[int, str](), defaultdict[int, list[str]](list)
        for key, held in _held_images(self._store, extractor) if len(self._wanted) else ():
            places = np.searchsorted(self._wanted, held).clip(max=len(self._wanted) - 1)
            images = held[self._wanted[places] == held].tolist()
            if images and self._store.has(key):
                finished |= dict.fromkeys(images, key)
                continue
            for image in images:
                unfinished[image].append(key)
        self._finished[extractor], self._unfinished[extractor] = finished, unfinished


def _held_images(store: Store, extractor: str) -> Iterator[tuple[str, Array]]:
    """Yield the key and the images' hashes of each of an extractor's embeddings.

    A key fixes its images, so they are cached on this machine, for a few embeddings at a time.
    """
    oldest_first = registered_keys(store, extractor)[::-1]
    for span in spans(len(oldest_first), _KEYS_CACHED_TOGETHER):
        keys, name = oldest_first[span], ["holders", store.location, extractor, span.start]
        ends, hashes = cached(name, digest_json(keys), functools.partial(_read_hashes, store, keys))
        yield from zip(keys, np.split(hashes, ends[:-1]), strict=True)


def _read_hashes(store: Store, keys: Sequence[str]) -> tuple[list[int], Array]:
    """Read the hashes of some embeddings' images end to end, with the place at which each embedding ends."""
    from farfield.storage.blocks import Blocks

    found = [Blocks.find(store, key) for key in keys]
    hashes = [_hashes(blocks.array(DIGESTS)[:].tobytes() if blocks else b"") for blocks in found]
    return list(itertools.accumulate(map(len, hashes))), np.concatenate(hashes)


def _hashes(digests: bytes) -> Array:
    """Take the first 64 bits of each digest."""
    return np.frombuffer(digests, np.uint64)[::2]
