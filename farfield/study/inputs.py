"""Reading and checking everything that a study names, before any long work."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farfield._utils.hashing import JsonObject
from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield._utils.plugins import source_digest
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.backbones.sources import (
    Source,
)
from farfield.features.datasets.listing import Labels
from farfield.features.datasets.naming import imagenet_synsets, named, read_class_names
from farfield.features.precomputed import EmbeddingFile, Precomputed, inspect
from farfield.storage import provenance
from farfield.storage.store import Store
from farfield.study.image_sets import ImageSet, overlaps, read_image_sets
from farfield.study.models import Embeddings, Model
from farfield.study.schema import Study
from farfield.study.summary import DatasetInfo, Role


@dataclass(frozen=True)
class EmbeddingSet:
    """One file of precomputed embeddings."""

    info: DatasetInfo
    file: Precomputed


@dataclass(frozen=True)
class StudyInputs:
    """A study with its inputs as they were at `read_at`.

    `networks` holds each network's source, and what identifies it without loading it. `faults` says why a
    model cannot run; the other models go on without it.
    """

    study: Study
    read_at: str
    images: Mapping[str, ImageSet]
    embeddings: Mapping[str, Mapping[str, EmbeddingSet]]
    networks: Mapping[str, tuple[Source, JsonObject]]
    head_classes: Mapping[str, list[str]]
    plugins: Mapping[str, str]
    faults: Mapping[str, str]
    notes: tuple[str, ...]

    @property
    def store(self) -> Store:
        return Store(self.study.store)


def open_zarr(path: str) -> Any:
    from farfield.storage.zarrs import open_foreign

    return open_foreign(path)


def scan_inputs(study: Study, *, download: bool = False) -> StudyInputs:
    """Index the data and hash the files. A data set that is missing, empty or mislabelled raises."""
    read_at = provenance.now()
    Store(study.store).exists()  # a store of a newer format is refused before anything is read
    networks = {model.name: _identify(model, study) for model in study.models if not model.embeddings}
    plugins = {
        rival.name: source_digest(rival.detector, study.folder)
        for rival in study.detectors
        if rival.is_plugin
    }
    images = read_image_sets(study, download=download) if networks else {}
    notes = [f"{name}: {note}" for name, image_set in images.items() for note in image_set.listing.notes]
    notes += overlaps(images)
    for name, image_set in images.items():
        if image_set.role != "ood":
            train = f"{image_set.info.family}/{TRAIN}" if image_set.role.startswith("probe") else TRAIN
            _check_labels(
                name,
                image_set.role,
                image_set.listing.classes,
                images[train].listing.classes,
                image_set.listing.paths,
            )
    if images and len(images[TRAIN].listing.classes.names) < 2:
        if trained := [model.name for model in study.models if model.training]:
            raise InputError(f"Training {trained[0]} needs a train set with at least two classes.")
        notes.append("train has no classes, so `md` and `mmd` are the same and `rmd` is left out.")

    embeddings, faults = {}, {}
    for model in study.models:
        if model.embeddings:
            try:
                embeddings[model.name] = dict(_inspect_embeddings(model.name, model.embeddings, study))
            except _NoDataError:
                raise
            except InputError as error:
                faults[model.name] = str(error)
    head_classes = {
        model.name: read_class_names(given) if isinstance(given := model.head_classes, str) else given
        for model in study.models
        if model.head_classes
    }
    return StudyInputs(
        study, read_at, images, embeddings, networks, head_classes, plugins, faults, tuple(notes)
    )


class _NoDataError(InputError):
    """A set is missing or empty, as when a disk is not mounted. Nothing may be published then."""


def _identify(model: Model, study: Study) -> tuple[Source, JsonObject]:
    source = model.source(study.folder)
    try:
        return source, source.identity()
    except InputError as error:
        raise InputError(f"The model {model.name}: {error}") from None


def _inspect_embeddings(model: str, files: Embeddings, study: Study) -> Iterator[tuple[str, EmbeddingSet]]:
    roles: list[tuple[str, Role, EmbeddingFile | None]] = [
        (TRAIN, "train", files.train),
        (VAL, "val", files.val),
        (CALIBRATION, "calibration", files.calibration),
    ]
    roles += [(name, "ood", file) for name, file in files.ood.items()]
    roles += [(name, "shifted", file) for name, file in files.shifted.items()]
    for name, _, file in roles:
        for path in filter(None, (file.path, file.labels) if file else ()):
            if not Path(path).exists():
                raise _NoDataError(f"{name} of {model}: {path} does not exist.")
    train = None
    for name, role, file in roles:
        if file is None:
            continue
        try:
            given = inspect(file, open_zarr)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if not given.rows:
            raise _NoDataError(f"{name} of {model} is empty: {file.path} has 0 rows.")
        if study.label_space and role != "ood":
            given = dataclasses.replace(given, labels=named(given.labels, imagenet_synsets(), file.path))
        train = train or given
        for matrix in given.widths.keys() & train.widths.keys():
            if given.widths[matrix] != train.widths[matrix]:
                raise InputError(
                    f"{name}: '{matrix}' in {file.path} has width {given.widths[matrix]} from row 0, but in "
                    f"train it has width {train.widths[matrix]}. All sets of a model must come from "
                    "one network."
                )
        if role != "ood":
            _check_labels(name, role, given.labels, train.labels, None)
        group, family = file.group if role == "ood" else None, name if role == "shifted" else None
        yield name, EmbeddingSet(DatasetInfo(role, group=group, family=family), given)


def _check_labels(name: str, role: Role, labels: Labels, train: Labels, paths: Any) -> None:
    unlabelled = labels.codes < 0
    if unlabelled.any() and (labels.names or role not in ("train", "val", "calibration")):
        row = int(unlabelled.argmax())
        raise InputError(
            f"{name} has {pluralise(int(unlabelled.sum()), 'sample')} without a class, such as "
            f"{f'row {row}' if paths is None else paths[row]}. Give each a class"
            + (", or set `labelled: false`." if labels.names and paths is not None else ".")
        )
    unknown = sorted(set(labels.names) - set(train.names))
    if unknown and (train.names or role not in ("val", "calibration")):
        hint = "Labels line up by name. Keep the shared ones with `classes:`"
        if all(label.isdigit() for label in unknown) != all(label.isdigit() for label in train.names):
            hint = "Give the integers their names with `class_names:` or `label_space: imagenet-1k`"
        raise InputError(
            f"{name} has {pluralise(len(unknown), 'class')} that train lacks: "
            f"{abbreviate([repr(n) for n in unknown])}. {hint}."
        )
