"""The arrays of `.npy`, `.npz`, Parquet, zarr, safetensors and torch files, each as a stream of rows."""

import contextlib
import functools
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError
from farfield.features.data.npy import read_header, read_whole
from farfield.features.data.precomputed.column import BARE, Column
from farfield.features.data.precomputed.tensors import safetensors_columns, torch_columns
from farfield.features.data.streams import explaining, open_raw

OpenZarr = Callable[[str], Any]
TORCH_SUFFIXES = (".pt", ".pth")
SUFFIXES = (".npz", ".npy", ".parquet", ".safetensors", *TORCH_SUFFIXES)


def is_zarr(path: str) -> bool:
    return any(Path(path, name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


@contextlib.contextmanager
def open_columns(path: str, open_zarr: OpenZarr) -> Iterator[dict[str, Column]]:
    """A file's arrays by name. `open_zarr` is passed in, since only the store may import zarr."""
    suffix = Path(path).suffix.lower()
    with explaining(path), contextlib.ExitStack() as stack:
        if Path(path).is_dir():
            yield _zarr_columns(path, open_zarr)
        elif suffix == ".parquet":
            yield _parquet_columns(path, stack)
        elif suffix == ".npy":
            yield {BARE: _npy_column(functools.partial(open_raw, path), path)}
        elif suffix == ".npz":
            yield _npz_columns(path, stack.enter_context(zipfile.ZipFile(path)))
        elif suffix == ".safetensors":
            yield safetensors_columns(path)
        elif suffix in TORCH_SUFFIXES:
            yield torch_columns(path)
        else:
            raise InputError(f"{path} must end in one of {', '.join(SUFFIXES)}, or be a zarr folder.")


def in_blocks_of(size: int, blocks: Iterable[Array]) -> Iterator[Array]:
    """The same rows in blocks of exactly `size`, but for the last."""
    held: Array | None = None
    for block in blocks:
        held = block if held is None or not len(held) else np.concatenate([held, block])
        while len(held) >= size:
            yield held[:size]
            held = held[size:]
    if held is not None and len(held):
        yield held


def _npz_columns(path: str, archive: zipfile.ZipFile) -> dict[str, Column]:
    columns = {}
    for member in archive.namelist():
        name = member.removesuffix(".npy")
        try:
            columns[name] = _npy_column(functools.partial(archive.open, member), f"'{name}' in {path}")
        except InputError as error:
            columns[name] = Column.unreadable(error)
    return columns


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

    return Column(shape, dtype.kind, blocks, whole)


def _zarr_columns(path: str, open_zarr: OpenZarr) -> dict[str, Column]:
    def column(array: Any) -> Column:
        def read(span: Any) -> Any:
            try:
                return array[span]
            except (RuntimeError, ValueError) as error:
                raise InputError(f"Cannot read {path}: a chunk is damaged ({error}).") from None

        return Column(
            array.shape,
            array.dtype.kind,
            lambda size: map(read, spans(array.shape[0], size)),
            lambda: np.array(read(...).tolist()),
            fill=0 if array.fill_value is None else array.fill_value,
            chunk_rows=array.chunks[0] if array.ndim else 0,
            lacks_chunks=array.nchunks_initialized < array.nchunks,
            is_sharded=array.shards is not None,
        )

    try:
        root = open_zarr(path)
        arrays = dict(sorted(root.arrays())) if hasattr(root, "arrays") else {BARE: root}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is a folder, but neither a zarr array nor a zarr group.") from None
    return {name: column(array) for name, array in arrays.items()}


def _parquet_columns(path: str, stack: contextlib.ExitStack) -> dict[str, Column]:
    import pyarrow as pa

    from farfield.features.data.parquet import label_texts, open_parquet

    table = stack.enter_context(open_parquet(path))
    rows = table.metadata.num_rows

    def lists(name: str, size: int) -> Iterator[Any]:
        for batch in table.iter_batches(size, columns=[name], use_threads=False):
            cells = batch.column(0)
            yield cells.storage if isinstance(cells, pa.ExtensionArray) else cells

    def blocks(name: str, width: int, size: int) -> Iterator[Array]:
        seen = 0
        for cells in lists(name, size):
            lengths = cells.value_lengths().fill_null(0).to_numpy()
            if (wrong := lengths != width).any():
                row = int(wrong.argmax())
                raise InputError(
                    f"'{name}' in {path} has width {lengths[row]} in row {seen + row}, not {width}."
                )
            seen += len(cells)
            yield cells.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)

    def column(field: Any) -> Column:
        name, kind = field.name, getattr(field.type, "storage_type", field.type)
        if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
            return Column(
                (rows,),
                "U",
                lambda _: iter(()),
                lambda: np.array([text or "-1" for text in label_texts(table, name)[0]]),
            )
        width = len(next(lists(name, 1))[0].as_py() or ()) if rows else 0
        letter = (
            "f"
            if pa.types.is_floating(kind.value_type)
            else "i"
            if pa.types.is_integer(kind.value_type) or pa.types.is_boolean(kind.value_type)
            else "O"
        )
        sides = [side for side in getattr(field.type, "shape", ()) if side != 1]
        stream = functools.partial(blocks, name, width)
        return Column(
            (rows, *sides) if len(sides) > 1 else (rows, width),
            letter,
            stream,
            lambda: np.concatenate(list(stream(rows))),
        )

    return {field.name: column(field) for field in table.schema_arrow}
