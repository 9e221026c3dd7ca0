"""A study's sets of images or of embeddings: their roles, the checks of their labels, and their warnings."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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

_COMPARED_ROLES = ("train", "val", "calibration", "ood", "tune")
_MAX_COMPARED = 40
_COPIES_LISTED = 20
_MIN_CHANCE_RATE = 0.1


@dataclass(frozen=True)
class StudySet(ABC):
    """One data set of a study, with what the checks need to know of its N samples."""

    info: DatasetInfo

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
    def keep(self, mask: Array, left_out: Sequence[LeftOut]) -> Self:
        """Select the samples of a mask (N,), and add `left_out` to the report of how the set was read."""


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

    def keep(self, mask: Array, left_out: Sequence[LeftOut]) -> Self:
        report = self.report.replace(left_out=(*self.report.left_out, *left_out))
        return replace(self, listing=self.listing.take(mask).replace(report=report))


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
        in_files = np.delete(np.arange(self.file.rows + len(self.file.dropped)), list(self.file.dropped))
        return f"row {in_files[row]}"

    @property
    def report(self) -> ReadReport:
        return self.file.report

    @property
    def unit(self) -> str:
        return "row"

    def keep(self, mask: Array, left_out: Sequence[LeftOut]) -> Self:
        report = self.report.replace(left_out=(*self.report.left_out, *left_out))
        return replace(self, file=replace(self.file.keep(mask), report=report))


def set_roles(entries: Study | Embeddings) -> dict[str, DatasetInfo]:
    """Give each set of a study, or of a model's `embeddings`, its role. Tuning sets start as OOD sets."""
    roles = {TRAIN: DatasetInfo("train"), VAL: DatasetInfo("val")}
    if entries.calibration:
        roles[CALIBRATION] = DatasetInfo("calibration")
    roles |= {name: DatasetInfo("ood", group=entry.group) for name, entry in entries.ood.items()}
    return roles | {name: DatasetInfo("shifted", family=name) for name in entries.shifted}


def without_copies(name: str, item: AnySet, earlier: Mapping[str, AnySet]) -> AnySet:
    """Leave out of an ID set the exact copies of its train set, and out of calibration those of val too.

    A detector scores what it has seen too well, which would flatter every metric and raise the threshold.
    For the same reason, a tuning set loses the copies of the OOD sets that test what it chooses.
    """
    sources = {
        "val": [TRAIN],
        "shifted": [TRAIN],
        "calibration": [TRAIN, VAL],
        "probe_test": [f"{item.info.family}/{TRAIN}"],
        "tune": [other for other in earlier if earlier[other].role == "ood"],
    }.get(item.role, [])
    kept, left_out = np.ones(len(item.hashes), bool), []
    for source in filter(earlier.__contains__, sources):
        copies = np.flatnonzero(np.isin(item.hashes, earlier[source].hashes))
        if len(copies) and not (
            item.unit == "row" and _is_chance(len(copies), len(kept), earlier[source].hashes)
        ):
            kept[copies] = False
            names = tuple(map(item.name_of, copies[:_COPIES_LISTED].tolist()))
            left_out.append(LeftOut(item.unit, len(copies), f"also in {source}", names, warn=True))
    if not left_out:
        return item
    if not kept.any():
        hint = ", or use `hold_out: 0.2`" if item.unit == "image" and item.role != "tune" else ""
        raise InputError(
            f"Every {item.unit} of {name} is also in {' or '.join(sources)}, so it measures nothing. "
            f"Give it {item.unit}s of its own{hint}."
        )
    return item.keep(kept, left_out)


def _is_chance(copies: int, count: int, source: Array) -> bool:
    """Tell whether `count` rows repeat a source about as often as its own rows repeat each other.

    Discrete features do, though the sets are independent. Without those rows only the rare ones would remain.
    """
    _, repeats = np.unique(source, return_counts=True)
    rate = repeats[repeats > 1].sum() / len(source)
    deviation = np.sqrt(rate * (1 - rate) * (1 / count + 1 / len(source)))
    return bool(rate > _MIN_CHANCE_RATE and abs(copies / count - rate) <= 4 * deviation + 0.02)


def check_labels(sets: Mapping[str, StudySet], *, train_is_labelled: bool) -> None:
    """Raise `InputError` if an ID sample lacks the class that it needs, or has one that train lacks.

    `train_is_labelled` is train's option `labelled`.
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
        if item.role != "ood":
            require_labels(name, item)
            train = sets[f"{item.info.family}/{TRAIN}" if item.role.startswith("probe") else TRAIN]
            _require_train_classes(name, item, train.labels)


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


def _require_train_classes(name: str, item: StudySet, train: Labels) -> None:
    unknown = sorted(set(item.labels.names) - set(train.names))
    if not unknown or (not train.names and item.role in ("val", "calibration")):
        return
    if not isinstance(item, ImageSet):
        hint = "Labels line up by name."
    elif all(map(str.isdigit, unknown)) != all(map(str.isdigit, train.names)):
        hint = "Give the integers their names with `class_names:` or `label_space: imagenet-1k`."
    else:
        hint = "Labels line up by name. Keep the shared ones with `classes:`."
    raise InputError(
        f"{name} has {pluralise(len(unknown), 'class')} that train lacks: "
        f"{abbreviate([repr(label) for label in unknown])}. {hint}"
    )


def notes_across(sets: Mapping[str, StudySet]) -> Iterator[str]:
    """Warn about samples that two sets share, and about a train set without classes."""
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
            rows = np.flatnonzero(np.isin(other.hashes, shared))[:2].tolist()
            twins = [int(np.argmax(one.hashes == other.hashes[row])) for row in rows]
            examples = ", ".join(
                f"{other.name_of(row)} = {one.name_of(twin)}" for row, twin in zip(rows, twins, strict=True)
            )
            more = ", ..." if len(shared) > 2 else ""
            overlap = f"{second} and {first} share {pluralise(len(shared), f'identical {one.unit}')}"
            if "ood" not in (one.role, other.role) and "tune" not in (one.role, other.role):
                yield f"{MINOR}{overlap}, as often as discrete features repeat by chance. They are kept."
            elif one.role == other.role:
                yield f"{overlap}, so they are not independent tests: {examples}{more}."
            else:
                yield (
                    f"{SERIOUS}{overlap}, counted as both in-distribution and OOD, which makes every "
                    f"detector look worse: {examples}{more}. Remove them from the wrong set."
                )
