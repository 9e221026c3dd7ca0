"""Shards and Parquet files in an S3 bucket."""

import io
from typing import IO, Any

from farfield._utils.buckets import explained, open_bucket


def list_objects(address: str) -> list[str]:
    """The address of every object below a folder."""
    bucket, prefix = open_bucket(address)
    base = "/".join(address.split("/")[:3])
    with explained(f"list {address}"):
        return [f"{base}/{item['path']}" for item in bucket.list(prefix or None).collect()]


def version_of(address: str) -> str:
    bucket, path = open_bucket(address)
    with explained(f"read {address}"):
        meta = bucket.head(path)
    return f"{meta['e_tag']} {meta['size']} {meta['last_modified']}"


def open_object(address: str) -> IO[bytes]:
    return io.BufferedReader(_Ranges(address), 4 << 20)


class _Ranges(io.RawIOBase):
    """An object as a seekable file, which tarfile, zipfile and pyarrow all accept."""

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
