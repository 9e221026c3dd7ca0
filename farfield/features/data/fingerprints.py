"""Digests of files, and a disk cache that keeps a file from being read again until it changes."""

import contextlib
import io
import json
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.files import cache_folder, writing_to_cache
from farfield._utils.hashing import DIGEST_BYTES, digest_bytes, digest_file, digest_json
from farfield._utils.progress import tracking
from farfield.errors import InputError
from farfield.features.data.files import remote_version
from farfield.features.data.trees import scan_folder

FileScan = Callable[[], tuple[Any, Array]]
"""A function that reads files, and returns a JSON value and an array."""

_MAPPED_SUFFIXES = (".npy", ".bin", ".pt", ".safetensors")  # what programs edit through a memory map
_SAMPLED_BLOCKS, _SAMPLED_BYTES = 32, 4096


def file_digests(files: Sequence[str], scope: str) -> Array:
    """Return the digests (N, 16) of local files, reading only those that are new or changed.

    `scope` names the cache entry that these files share.
    """
    began = time.time_ns()
    stamps = file_stamps(files)
    known = _load_cached(["files", scope])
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
    cacheable = _is_old_enough(stamps, began)
    _save_cached(["files", scope], {"stamps": stamps[cacheable], "digests": digests[cacheable]})
    return digests


def file_stamps(files: Sequence[str]) -> Array:
    """Return each file's times, size, inode and a checksum of its name (N, 5), which change when it does."""
    return np.fromiter(map(_stamp, files), (np.int64, 5), len(files))


def file_digest(file: str) -> str:
    return bytes(file_digests([file], file)[0]).hex()


def content_digest(path: str) -> str:
    """Hash a file, or the names and contents of a folder's files."""
    if not Path(path).is_dir():
        return file_digest(path)
    files = files_of(path)
    names = "\0".join(file.removeprefix(path) for file in files)
    return digest_bytes(names.encode(errors="surrogateescape") + file_digests(files, path).tobytes()).hex()


def files_of(path: str) -> list[str]:
    """Return the file itself, or those in a folder, including zarr 2's hidden metadata."""
    if not Path(path).is_dir():
        return [path]
    tree = scan_folder(path)
    return sorted(
        [*(f"{path}/{name}" for name in tree.images + tree.others), *map(str, Path(path).rglob(".z*"))]
    )


def cached_by_file(file: str, key: Any, compute: FileScan) -> tuple[Any, Array]:
    """Return `compute()`, cached on disk until a file or S3 object changes.

    Change `key` when `compute` changes, or else an earlier release's result is served.
    """
    if file.startswith("s3://"):
        return cached([file, key], remote_version(file), compute)
    return cached_by_files([file], [file, key], compute)


def cached_by_files(files: Sequence[str], key: Any, compute: FileScan) -> tuple[Any, Array]:
    """Return `compute()`, cached on disk under `key` until one of these local files changes."""
    began = time.time_ns()
    stamps = file_stamps(files)
    if not _is_old_enough(stamps, began).all():
        return compute()
    return cached(key, digest_bytes(stamps.tobytes()).hex(), compute)


def cached(key: Any, version: str, compute: FileScan) -> tuple[Any, Array]:
    """Return `compute()`, cached on disk under `key` until `version` changes."""
    if (known := _load_cached(key)) and known["stamp"] == version:
        return json.loads(known["value"].tobytes()), known["array"]
    value, array = compute()
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    _save_cached(key, {"stamp": np.array(version), "value": encoded, "array": array})
    return value, array


def forget_digests() -> None:
    """Empty the cache, so that every file is read again."""
    folder = cache_folder("digests")
    for file in folder.iterdir() if folder.is_dir() else ():
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot empty the cache {folder}: {error.strerror}.") from None


def as_digests(digests: Sequence[bytes]) -> Array:
    """Stack digests into a uint8 array (N, 16)."""
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), DIGEST_BYTES)


def as_bytes(digests: Array) -> list[bytes]:
    """Split digests (N, 16) into a list of N."""
    return [row.tobytes() for row in digests]


def as_items(rows: Array) -> Array:
    """View each row of an array (N, k) as one item, so that rows can be sorted and compared."""
    return np.ascontiguousarray(rows).view(f"S{rows.shape[1] * rows.itemsize}").ravel()


def find_rows(wanted: Array, among: Array) -> Array:
    """Return the index (N,) in `among` (M, k) of each row of `wanted` (N, k), or -1 if it is absent."""
    if not len(among):
        return np.full(len(wanted), -1)
    needles, haystack = as_items(wanted), as_items(among)
    order = np.argsort(haystack)
    places = order[np.searchsorted(haystack[order], needles).clip(max=len(order) - 1)]
    return np.where(haystack[places] == needles, places, -1)


def _stamp(file: str) -> tuple[int, int, int, int, int]:
    encoded = os.fsencode(file)
    try:
        content = _settle_and_sample(file) if file.endswith(_MAPPED_SUFFIXES) else b""
        status = os.stat(encoded)  # noqa: PTH116 (a million Path objects take longer than the calls)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    checksum = zlib.crc32(encoded + content)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino & (2**63 - 1), checksum


def _settle_and_sample(file: str) -> bytes:
    """Flush an array file, and return evenly spaced blocks of it.

    A write through a memory map changes the file's times only if its page is clean, which the flush makes
    it. The blocks serve file systems that have no clean pages, such as tmpfs.
    """
    with Path(file).open("rb", buffering=0) as stream:
        with contextlib.suppress(OSError):  # a file that cannot be flushed has no pending writes
            os.fsync(stream.fileno())
        size, blocks = stream.seek(0, os.SEEK_END), []
        for start in range(0, size, max(_SAMPLED_BYTES, size // _SAMPLED_BLOCKS)):
            stream.seek(start)
            blocks.append(stream.read(_SAMPLED_BYTES))
    return b"".join(blocks)


def _is_old_enough(stamps: Array, now: int) -> Array:
    """Tell for each file whether another write would change its time, given the clock's resolution."""
    changed = stamps[:, 0]
    is_old: Array = now - changed > np.where(changed % 10**9, 20 * 10**6, 2 * 10**9)
    return is_old


def _digest(file: str) -> bytes:
    try:
        return digest_file(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _load_cached(name: Any) -> dict[str, Array] | None:
    try:
        return dict(np.load(io.BytesIO((cache_folder("digests") / digest_json(name)).read_bytes())))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def _save_cached(name: Any, arrays: Mapping[str, Array]) -> None:
    file = cache_folder("digests") / digest_json(name)
    # Without a cache, files are merely read again.
    with contextlib.suppress(OSError), writing_to_cache(file) as stream:
        np.savez(stream, allow_pickle=False, **arrays)
