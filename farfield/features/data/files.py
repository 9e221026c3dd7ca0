"""Finding the files that a data set's path names, and opening them, on disk or in an S3 bucket."""

import bz2
import contextlib
import fnmatch
import glob
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from farfield._utils.buckets import explained, open_bucket
from farfield.errors import InputError, abbreviate, suggestion
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import is_clutter, natural_order, split_in

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
MAX_IMAGE_BYTES = 512 << 20
_MAX_COMPRESSED_BYTES = 2 << 30
_MAX_SHARDS = 1_000_000
_NUMBERED_PART = re.compile(r"(?P<split>.+)-\d+-of-(?P<total>\d+)\b")
_OPENERS = {".gz": gzip.open, ".tgz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_READ_ERRORS = (
    OSError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    NotImplementedError,
)
_CONVERT = "Save the images as files, or as a uint8 `.npy` array with `labels.npy` beside it."
_ADVICE = {
    r"data_batch_\d|test_batch|batches\.meta|meta|(train|test)|cifar-\d+-python.*": (
        "CIFAR's Python batches are pickles, which farfield does not load. Use its binary version, or a name "
        "such as `torchvision:cifar10/train`."
    ),
    r".*\.(pkl|pickle|p|pt|pth)": f"farfield does not unpickle images. {_CONVERT}",
    r".*\.arrow": "These are Arrow files of Hugging Face. Write them with `Dataset.to_parquet`.",
    r".*\.(h5|hdf5|mat|mdb|rec|tfrecords?(-.*)?)": f"farfield does not read this format. {_CONVERT}",
    r".*\.(dcm|dicom|nii|nii\.gz|svs)": "Medical formats are not decoded. Convert them to PNG or TIFF.",
    r".*\.(7z|rar|zst)": "Unpack it first.",
    r".*\.xlsx?": "Save the sheet as CSV.",
    r".*\.(zip|npz|csv|tsv|jsonl)": "Name the file that you mean.",
}


def local_files(path: str) -> list[str]:
    """Return the file at a path, or the files that match its `*` or its range of numbers."""
    if os.path.exists(path):  # noqa: PTH110 (false, and no error, for a name that is too long)
        return [path]
    if "*" in path:
        pattern = "*".join(map(glob.escape, path.split("*")))
        files = sorted(glob.glob(pattern), key=natural_order)  # noqa: PTH207 (an absolute pattern)
        if not files:
            raise InputError(f"No file matches {path}.")
        return files
    if os.path.islink(path):  # noqa: PTH114
        raise InputError(f"{path} is a link to {Path(path).readlink()}, which leads to no file or folder.")
    files = _expand_braces(path)
    if missing := [file for file in files if not os.path.exists(file)]:  # noqa: PTH110
        parent = Path(path).parent
        beside = (
            [item.name for item in parent.iterdir() if not is_clutter(item.name)] if parent.is_dir() else []
        )
        hint = suggestion(Path(path).name, beside) if len(files) == 1 else ""
        raise InputError(
            f"{abbreviate(missing)} does not exist. {hint if hint.startswith('Did') else ''}".strip()
        )
    return files


def remote_files(address: str) -> list[str]:
    """Return the archives or Parquet files that an S3 address, pattern or folder names."""
    if address.lower().endswith((*TAR_SUFFIXES, ".zip", ".parquet")) or "*" in address:
        present = _list_objects(re.split(r"[*{]", address)[0].rpartition("/")[0])
        files = (
            sorted(fnmatch.filter(present, address), key=natural_order)
            if "*" in address
            else _expand_braces(address)
        )
        if missing := sorted(set(files) - set(present)):
            raise InputError(f"{abbreviate(missing)} does not exist.")
    else:
        files = shards_among(address, _list_objects(address))
    if not files:
        raise InputError(f"{address} has no shards or Parquet files, which are what farfield reads from S3.")
    return files


def _expand_braces(pattern: str) -> list[str]:
    """Expand WebDataset's `shard-{000..127}.tar`."""
    match = re.search(r"\{(\d+)\.\.(\d+)\}", pattern)
    if not match:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= _MAX_SHARDS:
        raise InputError(f"The range in {pattern} must hold from 1 to {_MAX_SHARDS:,} shards.")
    return [
        f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}" for number in numbers
    ]


def shards_among(folder: str, files: Sequence[str]) -> list[str]:
    """Pick the tar shards among a folder's files, or else its Parquet files.

    Beside tar shards, Parquet holds only their metadata. Several splits raise an `InputError`.
    """
    tars = [file for file in files if file.lower().endswith(TAR_SUFFIXES)]
    shards = sorted(tars or (file for file in files if file.lower().endswith(".parquet")), key=natural_order)
    require_one_split(folder, shards)
    return shards


def require_one_split(folder: str, files: Sequence[str]) -> None:
    if len(splits := _splits([file[len(folder) :].lstrip("/") for file in files])) > 1:
        raise InputError(
            f"{folder} holds several splits: {abbreviate(splits)}. Choose one by its folder, or by a pattern "
            f"such as `{splits[-1]}-*`."
        )


def report_parts(files: Sequence[str], report: ReadReport) -> ReadReport:
    """Warn if the files belong to several splits, or if their names show that parts are missing."""
    common = os.path.commonpath(files) if len(files) > 1 and "://" not in files[0] else ""
    if len(splits := _splits([file[len(common) :].lstrip("/") for file in files])) > 1:
        report = report.with_warning(f"The files of several splits are read together: {abbreviate(splits)}.")
    numbered = _NUMBERED_PART.match(PurePosixPath(files[0]).name)
    if numbered and len(files) < int(numbered["total"]):
        report = report.with_warning(
            f"Only {len(files)} of the {int(numbered['total'])} parts of {numbered['split']} are read."
        )
    return report


def _splits(names: Sequence[str]) -> list[str]:
    """Return the splits in file names: a usual word, or SPLIT in `SPLIT-00000-of-00004`."""
    numbered = [_NUMBERED_PART.match(name) for name in names]
    splits = {
        match["split"] if match else split_in(name) for match, name in zip(numbered, names, strict=True)
    }
    return sorted(filter(None, splits))


def unsupported_format_hint(files: Sequence[str]) -> str | None:
    """Return advice on converting the first unsupported format among these files, or None."""
    names = [PurePosixPath(file).name for file in files]
    for pattern, advice in _ADVICE.items():
        if matching := [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]:
            return f"Found {abbreviate(matching, 3)}. {advice}"
    return None


def open_raw(file: str) -> IO[bytes]:
    """Open a local file or an S3 object, without decompressing it."""
    if file.startswith("s3://"):
        return io.BufferedReader(_RemoteFile(file), 4 << 20)
    return Path(file).open("rb")


@contextlib.contextmanager
def explaining(file: str) -> Iterator[None]:
    """Turn the errors of reading a file into an `InputError` that names it."""
    try:
        yield
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or of another kind ({error})"
        raise InputError(f"Cannot read {file}: {cause}.") from None


@contextlib.contextmanager
def opened(file: str, member: str | None = None) -> Iterator[IO[bytes]]:
    """Open the decompressed content of a file, or of a `member` of a zip, as a seekable stream."""
    with explaining(file), open_raw(file) as raw:
        if member:
            with zipfile.ZipFile(raw) as archive, archive.open(member) as stream:
                yield stream
            return
        opener = _OPENERS.get(Path(file).suffix.lower())
        if opener is None:
            yield raw
            return
        if raw.seek(0, 2) > _MAX_COMPRESSED_BYTES:
            raise InputError(
                f"{file} is compressed as a whole, so each block of images would unpack it from the start. "
                f"Above {_MAX_COMPRESSED_BYTES >> 30} GiB that is too slow: decompress it first."
            )
        raw.seek(0)
        with opener(raw) as unpacked:  # type: ignore[operator]
            yield cast(IO[bytes], unpacked)


def require_image_size(size: int, name: str, file: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(
            f"{name} in {file} has {size:,} bytes, and the limit for one is {MAX_IMAGE_BYTES:,}."
        )


def remote_version(address: str) -> str:
    """Return text that changes whenever an S3 object does."""
    bucket, path = open_bucket(address)
    with explained(f"read {address}"):
        meta = bucket.head(path)
    return f"{meta['e_tag']} {meta['size']} {meta['last_modified']}"


def _list_objects(address: str) -> list[str]:
    """Return the address of every S3 object below a folder."""
    bucket, prefix = open_bucket(address)
    base = "/".join(address.split("/")[:3])
    with explained(f"list {address}"):
        return [f"{base}/{item['path']}" for item in bucket.list(prefix or None).collect()]


class _RemoteFile(io.RawIOBase):
    """An S3 object as a seekable file, which tarfile, zipfile and pyarrow all accept."""

    def __init__(self, address: str) -> None:
        self._action, self._position = f"read {address}", 0
        self._bucket, self._path = open_bucket(address)
        with explained(self._action):
            self._size = self._bucket.head(self._path)["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            with explained(self._action):
                buffer[:count] = memoryview(
                    self._bucket.get_range(self._path, start=self._position, length=count)
                )
        self._position += count
        return count
