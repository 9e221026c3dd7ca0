"""Data sets and models that are given without a study file, as `init`, `embed` and `score` take them."""

import itertools
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.files import cache_folder, writing_to_cache
from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate
from farfield.features.data.checks import content_notes
from farfield.features.data.labels import objects
from farfield.features.data.listing import Listing
from farfield.features.data.names import is_image
from farfield.features.data.options import LABEL_OPTIONS, Dataset, Decoding, EmbeddingFile, refuse_options
from farfield.features.data.precomputed import inspect
from farfield.features.data.reader import EmptyDatasetError, has_dataset_suffix, read_dataset
from farfield.study import yaml_text
from farfield.study.inputs import open_zarr
from farfield.study.loading import arrays_as_files, validate
from farfield.study.models import Model
from farfield.study.sets import EmbeddingSet, ImageSet, require_labels
from farfield.study.summary import DatasetInfo, Reading

EntryLike = str | os.PathLike[str] | Mapping[str, Any]
"""A data set or a model as a study gives it: in short, as a mapping, or as that mapping's YAML."""
DataLike = EntryLike | Iterable[str | os.PathLike[str]]

log = logging.getLogger(__name__)


def parse_dataset(data: DataLike, on_error: str | None = None) -> Dataset:
    """Validate a data set's entry or a list of image files, without reading the data."""
    if isinstance(data, Iterable) and not isinstance(data, str | Mapping):
        data = {"path": _write_list(data), "root": Path.cwd()}
    if isinstance(data, str) and data.startswith("{") and not os.path.lexists(data):
        data = yaml_text.parse(data, "The data set")[0]
    fields = dict(data) if isinstance(data, Mapping) else {"path": data}
    options = validate(Dataset, {**fields, "on_error": on_error} if on_error else fields, "The data set")
    if not options.path or options.hold_out:
        raise InputError("The data set needs a `path`, and no `hold_out`, which splits a study's train set.")
    refuse_options(options, ["group_column", "group_pattern"], "without `hold_out`")
    return options


def _write_list(files: Iterable[str | os.PathLike[str]]) -> Path:
    """Save a list of image files in the cache folder, under a path that the same list gets again."""
    listed = list(files)
    if not listed or not all(isinstance(file, str | os.PathLike) for file in listed):
        raise InputError("A list of images must hold the paths of their files, and at least one.")
    paths = [os.fspath(file) for file in listed]
    manifest = cache_folder("lists") / digest_json([str(Path.cwd()), paths]) / "files.jsonl"
    if not manifest.exists():
        with writing_to_cache(manifest) as stream:
            stream.writelines(f"{json.dumps({'path': path})}\n".encode() for path in paths)
    return manifest


def parse_model(model: EntryLike) -> Model:
    """Validate a model's entry, which must name a network."""
    if isinstance(model, str) and (model.startswith("{") or ": " in model):
        model = yaml_text.parse(model, "The model")[0]
    elif isinstance(model, str) and model.startswith("hf:"):
        model = {"hf": model.removeprefix("hf:")}
    if isinstance(model, Mapping):
        model = {"name": model.get("timm") or model.get("hf") or model.get("factory") or "model", **model}
    entry = validate(Model, model, "The model")
    if entry.embeddings:
        raise InputError("`embed` needs a network, and a model with `embeddings:` has none.")
    return entry


def describe_dataset(name: str, path: str, *, needs_labels: bool) -> tuple[Reading, list[str], Sequence[str]]:
    """Read a set as a study would, and return its description, its warnings and its class names."""
    options = Dataset.model_validate(path)
    listing = read_dataset(options, needs_labels=needs_labels)
    if needs_labels:
        require_labels(name, ImageSet.of(DatasetInfo("train"), listing, options))
    notes = [*listing.notes, *content_notes(listing, labels_are_used=needs_labels)]
    return (
        Reading.of(name, len(listing), listing.classes.names, listing.report),
        notes,
        listing.classes.names,
    )


def read_single_set(options: Dataset, *, for_training: bool) -> tuple[ImageSet, list[str]]:
    """Read a set for `embed`, and return it with its warnings. Only training needs its labels."""
    listing = read_dataset(options, download=True) if for_training else _read_with_optional_labels(options)
    if for_training and (len(listing.classes.names) < 2 or (listing.classes.codes < 0).any()):
        raise InputError(
            f"To train on {options.path}, each image needs a class, and there must be at least two."
        )
    notes = [*listing.notes, *content_notes(listing, labels_are_used=True)]
    return ImageSet.of(DatasetInfo("train"), listing, options), notes


def read_single_embedding(data: Any, spool: Path) -> tuple[EmbeddingFile, EmbeddingSet]:
    """Read one set of precomputed embeddings: a file, its entry, or arrays, which are saved in `spool`."""
    if isinstance(data, str) and data.startswith("{") and not os.path.lexists(data):
        data = yaml_text.parse(data, "The data set")[0]
    hint = "If these are images, say which model is to embed them."
    if isinstance(data, list):
        raise InputError(f"A list is not an array of embeddings. {hint}")
    try:
        file = validate(EmbeddingFile, arrays_as_files(data, spool), "The data set")
        rows = inspect(file, open_zarr)
    except InputError as error:
        raise InputError(f"{error} {hint}" if isinstance(data, str | os.PathLike) else str(error)) from None
    if not rows.rows:
        raise InputError(f"{file.path} has 0 rows.")
    return file, EmbeddingSet(DatasetInfo("train"), rows)


def datasets_among(entries: Sequence[str]) -> list[Dataset]:
    """Validate those of `score`'s entries that are data sets, and not loose images."""
    return [parse_dataset(entry) for entry in entries if not _is_loose_image(entry)]


def read_entries(entries: Sequence[str], decoding: Decoding) -> list[Listing]:
    """List each of `score`'s data sets, and each run of loose files. No loose or listed file is opened yet.

    A row's path says where its image lies. Images are decoded by `decoding`, unless an entry says otherwise.
    """
    listings, empty = [], []
    for are_loose, group in itertools.groupby(entries, _is_loose_image):
        if are_loose:
            files = [str(Path(entry)) for entry in group]
            listings.append(Listing.of_files(files, [None] * len(files), files).replace(decoding=decoding))
            continue
        for entry in group:
            try:
                listings.append(_read_to_score(entry, decoding))
            except EmptyDatasetError as error:
                empty.append(str(error))
    if not listings:
        raise InputError(abbreviate(empty, separator="\n"))
    for message in empty:
        log.warning(message)
    return listings


def _read_with_optional_labels(options: Dataset) -> Listing:
    """Read a set with its labels, or without them and with a warning if they are ambiguous."""
    try:
        return read_dataset(options, download=True, allow_missing_labels=True)
    except InputError as refusal:
        listing = read_dataset(options, download=True, needs_labels=False)  # raises any other error again
        report = listing.report.with_warning(f"Its labels are left out. {refusal}")
        return listing.replace(labels=np.full(len(listing), None), report=report)


def _is_loose_image(entry: str) -> bool:
    if os.path.isfile(entry):  # noqa: PTH113 (false, and no error, for a name that is too long)
        return not has_dataset_suffix(entry)
    return is_image(entry) and not any(mark in entry for mark in "*{") and not Path(entry).is_dir()


def _read_to_score(entry: str, decoding: Decoding) -> Listing:
    """List one of `score`'s data sets, under paths that say where each image lies."""
    options = parse_dataset(entry)
    if options.on_error:
        raise InputError("A data set to score takes no `on_error`. Use --on-error to skip.")
    if not (options.limit_per_class or any(getattr(options, name) for name in LABEL_OPTIONS)):
        options = options.model_copy(update={"labelled": False})
    listing = read_dataset(options, download=True, needs_labels=False, digests=False)
    for note in listing.notes:
        log.warning("%s: %s", entry, note)
    if listing.storage != "files":
        paths = objects(f"{file}/{path}" for file, path in zip(listing.files, listing.own_paths, strict=True))
    elif os.path.isdir(entry) and listing.report.format == "folder":  # noqa: PTH112
        paths = objects(str(Path(entry, path)) for path in listing.paths)
    else:
        paths = listing.files
    return listing.replace(paths=paths, inner_paths=listing.own_paths, decoding=options.decoding(decoding))
