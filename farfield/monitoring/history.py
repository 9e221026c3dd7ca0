"""A monitor's history: the verdicts of each batch that it has seen, and their tests for drift."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypedDict

import pandas as pd

from farfield._utils.display import html_view
from farfield.errors import abbreviate, pluralise, require_known
from farfield.evaluation.drift import DriftTest
from farfield.features.data.names import natural_order
from farfield.steps.monitoring import BatchVerdicts
from farfield.storage.pins import MONITOR, list_pins
from farfield.storage.provenance import parse_time
from farfield.storage.store import Store


@dataclass(frozen=True)
class History:
    """Where one detector's history of one folder is kept. It has a pin for each batch."""

    store: Store
    name: str
    detector: str

    @property
    def short_name(self) -> str:
        """Return the name for a page that may be passed on. Of an absolute path, that is its last part."""
        path = PurePosixPath(self.name)
        return path.name if path.is_absolute() else self.name

    @property
    def pinned_as(self) -> tuple[str, str]:
        """Return the `data` and `model` under which this history's batches are pinned."""
        return self.name, f"{MONITOR}{self.detector}"

    def read(self) -> tuple[dict[str, BatchVerdicts], int]:
        """Load each batch's latest verdicts, in order of name. Also count those that a repair removed."""
        keys = [pin.embedding for pin in list_pins(self.store, *self.pinned_as)]
        stored = [BatchVerdicts.load(self.store.open(key)) for key in keys if self.store.has(key)]
        stored.sort(key=lambda verdicts: (natural_order(verdicts.batch_name), verdicts.revision))
        return {verdicts.batch_name: verdicts for verdicts in stored}, len(keys) - len(stored)


@dataclass(frozen=True)
class TestedBatch:
    """One batch's counts and its test. `new` says whether this call found it new or grown."""

    batch: str
    images: int
    flagged: int
    p_value: float
    ood_share_at_least: float
    alarm: bool
    alarm_from: int | None
    """The fewest flagged images that raise an alarm. None if it is `too_small` for any to."""
    too_small: bool
    new: bool
    tested_at: str
    classes: Mapping[str, int]
    unreadable: Mapping[str, str]
    notes: Sequence[str]

    @classmethod
    def of(cls, stored: BatchVerdicts, test: DriftTest, *, new: bool, notes: Sequence[str]) -> "TestedBatch":
        images, flagged = stored.images, stored.flagged
        if stored.copies:  # the test needs independent images
            distinct = stored.verdicts.drop_duplicates("digest")
            images, flagged = len(distinct), int(distinct["is_ood"].sum())
        alarm_from = test.alarm_from(images)
        return cls(
            batch=stored.batch_name,
            images=stored.images,
            flagged=stored.flagged,
            p_value=test.p_value(flagged, images),
            ood_share_at_least=test.share_at_least(flagged, images),
            alarm=test.alarm(flagged, images),
            alarm_from=alarm_from,
            too_small=alarm_from is None,
            new=new,
            tested_at=parse_time(stored.artifact.manifest.made["time"]).isoformat(timespec="seconds"),
            classes=stored.classes,
            unreadable=stored.unreadable,
            notes=list(dict.fromkeys([*_cautions(stored, flagged, alarm_from), *stored.notes, *notes])),
        )

    @property
    def verdict(self) -> str:
        return "ALARM" if self.alarm else "too small to test" if self.too_small else "no alarm"

    def describe(self) -> str:
        """State the evidence for an alarm, in one sentence."""
        return (
            f"{self.batch}: {self.flagged:,} of {pluralise(self.images, 'image')} flagged "
            f"(p {p_text(self.p_value, '= ')}), so at least {self.ood_share_at_least:.1%} are out of "
            "distribution."
        )


def p_text(p_value: float, equals: str = "") -> str:
    return "< 1e-12" if p_value < 1e-12 else f"{equals}{p_value:.2g}"


def _cautions(stored: BatchVerdicts, flagged: int, alarm_from: int | None) -> list[str]:
    distinct = stored.images - stored.copies
    notes, images = [], pluralise(distinct, "image")
    if stored.unreadable:
        path, reason = next(iter(stored.unreadable.items()))
        rest = [*stored.unreadable][1:]
        others = f" The others: {abbreviate(rest, 3)}." if rest else ""
        notes.append(
            f"Left out {pluralise(len(stored.unreadable), 'unreadable file')}. {path}: {reason}{others}"
        )
    if alarm_from is None:
        notes.append(f"Too small to test: with {images}, no result would raise an alarm.")
    elif 2 * alarm_from > distinct:
        notes.append(f"Too small to test for all but gross drift: an alarm needs {alarm_from:,} of {images}.")
    if stored.copies:
        notes.append(
            f"It has {pluralise(stored.copies, 'duplicate')}. The test counts each image once: {flagged:,} "
            f"of {images} flagged."
        )
    return notes


class BatchFailure(TypedDict):
    batch: str
    error: str


@dataclass(frozen=True, repr=False)
class Monitoring:
    """What `monitor` returns: every batch in the history, with this call's work and failures."""

    history: History
    detector: str
    """The detector in words."""
    test: DriftTest
    batches: Sequence[TestedBatch]
    images_embedded: int
    failed: Sequence[BatchFailure]
    notes: Sequence[str]
    stored: Mapping[str, BatchVerdicts]

    def __repr__(self) -> str:
        return f"<Monitoring of {self.history.name}: {self.headline}>"

    def _repr_html_(self) -> str:
        tables = {"Batches": self.table().iloc[:, :6]}
        ask = [".table()", ".alarms", ".verdicts(BATCH)"]
        return html_view(f"{self.detector}, watching {self.history.name}", [self.headline], tables, ask)

    @property
    def alarms(self) -> list[TestedBatch]:
        """List the batches that were new or had grown in this call, and raised an alarm."""
        return [batch for batch in self.batches if batch.new and batch.alarm]

    @property
    def headline(self) -> str:
        alarmed = sum(batch.alarm for batch in self.batches)
        return (
            f"{pluralise(alarmed, 'alarm') if alarmed else 'No alarm'} in {count_batches(len(self.batches))}"
        )

    def table(self) -> pd.DataFrame:
        """Tabulate the history, with a row for each batch."""
        columns = [field.name for field in dataclasses.fields(TestedBatch)]
        return pd.DataFrame(map(vars, self.batches), columns=columns)

    def verdicts(self, batch: str) -> pd.DataFrame:
        """Tabulate a batch's images: `path`, `score`, `p_value`, `is_ood` and `nearest_class`."""
        require_known("batch", batch, self.stored)
        return self.stored[batch].verdicts.drop(columns="digest")

    def record(self) -> dict[str, object]:
        """Return what `farfield monitor --json` prints."""
        return {
            "name": self.history.name,
            "detector": self.detector,
            **vars(self.test),
            "images_embedded": self.images_embedded,
            "batches": [dataclasses.asdict(batch) for batch in self.batches],
            "failed": list(self.failed),
            "notes": list(self.notes),
        }

    @functools.cached_property
    def rows(self) -> list[tuple[str, ...]]:
        """Format the table for people to read, with its header first."""
        header = (
            "batch",
            "verdict",
            "images",
            "flagged",
            "rate",
            "p-value",
            "OOD share at least",
            "unreadable",
        )
        rows = [
            (
                batch.batch,
                batch.verdict,
                f"{batch.images:,}",
                f"{batch.flagged:,}",
                f"{batch.flagged / batch.images:.1%}" if batch.images else "",
                "" if batch.too_small else p_text(batch.p_value),
                "" if batch.too_small else f"{batch.ood_share_at_least:.1%}",
                f"{len(batch.unreadable):,}" if batch.unreadable else "",
            )
            for batch in self.batches
        ]
        return [header, *rows]


def count_batches(count: int) -> str:
    return f"{count:,} {'batch' if count == 1 else 'batches'}"
