"""What `farfield score` does: a row for each image, or the rows on which two detectors disagree."""

import contextlib
import dataclasses
import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from farfield._utils.progress import tracking
from farfield.deploy.batches import Row, score_listings
from farfield.deploy.detector import Detector
from farfield.deploy.image_sets import read_image_sets
from farfield.deploy.journal import Journal, open_journal
from farfield.deploy.row_files import Record, write_records
from farfield.errors import InputError, pluralise
from farfield.writing import Destination

_COLUMNS = [field.name for field in dataclasses.fields(Row)]

log = logging.getLogger(__name__)


@dataclass
class Tally:
    """Counts of images. The last three are about the other detector, if there is one."""

    images: int = 0
    flagged: int = 0
    unreadable: int = 0
    flagged_only_here: int = 0
    flagged_only_by_other: int = 0
    nearest_class_differs: int = 0

    def add(self, row: Row, other: Row) -> None:
        self.images += 1
        if row.error or other.error:
            self.unreadable += 1
            return
        self.flagged += bool(row.is_ood)
        self.flagged_only_here += bool(row.is_ood and not other.is_ood)
        self.flagged_only_by_other += bool(other.is_ood and not row.is_ood)
        self.nearest_class_differs += row.nearest_class != other.nearest_class


class ScoringJob:
    """Scores images with one detector, or with two to compare them. `tally` counts what is done so far."""

    def __init__(self, detectors: Sequence[Detector], images: Sequence[str], *, skips: bool) -> None:
        self._detectors, self._skips = detectors, skips
        self._listings = [read_image_sets(images, item._described_backbone()) for item in detectors]
        self._compares = len(detectors) > 1
        self.tally = Tally()

    @property
    def columns(self) -> list[str]:
        return _COLUMNS + [f"other_{name}" for name in _COLUMNS[1:] if self._compares]

    def records(self, journal: Journal | None = None) -> Generator[Record, None, None]:
        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(tracking("score", sum(map(len, self._listings[0])), "images"))
            streams = [
                score_listings(detector, listings, journal, None if number else advance)
                for number, (detector, listings) in enumerate(
                    zip(self._detectors, self._listings, strict=True)
                )
            ]
            for stream in streams:
                stack.callback(stream.close)
            for rows in zip(*streams, strict=True):
                row, other = rows[0], rows[-1]
                if row.path != other.path:
                    raise InputError("The images changed while they were being listed. Run again.")
                if (error := row.error or other.error) and not self._skips:
                    raise InputError(f"{error} With --on-error skip, it gets a row and the rest go on.")
                self.tally.add(row, other)
                if not self._compares:
                    yield vars(row)
                elif row.is_ood != other.is_ood:
                    yield vars(row) | {f"other_{name}": getattr(other, name) for name in _COLUMNS[1:]}

    def write(self, destination: Destination) -> None:
        """Stream the records into a file. An earlier attempt that did not finish is resumed."""
        file = destination.path.expanduser()
        with open_journal(file, [detector.checksum for detector in self._detectors]) as journal:
            if kept := len(journal):
                log.info("Resuming %s, with %s kept.", file, pluralise(kept, "verdict"))
            with contextlib.closing(self.records(journal)) as records:
                write_records(destination, self.columns, records)
