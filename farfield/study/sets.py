"""A study's sets of images or of embeddings: their roles, the checks of their labels, and their warnings."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.labels import Labels
from farfield.features.data.listing import Listing
from farfield.features.data.names import valid_text
from farfield.features.data.options import Dataset
from farfield.features.data.precomputed import Precomputed
from farfield.study.models import Embeddings
from farfield.study.schema import Study
from farfield.study.summary import DatasetInfo, Role

_COMPARED_ROLES = ("train", "val", "calibration", "ood")
_MAX_COMPARED = 40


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
        return f"row {row}"


def set_roles(entries: Study | Embeddings) -> dict[str, DatasetInfo]:
    """Give each set of a study, or of a model's `embeddings`, its role. Tuning sets start as OOD sets."""
    roles = {TRAIN: DatasetInfo("train"), VAL: DatasetInfo("val")}
    if entries.calibration:
        roles[CALIBRATION] = DatasetInfo("calibration")
    roles |= {name: DatasetInfo("ood", group=entry.group) for name, entry in entries.ood.items()}
    return roles | {name: DatasetInfo("shifted", family=name) for name in entries.shifted}


def check_labels(sets: Mapping[str, StudySet]) -> None:
    """Raise `InputError` if an ID sample lacks the class that it needs, or has one that train lacks."""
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
    if len(sets[TRAIN].labels.names) > 1:
        return
    note = "train has no classes, so `md` and `mmd` are the same and `rmd` is left out."
    for name, item in sets.items():
        if item.role in ("val", "calibration", "shifted") and len(item.labels.names) > 1:
            note += (
                f" Yet {name} has {len(item.labels.names):,} classes: if train has labels too, they were "
                "not read, and every detector is worse than it should be. Name them with `labels:` or "
                "`label_column:`."
            )
            break
    yield note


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
            noun = "image" if isinstance(one, ImageSet) else "row"
            more = ", ..." if len(shared) > 2 else ""
            yield (
                f"{second} and {first} share {pluralise(len(shared), f'identical {noun}')}, which "
                f"biases every metric: {examples}{more}."
            )
