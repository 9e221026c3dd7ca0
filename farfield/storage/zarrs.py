"""Plain zarr v3 arrays, with reads that cannot silently return fill values.

zarr encodes into memory and the store writes the bytes, because zarr's own stores neither create
atomically nor sync.
"""

import asyncio
import dataclasses
import json
import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.codecs import Crc32cCodec
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import MemoryStore

from farfield._utils.arrays import Array

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Layout:
    """The shape and type of an array that is chunked along its first dimension only."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    chunk_rows: int

    @classmethod
    def fitting(cls, dimensions: tuple[str, ...], values: Array) -> "Layout":
        """Choose a layout for `values`, with equal chunks of at most about 16 MiB."""
        row_bytes = max(1, math.prod(values.shape[1:]) * values.itemsize)
        count = max(1, math.ceil(len(values) * row_bytes / _CHUNK_BYTES))
        return cls(dimensions, values.shape, values.dtype.name, max(1, math.ceil(len(values) / count)))

    @property
    def blocks(self) -> int:
        """Count the chunks."""
        return math.ceil(self.shape[0] / self.chunk_rows)

    def rows_of(self, block: int) -> slice:
        """Return the rows that a chunk holds."""
        return slice(block * self.chunk_rows, min((block + 1) * self.chunk_rows, self.shape[0]))

    def chunk_name(self, block: int) -> str:
        return f"c/{block}" + "/0" * (len(self.shape) - 1)

    def create(self, memory: MemoryStore, name: str | None) -> "zarr.Array[Any]":
        """Create an empty zarr array of this layout in memory."""
        return zarr.create_array(
            memory,
            name=name,
            shape=self.shape,
            chunks=(self.chunk_rows, *(max(1, size) for size in self.shape[1:])),
            dtype=self.dtype,
            fill_value=np.nan if np.dtype(self.dtype).kind == "f" else 0,
            compressors=[Crc32cCodec()],  # zstd would save 8% on embeddings, and read at a fifth of the speed
            dimension_names=self.dimensions,
            config={"write_empty_chunks": True},
        )


def encode_group(
    arrays: Mapping[str, tuple[tuple[str, ...], Array]], unfilled: Mapping[str, Layout] | None = None
) -> dict[str, bytes]:
    """Encode the files of a zarr group, by name: all of `arrays`, and only the metadata of `unfilled`."""
    files: dict[str, Buffer] = {}
    memory = MemoryStore(files)
    zarr.create_group(memory)
    for name, (dimensions, values) in arrays.items():
        Layout.fitting(dimensions, values).create(memory, name)[...] = values
    for name, layout in (unfilled or {}).items():
        layout.create(memory, name)
    encoded = {name: buffer.to_bytes() for name, buffer in files.items()}
    if unfilled:  # people open embeddings with xarray, which warns without consolidated metadata
        encoded["zarr.json"] = _consolidate(encoded, [*arrays, *unfilled])
    return encoded


def _consolidate(files: Mapping[str, bytes], arrays: Iterable[str]) -> bytes:
    """Encode a group's metadata with that of its arrays inside.

    `zarr.consolidate_metadata` always warns, and no filter can hide a warning safely among threads.
    """
    members = {name: json.loads(files[f"{name}/zarr.json"]) for name in sorted(arrays)}
    inline = {"kind": "inline", "must_understand": False, "metadata": members}
    return json.dumps(json.loads(files["zarr.json"]) | {"consolidated_metadata": inline}, indent=2).encode()


def encode_chunk(layout: Layout, block: int, values: Array) -> bytes:
    """Encode the file of one chunk, which ends in its checksum."""
    files: dict[str, Buffer] = {}
    layout.create(MemoryStore(files), None)[layout.rows_of(block)] = values
    return files[layout.chunk_name(block)].to_bytes()


def open_foreign(path: str) -> Any:
    """Open a user's own zarr array or group for reading."""
    return zarr.open(path, mode="r")


class StoredArray:
    """A read-only array. Indexing it reads and checks the chunks concerned, and gives a NumPy array."""

    def __init__(self, read: Callable[[str], bytes], path: str) -> None:
        self._array = zarr.open_array(_StrictStore(read), path=path, mode="r", zarr_format=3)
        self.shape: tuple[int, ...] = self._array.shape
        self.dtype = self._array.dtype
        self.ndim = self._array.ndim
        names = getattr(self._array.metadata, "dimension_names", ())
        self.layout = Layout(tuple(names), self.shape, self.dtype.name, self._array.chunks[0])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> Array:
        return np.asarray(self._array[selection])

    def take(self, rows: Array) -> Array:
        """Read the given rows in the given order, with one chunk in memory at a time."""
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        blocks = rows // self.layout.chunk_rows
        for block in np.unique(blocks):
            span, wanted = self.layout.rows_of(int(block)), blocks == block
            taken[wanted] = self[span][rows[wanted] - span.start]
        return taken

    def without(self, dropped: Array) -> "StoredArray":
        """Return a view that lacks these rows."""
        return _WithoutRows(self, dropped)


class _WithoutRows(StoredArray):
    """Some of an array's rows. It is indexed by slices of rows only."""

    def __init__(self, whole: StoredArray, dropped: Array) -> None:
        self._whole, self._kept = whole, np.delete(np.arange(len(whole)), dropped)
        self.shape, self.dtype, self.ndim = (len(self._kept), *whole.shape[1:]), whole.dtype, whole.ndim
        self.layout = dataclasses.replace(whole.layout, shape=self.shape)

    def __getitem__(self, selection: slice) -> Array:
        return self._whole.take(self._kept[selection])


class _StrictStore(ZarrStore):
    """A read-only zarr store that raises for a missing chunk, which zarr would replace by fill values."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, read: Callable[[str], bytes]) -> None:
        super().__init__(read_only=True)
        self._read = read

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer:
        assert byte_range is None, "a checksum covers a whole chunk"
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        raise NotImplementedError

    async def exists(self, key: str) -> bool:
        raise NotImplementedError

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError
