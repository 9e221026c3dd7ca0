"""A store in an S3 bucket."""

import contextlib
import time

from obstore.exceptions import AlreadyExistsError, PreconditionError

from farfield._utils.buckets import explained, open_bucket
from farfield.errors import TransientError
from farfield.storage.backend import Stored

_LARGEST_PUT = 1 << 30  # S3 takes 5 GB, but a request must also end within its time limit
_PART_BYTES = 64 << 20
_CONFLICT_PAUSES = (0, 0.1, 0.3, 1, 3, 10)


class S3Backend:
    """A `Backend` under an `s3://` address. `create` relies on conditional writes (If-None-Match)."""

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        self._bucket, prefix = open_bucket(address)
        self._prefix = f"{prefix}/" if prefix else ""

    def read(self, path: str) -> bytes | None:
        with explained(f"read {self.address}/{path}"), contextlib.suppress(FileNotFoundError):
            return bytes(self._bucket.get(self._prefix + path).bytes())
        return None

    def exists(self, path: str) -> bool:
        with explained(f"read {self.address}/{path}"), contextlib.suppress(FileNotFoundError):
            return bool(self._bucket.head(self._prefix + path))
        return False

    def create(self, path: str, data: bytes) -> bool:
        if len(data) > _LARGEST_PUT:
            return self._create_in_parts(path, data)
        for pause in _CONFLICT_PAUSES:
            time.sleep(pause)
            with (
                explained(f"write {self.address}/{path}"),
                contextlib.suppress(AlreadyExistsError, PreconditionError),
            ):
                self._bucket.put(self._prefix + path, data, mode="create")
                return True
            # obstore reports a 409 in the same way, though the write that it clashed with may have failed.
            if (stored := self.read(path)) is not None:
                return stored == data  # a retried request may have met its own first try
        raise TransientError(
            f"Cannot write {self.address}/{path}: the service keeps reporting a conflict with another "
            "write (409), and holds no such object."
        )

    def _create_in_parts(self, path: str, data: bytes) -> bool:
        """Create an object that is too large for one request.

        obstore cannot make such an upload conditional. That is safe, since an object of this size either
        lies under one writer's own attempt, or is a checkpoint, of which any writer's will do.
        """
        if self.exists(path):
            return False
        self.replace(path, data)
        return True

    def replace(self, path: str, data: bytes) -> None:
        with explained(f"write {self.address}/{path}"):
            self._bucket.put(
                self._prefix + path, data, use_multipart=len(data) > _LARGEST_PUT, chunk_size=_PART_BYTES
            )

    def touch(self, path: str) -> None:
        self.replace(path, b"")

    def delete(self, path: str) -> None:
        with explained(f"delete {self.address}/{path}"), contextlib.suppress(FileNotFoundError):
            self._bucket.delete(self._prefix + path)

    def names(self, folder: str) -> set[str]:
        with explained(f"list {self.address}/{folder}"):
            listing = self._bucket.list_with_delimiter(self._prefix + folder)
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return {path.rpartition("/")[2] for path in paths}

    def list(self, folder: str) -> list[Stored]:
        with explained(f"list {self.address}/{folder}"):
            return [
                Stored(
                    item["path"].removeprefix(self._prefix), item["size"], item["last_modified"].timestamp()
                )
                for item in self._bucket.list(self._prefix + folder).collect()
            ]
