"""A store on a file system.

obstore and zarr both have local stores, but neither syncs to disk, and a manifest must never outlive
the data that it names.
"""

import contextlib
import errno
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from farfield.errors import StoreError, TransientError
from farfield.storage.backend import Stored, scratch_path

T = TypeVar("T")

_LINKING = ".linking-"
_RESTARTS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    errno.ENOSPC: "The disk is full. Free some space and run again: finished work is kept.",
    errno.EDQUOT: "The disk quota is used up. Free some space and run again: finished work is kept.",
    errno.EFBIG: "The limit on file sizes was reached. Raise it and run again: finished work is kept.",
    errno.EROFS: "The store is read-only. Queries work on it, but runs and upkeep need write access.",
    errno.EACCES: "Permission was denied. Queries need read access, and runs need write access too.",
    errno.EPERM: "The operation is not permitted. A store must be writable and support hard links.",
    errno.ENOTSUP: "This file system has no hard links, which a store needs. Put the store elsewhere.",
    errno.ENOSYS: "This file system has no hard links, which a store needs. Put the store elsewhere.",
    errno.EXDEV: "A store must lie on one file system, without mounts or links to others inside it.",
    errno.ENOTDIR: "Part of that path is a file, not a folder.",
}


class LocalBackend:
    """A `Backend` in a folder. Each file is written to a scratch path, synced, and then given its name."""

    def __init__(self, root: str) -> None:
        self.root = Path(root)

    def read(self, path: str) -> bytes | None:
        with self._explained("read", path), contextlib.suppress(FileNotFoundError):
            return (self.root / path).read_bytes()
        return None

    def exists(self, path: str) -> bool:
        with self._explained("read", path):
            return (self.root / path).exists()

    def create(self, path: str, data: bytes) -> bool:
        with self._explained("write", path):
            return self._write(path, data, _link_if_absent)

    def replace(self, path: str, data: bytes) -> None:
        with self._explained("write", path):
            try:
                self._write(path, data, _rename)
            except OSError as error:
                if error.errno not in _NO_ROOM or not _change_one_byte(self.root / path, data):
                    raise

    def touch(self, path: str) -> None:
        target = self.root / path
        with self._explained("write", path):
            _make_folder(target.parent)
            target.touch()

    def delete(self, path: str) -> None:
        target = self.root / path
        with self._explained("delete", path), contextlib.suppress(FileNotFoundError):
            target.unlink()
            if path.startswith(("manifests/", "runs/")):
                _sync_folder(target.parent)  # after a power cut it must not come back without its data
        with contextlib.suppress(OSError):  # ends at the first folder that is not empty
            for folder in Path(path).parents[:-2]:
                (self.root / folder).rmdir()

    def names(self, folder: str) -> set[str]:
        with self._explained("list", folder):
            return {entry.name for entry in self._scan(folder)}

    def list(self, folder: str) -> list[Stored]:
        files, folders = [], [folder]
        with self._explained("list", folder):
            while folders:
                parent = folders.pop()
                for entry in self._scan(parent):
                    if entry.is_dir():
                        folders.append(f"{parent}/{entry.name}")
                        continue
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        files.append(Stored(f"{parent}/{entry.name}", status.st_size, status.st_mtime))
        return files

    def _scan(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{self.root}/{folder}") as entries:
            yield from (entry for entry in entries if not entry.name.startswith(_LINKING))

    def _write(self, path: str, data: bytes, give_name: Callable[[Path, Path], T]) -> T:
        """Stage the data, and then give it its name.

        It starts again if a file or folder has gone meanwhile: gc empties the scratch folder of a writer that
        has no lease yet, and deleting a folder's last file removes the folder.
        """
        target = self.root / path

        def attempt() -> T:
            with self._staged(data) as staged:
                _make_folder(target.parent)
                return give_name(staged, target)

        for _ in range(_RESTARTS):
            with contextlib.suppress(FileNotFoundError):
                return attempt()
        return attempt()

    @contextlib.contextmanager
    def _staged(self, data: bytes) -> Iterator[Path]:
        """Write and sync a scratch file, yield its path, and remove it afterwards."""
        staged = self.root / scratch_path()
        _make_folder(staged.parent)
        try:
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self, verb: str, path: str) -> Iterator[None]:
        """Turn an `OSError` into a `StoreError` with its remedy, or else into a `TransientError`."""
        try:
            yield
        except OSError as error:
            message = f"Cannot {verb} {path} in the store {self.root}."
            if error.errno in _REMEDIES:
                raise StoreError(f"{message} {_REMEDIES[error.errno]}") from error
            raise TransientError(f"{message} {error.strerror or error}.") from error


def _rename(staged: Path, target: Path) -> None:
    staged.replace(target)
    _sync_folder(target.parent)


def _change_one_byte(target: Path, data: bytes) -> bool:
    """Turn a file into `data` in place, if they differ in at most one byte, and return whether they did.

    That needs no free block, and neither a reader nor a crash can see half of it.
    """
    old = target.read_bytes() if target.exists() else b""
    if len(old) != len(data) or sum(a != b for a, b in zip(old, data, strict=True)) > 1:
        return False
    with target.open("r+b", buffering=0) as file:
        try:
            file.write(data)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            with mmap.mmap(file.fileno(), 0) as mapped:  # a limit on file sizes stops even writes in place
                mapped[:] = data
                mapped.flush()
        os.fsync(file.fileno())
    return True


def _link_if_absent(staged: Path, target: Path) -> bool:
    """Give a staged file its name durably. Return False if the name is taken."""
    try:
        _link(staged, target)
    except FileExistsError:
        return False
    _sync_folder(target.parent)
    return True


def _link(staged: Path, target: Path) -> None:
    """Give a staged file its name. Unlike a rename, a link fails if the name is taken."""
    try:
        os.link(staged, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        beside = staged.rename(target.with_name(_LINKING + staged.name))  # AFS links only within a folder
        try:
            os.link(beside, target)
        finally:
            beside.unlink()


def _make_folder(folder: Path) -> None:
    """Create a folder and its parents, and sync each new entry to disk."""
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # CIFS and many FUSE mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)
