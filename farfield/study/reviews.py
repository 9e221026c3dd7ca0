"""Applying reviews to a study's sets, of images or of precomputed rows.

`in` and `out` judge what a sample shows, so they hold for all its identical copies. `drop` removes one file
or row. Nothing is ever added to val or calibration, and `in` takes nothing out of them: reviewed samples were
chosen for their low scores, so either would move the threshold.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN
from farfield._utils.notes import MINOR
from farfield.errors import abbreviate, pluralise
from farfield.features.data.labels import Labels, lookalikes
from farfield.features.data.review_files import Review
from farfield.study.sets import ID_ROLES, AnySet, StudySet, without_rows


@dataclass(frozen=True)
class Reviewed:
    """A review with its sample: the `hash` of its content, and the `rows` (set and number) that it names."""

    review: Review
    hash: int
    rows: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class ReviewOutcome(Generic[AnySet]):
    """What reviews did. `joined` go into train and `outliers` are known outliers, each in order of hash."""

    sets: dict[str, AnySet] = field(default_factory=dict)
    joined: Sequence[Reviewed] = ()
    outliers: Sequence[Reviewed] = ()
    confirmed: Collection[int] = ()
    """The hashes of all that is marked `in`."""
    rejected: Collection[int] = ()
    """The hashes of all that is marked `out`. Those that a learning set has are not among `outliers`."""
    notes: Sequence[str] = ()

    @property
    def joined_classes(self) -> set[str]:
        return {sample.review.label for sample in self.joined if sample.review.label}

    def without_taught(self, name: str, item: AnySet) -> AnySet:
        """Leave out of a set all that joined train and, unless it is a learning set, all that is `out`."""
        leaves = _has(item, self.joined)
        if item.role != "learn":
            leaves |= np.isin(item.hashes, np.fromiter(self.rejected, np.uint64))
        return without_rows(name, item, leaves, "used by a review")


def apply_reviews(samples: Sequence[Reviewed], sets: Mapping[str, AnySet]) -> ReviewOutcome[AnySet]:
    """Remove and relabel the reviewed samples of each set, and list those that join train or teach."""
    if not samples:
        return ReviewOutcome(dict(sets))
    latest = _latest(samples)
    dropped = [sample for sample in latest if sample.review.verdict == "drop"]
    judged = _by_content([sample for sample in latest if sample.review.verdict != "drop"], sets[TRAIN])
    inside, outside = ([item for item in judged if item.review.verdict == word] for word in ("in", "out"))

    changed, counts = dict(sets), Counter[str]()
    id_sets = [name for name, item in sets.items() if item.role in ID_ROLES]
    for name in id_sets:
        item = _relabelled(sets[name], inside)
        counts["relabelled"] += int(np.sum(item.labels.per_row() != sets[name].labels.per_row()))
        leaves = _has(item, outside)
        leaves[[row for sample in dropped for owner, row in sample.rows if owner == name]] = True
        counts[f"left {name}"] = int(leaves.sum())
        changed[name] = without_rows(name, item, leaves, "marked `out` or `drop`")

    is_member = _among(inside, [changed[name] for name in id_sets])
    joined = [sample for sample, member in zip(inside, is_member, strict=True) if not member]
    is_known = _among(outside, [item for item in sets.values() if item.role == "learn"])
    outcome = ReviewOutcome(
        changed,
        joined,
        [sample for sample, known in zip(outside, is_known, strict=True) if not known],
        frozenset(sample.hash for sample in inside),
        frozenset(sample.hash for sample in outside),
    )
    for name, item in sets.items():
        if name not in id_sets:
            changed[name] = outcome.without_taught(name, item)
    confirmed = max(0, int(is_member.sum()) - counts["relabelled"])
    counts.update({"confirmed": confirmed, "joined train": len(joined)})
    new_classes = sorted(
        outcome.joined_classes.union(changed[TRAIN].labels.names) - {*sets[TRAIN].labels.names}
    )
    known = {*changed[TRAIN].labels.names, *outcome.joined_classes}
    for sample in inside:
        if (label := sample.review.label) and label not in known and label not in sets[TRAIN].labels.names:
            raise sample.review.error(f"no train image has the class {label!r}, so a val image cannot.")
    return replace(outcome, notes=[_describe(len(latest), len(outside), counts, new_classes)])


def confirmed_rows(hashes: Array, confirmed: Collection[int]) -> tuple[int, ...]:
    """Number the rows, given by their hashes (N,), that a review marked `in`."""
    return tuple(np.flatnonzero(np.isin(hashes, np.fromiter(confirmed, np.uint64))).tolist())


def _latest(samples: Sequence[Reviewed]) -> list[Reviewed]:
    """Keep the last review of each file or row, in the order of those."""
    latest: dict[object, Reviewed] = {}
    for sample in samples:
        identity = sample.rows or sample.review.path, sample.hash
        latest.pop(identity, None)
        latest[identity] = sample
    return list(latest.values())


def _by_content(samples: Sequence[Reviewed], train: StudySet) -> list[Reviewed]:
    """Keep the last review of each content, in order of hash. An `in` keeps the label of an earlier copy."""
    classes = list(train.labels.names)
    judged: dict[int, Reviewed] = {}
    for sample in samples:
        review = sample.review
        if review.label and not classes:
            raise review.error(f"train has no classes, so the label {review.label!r} cannot apply.")
        label = _class_named(review, classes) if review.label else None
        if not label and review.verdict == "in" and sample.hash in judged:
            label = judged[sample.hash].review.label
        if label and label not in classes:
            classes.append(label)
        judged[sample.hash] = replace(sample, review=replace(review, label=label))
    return [judged[content] for content in sorted(judged)]


def _class_named(review: Review, classes: Sequence[str]) -> str:
    """Match a label to a class that differs only in case or leading zeros, as a spreadsheet leaves it."""
    label = review.label or ""
    if label in classes:
        return label
    alike = [name for name in classes if any(lookalikes([name, label]))]
    if len(alike) > 1:
        raise review.error(f"the label {label!r} could be any of the classes {abbreviate(alike)}.")
    return alike[0] if alike else label


def _relabelled(item: AnySet, samples: Sequence[Reviewed]) -> AnySet:
    """Give a set's samples the labels of their reviews. A set without labels stays so."""
    labelled = [sample for sample in samples if sample.review.label]
    rows = np.flatnonzero(_has(item, labelled))
    if not len(rows) or not item.labels.names:
        return item
    label_of = {sample.hash: sample.review.label for sample in labelled}
    labels = item.labels.per_row()
    labels[rows] = [label_of[content] for content in item.hashes[rows].tolist()]
    return item.with_labels(Labels.of(labels))


def _hashes(samples: Sequence[Reviewed]) -> Array:
    return np.array([sample.hash for sample in samples], np.uint64)


def _has(item: StudySet, samples: Sequence[Reviewed]) -> Array:
    """Return a mask (N,) of a set's rows that are copies of these samples."""
    return np.isin(item.hashes, _hashes(samples))


def _among(samples: Sequence[Reviewed], sets: Sequence[StudySet]) -> Array:
    """Return a mask (M,) of the samples that any of these sets has."""
    return np.isin(_hashes(samples), np.concatenate([_hashes(()), *(item.hashes for item in sets)]))


def _describe(verdicts: int, outliers: int, counts: Mapping[str, int], new_classes: Sequence[str]) -> str:
    parts = [f"{count:,} {what}" for what, count in counts.items() if count]
    if outliers:
        parts.append(pluralise(outliers, "known outlier"))
    classes = f" New classes: {abbreviate(new_classes)}." if new_classes else ""
    effects = ", ".join(parts) or "no change"
    return f"{MINOR}The reviews have {pluralise(verdicts, 'verdict')}: {effects}.{classes}"
