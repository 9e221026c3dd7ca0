"""Reading and checking everything that a study names, before any long work."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from farfield._utils.hashing import JsonObject
from farfield._utils.names import TRAIN
from farfield._utils.notes import about, by_urgency
from farfield._utils.plugins import source_digest
from farfield.errors import InputError, pluralise
from farfield.features.data.class_names import read_class_names
from farfield.features.data.files import local_files
from farfield.features.data.fingerprints import forget_digests
from farfield.features.data.labels import imagenet_synsets, name_integers
from farfield.features.data.options import refuse_options
from farfield.features.data.precomputed import inspect
from farfield.features.data.review_files import Review, read_reviews, reviews_digest
from farfield.features.networks.sources import Source
from farfield.storage.catalog import ReadTime, begin_reading
from farfield.storage.store import Store
from farfield.study.image_sets import ImageReviews, image_notes, image_readings, read_image_sets
from farfield.study.models import Embeddings, Model
from farfield.study.reviewed_rows import find_reviewed_rows, of_images, with_reviewed_rows
from farfield.study.reviews import ReviewOutcome, apply_reviews
from farfield.study.schema import Study
from farfield.study.sets import (
    OOD_ROLES,
    AnySet,
    EmbeddingSet,
    ImageSet,
    apart_from_learning_sets,
    check_labels,
    notes_across,
    set_roles,
    without_copies,
)
from farfield.study.summary import Reading


class NoDataError(InputError):
    """A set is missing or empty, as when a disk is not mounted. Nothing may be published then."""


@dataclass(frozen=True)
class StudyInputs:
    """A study with its inputs as they were at `read_at`.

    `networks` holds each network's source, and what identifies it without loading it. `faults` says why a
    model cannot run; the other models go on without it.

    The sets are as the reviews leave them. The images that join train, and the reviewed outliers, are in
    `reviewed` alone, since each model may have other ones. `confirmed` has, for each precomputed model, the
    hashes of the rows that are marked `in`.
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
    reviews_digest: str | None
    reviewed: ImageReviews
    confirmed: Mapping[str, Collection[int]]

    @property
    def store(self) -> Store:
        return Store(self.study.store)

    @property
    def readings(self) -> list[Reading]:
        """Describe how each data set was read."""
        readings = list(image_readings(self.images))
        for model, sets in self.embeddings.items():
            readings += _embedding_readings(model, sets)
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
    reviews = read_reviews(study.reviews)
    image_reviews, images, reviewed = of_images(reviews, study), dict[str, ImageSet](), ImageReviews()
    if networks:
        images, reviewed = read_image_sets(study, image_reviews, download=download)
        images = _with_tuning_roles(apart_from_learning_sets(images), study)
    elif image_reviews:
        raise image_reviews[0].error(
            f"{image_reviews[0].path} is no row of the study's embeddings. Give a set's path, a slash and "
            "the row's number, as in `train.npz/17`."
        )
    trained = [model.name for model in study.models if model.training]
    if trained and len(images[TRAIN].listing.classes.names) < 2:
        raise InputError(f"Training {trained[0]} needs a train set with at least two classes.")
    notes = [*image_notes(images), *reviewed.notes] if images else []

    embeddings, confirmed, faults = {}, {}, {}
    for model in study.models:
        if model.embeddings:
            try:
                sets, outcome = _reviewed_embedding_sets(model.name, model.embeddings, study, reviews)
            except NoDataError:
                raise
            except InputError as error:
                faults[model.name] = str(error)
            else:
                embeddings[model.name], confirmed[model.name] = sets, outcome.confirmed
                notes += _embedding_notes(model.name, sets)
                notes += [about(model.name, note) for note in outcome.notes]
                if image_reviews:
                    skipped = pluralise(len(image_reviews), "reviewed image")
                    notes.append(f"{model.name}: it skips {skipped}, since its embeddings are precomputed.")
    head_classes = {
        model.name: read_class_names(given) if isinstance(given := model.head_classes, str) else given
        for model in study.models
        if model.head_classes
    }
    return StudyInputs(
        *(study, read_at, images, embeddings, networks, head_classes, plugins, faults),
        notes=tuple(by_urgency(notes)),
        reviews_digest=reviews_digest(reviews, study.folder),
        reviewed=reviewed,
        confirmed=confirmed,
    )


def identify(model: Model, study: Study) -> tuple[Source, JsonObject]:
    """Return a model's source, and what identifies its network without loading it."""
    source = model.source(study.folder)
    try:
        return source, source.identity()
    except InputError as error:
        raise InputError(f"The model {model.name}: {error}") from None


def _with_tuning_roles(sets: Mapping[str, AnySet], study: Study) -> dict[str, AnySet]:
    """Give the tuning sets the role `tune`, once they have been read and checked as OOD sets."""
    tuning = {
        name: replace(item, info=replace(item.info, role="tune"))
        for name, item in sets.items()
        if name in study.tuning_sets
    }
    every = {**sets, **tuning}
    return every | {name: without_copies(name, item, every) for name, item in tuning.items()}


def _reviewed_embedding_sets(
    model: str, entries: Embeddings, study: Study, reviews: Sequence[Review]
) -> tuple[dict[str, EmbeddingSet], ReviewOutcome[EmbeddingSet]]:
    """Read one model's sets, apply the reviews of their rows, and keep the sets apart."""
    whole = _read_embedding_sets(model, entries, study)
    outcome = apply_reviews(find_reviewed_rows(reviews, whole), whole)
    sets: dict[str, EmbeddingSet] = {}
    for name, item in outcome.sets.items():
        sets[name] = without_copies(name, item, sets)
    check_labels(sets, train_is_labelled=entries.train.labelled, joined_classes=outcome.joined_classes)
    sets = _with_tuning_roles(apart_from_learning_sets(sets), study)
    return with_reviewed_rows(sets, outcome, whole), outcome


def _read_embedding_sets(model: str, entries: Embeddings, study: Study) -> dict[str, EmbeddingSet]:
    """Read every set of one model by name, and check it against train."""
    files = entries.files
    for name, file in files.items():
        for path in filter(None, (file.path, file.labels)):
            try:
                local_files(path)
            except InputError as error:
                raise NoDataError(f"{name} of {model}: {error}") from None
    sets: dict[str, EmbeddingSet] = {}
    for name, info in set_roles(entries, study.learning_sets).items():
        file, is_ood = files[name], info.role in OOD_ROLES
        try:
            if not is_ood:
                refuse_options(file, ["group", "role"], "outside `ood`")
            given = inspect(file, open_zarr, needs_labels=not is_ood)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if not given.rows:
            raise NoDataError(f"{name} of {model} is empty: {file.path} has 0 rows.")
        if study.label_space and not is_ood:
            given = replace(given, labels=name_integers(given.labels, imagenet_synsets(), file.path))
        train = sets[TRAIN].file if sets else given
        for matrix in given.widths.keys() & train.widths.keys():
            if given.widths[matrix] != train.widths[matrix]:
                raise InputError(
                    f"{name}: '{matrix}' in {file.path} has width {given.widths[matrix]} from row 0, but in "
                    f"train it has width {train.widths[matrix]}. All sets of a model must come from "
                    "one network."
                )
        sets[name] = EmbeddingSet(info, given)
    return sets


def _embedding_readings(model: str, sets: Mapping[str, EmbeddingSet]) -> Iterator[Reading]:
    for name, given in sets.items():
        file = given.file
        logits = f", with {file.widths['logits']:,} logits" if "logits" in file.widths else ""
        report = file.report.replace(
            format=f"{file.report.format}, width {file.widths['embedding']:,}{logits}"
        )
        yield Reading.of(name, file.rows, file.labels.names, report, model)


def _embedding_notes(model: str, sets: Mapping[str, EmbeddingSet]) -> Iterator[str]:
    for name, given in sets.items():
        yield from (f"{name} of {model}: {note}" for note in given.file.report.notes)
    yield from (about(model, note) for note in notes_across(sets))


def open_zarr(path: str) -> Any:
    """Open a user's zarr array or group. zarr is imported only then."""
    from farfield.storage.zarrs import open_foreign

    return open_foreign(path)
