"""Reading and checking everything that a study names, before any long work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from farfield._utils.hashing import JsonObject
from farfield._utils.names import TRAIN
from farfield._utils.plugins import source_digest
from farfield.errors import InputError
from farfield.features.data.fingerprints import forget_digests
from farfield.features.data.naming import read_class_names
from farfield.features.networks.sources import (
    Source,
)
from farfield.storage.catalog import ReadTime, begin_reading
from farfield.storage.store import Store
from farfield.study.embedding_sets import (
    EmbeddingSet,
    NoDataError,
    embedding_notes,
    embedding_readings,
    read_embedding_sets,
)
from farfield.study.image_sets import ImageSet, image_notes, image_readings, read_image_sets
from farfield.study.models import Model
from farfield.study.readings import Reading
from farfield.study.schema import Study

AnySet = TypeVar("AnySet", ImageSet, EmbeddingSet)


@dataclass(frozen=True)
class StudyInputs:
    """A study with its inputs as they were at `read_at`.

    `networks` holds each network's source, and what identifies it without loading it. `faults` says why a
    model cannot run; the other models go on without it.
    """

    study: Study
    read_at: ReadTime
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

    @property
    def readings(self) -> list[Reading]:
        """What was understood of each data set."""
        readings = list(image_readings(self.images))
        for model, sets in self.embeddings.items():
            readings += embedding_readings(model, sets)
        return readings


def scan_inputs(study: Study, *, download: bool = False, reread: bool = False) -> StudyInputs:
    """Index the data and hash the files. A data set that is missing, empty or mislabelled raises.

    With `reread`, no file is trusted to be unchanged.
    """
    if reread:
        forget_digests()
    read_at = begin_reading(Store(study.store), study.name)
    networks = {model.name: identify(model, study) for model in study.models if not model.embeddings}
    plugins = {
        entry.name: source_digest(rival.detector, study.folder)
        for rival in study.detectors
        if rival.is_plugin
        for entry in (rival, *rival.candidates())
    }
    images = read_image_sets(study, download=download) if networks else {}
    trained = [model.name for model in study.models if model.training]
    if trained and len(images[TRAIN].listing.classes.names) < 2:
        raise InputError(f"Training {trained[0]} needs a train set with at least two classes.")
    notes = list(image_notes(images)) if images else []

    embeddings, faults = {}, {}
    for model in study.models:
        if model.embeddings:
            try:
                sets = read_embedding_sets(
                    model.name, model.embeddings, imagenet_labels=bool(study.label_space)
                )
            except NoDataError:
                raise
            except InputError as error:
                faults[model.name] = str(error)
            else:
                embeddings[model.name] = sets
                notes += embedding_notes(model.name, sets)
    images = _with_tuning_roles(images, study)
    embeddings = {model: _with_tuning_roles(sets, study) for model, sets in embeddings.items()}
    head_classes = {
        model.name: read_class_names(given) if isinstance(given := model.head_classes, str) else given
        for model in study.models
        if model.head_classes
    }
    return StudyInputs(
        study, read_at, images, embeddings, networks, head_classes, plugins, faults, tuple(notes)
    )


def _with_tuning_roles(sets: Mapping[str, AnySet], study: Study) -> dict[str, AnySet]:
    """The sets, with the role `tune` on the tuning sets, which are read and checked as OOD sets."""
    return {
        name: replace(item, info=replace(item.info, role="tune")) if name in study.tuning_sets else item
        for name, item in sets.items()
    }


def identify(model: Model, study: Study) -> tuple[Source, JsonObject]:
    source = model.source(study.folder)
    try:
        return source, source.identity()
    except InputError as error:
        raise InputError(f"The model {model.name}: {error}") from None
