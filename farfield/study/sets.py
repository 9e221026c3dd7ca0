"""A study's sets of images or of embeddings: their roles, the checks of their labels, and their warnings."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield._utils.notes import MINOR, SERIOUS
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.labels import Labels
from farfield.features.data.listing import LeftOut, Listing, ReadReport
from farfield.features.data.names import valid_text
from farfield.features.data.options import Dataset
from farfield.features.data.precomputed import Precomputed
from farfield.study.models import Embeddings
from farfield.study.schema import Study
from farfield.study.summary import DatasetInfo, Role

ID_ROLES = ("train", "val", "calibration")
OOD_ROLES = ("ood", "tune", "learn")
_COMPARED_ROLES = ("train", "val", "calibration", "ood", "tune")
_MAX_COMPARED = 40
_COPIES_LISTED = 20
_MIN_CHANCE_RATE = 0.1


@dataclass(frozen=True)
class ExactCopy:
    """A sample that repeats another set, and was left out. An image has a `path`, and a row its number."""

    path: str | None
    sample: int | None
    label: str | None
    hash: int


@dataclass(frozen=True)
class StudySet(ABC):
    """One data set of a study, with what the checks need to know of its N samples."""

    info: DatasetInfo
    copy_notes: tuple[str, ...] = field(default=(), kw_only=True)
    """The notes on its copies of other sets, which were left out."""
    copies: tuple[ExactCopy, ...] = field(default=(), kw_only=True)

    @property
    def role(self) -> Role:
        return self.info.role

    @property
    @abstractmethod
    def labels(self) -> Labels: ...

    @property
    @abstractmethod
    def hashes(self) -> Array:
        """Return a 64-bit hash (N,) of each sample's content."""

    @abstractmethod
    def name_of(self, row: int) -> str:
        """Name a sample for a message."""

    @property
    @abstractmethod
    def report(self) -> ReadReport:
        """Return the report of how the set was read."""

    @property
    @abstractmethod
    def unit(self) -> str:
        """Return what a sample is called."""

    @abstractmethod
    def keep(self, mask: Array, report: ReadReport) -> Self:
        """Select the samples of a mask (N,), with a new report of how the set was read."""

    @abstractmethod
    def with_labels(self, labels: Labels) -> Self: ...


AnySet = TypeVar("AnySet", bound=StudySet)


@dataclass(frozen=True)
class ImageSet(StudySet):
    """A set of images. `skips_undecodable` is the option `on_error: skip`."""

    listing: Listing
    skips_undecodable: bool

    @classmethod
    def of(cls, info: DatasetInfo, listing: Listing, options: Dataset) -> "ImageSet":
        """Make a set whose `info` records how its images are decoded."""
        decoding = listing.decoding
        info = replace(info, exif_rotation=decoding.exif_rotation, pixel_range=decoding.pixel_range)
        return cls(info, listing, options.on_error == "skip")

    @property
    def labels(self) -> Labels:
        return self.listing.classes

    @property
    def hashes(self) -> Array:
        return self.listing.hashes

    def name_of(self, row: int) -> str:
        return valid_text(self.listing.paths[row])

    @property
    def report(self) -> ReadReport:
        return self.listing.report

    @property
    def unit(self) -> str:
        return "image"

    def keep(self, mask: Array, report: ReadReport) -> Self:
        return replace(self, listing=self.listing.take(mask).replace(report=report))

    def with_labels(self, labels: Labels) -> Self:
        return replace(self, listing=self.listing.with_classes(labels))


@dataclass(frozen=True)
class EmbeddingSet(StudySet):
    """A set of precomputed embeddings."""

    file: Precomputed

    @property
    def labels(self) -> Labels:
        return self.file.labels

    @property
    def hashes(self) -> Array:
        return self.file.row_hashes

    def name_of(self, row: int) -> str:
        numbers = self.file.row_numbers
        return f"row {numbers[row]}" if row < len(numbers) else "a reviewed row"

    @property
    def report(self) -> ReadReport:
        return self.file.report

    @property
    def unit(self) -> str:
        return "row"

    def keep(self, mask: Array, report: ReadReport) -> Self:
        return replace(self, file=replace(self.file.keep(mask), report=report))

    def with_labels(self, labels: Labels) -> Self:
        return replace(self, file=replace(self.file, labels=labels))


def set_roles(entries: Study | Embeddings, learning_sets: Collection[str]) -> dict[str, DatasetInfo]:
    """Give each set of a study, or of a model's `embeddings`, its role. Tuning sets start as OOD sets."""
    roles = {TRAIN: DatasetInfo("train"), VAL: DatasetInfo("val")}
    if entries.calibration:
        roles[CALIBRATION] = DatasetInfo("calibration")
    for name, entry in entries.ood.items():
        roles[name] = DatasetInfo("learn" if name in learning_sets else "ood", group=entry.group)
    return roles | {name: DatasetInfo("shifted", family=name) for name in entries.shifted}


def without_copies(name: str, item: AnySet, earlier: Mapping[str, AnySet]) -> AnySet:
    """Leave out of a set the exact copies of those that it must be independent of.

    A detector scores what it has seen too well, which would flatter every metric. A tested OOD set stays
    whole, since only the user knows which side of an overlap with it is mislabelled.
    """
    sources = {
        "val": [TRAIN],
        "shifted": [TRAIN],
        "calibration": [TRAIN, VAL],
        "probe_test": [f"{item.info.family}/{TRAIN}"],
        "tune": [other for other in earlier if earlier[other].role == "ood"],
    }.get(item.role, [])
    kept, report, notes = np.ones(len(item.hashes), bool), item.report, [*item.copy_notes]
    for source in filter(earlier.__contains__, sources):
        hashes = earlier[source].hashes
        copies = np.flatnonzero(np.isin(item.hashes, hashes))
        if not len(copies) or _is_chance(item, len(copies), hashes):
            continue
        kept[copies] = False
        names = tuple(map(item.name_of, copies[:_COPIES_LISTED].tolist()))
        left_out = LeftOut(item.unit, len(copies), f"also in {source}", names)
        report = report.replace(left_out=(*report.left_out, left_out))
        overlap = _describe_overlap(source, earlier[source], name, item, copies)
        notes.append(f"{SERIOUS}{overlap}. {name} is measured without them.")
    if kept.all():
        return item
    if not kept.any():
        hint = ", or use `hold_out: 0.2`" if item.unit == "image" and item.role != "tune" else ""
        raise InputError(
            f"Every {item.unit} of {name} is also in {' or '.join(sources)}, so it measures nothing. "
            f"Give it {item.unit}s of its own{hint}."
        )
    return replace(item.keep(kept, report), copy_notes=tuple(notes), copies=_describe_copies(item, ~kept))


def _describe_copies(item: StudySet, mask: Array) -> tuple[ExactCopy, ...]:
    rows = np.flatnonzero(mask).tolist()
    if isinstance(item, EmbeddingSet):
        places: list[tuple[str | None, int | None]] = [
            (None, number) for number in item.file.row_numbers[rows].tolist()
        ]
    else:
        places = [(item.name_of(row), None) for row in rows]
    return tuple(
        ExactCopy(*place, label, value)
        for place, label, value in zip(
            places, item.labels.per_row()[rows], item.hashes[rows].tolist(), strict=True
        )
    )


def _is_chance(item: StudySet, copies: int, source: Array) -> bool:
    """Tell whether precomputed rows repeat a source by chance, as discrete features do.

    The source must often repeat its own rows, and the set must repeat it at about that rate. Without those
    rows, only the rare ones would remain.
    """
    if item.unit != "row":
        return False
    _, repeats = np.unique(source, return_counts=True)
    rate, count = repeats[repeats > 1].sum() / len(source), len(item.hashes)
    deviation = np.sqrt(rate * (1 - rate) * (1 / count + 1 / len(source)))
    return bool(rate > _MIN_CHANCE_RATE and abs(copies / count - rate) <= 4 * deviation + 0.02)


def without_rows(name: str, item: AnySet, mask: Array, reason: str) -> AnySet:
    """Leave the rows of a mask (N,) out of a set, and report them. Raise `InputError` if none is left."""
    if not mask.any():
        return item
    if mask.all():
        raise InputError(
            f"Every {item.unit} of {name} is {reason}, so it is empty. Remove the set from the study, or "
            f"give it {item.unit}s of its own."
        )
    rows = np.flatnonzero(mask)
    left_out = LeftOut(item.unit, len(rows), reason, tuple(map(item.name_of, rows[:3].tolist())))
    return item.keep(~mask, item.report.replace(left_out=(*item.report.left_out, left_out)))


def apart_from_learning_sets(sets: Mapping[str, AnySet]) -> dict[str, AnySet]:
    """Keep what teaches `few_shot` from measuring or calibrating it.

    A learning set loses its copies of ID samples, and the other OOD sets lose their copies of what is left.
    """
    apart = dict(sets)
    for name in (name for name, item in sets.items() if item.role == "learn"):
        for other in (other for other, item in sets.items() if item.role in (*ID_ROLES, "shifted")):
            item, source = apart[name], sets[other]
            if (is_copy := np.isin(item.hashes, source.hashes)).any():
                overlap = _describe_overlap(other, source, name, item, np.flatnonzero(is_copy))
                notes = (*item.copy_notes, f"{SERIOUS}{overlap}. `few_shot` does not learn from them.")
                apart[name] = replace(without_rows(name, item, is_copy, f"also in {other}"), copy_notes=notes)
        for other in (other for other, item in sets.items() if item.role in ("ood", "tune")):
            is_copy = np.isin(apart[other].hashes, apart[name].hashes)
            apart[other] = without_rows(other, apart[other], is_copy, f"also in the learning set {name}")
    return apart


def check_labels(
    sets: Mapping[str, StudySet], *, train_is_labelled: bool, joined_classes: Collection[str]
) -> None:
    """Raise `InputError` if an ID sample lacks the class that it needs, or has one that train lacks.

    `train_is_labelled` is train's option `labelled`, and `joined_classes` are those that reviews add to it.
    """
    if train_is_labelled and not sets[TRAIN].labels.names:
        for name in (VAL, CALIBRATION):
            if name in sets and (classes := len(sets[name].labels.names)) > 1:
                raise InputError(
                    f"train has no labels, but {name} has {classes:,} classes, and one Gaussian for all of "
                    "them would detect far worse. Give train its labels with `labels:` or `label_column:`, "
                    "or set `labelled: false` on it."
                )
        if unread := sets[TRAIN].report.label_warnings:
            raise InputError(f"train: {unread[0].text} To fit one Gaussian, set `labelled: false` on it.")
    for name, item in sets.items():
        if item.role not in OOD_ROLES:
            require_labels(name, item)
            train = sets[f"{item.info.family}/{TRAIN}" if item.role.startswith("probe") else TRAIN]
            _require_train_classes(name, item, {*train.labels.names, *joined_classes})


def require_labels(name: str, item: StudySet) -> None:
    """Raise `InputError` if a sample has no class. Train, val and calibration may have no classes at all."""
    labels = item.labels
    unlabelled = labels.codes < 0
    if unlabelled.any() and (labels.names or item.role not in ("train", "val", "calibration")):
        remedy = "Give each a class, or set `labelled: false`." if labels.names else "Give each a class."
        raise InputError(
            f"{name} has {pluralise(int(unlabelled.sum()), 'sample')} without a class, such as "
            f"{item.name_of(int(unlabelled.argmax()))}. {remedy}"
        )


def _require_train_classes(name: str, item: StudySet, classes: set[str]) -> None:
    unknown = sorted(set(item.labels.names) - classes)
    if not unknown or (not classes and item.role in ("val", "calibration")):
        return
    if not isinstance(item, ImageSet):
        hint = "Labels line up by name."
    elif all(map(str.isdigit, unknown)) != all(map(str.isdigit, classes)):
        hint = "Give the integers their names with `class_names:` or `label_space: imagenet-1k`."
    else:
        hint = "Labels line up by name. Keep the shared ones with `classes:`."
    raise InputError(
        f"{name} has {pluralise(len(unknown), 'class')} that train lacks: "
        f"{abbreviate([repr(label) for label in unknown])}. {hint}"
    )


def notes_across(sets: Mapping[str, StudySet]) -> Iterator[str]:
    """Warn about samples that two sets share, and about a train set without classes."""
    yield from (note for item in sets.values() for note in item.copy_notes)
    yield from _overlaps({name: item for name, item in sets.items() if item.role in _COMPARED_ROLES})
    if len(sets[TRAIN].labels.names) < 2:
        yield f"{MINOR}train has no classes, so `md` and `mmd` are the same and `rmd` is left out."


def _overlaps(sets: Mapping[str, StudySet]) -> Iterator[str]:
    """Warn about each pair of sets that share samples, with two examples."""
    ascending = {name: np.sort(sets[name].hashes) for name in itertools.islice(sets, _MAX_COMPARED)}
    for first, second in itertools.combinations(ascending, 2):
        places = np.searchsorted(ascending[first], ascending[second]).clip(max=len(ascending[first]) - 1)
        shared = ascending[second][ascending[first][places] == ascending[second]]
        if len(shared):
            one, other = sets[first], sets[second]
            overlap = _describe_overlap(
                first, one, second, other, np.flatnonzero(np.isin(other.hashes, shared))
            )
            is_ood = [item.role in ("ood", "tune") for item in (one, other)]
            if all(is_ood):
                yield f"{overlap}. So they are not independent tests."
            elif any(is_ood):
                yield f"{SERIOUS}{overlap}. They count as both ID and OOD: remove them from the wrong set."
            else:
                yield f"{MINOR}{overlap}. Discrete features repeat that often by chance, so they are kept."


def _describe_overlap(first: str, one: StudySet, second: str, other: StudySet, rows: Array) -> str:
    """Say how many `rows` of the second set repeat the first, with two examples."""
    twins = {row: int(np.argmax(one.hashes == other.hashes[row])) for row in rows[:2].tolist()}
    examples = ", ".join(f"{other.name_of(row)} = {one.name_of(twin)}" for row, twin in twins.items())
    more = ", and others" if len(rows) > 2 else ""
    return f"{second} and {first} share {pluralise(len(rows), f'identical {one.unit}')}: {examples}{more}"
