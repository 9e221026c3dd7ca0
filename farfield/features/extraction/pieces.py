"""A piece is a few images that one thread or process reads, decodes and resizes. This needs no torch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError, explain
from farfield.features.data.decoding import decode, load_rgb
from farfield.features.data.listing import Listing
from farfield.features.data.options import DEFAULT_DECODING, Decoding
from farfield.features.data.reading import picture, read_bytes, read_image_file
from farfield.features.extraction.views import Resize, View

ImageLike = str | os.PathLike[str] | bytes | Image.Image
"""An image file's path, an image file's content, or an image that is already decoded."""

_MOST_PIECE_BYTES = 4 << 20


class Picture(Protocol):
    """One image, not yet read or decoded."""

    @property
    def name(self) -> str:
        """What messages call it."""

    def open(self, least_side: int | None) -> Image.Image:
        """The RGB image that networks see. Raises `InputError` if it cannot be read or decoded."""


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

    image: ImageLike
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
Piece = Mapping[int, Picture]
"""Pictures by their rows in a block."""


@dataclass(frozen=True)
class Decoded:
    """What became of a piece.

    `pixels` has a list for each view, with an image for each of `rows`. The other rows are `unreadable`.
    A view whose transform raised is among the `failures` instead.
    """

    rows: list[int]
    pixels: dict[int, list[Array]]
    unreadable: dict[int, InputError]
    failures: dict[int, InputError]


def cut_into_pieces(images: Images, size: int) -> Iterator[Piece]:
    """Pieces of at most `size` images.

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


def _read_container(listing: Listing, size: int) -> Iterator[Piece]:
    piece: dict[int, Picture] = {}
    held = 0
    for row, data in read_bytes(listing):
        piece[row] = ListedPicture(listing.take(slice(row, row + 1)), data)
        held += len(data)
        if len(piece) == size or held >= _MOST_PIECE_BYTES:
            yield piece
            piece, held = {}, 0
    if piece:
        yield piece


def decode_piece(piece: Piece, views: Mapping[int, View]) -> Decoded:
    """Decode each image once for each `least_side` among the views, and make every view of it."""
    sides = {view.least_side for view in views.values()}
    decoded = Decoded(rows=[], pixels={number: [] for number in views}, unreadable={}, failures={})
    for row, source in piece.items():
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
