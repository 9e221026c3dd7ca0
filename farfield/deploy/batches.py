"""Scoring any number of images, block by block, in constant memory."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from farfield._utils.arrays import spans
from farfield._utils.hashing import digest_bytes
from farfield._utils.progress import Advance
from farfield.deploy.detector import Detector, Verdict
from farfield.deploy.image_sets import picture_of
from farfield.deploy.journal import Journal
from farfield.errors import InputError
from farfield.features.data.fingerprints import file_stamps
from farfield.features.data.listing import Listing
from farfield.features.extraction.extractor_group import ExtractorGroup
from farfield.features.extraction.pieces import Images

_WORTH_FREEZING = 200  # images
_USUAL_BLOCK = 256


@dataclass(frozen=True)
class Row:
    """What became of one image: a verdict, or else the `error` that kept it from being read."""

    path: str
    score: float | None = None
    p_value: float | None = None
    is_ood: bool | None = None
    nearest_class: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, path: str, outcome: Verdict | InputError) -> "Row":
        if isinstance(outcome, InputError):
            return cls(path, error=str(outcome))
        return cls(path, outcome.score, outcome.p_value, outcome.is_ood, outcome.nearest_class)


@dataclass(frozen=True)
class _Block:
    """Some rows of a listing. The journal has the verdicts of those that are not in `new_rows`."""

    listing: Listing
    keys: list[bytes]
    kept: dict[int, Verdict]

    @property
    def new_rows(self) -> list[int]:
        return [row for row in range(len(self.listing)) if row not in self.kept]

    def new_images(self) -> Images:
        if self.listing.storage == "files":
            return [picture_of(self.listing, row) for row in self.new_rows]
        return self.listing.take(np.array(self.new_rows, np.int64))  # a container is read in one pass


def score_listings(
    detector: Detector, listings: Sequence[Listing], journal: Journal | None, advance: Advance | None
) -> Generator[Row, None, None]:
    """Yield a row for each image, in order. Those that the `journal` holds, unchanged, are not read again."""
    extractor = detector._embedder.new_extractor(freeze=sum(map(len, listings)) >= _WORTH_FREEZING)
    size = _block_size(extractor.batch_size)
    to_embed, to_score = itertools.tee(_blocks(listings, size, detector.checksum, journal))
    # After a product BLAS's threads spin, on the cores that the network needs. Only a search repays that.
    pools, blas_threads = ThreadpoolController(), None if "bank" in detector._arrays else 1
    with ExtractorGroup({"": extractor}) as group:
        embedded_blocks = group.embed(block.new_images() for block in to_embed)
        for embedded, block in zip(embedded_blocks, to_score, strict=True):
            for failure in embedded.failures.values():
                raise failure
            new_rows, scored = block.new_rows, {}
            if len(embedded.rows):
                with pools.limit(limits=blas_threads, user_api="blas"):
                    verdicts = detector._verdicts(embedded.embeddings[""], None, [None] * len(embedded.rows))
                scored = {
                    new_rows[row]: verdict for row, verdict in zip(embedded.rows, verdicts, strict=True)
                }
            if journal is not None:
                journal.add({block.keys[row]: verdict for row, verdict in scored.items()})
            outcomes: dict[int, Verdict | InputError] = {**block.kept, **scored}
            outcomes |= {new_rows[row]: error for row, error in embedded.unreadable.items()}
            if advance:
                advance(len(outcomes))
            yield from (Row.of(path, outcomes[row]) for row, path in enumerate(block.listing.paths))


def _block_size(batch_size: int) -> int:
    """A block is whole batches, and is the most that a kill can lose."""
    return batch_size * max(2, _USUAL_BLOCK // batch_size)


def _blocks(
    listings: Sequence[Listing], size: int, checksum: str, journal: Journal | None
) -> Iterator[_Block]:
    for listing in listings:
        for span in spans(len(listing), size):
            part = listing.take(span)
            if journal is None:
                yield _Block(part, [], {})
                continue
            setting = f"{checksum} {part.decoding.exif_rotation} {part.decoding.pixel_range} ".encode()
            keys = [digest_bytes(setting + _version(part, row)) for row in range(len(part))]
            kept = {row: verdict for row, key in enumerate(keys) if (verdict := journal.get(key))}
            yield _Block(part, keys, kept)


def _version(listing: Listing, row: int) -> bytes:
    """Bytes that change whenever the image does."""
    if listing.storage != "files":
        return bytes(listing.digests[row])
    try:
        return file_stamps([listing.files[row]]).tobytes()
    except InputError:
        return np.random.default_rng().bytes(16)  # the loader will say what is wrong with the file
