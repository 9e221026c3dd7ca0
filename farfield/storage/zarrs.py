"""Plain zarr v3 arrays, with reads that cannot silently return fill values.

zarr encodes into memory and the store writes the bytes, because zarr's own stores neither create
atomically nor sync. A chunk is just its values and their checksum, so chunks are read, and those of
embeddings written, without zarr, which would copy each several times on one thread.
"""

import copy
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.core.buffer import Buffer
from zarr.storage import MemoryStore

from farfield._utils.arrays import Array
from farfield.storage.records import checksum

_CHUNK_BYTES = 16 << 20
_READ_THREADS = 8  # a chunk on a server is mostly a wait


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

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """Return the shape of every stored chunk. The last is padded to it with `fill`."""
        return self.chunk_rows, *(max(1, size) for size in self.shape[1:])

    @property
    def fill(self) -> float:
        return np.nan if np.dtype(self.dtype).kind == "f" else 0

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    def rows_of(self, block: int) -> slice:
        """Return the rows that a chunk holds."""
        return slice(block * self.chunk_rows, min((block + 1) * self.chunk_rows, self.shape[0]))

    def chunk_name(self, block: int) -> str:
        return f"c/{block}" + "/0" * (len(self.shape) - 1)

    def create(self, memory: MemoryStore, name: str) -> "zarr.Array[Any]":
        """Create an empty zarr array of this layout in memory."""
        return zarr.create_array(
            memory,
            name=name,
            shape=self.shape,
            chunks=self.chunk_shape,
            dtype=self.dtype,
            fill_value=self.fill,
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
    span = layout.rows_of(block)
    chunk = np.ascontiguousarray(values, layout.stored_dtype)
    if span.stop - span.start < layout.chunk_rows or chunk.shape != layout.chunk_shape:
        chunk = np.full(layout.chunk_shape, layout.fill, layout.stored_dtype)
        chunk[: span.stop - span.start] = values
    return b"".join([chunk.data, checksum(chunk).to_bytes(4, "little")])


def open_foreign(path: str) -> Any:
    """Open a user's own zarr array or group for reading."""
    return zarr.open(path, mode="r")


class StoredArray:
    """A read-only array. Indexing it reads the chunks concerned, and gives a NumPy array.

    `read` returns a file's bytes once it has checked them, and raises for a file that is missing.
    """

    def __init__(self, read: Callable[[str], bytes], path: str) -> None:
        self._read, self._path = read, path
        metadata = json.loads(read(f"{path}/zarr.json"))
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.dtype = np.dtype(metadata["data_type"])
        self.ndim = len(self.shape)
        chunk_rows = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
        self.layout = Layout(tuple(metadata["dimension_names"]), self.shape, self.dtype.name, chunk_rows)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> Array:
        """Read the rows that the first index chooses, and apply any others to each row."""
        rows, *others = selection if isinstance(selection, tuple) else (selection,)
        if isinstance(rows, slice) and rows.step in (None, 1):
            return self._between(*rows.indices(len(self))[:2])[:, *others]
        numbers = np.arange(len(self))[rows]
        taken = self.take(np.atleast_1d(numbers))[:, *others]
        return taken if np.ndim(numbers) else np.asarray(taken[0])

    def take(self, rows: Array) -> Array:
        """Read the given rows in the given order, with one chunk in memory at a time."""
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        blocks, places = np.divmod(rows, self.layout.chunk_rows)
        for block in np.unique(blocks).tolist():
            wanted = blocks == block
            taken[wanted] = self._chunk(block)[places[wanted]]
        return taken

    def without(self, dropped: Array) -> "StoredArray":
        """Return a view that lacks these rows."""
        return _WithoutRows(self, dropped)

    def _between(self, start: int, stop: int) -> Array:
        values = np.empty((max(0, stop - start), *self.shape[1:]), self.dtype)
        size = self.layout.chunk_rows
        blocks = range(start // size, math.ceil(stop / size)) if values.size else ()

        def fill(block: int) -> None:
            first, last = max(start, block * size), min(stop, (block + 1) * size)
            values[first - start : last - start] = self._chunk(block)[first - block * size :][: last - first]

        if len(blocks) == 1:
            fill(blocks[0])
        else:
            with ThreadPoolExecutor(_READ_THREADS) as pool:
                list(pool.map(fill, blocks))
        return values

    def _chunk(self, block: int) -> Array:
        """Read one chunk's rows, without a copy and so read-only."""
        layout = self.layout
        data = memoryview(self._read(f"{self._path}/{layout.chunk_name(block)}"))[:-4]
        span = layout.rows_of(block)
        return np.frombuffer(data, layout.stored_dtype).reshape(layout.chunk_shape)[: span.stop - span.start]


class _WithoutRows(StoredArray):
    """Some of an array's rows."""

    def __init__(self, whole: StoredArray, dropped: Array) -> None:
        self._whole, self._kept = copy.copy(whole), np.delete(np.arange(len(whole)), dropped)
        self._whole._read = functools.lru_cache(4)(whole._read)  # consecutive blocks share a stored chunk
        self.shape, self.dtype, self.ndim = (len(self._kept), *whole.shape[1:]), whole.dtype, whole.ndim
        self.layout = dataclasses.replace(whole.layout, shape=self.shape)

    def take(self, rows: Array) -> Array:
        return self._whole.take(self._kept[rows])

    def _between(self, start: int, stop: int) -> Array:
        return self._whole.take(self._kept[start:stop])
