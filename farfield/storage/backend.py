"""The operations that the store needs of a disk or a bucket."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

SCRATCH = ".scratch"
OWN_SCRATCH = f"{SCRATCH}/farfield-"
"""How the paths of farfield's scratch files begin. A user may have files in that folder too."""


def scratch_path() -> str:
    """Return a new path for a file that gc may remove."""
    return OWN_SCRATCH + uuid.uuid4().hex


class Stored(NamedTuple):
    """One object in a listing. `modified` is in seconds, by the storage's own clock."""

    path: str
    size: int
    modified: float


class Backend(Protocol):
    """Objects under `/`-separated paths. A reader sees an object whole or not at all."""

    def read(self, path: str) -> bytes | None:
        """Return the object's content, or None if there is no such object."""

    def exists(self, path: str) -> bool: ...

    def create(self, path: str, data: bytes) -> bool:
        """Write durably unless the object exists. Of racing writers, exactly one gets True."""

    def replace(self, path: str, data: bytes) -> None:
        """Write durably over whatever is there. A change of one byte works on a full disk too."""

    def touch(self, path: str) -> None:
        """Create an empty object, or update its time. It takes no space, so it works on a full disk."""

    def delete(self, path: str) -> None: ...

    def names(self, folder: str) -> set[str]:
        """Return the names of the objects and folders directly in `folder`. This is quicker than `list`."""

    def list(self, folder: str) -> list[Stored]:
        """List every object below `folder`, at any depth."""


@dataclass(frozen=True)
class GuardedBackend:
    """A backend that calls `before_write` ahead of every change."""

    inner: Backend
    before_write: Callable[[], None]

    def read(self, path: str) -> bytes | None:
        return self.inner.read(path)

    def exists(self, path: str) -> bool:
        return self.inner.exists(path)

    def create(self, path: str, data: bytes) -> bool:
        self.before_write()
        return self.inner.create(path, data)

    def replace(self, path: str, data: bytes) -> None:
        self.before_write()
        self.inner.replace(path, data)

    def touch(self, path: str) -> None:
        self.before_write()
        self.inner.touch(path)

    def delete(self, path: str) -> None:
        self.before_write()
        self.inner.delete(path)

    def names(self, folder: str) -> set[str]:
        return self.inner.names(folder)

    def list(self, folder: str) -> list[Stored]:
        return self.inner.list(folder)
