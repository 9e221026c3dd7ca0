"""Fetching the images that a listing names."""

import functools
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError
from farfield.features.data.decoding import OversizeFile, decode
from farfield.features.data.listing import Listing
from farfield.features.data.pixel_arrays import as_image_file
from farfield.features.data.streams import MOST_IMAGE_BYTES, explaining, open_raw, opened


def read_bytes(listing: Listing) -> Iterator[tuple[int, bytes]]:
    """Each row's number and image file, in whatever order its container gives them fastest.

    Bytes that no longer match their digest raise, so an embedding is never stored under a stale one.
    """
    for row, data in _unchecked(listing):
        if not isinstance(data, OversizeFile) and digest_bytes(data) != listing.digests[row].tobytes():
            _zip.cache_clear()
            raise InputError(
                f"{listing.describe(row)} changed after it was indexed. Run again to take it in."
            )
        yield row, data


def read_image_file(file: str) -> bytes:
    """Read a loose image file, unless it is over the limit that an archive's members have too."""
    with explaining(file), Path(file).open("rb") as stream:
        return OversizeFile() if os.fstat(stream.fileno()).st_size > MOST_IMAGE_BYTES else stream.read()


def picture(listing: Listing, row: int, data: bytes, *, least_side: int | None = None) -> Image.Image:
    """A row's image as networks see it. `least_side` is as in `decode`, but corruptions get the full size."""
    image = decode(
        data,
        listing.describe(row),
        listing.decoding,
        least_side=None if listing.corruption else least_side,
    )
    if listing.corruption:
        from farfield.features.data.corruptions import corrupt

        return corrupt(image, *listing.corruption, seed=listing.digests[row].tobytes())
    return image


def _unchecked(listing: Listing) -> Iterator[tuple[int, bytes]]:
    if listing.storage == "files":
        yield from enumerate(map(read_image_file, listing.files))
        return
    for file in dict.fromkeys(listing.files):
        rows = np.flatnonzero(listing.files == file)
        rows = rows[np.argsort(listing.places[rows, 0], kind="stable")]
        yield from zip(rows.tolist(), _from_container(listing, file, listing.places[rows]), strict=True)


def _from_container(listing: Listing, file: str, places: Array) -> Iterator[bytes]:
    if listing.storage == "parquet":
        from farfield.features.data.parquet import read_rows

        yield from read_rows(file, listing.detail, places[:, 0].tolist())
    elif listing.storage == "zip":
        with explaining(file):
            archive = _zip(file, os.getpid(), None if "://" in file else Path(file).stat().st_ctime_ns)
            members = archive.infolist()
            yield from (archive.read(members[n]) if n < len(members) else b"" for n in places[:, 0])
    else:
        with opened(file, listing.member) as stream:
            for offset, size in places.tolist():
                stream.seek(offset)
                yield (
                    as_image_file(stream.read(size), listing.detail) if listing.detail else stream.read(size)
                )


@functools.lru_cache(maxsize=2)
def _zip(file: str, _process: int, _changed: int | None) -> zipfile.ZipFile:
    """Kept open, since reading a large archive's directory takes longer than reading a block."""
    return zipfile.ZipFile(open_raw(file))
