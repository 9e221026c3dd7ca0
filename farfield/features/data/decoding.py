"""From a listing's row to its bytes, and from those to the RGB image that networks see."""

import contextlib
import functools
import io
import logging
import math
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from farfield._utils.arrays import Array
from farfield._utils.forks import PILLOW_LOCK
from farfield._utils.hashing import digest_bytes
from farfield._utils.names import CIFAR_STRENGTHS
from farfield.errors import InputError
from farfield.features.data.files import MAX_IMAGE_BYTES, explaining, open_raw, opened
from farfield.features.data.listing import Listing
from farfield.features.data.options import DEFAULT_DECODING, Decoding
from farfield.features.data.pixel_arrays import as_image_file

MAX_PIXELS = 150_000_000
MAX_ELONGATION = 1000  # resizing by the shorter side would make a longer image enormous
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_MAX_DIM_BITS = 14
_FULL_RANGE = (0, 65535)
_RESCALE = "save them with 8 bits, or scaled to all 16"
_NO_RANGE_IN_COLOUR = (
    f"`pixel_range` cannot apply to 16-bit colour images, whose low 8 bits are not read: {_RESCALE}"
)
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


PixelRange = tuple[float, float]
log = logging.getLogger(__name__)


class UndecodableError(InputError):
    """The bytes are not an image that can be used."""


class OversizeFile(bytes):
    """Stands in for the content of a file that is too large to read. `decode` refuses it."""


def read_bytes(listing: Listing) -> Iterator[tuple[int, bytes]]:
    """Yield each row's number and image bytes, in whatever order its container gives them fastest.

    Bytes that no longer match their digest raise `InputError`, so that no embedding is stored under a stale
    one.
    """
    for row, data in _read_unchecked(listing):
        if not isinstance(data, OversizeFile) and digest_bytes(data) != listing.digests[row].tobytes():
            _open_zip.cache_clear()
            raise InputError(
                f"{listing.describe(row)} changed after it was indexed. Run again to take it in."
            )
        yield row, data


def read_image_file(file: str) -> bytes:
    """Read a loose image file, unless it is over the limit that an archive's members have too."""
    with explaining(file), Path(file).open("rb") as stream:
        return OversizeFile() if os.fstat(stream.fileno()).st_size > MAX_IMAGE_BYTES else stream.read()


def _read_unchecked(listing: Listing) -> Iterator[tuple[int, bytes]]:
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
            archive = _open_zip(file, os.getpid(), None if "://" in file else Path(file).stat().st_ctime_ns)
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
def _open_zip(file: str, _process: int, _changed: int | None) -> zipfile.ZipFile:
    """Open a zip and keep it open, since a large one's directory takes longer to read than a block.

    The process id and the file's change time are only part of the cache's key.
    """
    return zipfile.ZipFile(open_raw(file))


def picture(listing: Listing, row: int, data: bytes, *, least_side: int | None = None) -> Image.Image:
    """Decode a row's bytes, and apply the listing's corruption if it has one.

    `least_side` is as in `decode`, but a corruption always starts from the full size.
    """
    image = decode(
        data,
        listing.describe(row),
        listing.decoding,
        least_side=None if listing.corruption else least_side,
    )
    if listing.corruption:
        from farfield.features.data.cifar_corruptions import corrupt_as_cifar
        from farfield.features.data.corruptions import corrupt

        kind, severity = listing.corruption
        apply = corrupt_as_cifar if kind.startswith(CIFAR_STRENGTHS) else corrupt
        return apply(image, kind.removeprefix(CIFAR_STRENGTHS), severity, listing.digests[row].tobytes())
    return image


def decode(
    data: bytes,
    name: str,
    decoding: Decoding = DEFAULT_DECODING,
    *,
    least_side: int | None = None,
) -> Image.Image:
    """Decode the first frame into 8-bit RGB, on white where it is transparent. `name` is for errors.

    With `least_side`, a JPEG may be decoded at a reduced scale that keeps both sides at least that long.
    """
    if isinstance(data, OversizeFile):
        raise UndecodableError(f"Cannot decode {name}: it is over the limit of {MAX_IMAGE_BYTES:,} bytes.")
    try:
        image = _open(data)
        if least_side:
            image.draft(None, (least_side, least_side))
        _load(image, decoding)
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
    """Convert a caller's PIL image to 8-bit RGB as `decode` would, reading its file first if need be."""
    try:
        _check_size(image)
        with PILLOW_LOCK:
            _load(image, decoding)
        return to_rgb(image, decoding)
    except (OSError, ValueError, SyntaxError) as error:
        raise UndecodableError(f"Cannot decode {name}: {str(error).rstrip('.')}.") from None


def _load(image: Image.Image, decoding: Decoding) -> None:
    is_deep_colour = _is_deep_colour(image)
    if is_deep_colour and decoding.pixel_range not in (None, _FULL_RANGE):
        raise ValueError(_NO_RANGE_IN_COLOUR)
    image.load()
    if is_deep_colour and decoding.pixel_range is None:
        _warn_if_dim(_highest_colour_value(image), has_colour=True)


def bit_depth_problem(files: Iterable[bytes], pixel_range: PixelRange | None) -> str | None:
    """Explain why the 16-bit images among these files would come out wrong, if they would."""
    highest, has_colour = 0, False
    for data in files:
        with contextlib.suppress(Exception):  # `decode` says what is wrong with it
            if _is_deep_colour(image := _open(data)):
                has_colour = True
                highest = max(highest, _highest_colour_value(image))
            elif image.mode.startswith("I"):
                highest = max(highest, int(np.asarray(image).max()))
    if has_colour and pixel_range not in (None, _FULL_RANGE):
        return f"{_NO_RANGE_IN_COLOUR}."
    return None if pixel_range else _dimness(highest, has_colour=has_colour)


def _is_deep_colour(unread: Image.Image) -> bool:
    """Tell whether a file has 16 bits in each of several channels, of which Pillow keeps the high 8."""
    tiles = getattr(unread, "tile", ())
    return len(unread.getbands()) > 1 and any(re.search(";16[BLN]", str(tile[3])) for tile in tiles)


def _highest_colour_value(image: Image.Image) -> int:
    """Bound the values of a 16-bit colour image from above, by its high bytes."""
    return int(np.asarray(image.convert("RGB")).max()) * 256 + 255


def _dimness(highest: int, *, has_colour: bool) -> str | None:
    """Say what to do if 16-bit values that end at `highest` use little of their range."""
    if not 0 < highest < 2**_MAX_DIM_BITS:
        return None
    bits = max(8, 2 * math.ceil(highest.bit_length() / 2))
    remedy = _RESCALE if has_colour else f"set `pixel_range: [0, {2**bits - 1}]`"
    return (
        f"16-bit images have values only up to {2**bits - 1:,} of 65,535, so they come out nearly black, "
        f"with at most {2 ** (bits - 8) + 1} levels. If they hold {bits}-bit data, {remedy}. If they are "
        "really that dark, set `pixel_range: [0, 65535]`."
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
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
    if max(width, height) > MAX_ELONGATION * min(width, height):
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_ELONGATION} to 1")


@functools.cache
def _register_heif() -> None:
    import pi_heif  # it loads libheif, which few sets need

    pi_heif.register_heif_opener()


def _warn_if_dim(highest: int, *, has_colour: bool) -> None:
    """Warn of one dim image. It may be a dark frame, so only a dim data set is refused."""
    if advice := _dimness(highest, has_colour=has_colour):
        _warn_once(f"Some {advice}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def to_rgb(image: Image.Image, decoding: Decoding = DEFAULT_DECODING) -> Image.Image:
    """Convert an image of any mode to 8-bit RGB, upright, and on white where it is transparent."""
    transpose = _upright_transpose(image) if decoding.exif_rotation else None
    image = _in_8_bits_on_white(image, decoding.pixel_range)
    return image if transpose is None else image.transpose(transpose)


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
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
        if image.mode != "F":
            _warn_if_dim(int(values.max()), has_colour=False)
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
