"""From an image file's bytes to the RGB picture that a viewer would show."""

import contextlib
import io
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from farfield.errors import InputError

MOST_PIXELS = 150_000_000
MOST_ELONGATION = 1000  # resizing by the shorter side would make a longer image enormous
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Broken metadata and large images are both handled below. The filter is global because threads decode.
warnings.filterwarnings("ignore", module=r"PIL\.")


class UndecodableError(InputError):
    """The bytes are not an image that can be used."""


def decode(data: bytes, name: str, *, exif_rotation: bool = True) -> Image.Image:
    """The first frame, in 8-bit RGB, on white where it is transparent. `name` is for errors."""
    try:
        Image.init()
        image: Image.Image = Image.open(
            io.BytesIO(data), formats=[kind for kind in _FORMATS if kind in Image.OPEN]
        )
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}")
        if max(width, height) > MOST_ELONGATION * min(width, height):
            raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_ELONGATION} to 1")
        image.load()
        return to_rgb(image, exif_rotation=exif_rotation)
    except UnidentifiedImageError:
        cause = "it is in no known image format" if data else "the file is empty"
        raise UndecodableError(f"Cannot decode {name}: {cause}.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        raise UndecodableError(f"Cannot decode {name}: {str(error).rstrip('.')}.") from None


def to_rgb(image: Image.Image, *, exif_rotation: bool = True) -> Image.Image:
    turn = _turn(image) if exif_rotation else None
    image = _in_8_bits_on_white(image)
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_8_bits_on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these to white
        values = np.asarray(image, np.float64)
        full = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= full):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, not within 0 to {full}"
            )
        if isinstance(clear := image.info.get("transparency"), int):
            values = np.where(values == clear, full, values)
        image = Image.fromarray((values * (255 / full)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
