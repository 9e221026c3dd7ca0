"""Plain measures of how an image looks: its brightness, sharpness, colour and size."""

import io

import numpy as np
from PIL import Image

from farfield.features.data.decoding import picture
from farfield.features.data.listing import Listing

MEASURES = ("brightness", "sharpness", "saturation", "red", "green", "blue", "width", "height")
_SIDE = 256  # pixels. Finer detail does not reach most networks


def measure_appearance(listing: Listing, row: int, data: bytes) -> tuple[float, ...]:
    """Compute the `MEASURES` of a row's image from its bytes.

    Brightness and saturation are means from 0 to 1, and the colours are shares of the light. Sharpness is
    the mean size of the Laplacian over the standard deviation, so that a dark image is not called blurred.
    """
    image = picture(listing, row, data, least_side=_SIDE)
    image.thumbnail((_SIDE, _SIDE))
    pixels = np.asarray(image, np.float32) / 255
    grey = pixels @ np.array([0.299, 0.587, 0.114], np.float32)
    padded = np.pad(grey, 1, mode="edge")
    laplacian = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * grey
    sharpness = np.abs(laplacian).mean() / (grey.std() + 1 / 255)
    saturation = np.asarray(image.convert("HSV").getchannel("S")).mean() / 255
    channels = pixels.reshape(-1, 3).mean(0) + 1 / 255
    stored_size = Image.open(io.BytesIO(data)).size  # a JPEG was decoded at a smaller scale
    return tuple(map(float, (grey.mean(), sharpness, saturation, *channels / channels.sum(), *stored_size)))
