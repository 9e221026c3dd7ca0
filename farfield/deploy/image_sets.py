"""The images that `farfield score` is given."""

from collections.abc import Mapping, Sequence
from typing import Any

from farfield.features.data.listing import Listing
from farfield.features.data.options import Decoding
from farfield.features.extraction.pieces import GivenPicture, ListedPicture, Picture
from farfield.study.entries import datasets_among, read_entries
from farfield.writing import input_paths


def decoding_of(backbone: Mapping[str, Any]) -> Decoding:
    return Decoding(backbone["exif_rotation"], (bounds := backbone.get("pixel_range")) and tuple(bounds))


def read_image_sets(entries: Sequence[str], backbone: Mapping[str, Any]) -> list[Listing]:
    return read_entries(entries, decoding_of(backbone))


def picture_of(listing: Listing, row: int) -> Picture:
    if listing.storage == "files":
        return GivenPicture(listing.files[row], listing.decoding)
    return ListedPicture(listing.take(slice(row, row + 1)))


def entry_paths(entries: Sequence[str]) -> list[str]:
    return input_paths(*datasets_among(entries))
