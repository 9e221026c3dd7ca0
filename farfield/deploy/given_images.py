"""The forms in which a caller may hand images to a detector."""

import os
from collections.abc import Iterable

import numpy as np
from PIL import Image

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.data.options import Decoding
from farfield.features.extraction.chunks import GivenPicture

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Array
"""A file's path, a file's content, a PIL image, or uint8 pixels of the shape (H, W), or (H, W, C) in RGB."""


def list_images(images: Iterable[ImageLike] | ImageLike) -> list[ImageLike]:
    """Make a list of one image or several. An array of pixels is one image, unless it has four axes."""
    if isinstance(images, np.ndarray):
        are_paths = images.ndim == 1 and images.dtype.kind in "OU"
        return list(images) if are_paths or images.ndim == 4 else [images]
    if isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read"):
        return [images]  # type: ignore[list-item]
    return list(images) if isinstance(images, Iterable) else [images]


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
