"""Reading all the precomputed embeddings of one model."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield.errors import InputError
from farfield.features.data.naming import imagenet_synsets, named
from farfield.features.data.parts import local_files
from farfield.features.data.precomputed import EmbeddingFile, Precomputed, inspect
from farfield.study.labels import check_labels, one_class_notes
from farfield.study.models import Embeddings
from farfield.study.overlaps import COMPARED_ROLES, Hashed, overlaps
from farfield.study.readings import Reading
from farfield.study.summary import DatasetInfo, Role


@dataclass(frozen=True)
class EmbeddingSet:
    """One set of precomputed embeddings."""

    info: DatasetInfo
    file: Precomputed


class NoDataError(InputError):
    """A set is missing or empty, as when a disk is not mounted. Nothing may be published then."""


def read_embedding_sets(model: str, files: Embeddings, *, imagenet_labels: bool) -> dict[str, EmbeddingSet]:
    """Every set by name, checked against train."""
    entries = list(_entries(files))
    for name, _, file in entries:
        for path in filter(None, (file.path, file.labels)):
            try:
                local_files(path)
            except InputError as error:
                raise NoDataError(f"{name} of {model}: {error}") from None
    sets: dict[str, EmbeddingSet] = {}
    for name, role, file in entries:
        try:
            given = inspect(file, _open_zarr, needs_labels=role != "ood")
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if not given.rows:
            raise NoDataError(f"{name} of {model} is empty: {file.path} has 0 rows.")
        if imagenet_labels and role != "ood":
            given = dataclasses.replace(given, labels=named(given.labels, imagenet_synsets(), file.path))
        train = sets[TRAIN].file if sets else given
        for matrix in given.widths.keys() & train.widths.keys():
            if given.widths[matrix] != train.widths[matrix]:
                raise InputError(
                    f"{name}: '{matrix}' in {file.path} has width {given.widths[matrix]} from row 0, but in "
                    f"train it has width {train.widths[matrix]}. All sets of a model must come from "
                    "one network."
                )
        if role != "ood":
            check_labels(name, role, given.labels, train.labels)
        group, family = file.group if role == "ood" else None, name if role == "shifted" else None
        sets[name] = EmbeddingSet(DatasetInfo(role, group=group, family=family), given)
    return sets


def embedding_readings(model: str, sets: Mapping[str, EmbeddingSet]) -> Iterator[Reading]:
    for name, given in sets.items():
        file = given.file
        logits = f", with {file.widths['logits']:,} logits" if "logits" in file.widths else ""
        account = file.account.replace(
            format=f"{file.account.format}, width {file.widths['embedding']:,}{logits}"
        )
        yield Reading.of(name, file.rows, file.labels.names, account, model)


def embedding_notes(model: str, sets: Mapping[str, EmbeddingSet]) -> Iterator[str]:
    """The warnings about each set, about rows that two share, and about a train set without classes."""
    for name, given in sets.items():
        yield from (f"{name} of {model}: {note}" for note in given.file.account.notes)
    compared = {
        name: Hashed(given.file.row_hashes)
        for name, given in sets.items()
        if given.info.role in COMPARED_ROLES
    }
    labels = {name: given.file.labels for name, given in sets.items() if given.info.role != "ood"}
    yield from (f"{model}: {note}" for note in (*overlaps(compared, "row"), *one_class_notes(labels)))


def _entries(files: Embeddings) -> Iterator[tuple[str, Role, EmbeddingFile]]:
    yield TRAIN, "train", files.train
    yield VAL, "val", files.val
    if files.calibration:
        yield CALIBRATION, "calibration", files.calibration
    yield from ((name, "ood", file) for name, file in files.ood.items())
    yield from ((name, "shifted", file) for name, file in files.shifted.items())


def _open_zarr(path: str) -> Any:
    from farfield.storage.zarrs import open_foreign

    return open_foreign(path)
