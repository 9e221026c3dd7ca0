"""Checks of what a set's images hold. Their answers are remembered by the set's digest."""

from collections.abc import Iterator

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import pluralise
from farfield.features.data.accounting import valid_text
from farfield.features.data.fingerprints import remembered_for
from farfield.features.data.listing import Listing

_SAMPLED_IMAGES = 32
_EIGHT_BIT_SUFFIXES = (".jpg", ".jpeg")


def content_notes(listing: Listing, *, labels_are_used: bool) -> Iterator[str]:
    """Warnings about dim 16-bit images, and about one image in two classes."""
    if listing.decoding.pixel_range is None and (warning := _dimness(listing)):
        yield f"Its {warning}"
    if labels_are_used and len(pairs := in_two_classes(listing.hashes, listing.classes.codes)):
        first, second = map(valid_text, listing.paths[pairs[0]])
        yield (
            f"It has {pluralise(len(pairs), 'pair')} of identical images with different labels, such as "
            f"{first} and {second}."
        )


def in_two_classes(hashes: Array, codes: Array) -> Array:
    """Pairs of rows (n, 2) that have the same hash and different classes."""
    ascending = np.sort(hashes)
    rows = np.flatnonzero(np.isin(hashes, ascending[1:][ascending[1:] == ascending[:-1]]))
    rows = rows[np.lexsort((codes[rows], hashes[rows]))]
    pairs = np.c_[rows[:-1], rows[1:]]
    differ = (hashes[pairs[:, 0]] == hashes[pairs[:, 1]]) & (codes[pairs[:, 0]] != codes[pairs[:, 1]])
    clashes: Array = pairs[differ]
    return clashes


def _dimness(listing: Listing) -> str | None:
    """Judge an evenly spaced sample of the images that can have 16 bits."""
    spaced = np.arange(0, len(listing), max(1, len(listing) // _SAMPLED_IMAGES))
    rows = [row for row in spaced if not listing.paths[row].lower().endswith(_EIGHT_BIT_SUFFIXES)]
    if not rows or isinstance(listing.detail, tuple):  # raw pixels are bytes
        return None
    sample = listing.take(np.array(rows))

    def judge() -> tuple[str | None, Array]:
        from farfield.features.data.decoding import dimness_warning, highest_value
        from farfield.features.data.reading import read_bytes  # these import Pillow

        return dimness_warning(max(highest_value(data) or 0 for _, data in read_bytes(sample))), np.empty(0)

    warning: str | None = remembered_for(["dimness", sample.content], "1", judge)[0]
    return warning
