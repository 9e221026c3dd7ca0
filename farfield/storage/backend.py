"""The operations that the store needs of a disk or a bucket."""

from typing import NamedTuple, Protocol

SCRATCH = ".scratch"


class Stored(NamedTuple):
    """One object in a listing. `modified` is in seconds, by the storage's own clock."""

    path: str
    size: int
    modified: float


class Backend(Protocol):
    """Objects under `/`-separated paths. A reader sees an object whole or not at all."""

    def read(self, path: str) -> bytes | None:
        """The object's content, or None if there is no such object."""

    def exists(self, path: str) -> bool: ...

    def create(self, path: str, data: bytes) -> bool:
        """Write durably unless the object exists. Of racing writers, exactly one gets True."""

    def replace(self, path: str, data: bytes) -> None:
        """Write over whatever is there. Only leases and scratch files are written this way."""

    def delete(self, path: str) -> None: ...

    def names(self, folder: str) -> set[str]:
        """The names of the objects and folders directly in `folder`. Quicker than `list`."""

    def list(self, folder: str) -> list[Stored]:
        """Every object below `folder`, at any depth."""
