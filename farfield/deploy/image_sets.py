"""The images that `farfield score` is given: loose files, and data sets as a study names them."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farfield.errors import InputError, abbreviate
from farfield.features.datasets.accounting import Account
from farfield.features.datasets.formats import EmptyDatasetError, has_dataset_suffix, read_dataset
from farfield.features.datasets.listing import Listing, is_image, objects
from farfield.features.datasets.options import Dataset
from farfield.features.pieces import GivenPicture, ListedPicture, Picture
from farfield.study.loading import validate
from farfield.study.single_set import data_fields
from farfield.writing import input_paths

log = logging.getLogger(__name__)


def read_image_sets(entries: Sequence[str], backbone: Mapping[str, Any]) -> list[Listing]:
    """A listing for each data set, and for each run of loose files. No loose or listed file is opened yet.

    A row's path says where its image lies. Images are decoded as the `backbone`'s study decoded its own,
    unless an entry says otherwise.
    """
    listings, empty = [], []
    for are_loose, group in itertools.groupby(entries, _is_loose_image):
        if are_loose:
            files = [str(Path(entry)) for entry in group]
            listing = Listing.of_files(files, [None] * len(files), files, Account())
            listings.append(decoded_as(listing, backbone))
            continue
        for entry in group:
            try:
                listings.append(_read_set(entry, backbone))
            except EmptyDatasetError as error:
                empty.append(str(error))
    if not listings:
        raise InputError(abbreviate(empty, separator="\n"))
    for message in empty:
        log.warning(message)
    return listings


def decoded_as(listing: Listing, backbone: Mapping[str, Any], options: Dataset | None = None) -> Listing:
    """The listing with the decoding of the `backbone`'s study, wherever `options` state none."""
    options = options or Dataset()
    rotates = backbone["exif_rotation"] if options.exif_rotation is None else options.exif_rotation
    pixel_range = options.pixel_range or backbone.get("pixel_range")
    return listing.replace(exif_rotation=rotates, pixel_range=pixel_range and tuple(pixel_range))


def picture_of(listing: Listing, row: int) -> Picture:
    """One image of a listing that was read without the digests of its files."""
    if listing.storage == "files":
        return GivenPicture(listing.files[row], listing.exif_rotation, listing.pixel_range)
    return ListedPicture(listing.take(slice(row, row + 1)))


def entry_paths(entries: Sequence[str]) -> list[str]:
    """Return the paths that the data sets among these entries name. No output replaces an image anyway."""
    return input_paths(*(_options(entry) for entry in entries if not _is_loose_image(entry)))


def _options(entry: str) -> Dataset:
    return validate(Dataset, data_fields(entry), "score")


def _is_loose_image(entry: str) -> bool:
    if os.path.isfile(entry):  # noqa: PTH113 (false, and no error, for a name that is too long)
        return not has_dataset_suffix(entry)
    return is_image(entry) and not any(mark in entry for mark in "*{") and not Path(entry).is_dir()


def _read_set(entry: str, backbone: Mapping[str, Any]) -> Listing:
    options = _options(entry)
    if not options.path or options.hold_out or options.on_error:
        raise InputError(
            "A data set to score needs a `path`, and takes no `hold_out`. Use --on-error to skip."
        )
    if not (options.classes or options.limit_per_class):
        options = options.model_copy(update={"labelled": False})
    listing = read_dataset(options, download=True, needs_labels=False, digests=False)
    for note in listing.notes:
        log.warning("%s: %s", entry, note)
    if listing.storage != "files":
        paths = objects(f"{file}/{path}" for file, path in zip(listing.files, listing.paths, strict=True))
    elif os.path.isdir(entry):  # noqa: PTH112
        paths = objects(str(Path(entry, path)) for path in listing.paths)
    else:
        paths = listing.files
    return decoded_as(listing.replace(paths=paths), backbone, options)
