"""The forms in which a caller may hand images to a detector."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.data.decoding import decode, read_image_file
from farfield.features.data.options import Decoding
from farfield.features.extraction.chunks import GivenPicture, Picture

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Array
"""A file's path, a file's content, a PIL image, or uint8 pixels of the shape (H, W), or (H, W, C) in RGB."""

_MAX_BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class _Snapshot:
    """A file's content or an RGB image, as it was when the caller handed it over."""

    name: str
    content: bytes | Image.Image
    decoding: Decoding

    def open(self, least_side: int | None) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        return decode(self.content, self.name, self.decoding, least_side=least_side)


def as_images(images: Iterable[ImageLike] | ImageLike) -> Iterable[ImageLike]:
    """Make an iterable of one image or several. An array of pixels is one image, unless it has four axes."""
    if isinstance(images, np.ndarray):
        are_paths = images.ndim == 1 and images.dtype.kind in "OU"
        return list(images) if are_paths or images.ndim == 4 else [images]
    if isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read"):
        return [images]  # type: ignore[list-item]
    return images if isinstance(images, Iterable) else [images]


def in_blocks(
    images: Iterable[ImageLike], decoding: Decoding, size: int, paths: list[str | None]
) -> Iterator[list[Picture]]:
    """Yield blocks of at most `size` images, and append each image's path to `paths`.

    Each image is copied before the next is asked for, since a stream may then reuse, close or delete it.
    Only the files of a list are left for the loader to read.
    """
    block: list[Picture] = []
    held = 0
    for image in images:
        paths.append(path := path_of(image))
        given = as_picture(image, decoding)
        if path is not None and isinstance(images, Sequence):
            block.append(given)
        else:
            content = _content(given)
            held += len(content) if isinstance(content, bytes) else 4 * content.width * content.height
            block.append(_Snapshot(given.name, content, decoding))
        if len(block) == size or held >= _MAX_BLOCK_BYTES:
            yield block
            block, held = [], 0
    if block:
        yield block


def _content(given: GivenPicture) -> bytes | Image.Image:
    if not isinstance(given.image, Image.Image):
        return given.image if isinstance(given.image, bytes) else read_image_file(given.name)
    try:
        return given.open(None).copy()
    except (AssertionError, AttributeError):  # Pillow has no error of its own for this
        raise InputError("The given image's file was closed before its pixels were read.") from None


def path_of(image: ImageLike) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def as_picture(image: ImageLike, decoding: Decoding) -> GivenPicture:
    """Convert an image into the form that the loader takes."""
    if isinstance(image, np.ndarray):
        return GivenPicture(_from_pixels(image), decoding)
    if isinstance(image, bytearray | memoryview):
        return GivenPicture(bytes(image), decoding)
    if isinstance(image, str | os.PathLike | bytes | Image.Image):
        return GivenPicture(image, decoding)
    raise InputError(
        "An image must be a path, an image file's bytes, a PIL image or a uint8 NumPy array, not a "
        f"{type(image).__name__}."
    )


def _from_pixels(pixels: Array) -> Image.Image:
    if pixels.dtype != np.uint8:
        raise InputError(
            f"An image array must be uint8, from 0 to 255, not {pixels.dtype}. For embeddings, use "
            "`score_embeddings`."
        )
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))):
        raise InputError(
            f"An image array must have the shape (H, W), or (H, W, C) with 1, 3 or 4 channels, not "
            f"{pixels.shape}."
        )
    return Image.fromarray(pixels)
