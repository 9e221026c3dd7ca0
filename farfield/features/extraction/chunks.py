"""Reading, decoding and resizing a chunk: the few images that one thread or process handles at a time.

This module does not import torch, so that the loader's processes start quickly.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError, explain
from farfield.features.data.decoding import decode, load_rgb, picture, read_bytes, read_image_file
from farfield.features.data.listing import Listing
from farfield.features.data.options import DEFAULT_DECODING, Decoding

_MAX_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Resize:
    """torchvision's `Resize`. `size` is the shorter side, or else the height and the width."""

    size: int | tuple[int, int]
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        if isinstance(self.size, tuple):
            height, width = self.size
        elif image.width <= image.height:
            height, width = int(self.size * image.height / image.width), self.size
        else:
            height, width = self.size, int(self.size * image.width / image.height)
        return image if image.size == (width, height) else image.resize((width, height), self.resample)


@dataclass(frozen=True)
class CentreCrop:
    """torchvision's `CenterCrop`, which pads a smaller image with black. It gives uint8 (H, W, 3)."""

    height: int
    width: int

    def __call__(self, image: Image.Image) -> Array:
        left, top = _margin(image.width, self.width), _margin(image.height, self.height)
        return np.asarray(image.crop((left, top, left + self.width, top + self.height)))


def _margin(length: int, kept: int) -> int:
    return round((length - kept) / 2) if length >= kept else -((kept - length) // 2)


@dataclass(frozen=True)
class InputView:
    """How to get from an image file to one network's input, short of normalisation.

    Networks with equal views share the pixels, and those with an equal `resize` share that much. With a
    `least_side`, a JPEG is decoded at the smallest of its scales whose sides are both that long.
    """

    resize: Resize | None
    finish: Callable[[Image.Image], Any]
    least_side: int | None = None

    def pixels(self, image: Image.Image, resized: dict[Resize, Image.Image]) -> Array:
        """Resize and crop an image. `resized` caches its resizes, for other views to share."""
        if self.resize is None:
            return np.asarray(self.finish(image))
        if self.resize not in resized:
            resized[self.resize] = self.resize(image)
        return np.asarray(self.finish(resized[self.resize]))


def example_image() -> Image.Image:
    """Make an image of seeded noise, on which two implementations of a view can be compared."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8))


class Picture(Protocol):
    """One image, not yet read or decoded."""

    @property
    def name(self) -> str:
        """Name the image in a message."""

    def open(self, least_side: int | None) -> Image.Image:
        """Decode the image to RGB. Raise `InputError` if it cannot be read or decoded."""


@dataclass(frozen=True)
class ListedPicture:
    """A listing of one row. `data` is its file, if that was already taken out of a container."""

    listing: Listing
    data: bytes | None = None

    @property
    def name(self) -> str:
        return self.listing.describe(0)

    def open(self, least_side: int | None) -> Image.Image:
        ((_, data),) = read_bytes(self.listing) if self.data is None else [(0, self.data)]
        return picture(self.listing, 0, data, least_side=least_side)


@dataclass(frozen=True)
class GivenPicture:
    """An image that a caller hands over, outside any data set."""

    image: str | os.PathLike[str] | bytes | Image.Image
    """A file's path, a file's content, or an image that is already decoded."""
    decoding: Decoding = DEFAULT_DECODING

    @property
    def name(self) -> str:
        return os.fspath(self.image) if isinstance(self.image, str | os.PathLike) else "the given image"

    def open(self, least_side: int | None) -> Image.Image:
        if isinstance(self.image, Image.Image):
            return load_rgb(self.image, self.name, self.decoding)
        data = self.image if isinstance(self.image, bytes) else read_image_file(os.fspath(self.image))
        return decode(
            data,
            self.name,
            self.decoding,
            least_side=least_side,
        )


Images = Listing | Sequence[Picture]
"""A block of images."""
Chunk = Mapping[int, Picture]
"""Pictures by their rows in a block."""


@dataclass(frozen=True)
class DecodedChunk:
    """The pixels of a few images, and the errors of those that could not be decoded.

    `pixels` has a list for each view, with an image for each of `rows`. The other rows are `unreadable`.
    A view whose transform raised is among the `failures` instead.
    """

    rows: list[int]
    pixels: dict[int, list[Array]]
    unreadable: dict[int, InputError]
    failures: dict[int, InputError]


def undigested_images(listing: Listing) -> Images:
    """Return a listing's images in a form that needs no digests, which loose files to be scored lack."""
    if listing.storage == "files":
        return [GivenPicture(file, listing.decoding) for file in listing.files]
    return listing


def split_into_chunks(images: Images, size: int) -> Iterator[Chunk]:
    """Split images into chunks of at most `size`.

    Whole files are left for whoever decodes them to read. A container is read here, in one pass, since
    seeking in it may be slow.
    """
    if isinstance(images, Listing) and images.storage != "files":
        yield from _read_container(images, size)
        return
    for span in spans(len(images), size):
        rows = range(span.start, span.stop)
        if isinstance(images, Listing):
            yield {row: ListedPicture(images.take(slice(row, row + 1))) for row in rows}
        else:
            yield {row: images[row] for row in rows}


def _read_container(listing: Listing, size: int) -> Iterator[Chunk]:
    chunk: dict[int, Picture] = {}
    held = 0
    for row, data in read_bytes(listing):
        chunk[row] = ListedPicture(listing.take(slice(row, row + 1)), data)
        held += len(data)
        if len(chunk) == size or held >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk, held = {}, 0
    if chunk:
        yield chunk


def decode_chunk(chunk: Chunk, views: Mapping[int, InputView]) -> DecodedChunk:
    """Decode each image once for each `least_side` among the views, and make every view of it."""
    sides = {view.least_side for view in views.values()}
    decoded = DecodedChunk(rows=[], pixels={number: [] for number in views}, unreadable={}, failures={})
    for row, source in chunk.items():
        try:
            images = {side: source.open(side) for side in sides}
        except InputError as error:
            decoded.unreadable[row] = type(error)(str(error))  # its traceback would keep the file's bytes
            continue
        decoded.rows.append(row)
        resized: dict[int | None, dict[Resize, Image.Image]] = {side: {} for side in sides}
        for number in list(decoded.pixels):
            side = views[number].least_side
            try:
                decoded.pixels[number].append(views[number].pixels(images[side], resized[side]))
            except Exception as error:
                decoded.failures[number] = InputError(
                    f"The transform failed on {source.name}. {explain(error)}"
                )
                del decoded.pixels[number]
    return decoded
