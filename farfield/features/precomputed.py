"""Embeddings that were computed elsewhere: `.npz`, `.npy`, Parquet and zarr. All are read as streams."""

import contextlib
import functools
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import digest_bytes
from farfield._utils.options import Location, Options
from farfield.errors import InputError, abbreviate
from farfield.features.datasets.folders import walk
from farfield.features.datasets.listing import Labels
from farfield.features.datasets.streams import explaining, open_raw
from farfield.features.fingerprints import file_digest, file_digests
from farfield.features.npy import label_names, load_small, read_header, read_whole

MATRICES = ("embedding", "logits")
OpenZarr = Callable[[str], Any]


class EmbeddingFile(Options):
    """A file with `embedding` (N, d), and optionally `label` (N) and `logits` (N, K)."""

    path: Location
    labels: Location | None = None
    """An `.npy` file of labels, for embeddings in a bare array."""
    group: str | None = None
    """For an OOD set: a name such as `near` or `far` to report it under."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


@dataclass(frozen=True)
class Column:
    """One array of a file. `blocks` yields it in runs of the given number of rows."""

    shape: tuple[int, ...]
    blocks: Callable[[int], Iterator[Array]]
    whole: Callable[[], Array]


@dataclass(frozen=True)
class Precomputed:
    """What a file holds. `widths` has `embedding`, and `logits` if there are any."""

    path: str
    content: str
    rows: int
    widths: dict[str, int]
    labels: Labels


def files_of(path: str) -> list[str]:
    """The file itself, or those in a folder. zarr 2 keeps its metadata in hidden ones."""
    if not Path(path).is_dir():
        return [path]
    return sorted([*(f"{path}/{name}" for name in walk(path)), *map(str, Path(path).rglob(".z*"))])


def content_digest(path: str) -> str:
    if not Path(path).is_dir():
        return file_digest(path)
    files = files_of(path)
    names = "\0".join(file.removeprefix(path) for file in files)
    return digest_bytes(names.encode() + file_digests(files, path).tobytes()).hex()


def inspect(file: EmbeddingFile, open_zarr: OpenZarr) -> Precomputed:
    """Read a file's shapes and labels, but not its embeddings."""
    path, content = file.path, content_digest(file.path)
    with columns(path, open_zarr) as found:
        if "embedding" not in found:
            raise InputError(
                f"{path} has no array named 'embedding'. It has: {abbreviate(list(found)) or 'nothing'}."
            )
        shapes = {name: found[name].shape for name in MATRICES if name in found}
        rows = next(iter(shapes["embedding"]), 0)
        for name, shape in shapes.items():
            if len(shape) != 2 or shape[0] != rows or (rows and not shape[1]):
                raise InputError(f"'{name}' in {path} must have the shape ({rows}, width), not {shape}.")
        if misnamed := {"labels", "y", "target", "targets"}.intersection(() if "label" in found else found):
            raise InputError(f"{path} has an array {misnamed.pop()!r}. Labels must be named 'label'.")
        values = (
            load_small(file.labels) if file.labels else found["label"].whole() if "label" in found else None
        )
    labels = Labels((), np.full(rows, -1, np.int32)) if values is None else label_names(values, path)
    if len(labels.codes) != rows:
        raise InputError(f"{path} has {rows:,} embeddings, but {len(labels.codes):,} labels.")
    return Precomputed(path, content, rows, {name: shape[1] for name, shape in shapes.items()}, labels)


@contextlib.contextmanager
def columns(path: str, open_zarr: OpenZarr) -> Iterator[dict[str, Column]]:
    """A file's arrays by name. `open_zarr` is passed in, since only the store may import zarr."""
    with explaining(path), contextlib.ExitStack() as stack:
        if Path(path).is_dir():
            yield _zarr_columns(path, open_zarr)
        elif path.lower().endswith(".parquet"):
            yield _parquet_columns(path)
        elif path.lower().endswith(".npy"):
            yield {"embedding": _npy_column(functools.partial(open_raw, path), path)}
        elif path.lower().endswith(".npz"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            yield dict.fromkeys(members, _UNREAD) | {
                name: _npy_column(functools.partial(archive.open, members[name]), f"'{name}' in {path}")
                for name in members.keys() & {*MATRICES, "label"}
            }
        else:
            raise InputError(f"{path} must be an .npz, .npy or .parquet file, or a zarr folder.")


_UNREAD = Column((), lambda _: iter(()), lambda: np.empty(0))


def _npy_column(open_stream: Callable[[], IO[bytes]], what: str) -> Column:
    with open_stream() as stream:
        shape, by_column, dtype = read_header(stream, what)

    def whole() -> Array:
        with open_stream() as stream:
            return read_whole(stream, what)

    def blocks(size: int) -> Iterator[Array]:
        with open_stream() as stream, tempfile.TemporaryFile() as spool:
            read_header(stream, what)
            if by_column:  # a block is scattered all over the data, and a zip member cannot seek cheaply
                shutil.copyfileobj(stream, spool)
                spool.flush()
            for span in spans(shape[0], size):
                count = span.stop - span.start
                if by_column:
                    starts = (np.arange(shape[1]) * shape[0] + span.start) * dtype.itemsize
                    data = b"".join(
                        os.pread(spool.fileno(), count * dtype.itemsize, start) for start in starts
                    )
                else:
                    data = stream.read(count * shape[1] * dtype.itemsize)
                if len(data) < count * shape[1] * dtype.itemsize:
                    raise InputError(f"{what} is cut short, at about row {span.start:,}.")
                yield np.frombuffer(data, dtype).reshape((count, -1), order="F" if by_column else "C")

    return Column(shape, blocks, whole)


def _zarr_columns(path: str, open_zarr: OpenZarr) -> dict[str, Column]:
    def column(array: Any) -> Column:
        def blocks(size: int) -> Iterator[Array]:
            return (array[span] for span in spans(array.shape[0], size))

        return Column(array.shape, blocks, lambda: np.array(array[...].tolist()))

    try:
        root = open_zarr(path)
    except (FileNotFoundError, ValueError):
        raise InputError(f"{path} is a folder, but neither a zarr array nor a zarr group.") from None
    arrays = dict(root.arrays()) if hasattr(root, "arrays") else {"embedding": root}
    if "embedding" in arrays and arrays["embedding"].nchunks_initialized < arrays["embedding"].nchunks:
        raise InputError(f"{path} lacks some chunks of its embeddings, which zarr would read as fill values.")
    return {name: column(array) for name, array in arrays.items()}


def _parquet_columns(path: str) -> dict[str, Column]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from farfield.features.datasets.parquet import label_texts

    try:
        table = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None

    def column(name: str) -> Column:
        first = next(table.iter_batches(1, columns=[name]), None) if name in MATRICES else None
        cell = first.column(0)[0].as_py() if first else []
        shape: tuple[int, ...] = (
            (table.metadata.num_rows, len(cell)) if isinstance(cell, list) else (table.metadata.num_rows,)
        )

        def blocks(size: int) -> Iterator[Array]:
            seen, held = 0, np.empty((0, shape[1]), np.float32)
            for batch in table.iter_batches(size, columns=[name], use_threads=False):
                lengths = batch.column(0).value_lengths().fill_null(0).to_numpy()
                if (wrong := lengths != shape[1]).any():
                    row = int(wrong.argmax())
                    raise InputError(
                        f"'{name}' in {path} has width {lengths[row]} in row {seen + row}, not {shape[1]}."
                    )
                seen += len(batch)
                values = batch.column(0).flatten().to_numpy(zero_copy_only=False)
                held = np.vstack([held, values.reshape(-1, shape[1])])  # batches end at row groups
                while len(held) >= size or (len(held) and seen == shape[0]):
                    yield held[:size]
                    held = held[size:]

        return Column(shape, blocks, lambda: np.array([text or "-1" for text in label_texts(table, name)]))

    return {name: column(name) for name in table.schema_arrow.names}
