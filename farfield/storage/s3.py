"""A store in an S3 bucket."""

import contextlib

from obstore.exceptions import AlreadyExistsError, PreconditionError

from farfield._utils.buckets import explained, open_bucket
from farfield.storage.backend import Stored


class S3Backend:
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
        with explained(f"write {self.address}/{path}"):
            try:
                self._bucket.put(self._prefix + path, data, mode="create")
            except (AlreadyExistsError, PreconditionError):
                return self.read(path) == data  # a retried request may have met its own first try
        return True

    def replace(self, path: str, data: bytes) -> None:
        with explained(f"write {self.address}/{path}"):
            self._bucket.put(self._prefix + path, data, use_multipart=False)

    def delete(self, path: str) -> None:
        with explained(f"delete {self.address}/{path}"), contextlib.suppress(FileNotFoundError):
            self._bucket.delete(self._prefix + path)

    def list(self, folder: str) -> list[Stored]:
        with explained(f"list {self.address}/{folder}"):
            return [
                Stored(
                    item["path"].removeprefix(self._prefix), item["size"], item["last_modified"].timestamp()
                )
                for item in self._bucket.list(self._prefix + folder).collect()
            ]
