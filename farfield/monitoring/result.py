"""What `monitor` returns: each batch of a history, with its counts and its alarm."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import pandas as pd

from farfield._utils.display import html_view
from farfield.errors import abbreviate, pluralise, require_known
from farfield.evaluation.drift import DriftTest
from farfield.monitoring.alarms import ADVICE, NO_IMAGES, Reason, distinct_counts
from farfield.monitoring.appearance import compare_appearance, describe_appearance
from farfield.monitoring.batches import ScannedFolder
from farfield.monitoring.history import History
from farfield.monitoring.samples import Sampler
from farfield.steps.monitoring import BatchVerdicts
from farfield.storage.provenance import parse_time

_RECENT = 7  # batches
_alarm_from = functools.lru_cache(4096)(DriftTest.alarm_from)


@dataclass(frozen=True)
class TestedBatch:
    """One batch's counts and its alarm. `new` says whether this call found it new or grown.

    `p_value`, `ood_share_at_least`, `alarm_from` and `too_small` describe the count test alone.
    """

    batch: str
    images: int
    flagged: int
    p_value: float
    ood_share_at_least: float
    alarm: bool
    alarm_from: int | None
    """The fewest flagged images that the count test would object to. None if it is `too_small` for any."""
    too_small: bool
    new: bool
    tested_at: str
    classes: Mapping[str, int]
    unreadable: Mapping[str, str]
    notes: Sequence[str]
    reasons: Sequence[str]
    """Why it raises an alarm. This is empty if it does not."""

    @classmethod
    def of(
        cls,
        stored: BatchVerdicts,
        test: DriftTest,
        reasons: Sequence[Reason],
        *,
        new: bool,
        notes: Sequence[str],
    ) -> "TestedBatch":
        flagged, images = distinct_counts(stored)
        alarm_from = _alarm_from(test, images)
        return cls(
            batch=stored.batch_name,
            images=stored.images,
            flagged=stored.flagged,
            p_value=test.p_value(flagged, images),
            ood_share_at_least=test.share_at_least(flagged, images),
            alarm=bool(reasons),
            alarm_from=alarm_from,
            too_small=alarm_from is None,
            new=new,
            tested_at=parse_time(stored.artifact.manifest.made["time"]).isoformat(timespec="seconds"),
            classes=stored.classes,
            unreadable=stored.unreadable,
            notes=list(dict.fromkeys([*_cautions(stored, flagged, alarm_from), *stored.notes, *notes])),
            reasons=[reason.text for reason in reasons],
        )

    @property
    def verdict(self) -> str:
        return "ALARM" if self.alarm else "too small to test" if self.too_small else "no alarm"

    def describe(self) -> str:
        """State the batch's counts, and the reasons for its alarm."""
        counts = [f"{self.flagged:,} of {pluralise(self.images, 'image')} flagged."] if self.images else []
        return " ".join([f"{self.batch}:", *counts, *self.reasons])


def _p_text(p_value: float) -> str:
    return "< 1e-12" if p_value < 1e-12 else f"{p_value:.2g}"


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
    if distinct and alarm_from is None:
        notes.append(f"Too small to test alone: with {images}, no count of flags would raise an alarm.")
    elif alarm_from and 2 * alarm_from > distinct:
        notes.append(f"Too small to test for all but gross drift: a count needs {alarm_from:,} of {images}.")
    if stored.copies:
        notes.append(
            f"It has {pluralise(stored.copies, 'duplicate')}. The test counts each image once: {flagged:,} "
            f"of {images} flagged."
        )
    return notes


@dataclass(frozen=True)
class AlarmEvent:
    """A run of batches whose alarms have the same first cause, with the last one's reasons."""

    batches: Sequence[str]
    text: str
    change: str
    """How the look of the images has changed, if it has. Only the latest event says."""
    advice: str

    @property
    def span(self) -> str:
        return self.batches[0] if len(self.batches) == 1 else f"{self.batches[0]} to {self.batches[-1]}"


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
    reasons: Mapping[str, Sequence[Reason]]
    quiet: Sequence[str]
    """The batches that new ones are compared with."""
    alarms: list[TestedBatch]
    """The batches whose alarms no earlier call has reported."""
    alarm_ids: Mapping[str, str]
    folder: Path
    """An image lies at `folder / batch / path`, unless it is in an archive."""
    at_hand: ScannedFolder
    """The batches as they now lie in the folder."""
    sampler: Sampler

    def __repr__(self) -> str:
        return f"<Monitoring of {self.history.name}: {self.headline}>"

    def _repr_html_(self) -> str:
        tables = {"Batches": self.table().iloc[:, :6]}
        ask = [".table()", ".alarms", ".verdicts(BATCH)"]
        return html_view(f"{self.detector}, watching {self.history.name}", [self.headline], tables, ask)

    def mark_reported(self) -> None:
        """Record that the `alarms` have arrived, so that no later call raises them."""
        self.history.mark_reported({self.alarm_ids[batch.batch] for batch in self.alarms})

    @property
    def classes(self) -> Sequence[str]:
        return self.sampler.detector.card.classes

    @property
    def trouble_began(self) -> str:
        """Name the batch at which the latest run of alarms about images began, or else the seventh last."""
        places = {name: place for place, name in enumerate(self.stored)}
        began = None
        for name in reversed(places):
            starts = [places[item.since] for item in self.reasons[name] if item.cause not in NO_IMAGES]
            if starts and (began is None or places[name] >= began - 2):
                began = min(starts if began is None else [began, *starts])
        return list(places)[max(0, len(places) - _RECENT) if began is None else began]

    def appearance_since(self, since: str) -> pd.DataFrame:
        """Compare the look of the quiet batches with that of the alarms from `since` on, or of all those."""
        recent = self.batches[list(self.stored).index(since) :]
        now = [batch.batch for batch in recent if batch.alarm and batch.images] or [
            batch.batch for batch in recent
        ]
        quiet = [self.stored[name] for name in self.quiet if name not in now]
        return compare_appearance(quiet, [self.stored[name] for name in now], self.at_hand)

    def events(self) -> list[AlarmEvent]:
        """Sum up the alarms as events, the latest first."""
        runs: list[tuple[list[str], Sequence[Reason]]] = []
        follows = False
        for name, reasons in self.reasons.items():
            if reasons and follows and reasons[0].cause == runs[-1][1][0].cause:
                runs[-1] = [*runs[-1][0], name], reasons
            elif reasons:
                runs.append(([name], reasons))
            follows = bool(reasons)
        events: list[AlarmEvent] = []
        for names, reasons in reversed(runs):
            cause, change = reasons[0].cause, ""
            if (
                not events
                and cause not in NO_IMAGES
                and (changes := self.appearance_since(names[0]))["changed"].any()
            ):
                cause, change = "gross" if cause == "gross" else "shift", describe_appearance(changes)
            events.append(
                AlarmEvent(names, " ".join(reason.text for reason in reasons), change, ADVICE[cause])
            )
        return events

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
            "alarms": [batch.batch for batch in self.alarms],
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
                "" if batch.too_small else _p_text(batch.p_value),
                "" if batch.too_small else f"{batch.ood_share_at_least:.1%}",
                f"{len(batch.unreadable):,}" if batch.unreadable else "",
            )
            for batch in self.batches
        ]
        return [header, *rows]


def count_batches(count: int) -> str:
    return f"{count:,} {'batch' if count == 1 else 'batches'}"
