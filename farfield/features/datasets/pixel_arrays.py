"""Raw pixels: uint8 `.npy` arrays, CIFAR's binary batches and MNIST's IDX files."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError
from farfield.features.datasets.listing import Listing, objects
from farfield.features.datasets.options import Dataset
from farfield.features.datasets.streams import opened
from farfield.features.fingerprints import as_digests, remembered
from farfield.features.npy import label_names, load_small, read_header

IDX = re.compile(r"idx3[-.]ubyte(\.gz)?$")
_CIFAR_BYTES = 3 * 32 * 32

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
        with opened(file) as stream:
            shape, by_column, dtype = read_header(stream, file)
            start = stream.tell()
        sides = (*shape[1:], 1)[:3]
        planar = len(shape) == 4 and sides[2] not in (1, 3)
        pixels = (sides[1], sides[2], sides[0], True) if planar else (*sides, False)
        if dtype != np.uint8 or len(shape) not in (3, 4) or by_column or pixels[2] not in (1, 3):
            raise InputError(
                f"{file} holds {dtype} of shape {shape}, but images are uint8, in C order, of shape "
                "(N, H, W) or (N, H, W, 3). Precomputed embeddings go under a model's `embeddings:`."
            )
        source = _label_file(options, Path(file).with_name("labels.npy"))
        labels = label_names(load_small(source), source).per_row() if source else None
        parts.append(_listing(file, shape[0], start, 0, pixels, labels))  # type: ignore[arg-type]
    return _joined(parts)


def read_idx(files: Sequence[str], options: Dataset) -> Listing:
    parts = []
    for file in files:
        with opened(file) as stream:
            count, height, width = _idx_header(stream, 3, file)
        beside = Path(file).with_name(Path(file).name.replace("images", "labels").replace("idx3", "idx1"))
        labels = None
        if source := _label_file(options, beside):
            with opened(source) as stream:
                labels = objects(map(str, stream.read(*_idx_header(stream, 1, source))))
        parts.append(_listing(file, count, 16, 0, (height, width, 1, False), labels))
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
        names = dict(enumerate(meta.read_text().split())) if meta.is_file() else {}
        labels = objects(names.get(code, str(code)) for code in codes.tolist())
        parts.append(_listing(file, len(codes), width, width, (32, 32, 3, True), labels))
    return _joined(parts)


def _label_file(options: Dataset, usual: Path) -> str | None:
    return (options.labels or (str(usual) if usual.is_file() else None)) if options.labelled else None


def _idx_header(stream: IO[bytes], dimensions: int, file: str) -> tuple[int, ...]:
    header = stream.read(4 + 4 * dimensions)
    if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
        raise InputError(f"{file} is not an IDX file of bytes in {dimensions} dimensions.")
    return struct.unpack(f">{dimensions}I", header[4:])


def _listing(file: str, count: int, start: int, gap: int, pixels: Pixels, labels: Array | None) -> Listing:
    size = math.prod(pixels[:3])
    if labels is not None and len(labels) != count:
        raise InputError(
            f"{file} has {count:,} images, but its label file has {len(labels):,} labels. Name the right one "
            "with `labels:`, or set `labelled: false`."
        )

    def scan() -> tuple[None, Array]:
        digests = []
        with opened(file) as stream:
            for row in range(count):
                stream.seek(start + row * (size + gap))
                if len(raw := stream.read(size)) < size or not size:
                    raise InputError(f"{file} is cut short: it ends in image {row:,} of {count:,}.")
                digests.append(digest_bytes(as_image_file(raw, pixels)))
        return None, as_digests(digests)

    _, digests = remembered(file, ["pixels", pixels], scan)
    name = Path(file).name
    return Listing(
        "ranges",
        objects(f"{name}/{row}" for row in range(count)),
        objects([None] * count) if labels is None else labels,
        objects([file] * count),
        np.c_[start + np.arange(count) * (size + gap), np.full(count, size)],
        digests,
        detail=pixels,
    )


def _joined(parts: Sequence[Listing]) -> Listing:
    for part in parts:
        if part.detail != parts[0].detail:
            raise InputError(f"{part.files[0]} and {parts[0].files[0]} hold images of different shapes.")
    return Listing.joined(parts)
