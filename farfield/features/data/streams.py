"""Opening a container file, wherever it lies and however it is compressed."""

import bz2
import contextlib
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from farfield.errors import InputError

MOST_IMAGE_BYTES = 512 << 20
_MOST_COMPRESSED_BYTES = 2 << 30
_OPENERS = {".gz": gzip.open, ".tgz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_DAMAGE = (
    OSError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    NotImplementedError,
)


def open_raw(file: str) -> IO[bytes]:
    if file.startswith("s3://"):
        from farfield.features.data.remote import open_object

        return open_object(file)
    return Path(file).open("rb")


@contextlib.contextmanager
def explaining(file: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or of another kind ({error})"
        raise InputError(f"Cannot read {file}: {cause}.") from None


@contextlib.contextmanager
def opened(file: str, member: str | None = None) -> Iterator[IO[bytes]]:
    """The uncompressed content of a file, or of a `member` of a zip. It is seekable."""
    with explaining(file), open_raw(file) as raw:
        if member:
            with zipfile.ZipFile(raw) as archive, archive.open(member) as stream:
                yield stream
            return
        opener = _OPENERS.get(Path(file).suffix.lower())
        if opener is None:
            yield raw
            return
        if raw.seek(0, 2) > _MOST_COMPRESSED_BYTES:
            raise InputError(
                f"{file} is compressed as a whole, so each block of images would unpack it from the start. "
                f"Above {_MOST_COMPRESSED_BYTES >> 30} GiB that is too slow: decompress it first."
            )
        raw.seek(0)
        with opener(raw) as unpacked:  # type: ignore[operator]
            yield cast(IO[bytes], unpacked)


def require_image_size(size: int, name: str, file: str) -> None:
    if size > MOST_IMAGE_BYTES:
        raise InputError(
            f"{name} in {file} has {size:,} bytes, and the limit for one is {MOST_IMAGE_BYTES:,}."
        )
