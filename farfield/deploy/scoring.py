"""`farfield score`: any number of images, block by block, in constant memory, with one detector or two."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farfield._utils.arrays import spans
from farfield._utils.hashing import digest_bytes
from farfield._utils.progress import Advance, tracking
from farfield.deploy.detector import Detector, Verdict
from farfield.deploy.journal import Journal, open_journal
from farfield.errors import InputError, pluralise
from farfield.features.data.fingerprints import file_stamps
from farfield.features.data.listing import Listing
from farfield.features.data.names import valid_text
from farfield.features.extraction.chunks import undigested_images
from farfield.study.entries import read_entries
from farfield.writing import Destination, writing
from farfield.writing.kinds import VERDICTS
from farfield.writing.tables import TABLE_FORMATS, write_table

log = logging.getLogger(__name__)

Cell = str | float | bool | None
Record = Mapping[str, Cell]
Outcomes = list[Verdict | InputError]
ScoreBlocks = Callable[[Iterable[Listing]], Generator[Outcomes, None, None]]
"""Yields, for each block in order, the verdict or the error of each of its images."""

_ROW_GROUP = 8192


@dataclass(frozen=True)
class ScoredImage:
    """One row of the output: an image's verdict, or else the `error` that kept it from being read."""

    path: str
    score: float | None = None
    p_value: float | None = None
    is_ood: bool | None = None
    nearest_class: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, path: str, outcome: Verdict | InputError) -> "ScoredImage":
        if isinstance(outcome, InputError):
            return cls(path, error=str(outcome))
        return cls(path, outcome.score, outcome.p_value, outcome.is_ood, outcome.nearest_class)


_COLUMNS = [field.name for field in dataclasses.fields(ScoredImage)]
COMPARED_COLUMNS = _COLUMNS + [f"other_{name}" for name in _COLUMNS[1:]]


@dataclass
class Tally:
    """Counts of images. The last three are about the other detector, if there is one."""

    images: int = 0
    flagged: int = 0
    unreadable: int = 0
    flagged_only_here: int = 0
    flagged_only_by_other: int = 0
    nearest_class_differs: int = 0

    def add(self, row: ScoredImage, other: ScoredImage) -> None:
        self.images += 1
        if row.error or other.error:
            self.unreadable += 1
            return
        self.flagged += bool(row.is_ood)
        self.flagged_only_here += bool(row.is_ood and not other.is_ood)
        self.flagged_only_by_other += bool(other.is_ood and not row.is_ood)
        self.nearest_class_differs += row.nearest_class != other.nearest_class


def tallied(
    pairs: Iterable[tuple[ScoredImage, ScoredImage]], tally: Tally, *, compares: bool
) -> Iterator[Record]:
    """Count two detectors' verdicts, and yield each image's record, or if it `compares`, the differences."""
    for row, other in pairs:
        tally.add(row, other)
        if not compares:
            yield vars(row)
        elif row.is_ood != other.is_ood:
            yield vars(row) | {f"other_{name}": getattr(other, name) for name in _COLUMNS[1:]}


class ScoringJob:
    """Scores images with one detector, or with two to compare them. `tally` counts what is done so far.

    `scorers` has the function that scores for each detector. Those work in this process, unless replaced.
    """

    def __init__(self, detectors: Sequence[Detector], images: Sequence[str], *, skips: bool) -> None:
        self.detectors, self._skips = detectors, skips
        self._listings = [read_entries(images, item.backbone.decoding) for item in detectors]
        count = sum(map(len, self.listings))
        self.scorers: list[ScoreBlocks] = [functools.partial(_score_here, item, count) for item in detectors]
        self._compares = len(detectors) > 1
        self.tally = Tally()

    @property
    def listings(self) -> list[Listing]:
        return self._listings[0]

    @property
    def columns(self) -> list[str]:
        return COMPARED_COLUMNS if self._compares else _COLUMNS

    def records(self, journal: Journal | None = None) -> Generator[Record, None, None]:
        """Yield a record for each image, or with two detectors for each image on which they disagree."""
        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(tracking("score", sum(map(len, self.listings)), "images"))
            streams = [
                _score_listings(detector, score, listings, journal, None if number else advance)
                for number, (detector, score, listings) in enumerate(
                    zip(self.detectors, self.scorers, self._listings, strict=True)
                )
            ]
            for stream in streams:
                stack.callback(stream.close)
            yield from tallied(
                itertools.starmap(self._checked, zip(*streams, strict=True)),
                self.tally,
                compares=self._compares,
            )

    def _checked(self, *rows: ScoredImage) -> tuple[ScoredImage, ScoredImage]:
        """Pair the detectors' verdicts on one image. With one detector, both are its own."""
        row, other = rows[0], rows[-1]
        if row.path != other.path:
            raise InputError("The images changed while they were being listed. Run again.")
        if (error := row.error or other.error) and not self._skips:
            raise InputError(f"{error} With --on-error skip, it gets a row and the rest go on.")
        return row, other

    def write(self, destination: Destination) -> None:
        """Stream the records into a file. An earlier attempt that did not finish is resumed."""
        file = destination.path.expanduser()
        with open_journal(file, [detector.checksum for detector in self.detectors]) as journal:
            if kept := len(journal):
                log.info("Resuming %s, with %s kept.", file, pluralise(kept, "verdict"))
            with contextlib.closing(self.records(journal)) as records:
                write_records(destination, self.columns, records)


def verdict_destination(file: Path, inputs: Sequence[str]) -> Destination:
    """Check the file that verdicts are to be written to."""
    if file.suffix.lower() not in TABLE_FORMATS:
        raise InputError(f"Cannot tell the format of {file}. End its name in .parquet, .csv or .jsonl.")
    return Destination(file, VERDICTS, inputs)


def write_records(destination: Destination, columns: Sequence[str], records: Iterator[Record]) -> None:
    """Stream records of verdicts into a table."""
    import pyarrow as pa

    types = {"score": pa.float64(), "p_value": pa.float64(), "is_ood": pa.bool_()}
    schema = pa.schema([(name, types.get(name.removeprefix("other_"), pa.string())) for name in columns])

    def blocks() -> Iterator[pa.Table]:
        while group := list(itertools.islice(records, _ROW_GROUP)):
            yield pa.Table.from_pylist([_with_valid_text(record) for record in group], schema)

    with writing(destination) as (staged,):
        write_table(staged, TABLE_FORMATS[destination.path.suffix.lower()], schema, blocks())


def _with_valid_text(record: Record) -> Record:
    return {name: valid_text(cell) if isinstance(cell, str) else cell for name, cell in record.items()}


@dataclass(frozen=True)
class _JournalledBlock:
    """A block of images, with the verdicts that an interrupted `score -o` has saved (`kept`), by row."""

    listing: Listing
    keys: list[bytes]
    kept: dict[int, Verdict]

    @property
    def new_rows(self) -> list[int]:
        return [row for row in range(len(self.listing)) if row not in self.kept]


def _score_here(detector: Detector, count: int, blocks: Iterable[Listing]) -> Generator[Outcomes, None, None]:
    return detector.stream(map(undigested_images, blocks), count, dedicated=True)


def _score_listings(
    detector: Detector,
    score: ScoreBlocks,
    listings: Sequence[Listing],
    journal: Journal | None,
    advance: Advance | None,
) -> Generator[ScoredImage, None, None]:
    """Yield a row for each image, in order. Those that the `journal` holds, unchanged, are not read again."""
    to_embed, to_report = itertools.tee(_blocks(listings, detector.block_size, detector.checksum, journal))
    new_images = (block.listing.take(np.array(block.new_rows, np.int64)) for block in to_embed)
    with contextlib.closing(score(new_images)) as stream:
        for new_outcomes, block in zip(stream, to_report, strict=True):
            outcomes = dict(zip(block.new_rows, new_outcomes, strict=True))
            if journal is not None:
                journal.add(
                    {block.keys[row]: item for row, item in outcomes.items() if isinstance(item, Verdict)}
                )
            outcomes.update(block.kept)
            if advance:
                advance(len(outcomes))
            yield from (ScoredImage.of(path, outcomes[row]) for row, path in enumerate(block.listing.paths))


def _blocks(
    listings: Sequence[Listing], size: int, checksum: str, journal: Journal | None
) -> Iterator[_JournalledBlock]:
    for listing in listings:
        for span in spans(len(listing), size):
            part = listing.take(span)
            if journal is None:
                yield _JournalledBlock(part, [], {})
                continue
            setting = f"{checksum} {part.decoding.exif_rotation} {part.decoding.pixel_range} ".encode()
            keys = [digest_bytes(setting + _version(part, row)) for row in range(len(part))]
            kept = {row: verdict for row, key in enumerate(keys) if (verdict := journal.get(key))}
            yield _JournalledBlock(part, keys, kept)


def _version(listing: Listing, row: int) -> bytes:
    """Return bytes that change whenever the image does, without reading a loose file."""
    if listing.storage != "files":
        return bytes(listing.digests[row])
    try:
        return file_stamps([listing.files[row]]).tobytes()
    except InputError:
        return np.random.default_rng().bytes(16)  # the loader will say what is wrong with the file
