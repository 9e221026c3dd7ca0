"""Which batches of a history raise an alarm, and why, in words that need no statistics."""

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, TypedDict, cast

from farfield._utils.hashing import digest_json
from farfield.errors import pluralise
from farfield.evaluation.drift import DriftTest
from farfield.evaluation.sequence import MIN_GROSS_IMAGES, Assessment, Finding, SequenceTest
from farfield.monitoring.history import has_rows
from farfield.monitoring.samples import Sampler
from farfield.steps.monitoring import BatchVerdicts

Cause = Literal["empty", "unreadable", "gross", "shift", "group", "tail"]
NO_IMAGES = ("empty", "unreadable")
ADVICE: Mapping[Cause, str] = {
    "empty": "Check the camera, and whatever copies its files.",
    "unreadable": "Open one of the files. They may be cut short, or in a format such as raw.",
    "gross": "Look at the images now. The lens may be covered, or the source may have changed.",
    "group": "Look at the group, and mark it on the explanation's page: in if it belongs here, out if not.",
    "shift": "Check the lens and the light if the images look different. Otherwise they show something new.",
    "tail": "Look at the lowest scores. Remove their source, or add those that belong here to train.",
}
"""What to do about each cause, with the most basic one first."""

_FROZEN_SHARE = 0.9
_LARGE_SHIFT = 1.3  # times as many images below the usual median


@dataclass(frozen=True)
class Reason:
    """One reason for an alarm. `since` is the first batch that shows it."""

    cause: Cause
    since: str
    text: str


@dataclass(frozen=True)
class Judgement:
    """The reasons and notes of each batch, and the names of the quiet batches, in order."""

    reasons: dict[str, list[Reason]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    quiet: list[str] = field(default_factory=list)
    assessments: dict[str, Any] = field(default_factory=dict)
    """The results to cache for the next call."""


class RaisedAlarm(TypedDict):
    """An alarm about a batch's images, as a history remembers it. `settings` are the level and the share."""

    id: str
    images: int
    settings: list[float]
    reasons: list[list[str]]
    """The cause and the text of each."""


def with_standing_alarms(
    judged: Mapping[str, list[Reason]],
    stored: Mapping[str, BatchVerdicts],
    earlier: Mapping[str, RaisedAlarm],
    test: DriftTest,
) -> tuple[dict[str, list[Reason]], dict[str, RaisedAlarm]]:
    """Give back its alarm to each batch that has since grown enough to hide it, and list all to remember."""
    reasons, raised, settings = dict(judged), {}, [test.level, test.min_share]
    for name, batch in stored.items():
        old = earlier.get(name)
        if found := [[item.cause, item.text] for item in judged[name] if item.cause not in NO_IMAGES]:
            raised[name] = RaisedAlarm(
                id=alarm_id(batch), images=batch.images, settings=settings, reasons=found
            )
        elif old and not judged[name] and old["settings"] == settings and batch.images > old["images"]:
            raised[name], before = old, f"Before it grew, when it had {old['images']:,} images:"
            reasons[name] = [
                Reason(cast(Cause, cause), name, f"{before} {text}") for cause, text in old["reasons"]
            ]
    return reasons, raised


def alarm_id(stored: BatchVerdicts) -> str:
    """Identify a batch's alarm by its images, so that neither a new name nor a new export raises it again."""
    if stored.images - stored.copies > 1 and not is_unreadable(stored):
        return stored.content
    return digest_json([stored.batch_name, stored.content, sorted(stored.unreadable), is_unreadable(stored)])


def is_unreadable(stored: BatchVerdicts) -> bool:
    """Tell whether most of a batch's images cannot be read, or it has only files that are no images."""
    return len(stored.unreadable) > stored.images or bool(stored.notes and not stored.images)


def distinct_counts(stored: BatchVerdicts) -> tuple[int, int]:
    """Count a batch's flagged images and all its images, each once."""
    if not stored.copies:
        return stored.flagged, stored.images
    distinct = stored.verdicts.drop_duplicates("digest")
    return int(distinct["is_ood"].sum()), len(distinct)


def judge_history(
    stored: Mapping[str, BatchVerdicts],
    dates: Mapping[str, date | None],
    expected: Collection[str],
    sampler: Sampler,
    test: DriftTest,
    cache: MutableMapping[str, Any],
) -> Judgement:
    """Test the `stored` batches in their order. Only the `expected` ones may alarm for being empty."""
    names, judgement = list(stored), Judgement()
    sequence = SequenceTest(
        test,
        sampler.detector.threshold.scores,
        lambda: sampler.reference,
        lambda place: sampler.of_batch(stored[names[place]]),
        cache,
    )
    first_with: dict[str, str] = {}
    awaited = _before_a_later_batch(stored, dates)
    for place, (name, batch) in enumerate(stored.items()):
        reasons = judgement.reasons[name] = _missing_images(batch, name in awaited and name in expected)
        notes = judgement.notes[name] = []
        flagged, images = distinct_counts(batch)
        if images > 1 and first_with.setdefault(batch.content, name) != name:
            notes.append(
                f"It holds the same images as {first_with[batch.content]}, so they count only there."
            )
            continue
        findings = _frozen(batch, place, test)
        if images and has_rows(batch):
            assessment = sequence.add(place, batch.content)
            findings = findings or list(assessment.findings)
            notes += _remarks(assessment, is_quiet=not findings, count_alarm=test.alarm(flagged, images))
        elif test.alarm(flagged, images):
            findings = [Finding("count", [place], place, flagged, test.expected_rate * images)]
        if findings and test.min_share and test.share_at_least(flagged, images) <= test.min_share:
            notes.append(
                f"It differs from the usual, but perhaps in under {test.min_share * 100:g}% of its images."
            )
            continue
        found = sorted(
            (_reason(item, names, batch) for item in findings),
            key=lambda item: list(ADVICE).index(item.cause),
        )
        # Blurred or dark images resemble each other too, so a large fall of all scores goes before a group.
        if any(item.sign == "shift" and item.images >= _LARGE_SHIFT * item.expected for item in findings):
            found.sort(key=lambda item: item.cause not in ("gross", "shift"))
        # That many images are unusual goes without saying after any other cause.
        reasons += [reason for reason in found if reason.cause != "tail" or found[0].cause == "tail"]
    judgement.quiet.extend(names[place] for place in sequence.quiet)
    judgement.assessments.update({key: cache[key] for key in sequence.used})
    return judgement


def _before_a_later_batch(stored: Mapping[str, BatchVerdicts], dates: Mapping[str, date | None]) -> set[str]:
    """Select the batches after which another has come.

    That is one with a later date, unless it is an empty folder for a day to come. Among batches of one date
    or of none, it is a later one with files in the same folder.
    """
    has_files = {name: bool(item.images or is_unreadable(item)) for name, item in stored.items()}
    arrived = [day for name, day in dates.items() if day and (has_files[name] or day <= date.today())]
    latest = max(arrived, default=date.min)
    awaited, followed = set(), set()
    for name in reversed(list(stored)):
        siblings = dates[name], name.rpartition("/")[0]
        if siblings in followed or (dates[name] or date.max) < latest:
            awaited.add(name)
        if has_files[name]:
            followed.add(siblings)
    return awaited


def _missing_images(batch: BatchVerdicts, is_overdue: bool) -> list[Reason]:
    name, broken = batch.batch_name, len(batch.unreadable)
    if is_unreadable(batch):
        count = f"{broken:,} of its {pluralise(broken + batch.images, 'file')} cannot be read"
        return [
            Reason(
                "unreadable",
                name,
                f"{count if broken else 'None of its files is an image that can be read'}.",
            )
        ]
    if is_overdue and not batch.images:
        return [Reason("empty", name, "No image arrived in this batch, and a later one has come.")]
    return []


def _frozen(batch: BatchVerdicts, place: int, test: DriftTest) -> list[Finding]:
    """Find a batch of little else than exact copies of an extreme image, which the tests would count once."""
    if batch.copies < MIN_GROSS_IMAGES or 2 * batch.copies < batch.images:
        return []
    extreme = int((batch.verdicts["p_value"] * (test.calibration + 1) < 1.5).sum())
    return [Finding("gross", [place], place, extreme)] if extreme >= _FROZEN_SHARE * batch.images else []


def _remarks(assessment: Assessment, *, is_quiet: bool, count_alarm: bool) -> list[str]:
    notes = []
    if (frames := assessment.images - assessment.scenes) >= MIN_GROSS_IMAGES:
        notes.append(f"{frames:,} images are near copies of others, as in a burst. Each scene counts once.")
    if is_quiet and count_alarm:
        notes.append("Many images are flagged, but bursts or the mix of classes can account for that.")
    return notes


def _reason(finding: Finding, names: Sequence[str], batch: BatchVerdicts) -> Reason:
    since, images, usual = names[finding.since], f"{finding.images:,}", f"{max(1, round(finding.expected)):,}"
    when = "In this batch" if since == batch.batch_name else f"Since {since}"
    match finding.sign:
        case "group" | "same group":
            return Reason(
                "group", since, f"{when}, {images} images resemble each other and none of your classes."
            )
        case "shift":
            share = min(1, finding.images / max(1, 2 * finding.expected))
            text = (
                f"the images as a whole fit your classes less well: {share:.0%} fit worse than a typical one"
            )
            return Reason("shift", since, f"{when}, {text}, where half would.")
        case "gross":
            text = "Most images are stranger than any that the detector was calibrated on."
            return Reason("gross", since, text)
        case _:
            return Reason(
                "tail", since, f"{when}, {images} images are very unusual, where about {usual} would be."
            )
