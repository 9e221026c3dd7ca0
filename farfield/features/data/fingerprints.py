"""Content digests, remembered by each file's size, times and inode so that files are read only once."""

import contextlib
import io
import json
import os
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.files import cache_folder
from farfield._utils.hashing import DIGEST_BYTES, digest_file, digest_json
from farfield._utils.progress import tracking
from farfield.errors import InputError

Answer = Callable[[], tuple[Any, Array]]
"""A function that reads something, and gives a JSON value and an array."""


def file_digests(files: Sequence[str], scope: str) -> Array:
    """The digests (N, 16) of local files. `scope` names the group that they are remembered in."""
    began = time.time_ns()
    stamps = file_stamps(files)
    known = _recall(["files", scope])
    if known and np.array_equal(known["stamps"], stamps):
        return known["digests"]
    digests = np.zeros((len(files), DIGEST_BYTES), np.uint8)
    known_rows = find_rows(stamps, known["stamps"]) if known else np.full(len(files), -1)
    if known:
        digests[known_rows >= 0] = known["digests"][known_rows[known_rows >= 0]]
    unknown = np.flatnonzero(known_rows < 0)

    def read(span: slice) -> int:
        digests[unknown[span]] = as_digests([_digest(files[row]) for row in unknown[span]])
        return len(unknown[span])

    pool = ThreadPoolExecutor(4)
    try:
        with tracking(f"read {Path(scope).name}", len(unknown), "files") as advance:
            for count in pool.map(read, spans(len(unknown), 512)):
                advance(count)
    finally:
        pool.shutdown(cancel_futures=True)
    settled = _settled(stamps, began)
    _remember(["files", scope], {"stamps": stamps[settled], "digests": digests[settled]})
    return digests


def file_stamps(files: Sequence[str]) -> Array:
    """A row for each file, which changes whenever the file does."""
    return np.fromiter(map(_stamp, files), (np.int64, 5), len(files))


def file_digest(file: str) -> str:
    return bytes(file_digests([file], file)[0]).hex()


def remembered(file: str, question: Any, answer: Answer) -> tuple[Any, Array]:
    """What `answer` says of a file or S3 object, asked again only if the file changes.

    Change `question` whenever `answer` changes, or else an earlier release's answer is served.
    """
    began = time.time_ns()
    if file.startswith("s3://"):
        from farfield.features.data.remote import version_of

        return remembered_for([file, question], version_of(file), answer)
    stamp = _stamp(file)
    if not _settled(np.array([stamp]), began)[0]:
        return answer()
    return remembered_for([file, question], str(stamp), answer)


def remembered_for(question: Any, version: str, answer: Answer) -> tuple[Any, Array]:
    """What `answer` says, asked again only if the `version` of what it reads changes."""
    if (known := _recall(question)) and known["stamp"] == version:
        return json.loads(known["value"].tobytes()), known["array"]
    value, array = answer()
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    _remember(question, {"stamp": np.array(version), "value": encoded, "array": array})
    return value, array


def forget_digests() -> None:
    """Empty the cache, so that every file is read again. A write through `np.memmap` may change no time."""
    folder = cache_folder("digests")
    for file in folder.iterdir() if folder.is_dir() else ():
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot empty the cache {folder}: {error.strerror}.") from None


def as_digests(digests: Sequence[bytes]) -> Array:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), DIGEST_BYTES)


def as_items(rows: Array) -> Array:
    """Each row of a 2-D array as one item, so that rows can be sorted and compared."""
    return np.ascontiguousarray(rows).view(f"S{rows.shape[1] * rows.itemsize}").ravel()


def find_rows(wanted: Array, among: Array) -> Array:
    """The index in `among` of each row of `wanted`, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    needles, haystack = as_items(wanted), as_items(among)
    order = np.argsort(haystack)
    places = order[np.searchsorted(haystack[order], needles).clip(max=len(order) - 1)]
    return np.where(haystack[places] == needles, places, -1)


def _stamp(file: str) -> tuple[int, int, int, int, int]:
    encoded = os.fsencode(file)
    try:
        status = os.stat(encoded)  # noqa: PTH116 (a million Path objects take longer than the calls)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    name = zlib.crc32(encoded)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino & (2**63 - 1), name


def _settled(stamps: Array, now: int) -> Array:
    """Whether each file is old enough that writing to it again would change its time."""
    changed = stamps[:, 0]
    settled: Array = now - changed > np.where(changed % 10**9, 20 * 10**6, 2 * 10**9)
    return settled


def _digest(file: str) -> bytes:
    try:
        return digest_file(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _recall(name: Any) -> dict[str, Array] | None:
    try:
        return dict(np.load(io.BytesIO((cache_folder("digests") / digest_json(name)).read_bytes())))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def _remember(name: Any, arrays: Mapping[str, Array]) -> None:
    folder = cache_folder("digests")
    staged = folder / f".{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):  # without a cache, files are merely read again
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            staged.replace(folder / digest_json(name))
        finally:
            staged.unlink(missing_ok=True)
