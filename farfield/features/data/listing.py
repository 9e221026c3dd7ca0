"""The one form that every data set is read into."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES, digest_bytes, digest_json
from farfield.features.data.accounting import Account
from farfield.features.data.options import DEFAULT_DECODING, Decoding

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
)
_PER_ROW = ("paths", "labels", "files", "places", "digests", "groups")
_WITH_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d")
_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0+$")


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave among images."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def objects(values: Iterable[Any]) -> Array:
    return np.fromiter(values, object)


def class_name(text: str) -> str:
    """A name in one spelling. macOS decomposes accents, and older systems wrote Windows-1252."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.encode(errors="surrogateescape").decode("cp1252", "backslashreplace")
    return unicodedata.normalize("NFC", text)


def label_text(value: object) -> str | None:
    """A label of any type as a class name: 3, 3.0 and "3.0" are all "3". None, NaN and -1 are no label."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    text = class_name(_WHOLE_NUMBER.sub(r"\1", text.replace("\u2212", "-")))
    if _WITH_EXPONENT.fullmatch(text) and float(text).is_integer():  # as `np.savetxt` writes
        text = str(int(float(text)))
    return None if text == "-1" else text


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key under which 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


@dataclass(frozen=True)
class Labels:
    """Class names, and each row's index among them. A row without a label has -1."""

    names: tuple[str, ...]
    codes: Array

    @classmethod
    def of(cls, labels: Sequence[str | None] | Array) -> "Labels":
        names = sorted({label for label in labels if label is not None}, key=natural_order)
        index = {None: -1} | {name: code for code, name in enumerate(names)}
        return cls(tuple(names), np.fromiter(map(index.__getitem__, labels), np.int32, len(labels)))

    @functools.cached_property
    def digest(self) -> str:
        return digest_json([self.names, digest_bytes(self.codes.astype("<i4").tobytes()).hex()])

    def per_row(self) -> Array:
        labels: Array = objects([*self.names, None])[self.codes]
        return labels


@dataclass(frozen=True)
class Listing:
    """An ordered set of images: what they are called, where their bytes lie, and what they hash to.

    Row i lies in `files[i]`: as the whole file, as the byte range `places[i]` (offset and size), or as the
    zip member or Parquet row numbered `places[i, 0]`. `detail` is the Parquet column, or the shape and
    channel order of raw pixels, and `member` the array of an `.npz` that holds them. `digests` is all zeros
    for whole files until `read_dataset` fills it.
    """

    storage: Literal["files", "ranges", "zip", "parquet"]
    paths: Array
    labels: Array
    files: Array
    places: Array
    digests: Array
    groups: Array | None = None
    detail: Any = None
    decoding: Decoding = DEFAULT_DECODING
    corruption: tuple[str, int] | None = None
    member: str | None = None
    account: Account = dataclasses.field(default_factory=Account)

    @classmethod
    def of_files(
        cls, paths: Sequence[str], labels: Sequence[str | None], files: Sequence[str], account: Account
    ) -> "Listing":
        places, digests = np.zeros((len(paths), 0), np.int64), np.zeros((len(paths), DIGEST_BYTES), np.uint8)
        return cls("files", objects(paths), objects(labels), objects(files), places, digests, account=account)

    @classmethod
    def joined(cls, parts: Sequence["Listing"]) -> "Listing":
        rows: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in _PER_ROW
            if getattr(parts[0], name) is not None
        }
        return parts[0].replace(**rows, account=Account.joined([part.account for part in parts]))

    def __len__(self) -> int:
        return len(self.paths)

    def replace(self, **changes: Any) -> "Listing":
        changed = dataclasses.replace(self, **changes)
        if "labels" not in changes and "classes" in vars(self):
            vars(changed)["classes"] = self.classes  # computed once, since it visits every row
        return changed

    @property
    def notes(self) -> tuple[str, ...]:
        return self.account.notes

    def keeping(self, kept: Array, reason: str) -> "Listing":
        """The rows where `kept` is true. The others are accounted for, with the reason."""
        account = self.account.leaving_out("image", self.paths[~kept], reason)
        return self.take(kept).replace(account=account)

    def take(self, rows: Array | slice) -> "Listing":
        return self.replace(
            **{name: value[rows] for name in _PER_ROW if (value := getattr(self, name)) is not None}
        )

    def describe(self, row: int) -> str:
        """An image's name in a message."""
        return str(self.files[row]) if self.storage == "files" else f"{self.paths[row]} in {self.files[row]}"

    @property
    def hashes(self) -> Array:
        """The first 64 bits of each digest, which sort ten times as fast as all 128."""
        return self.digests.view(np.uint64)[:, 0]

    @functools.cached_property
    def classes(self) -> Labels:
        return Labels.of(self.labels)

    @functools.cached_property
    def content(self) -> str:
        """The digest of the images in their order. Names and labels stay out."""
        return digest_bytes(self.digests.tobytes()).hex()

    @functools.cached_property
    def naming(self) -> str:
        return digest_bytes("\0".join(self.paths).encode(errors="surrogateescape")).hex()
