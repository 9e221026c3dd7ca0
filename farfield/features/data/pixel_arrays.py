"""Raw pixels: uint8 `.npy` and `.npz` arrays, CIFAR's binary batches and MNIST's IDX files."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.files import read_text
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError, abbreviate, require_known
from farfield.features.data.array_files import (
    BARE,
    FileArray,
    open_arrays,
    read_label_array,
    read_label_file,
    warn_of_labels_beside,
)
from farfield.features.data.files import opened, require_image_size
from farfield.features.data.fingerprints import as_digests, cached_by_file
from farfield.features.data.labels import NO_LABEL, objects
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.names import is_label_array, split_in
from farfield.features.data.options import Dataset

IDX_SUFFIXES = ("idx3-ubyte", "idx3-ubyte.gz", "idx3.ubyte")
LABELS_ARRAY = "labels.npy"
CIFAR_NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}
"""The file of class names, by the number of label bytes before each image."""
_CIFAR_BYTES = 3 * 32 * 32
_MAX_LABELS = 1 << 28

Pixels = tuple[int, int, int, bool]
"""Height, width, channels, and whether the channels come first."""


def as_image_file(raw: bytes, pixels: Pixels) -> bytes:
    """Wrap raw pixels as a PGM or PPM file, so that they hash and decode like any other image."""
    height, width, channels, planar = pixels
    if planar and len(raw) == height * width * channels:
        raw = np.frombuffer(raw, np.uint8).reshape(channels, -1).T.tobytes()
    return f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode() + raw


def read_pixel_arrays(files: Sequence[str], options: Dataset) -> Listing:
    """List the images in `.npy`, `.npz`, CIFAR or IDX files, in their order."""
    name = files[0].lower()
    read = _read_idx if name.endswith(IDX_SUFFIXES) else _read_cifar if name.endswith(".bin") else _read_numpy
    parts = [read(file, options) for file in files]
    if any((part.detail, part.member) != (parts[0].detail, parts[0].member) for part in parts):
        raise InputError("The files hold images of different shapes, or in arrays of different names.")
    return Listing.joined(parts)


def _read_numpy(file: str, options: Dataset) -> Listing:
    """Read an `.npy` with `labels.npy` beside it, or an `.npz` such as MedMNIST's, which holds its labels."""
    is_npz = file.lower().endswith(".npz")
    label_file = _label_file(options, None if is_npz else Path(file).with_name(LABELS_ARRAY))
    with open_arrays(file) as arrays:
        name = _image_array(file, arrays, options.array) if is_npz else BARE
        start, pixels = _pixel_layout(file, arrays[name])
        count, others = arrays[name].shape[0], {key: array for key, array in arrays.items() if key != name}
        labels, report = None, ReadReport().with_left_out("array", list(others), "not needed")
        if label_file:
            labels = read_label_file(label_file, options.label_column)
            report = report.replace(labels_from=Path(label_file).name)
        elif not is_npz:
            report = warn_of_labels_beside(file, report)
        elif options.labelled:
            candidates = [key for key in others if is_label_array(key) and split_in(key) == split_in(name)]
            labels, report = read_label_array(file, others, count, options.label_column, candidates)
    member = f"{name}.npy" if is_npz else None
    return _listing(file, count, start, 0, pixels, labels, report.replace(format="array"), member)


def _image_array(file: str, arrays: Mapping[str, FileArray], asked: str | None) -> str:
    """Name the array that was `asked` for, or else the only one with more than two dimensions."""
    if asked:
        require_known(f"array in {file}", asked, arrays)
        return asked
    candidates = [name for name, array in arrays.items() if len(array.shape) > 2]
    if not candidates:
        raise InputError(
            f"{file} has no array of images. It has: {abbreviate(list(arrays)) or 'nothing'}. Precomputed "
            "embeddings go under a model's `embeddings:`."
        )
    if len(candidates) > 1:
        raise InputError(
            f"{file} holds several arrays of images: {abbreviate(candidates)}. Choose one, as in "
            f"`{{path: {Path(file).name}, array: {candidates[0]}}}`."
        )
    return candidates[0]


def _pixel_layout(file: str, array: FileArray) -> tuple[int, Pixels]:
    """Return the first image's offset and the images' shape, for (N, H, W), (N, H, W, C) or (N, C, H, W)."""
    array.require_readable()
    if array.byte_offset is not None and len(array.shape) in (3, 4):
        first, second, third = (*array.shape[1:], 1)[:3]
        if third in (1, 3):
            return array.byte_offset, (first, second, third, False)
        if first in (1, 3):
            return array.byte_offset, (second, third, first, True)
    raise InputError(
        f"{file} holds {array.dtype} of shape {array.shape}, but images are uint8, in C order, of shape "
        "(N, H, W) or (N, H, W, 3). Precomputed embeddings go under a model's `embeddings:`."
    )


def _read_idx(file: str, options: Dataset) -> Listing:
    with opened(file) as stream:
        count, height, width = _idx_header(stream, 3, file)
    beside = Path(file).with_name(Path(file).name.replace("images", "labels").replace("idx3", "idx1"))
    labels, report = None, ReadReport("IDX")
    if source := _label_file(options, beside):
        with opened(source) as stream:
            labels = objects(map(str, stream.read(min(*_idx_header(stream, 1, source), _MAX_LABELS))))
        report = report.replace(labels_from=Path(source).name)
    return _listing(file, count, 16, 0, (height, width, 1, False), labels, report)


def _idx_header(stream: IO[bytes], dimensions: int, file: str) -> tuple[int, ...]:
    header = stream.read(4 + 4 * dimensions)
    if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
        raise InputError(f"{file} is not an IDX file of bytes in {dimensions} dimensions.")
    return struct.unpack(f">{dimensions}I", header[4:])


def _read_cifar(file: str, _: Dataset) -> Listing:
    """Read a batch. CIFAR-10 has one label byte before each image, and CIFAR-100 a coarse and a fine one."""
    with opened(file) as stream:
        size = stream.seek(0, 2)
        widths = [width for width in CIFAR_NAME_FILES if size % (_CIFAR_BYTES + width) == 0]
        if not size or not widths:
            raise InputError(f"{file} is no CIFAR binary batch: its size is not a whole number of images.")
        width = widths[0]
        stream.seek(0)
        codes = np.frombuffer(stream.read(), np.uint8)[width - 1 :: _CIFAR_BYTES + width]
    meta = Path(file).with_name(CIFAR_NAME_FILES[width])
    names = dict(enumerate(read_text(meta, max_bytes=1 << 20).split())) if meta.is_file() else {}
    labels = objects(names.get(code, str(code)) for code in codes.tolist())
    report = ReadReport("CIFAR binary", f"the batches, named by {meta.name}" if names else "the batches")
    return _listing(file, len(codes), width, width, (32, 32, 3, True), labels, report)


def _label_file(options: Dataset, usual: Path | None) -> str | None:
    """Return the option `labels`, or else the `usual` file if it exists."""
    if not options.labelled:
        return None
    return options.labels or (str(usual) if usual and usual.is_file() else None)


def _listing(
    file: str,
    count: int,
    start: int,
    gap: int,
    pixels: Pixels,
    labels: Array | None,
    report: ReadReport,
    member: str | None = None,
) -> Listing:
    """Hash and list `count` images, which begin at the offset `start` and lie `gap` bytes apart."""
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

    _, digests = cached_by_file(file, ["pixels", pixels, *filter(None, [member])], scan)
    name = Path(file).name + (f"/{member.removesuffix('.npy')}" if member else "")
    return Listing(
        "ranges",
        objects(f"{name}/{row}" for row in range(count)),
        objects([NO_LABEL] * count) if labels is None else labels,
        objects([file] * count),
        np.c_[start + np.arange(count) * (size + gap), np.full(count, size)],
        digests,
        detail=pixels,
        member=member,
        report=report,
    )
