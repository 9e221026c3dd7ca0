"""Raw pixels: uint8 `.npy` and `.npz` arrays, CIFAR's binary batches and MNIST's IDX files."""

import math
import re
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.files import read_text
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError, abbreviate, require_known
from farfield.features.data.accounting import Account
from farfield.features.data.columns import split_in
from farfield.features.data.fingerprints import as_digests, remembered
from farfield.features.data.listing import Listing, objects
from farfield.features.data.npy import (
    is_label_array,
    label_arrays_beside,
    label_names,
    load_small,
    read_header,
)
from farfield.features.data.options import Dataset
from farfield.features.data.streams import opened, require_image_size

IDX = re.compile(r"idx3[-.]ubyte(\.gz)?$")
_CIFAR_BYTES = 3 * 32 * 32
_MOST_LABELS = 1 << 28

Pixels = tuple[int, int, int, bool]
"""Height, width, channels, and whether the channels come first."""


def as_image_file(raw: bytes, pixels: Pixels) -> bytes:
    """Raw pixels as a PGM or PPM file, so that they hash and decode like any other image."""
    height, width, channels, planar = pixels
    if planar and len(raw) == height * width * channels:
        raw = np.frombuffer(raw, np.uint8).reshape(channels, -1).T.tobytes()
    return f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode() + raw


def read_npy(files: Sequence[str], options: Dataset) -> Listing:
    """Arrays of shape (N, H, W), (N, H, W, C) or (N, C, H, W), with `labels.npy` beside them."""
    parts = []
    for file in files:
        count, start, pixels = _array_layout(file, None)
        source = _label_file(options, Path(file).with_name("labels.npy"))
        labels = label_names(load_small(source), source).per_row() if source else None
        account = Account("array", source and Path(source).name)
        if not source and (beside := label_arrays_beside(file)):
            account = account.doubting(
                f"The images have no labels, but {abbreviate(beside, 3)} beside them may. Name it "
                "with `labels:`."
            )
        parts.append(_listing(file, count, start, 0, pixels, labels, account))
    return _joined(parts)


def read_npz(files: Sequence[str], options: Dataset) -> Listing:
    """One array of images and its labels, such as MedMNIST's `train_images` and `train_labels`."""
    parts = []
    for file in files:
        with opened(file) as stream, zipfile.ZipFile(stream) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        name = _image_array(file, names, options.array)
        count, start, pixels = _array_layout(file, f"{name}.npy")
        others = [other for other in names if other != name]
        label_array = (
            _label_array(file, name, others, options) if options.labelled and not options.labels else None
        )
        labels, account = None, Account("array")
        if options.labelled and options.labels:
            labels = label_names(load_small(options.labels), options.labels).per_row()
            account = Account("array", Path(options.labels).name)
        elif label_array:
            labels = label_names(
                load_small(file, f"{label_array}.npy"), f"{file} ({label_array!r})"
            ).per_row()
            account = Account("array", f"the array {label_array!r}")
            others.remove(label_array)
        elif others:
            account = account.doubting(
                f"The images have no labels. If one of {abbreviate(others)} holds them, name it with "
                "`label_column:`."
            )
        account = account.leaving_out("array", others, "not needed")
        parts.append(_listing(file, count, start, 0, pixels, labels, account, f"{name}.npy"))
    return _joined(parts)


def _image_array(file: str, names: Sequence[str], asked: str | None) -> str:
    def holds_images(name: str) -> bool:
        with opened(file, f"{name}.npy") as stream:
            try:
                return len(read_header(stream, file)[0]) > 2
            except InputError:
                return False

    if asked:
        require_known(f"array in {file}", asked, names)
        return asked
    candidates = list(filter(holds_images, names))
    if not candidates:
        raise InputError(
            f"{file} has no array of images. It has: {abbreviate(names) or 'nothing'}. Precomputed "
            "embeddings "
            "go under a model's `embeddings:`."
        )
    if len(candidates) > 1:
        raise InputError(
            f"{file} holds several arrays of images: {abbreviate(candidates)}. Choose one, as in "
            f"`{{path: {Path(file).name}, array: {candidates[0]}}}`."
        )
    return candidates[0]


def _label_array(file: str, images: str, others: Sequence[str], options: Dataset) -> str | None:
    """The array that was asked for, or else the only one that is named like labels of the images' split."""
    if options.label_column:
        require_known(f"array in {file}", options.label_column, others)
        return options.label_column
    candidates = [name for name in others if is_label_array(name) and split_in(name) == split_in(images)]
    return candidates[0] if len(candidates) == 1 else None


def _array_layout(file: str, member: str | None) -> tuple[int, int, Pixels]:
    """The number of images in an `.npy` array, where the first starts, and their shape."""
    with opened(file, member) as stream:
        shape, by_column, dtype = read_header(stream, file)
        start = stream.tell()
    if dtype == np.uint8 and len(shape) in (3, 4) and not by_column:
        first, second, third = (*shape[1:], 1)[:3]
        if third in (1, 3):
            return shape[0], start, (first, second, third, False)
        if first in (1, 3):
            return shape[0], start, (second, third, first, True)
    raise InputError(
        f"{file} holds {dtype} of shape {shape}, but images are uint8, in C order, of shape "
        "(N, H, W) or (N, H, W, 3). Precomputed embeddings go under a model's `embeddings:`."
    )


def read_idx(files: Sequence[str], options: Dataset) -> Listing:
    parts = []
    for file in files:
        with opened(file) as stream:
            count, height, width = _idx_header(stream, 3, file)
        beside = Path(file).with_name(Path(file).name.replace("images", "labels").replace("idx3", "idx1"))
        labels = None
        if source := _label_file(options, beside):
            with opened(source) as stream:
                labels = objects(map(str, stream.read(min(*_idx_header(stream, 1, source), _MOST_LABELS))))
        parts.append(
            _listing(
                file,
                count,
                16,
                0,
                (height, width, 1, False),
                labels,
                Account("IDX", source and Path(source).name),
            )
        )
    return _joined(parts)


def read_cifar(files: Sequence[str], _: Dataset) -> Listing:
    """CIFAR-10 has one label byte before each image. CIFAR-100 has a coarse and then a fine one."""
    parts = []
    for file in files:
        with opened(file) as stream:
            size = stream.seek(0, 2)
            widths = [width for width in (1, 2) if size % (_CIFAR_BYTES + width) == 0]
            if not size or not widths:
                raise InputError(
                    f"{file} is no CIFAR binary batch: its size is not a whole number of images."
                )
            width = widths[0]
            stream.seek(0)
            codes = np.frombuffer(stream.read(), np.uint8)[width - 1 :: _CIFAR_BYTES + width]
        meta = Path(file).with_name("batches.meta.txt" if width == 1 else "fine_label_names.txt")
        names = dict(enumerate(read_text(meta, max_bytes=1 << 20).split())) if meta.is_file() else {}
        labels = objects(names.get(code, str(code)) for code in codes.tolist())
        account = Account("CIFAR binary", "the batches" + f", named by {meta.name}" * bool(names))
        parts.append(_listing(file, len(codes), width, width, (32, 32, 3, True), labels, account))
    return _joined(parts)


def _label_file(options: Dataset, usual: Path) -> str | None:
    return (options.labels or (str(usual) if usual.is_file() else None)) if options.labelled else None


def _idx_header(stream: IO[bytes], dimensions: int, file: str) -> tuple[int, ...]:
    header = stream.read(4 + 4 * dimensions)
    if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
        raise InputError(f"{file} is not an IDX file of bytes in {dimensions} dimensions.")
    return struct.unpack(f">{dimensions}I", header[4:])


def _listing(
    file: str,
    count: int,
    start: int,
    gap: int,
    pixels: Pixels,
    labels: Array | None,
    account: Account,
    member: str | None = None,
) -> Listing:
    size = math.prod(pixels[:3])
    require_image_size(size, "Each image", file)
    if labels is not None and len(labels) != count:
        raise InputError(
            f"{file} has {count:,} images, but its label file has {len(labels):,} labels. Name the right one "
            "with `labels:`, or set `labelled: false`."
        )

    def scan() -> tuple[None, Array]:
        digests = []
        with opened(file, member) as stream:
            for row in range(count):
                stream.seek(start + row * (size + gap))
                if len(raw := stream.read(size)) < size or not size:
                    raise InputError(f"{file} is cut short: it ends in image {row:,} of {count:,}.")
                digests.append(digest_bytes(as_image_file(raw, pixels)))
        return None, as_digests(digests)

    _, digests = remembered(file, ["pixels", pixels, *filter(None, [member])], scan)
    name = Path(file).name + (f"/{member.removesuffix('.npy')}" if member else "")
    return Listing(
        "ranges",
        objects(f"{name}/{row}" for row in range(count)),
        objects([None] * count) if labels is None else labels,
        objects([file] * count),
        np.c_[start + np.arange(count) * (size + gap), np.full(count, size)],
        digests,
        detail=pixels,
        member=member,
        account=account,
    )


def _joined(parts: Sequence[Listing]) -> Listing:
    for part in parts:
        if (part.detail, part.member) != (parts[0].detail, parts[0].member):
            raise InputError("The files hold images of different shapes, or in arrays of different names.")
    return Listing.joined(parts)
