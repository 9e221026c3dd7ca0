"""Small JPEG copies of images, as data URLs that a page or a table can hold."""

import base64
import io

from PIL import Image

from farfield.features.data.decoding import picture, read_bytes
from farfield.features.data.listing import Listing

_SIDE = 128  # pixels


def data_url(image_type: str, content: bytes) -> str:
    """Encode an image file's content for the `src` of an HTML image."""
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def thumbnail(image: Image.Image) -> str:
    """Encode an RGB image at the size of a tile."""
    small = image.copy()
    small.thumbnail((_SIDE, _SIDE))
    small.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return data_url("jpeg", buffer.getvalue())


def thumbnails_of(listing: Listing) -> list[str]:
    """Encode each image of a listing, in its order. One that cannot be read raises `InputError`."""
    by_row = {
        row: thumbnail(picture(listing, row, data, least_side=_SIDE)) for row, data in read_bytes(listing)
    }
    return [by_row[row] for row in range(len(listing))]
