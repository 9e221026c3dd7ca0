"""From an image file's bytes to the RGB picture that a viewer would show."""

import contextlib
import functools
import io
import logging
import math
import threading
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from farfield.errors import InputError
from farfield.features.data.options import DEFAULT_DECODING, Decoding
from farfield.features.data.streams import MOST_IMAGE_BYTES

MOST_PIXELS = 150_000_000
MOST_ELONGATION = 1000  # resizing by the shorter side would make a longer image enormous
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_MOST_DIM_BITS = 14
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

_LOADING = threading.Lock()  # one image may be given twice, and two threads cannot read its file at once

PixelRange = tuple[float, float]
log = logging.getLogger(__name__)


class UndecodableError(InputError):
    """The bytes are not an image that can be used."""


class OversizeFile(bytes):
    """Stands in for the content of a file that is too large to read. `decode` refuses it."""


def decode(
    data: bytes,
    name: str,
    decoding: Decoding = DEFAULT_DECODING,
    *,
    least_side: int | None = None,
) -> Image.Image:
    """The first frame, in 8-bit RGB, on white where it is transparent. `name` is for errors.

    With `least_side`, a JPEG may be decoded at a reduced scale that keeps both sides at least so long.
    """
    if isinstance(data, OversizeFile):
        raise UndecodableError(f"Cannot decode {name}: it is over the limit of {MOST_IMAGE_BYTES:,} bytes.")
    try:
        image = _open(data)
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        return to_rgb(image, decoding)
    except UnidentifiedImageError:
        cause = "it is in no known image format" if data else "the file is empty"
        if data.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer. Fetch the image with `git lfs pull`"
        raise UndecodableError(f"Cannot decode {name}: {cause}.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        raise UndecodableError(f"Cannot decode {name}: {str(error).rstrip('.')}.") from None


def load_rgb(image: Image.Image, name: str, decoding: Decoding = DEFAULT_DECODING) -> Image.Image:
    """`decode` for an image that the caller has opened, and Pillow may not have read yet."""
    try:
        _check_size(image)
        with _LOADING:
            image.load()
        return to_rgb(image, decoding)
    except (OSError, ValueError, SyntaxError) as error:
        raise UndecodableError(f"Cannot decode {name}: {str(error).rstrip('.')}.") from None


def highest_value(data: bytes) -> int | None:
    """The brightest pixel of a 16-bit image. None for any other file."""
    with contextlib.suppress(Exception):  # `decode` says what is wrong with it
        if (image := _open(data)).mode.startswith("I"):
            return int(np.asarray(image).max())
    return None


def dimness_warning(highest: int) -> str | None:
    """What to say of 16-bit images whose values end at `highest`, if they use little of their range."""
    if not 0 < highest < 2**_MOST_DIM_BITS:
        return None
    bits = max(8, 2 * math.ceil(highest.bit_length() / 2))
    return (
        f"16-bit images have values only up to {2**bits - 1:,} of 65,535, so they come out nearly "
        "black, with "
        f"at most {2 ** (bits - 8) + 1} grey levels. If they hold {bits}-bit data, set `pixel_range: "
        f"[0, {2**bits - 1}]`."
    )


def _open(data: bytes) -> Image.Image:
    Image.init()
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
        _register_heif()
    image = Image.open(io.BytesIO(data), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    width, height = image.size
    if not width * height:
        raise ValueError("it has no pixels")
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}")
    if max(width, height) > MOST_ELONGATION * min(width, height):
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_ELONGATION} to 1")


@functools.cache
def _register_heif() -> None:
    import pi_heif  # it loads libheif, which few sets need

    pi_heif.register_heif_opener()


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def to_rgb(image: Image.Image, decoding: Decoding = DEFAULT_DECODING) -> Image.Image:
    """An image of any mode in 8-bit RGB, upright, and on white where it is transparent."""
    turn = _turn(image) if decoding.exif_rotation else None
    image = _in_8_bits_on_white(image, decoding.pixel_range)
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _scaled_to_8_bits(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    values = np.asarray(image, np.float64)
    black, white = pixel_range or (0, 1 if image.mode == "F" else 65535)
    if np.isnan(values).any():
        raise ValueError("some of its values are NaN")
    if pixel_range is None:
        if values.min() < black or values.max() > white:
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}. "
                "Give their range with `pixel_range:`"
            )
        if image.mode != "F" and (warning := dimness_warning(int(values.max()))):
            _warn_once(f"Some {warning}")
    if isinstance(clear := image.info.get("transparency"), int):
        values = np.where(values == clear, white, values)
    levels = (values.clip(black, white) - black) * (255 / (white - black))
    return Image.fromarray(levels.round().astype(np.uint8))


def _in_8_bits_on_white(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these to white
        image = _scaled_to_8_bits(image, pixel_range)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
