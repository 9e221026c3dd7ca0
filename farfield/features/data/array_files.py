"""Opening the arrays of NumPy, Parquet, zarr, safetensors and torch files, each as a stream of rows.

Nothing is unpickled, and a library is imported only to read its own format.
"""

import contextlib
import functools
import os
import pickle
import shutil
import tempfile
import tokenize
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.files import read_text
from farfield.errors import InputError, abbreviate, require_known
from farfield.features.data.files import explaining, open_raw
from farfield.features.data.labels import array_labels, objects
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import is_label_array, suggests_labels
from farfield.features.data.tables import SEVERAL

OpenZarr = Callable[[str], Any]
"""Opens a zarr folder. Callers pass it in, since only the store may import zarr."""
BARE = "embedding"
"""The name of an array that is alone in its file."""
_TORCH_SUFFIXES = (".pt", ".pth")
ARRAY_SUFFIXES = (".npz", ".npy", ".parquet", ".safetensors", *_TORCH_SUFFIXES)
_MIN_SUSPECT_ROWS = 8
"""A shorter chunk of labels, such as the last, may hold one class by chance."""


@dataclass(frozen=True)
class FileArray:
    """One array of a file. `blocks(size)` yields about `size` rows at a time, and `whole()` loads it all.

    `kind` is NumPy's letter for its type. For zarr, `fill` is what unwritten rows read as, and `chunk_rows`
    how many rows are written together. For NumPy, `byte_offset` is where the data starts, if it is uint8 in C
    order.
    """

    shape: tuple[int, ...]
    kind: str
    blocks: Callable[[int], Iterator[Array]]
    whole: Callable[[], Array]
    fill: Any = None
    chunk_rows: int = 0
    lacks_chunks: bool = False
    is_sharded: bool = False
    dtype: str = ""
    byte_offset: int | None = None

    @property
    def may_lack_chunks(self) -> bool:
        """Tell whether rows may be unwritten. A shard's file does not show which chunks it holds."""
        return self.lacks_chunks or self.is_sharded

    @classmethod
    def of(cls, values: Array) -> "FileArray":
        return cls(
            values.shape,
            values.dtype.kind,
            lambda size: (values[span] for span in spans(len(values), size)),
            lambda: values,
        )

    @classmethod
    def unreadable(cls, error: InputError) -> "FileArray":
        """Make a placeholder that raises `error` only if the array is read."""

        def refuse(*_: int) -> Any:
            raise error

        return cls((), "O", refuse, refuse)

    def require_readable(self) -> None:
        """Raise the error of an array that `unreadable` made."""
        if not self.shape and self.kind == "O":
            self.whole()


def is_zarr(path: str) -> bool:
    return any(Path(path, name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


@contextlib.contextmanager
def open_arrays(path: str, open_zarr: OpenZarr | None = None) -> Iterator[dict[str, FileArray]]:
    """Open a file's arrays by name. A file that is one array has it under `BARE`."""
    suffix = Path(path).suffix.lower()
    with explaining(path), contextlib.ExitStack() as stack:
        if open_zarr and Path(path).is_dir():
            yield _zarr_arrays(path, open_zarr)
        elif suffix == ".parquet":
            yield _parquet_arrays(path, stack)
        elif suffix == ".npy":
            yield {BARE: _npy_array(functools.partial(open_raw, path), path)}
        elif suffix == ".npz":
            yield _npz_arrays(path, stack.enter_context(zipfile.ZipFile(stack.enter_context(open_raw(path)))))
        elif suffix == ".safetensors":
            yield _safetensors_arrays(path)
        elif suffix in _TORCH_SUFFIXES:
            yield _torch_arrays(path)
        else:
            raise InputError(f"{path} must end in one of {', '.join(ARRAY_SUFFIXES)}, or be a zarr folder.")


def read_label_array(
    path: str, arrays: Mapping[str, FileArray], rows: int, asked: str | None, candidates: Sequence[str]
) -> tuple[Array | None, ReadReport]:
    """Read raw labels from the array `asked` for, else from `label`, else from the only one of `candidates`.

    The other `arrays` are reported as left out. Without labels, warn about those that have `rows` values.
    """
    if asked:
        require_known(f"array in {path}", asked, arrays)
    names = [asked] if asked else ["label"] if "label" in arrays else candidates
    name = names[0] if len(names) == 1 else None
    report = ReadReport().with_left_out("array", [other for other in arrays if other != name], "not needed")
    if name is not None:
        values = arrays[name].whole()
        report = _check_label_chunks(path, name, arrays[name], values, report)
        return array_labels(values, path), report.replace(labels_from=f"the array {name!r}")
    if names:
        report = report.with_label_warning(
            f"{path} has the arrays {abbreviate(names)}, and any could be the labels. Choose one "
            "with `label_column:`.",
            fatal=True,
        )
    elif possible := [other for other, array in arrays.items() if array.shape in ((rows,), (rows, 1), ())]:
        report = report.with_label_warning(
            f"The rows have no labels. If one of {abbreviate(possible)} holds them, name it with "
            "`label_column:`."
        )
    return None, report


def read_label_file(path: str, asked: str | None, open_zarr: OpenZarr | None = None) -> Array:
    """Read the raw labels (N,) of the option `labels`: an array, or text with one label on each line."""
    if path.lower().endswith((".txt", ".csv")):
        if asked:
            raise InputError(f"`label_column:` has no meaning for {path}, which has no header. Remove it.")
        lines = read_text(path, max_bytes=1 << 30).strip().split("\n")
        is_csv = path.lower().endswith(".csv")
        for number, line in enumerate(lines, 1):
            if not line.strip() or (is_csv and "," in line):
                raise InputError(f"{path}, line {number}: expected one label on each line, without a header.")
        return objects(lines)
    with open_arrays(path, open_zarr) as arrays:
        candidates = [name for name in arrays if len(arrays) == 1 or is_label_array(name)]
        labels, report = read_label_array(path, arrays, 0, asked, candidates)
        report.check_labels(labels_are_used=True)
        if labels is None:
            raise InputError(
                f"{path} has no array named 'label'. It has: {abbreviate(list(arrays)) or 'nothing'}."
            )
        return labels


def warn_of_labels_beside(file: str, report: ReadReport) -> ReadReport:
    """Warn if `.npy` files beside an unlabelled array are named like labels."""
    names = (item.name for item in Path(file).parent.glob("*.npy"))
    if beside := sorted(name for name in names if suggests_labels(name) and name != Path(file).name):
        return report.with_label_warning(
            f"The rows have no labels, but {abbreviate(beside, 3)} beside them may. Name it with `labels:`."
        )
    return report


def _check_label_chunks(
    path: str, name: str, array: FileArray, values: Array, report: ReadReport
) -> ReadReport:
    """Warn about chunks of a zarr array of labels that hold only the fill value.

    zarr does not store such a chunk, so a lost one looks the same. That is fatal unless the rows with that
    label are contiguous, as they are when rows are sorted by class.
    """
    if not array.chunk_rows or values.ndim != 1:
        return report
    is_fill = values == array.fill
    blank = [span for span in spans(len(values), array.chunk_rows) if is_fill[span].all()]
    if not blank or not array.may_lack_chunks:
        return report
    others = " and others" if len(blank) > 1 else ""
    text = (
        f"{Path(path).name} stores no values of {name!r} for rows {blank[0].start:,} to {blank[0].stop - 1:,}"
        f"{others}, which therefore read as the label {str(array.fill)!r}."
    )
    runs = np.count_nonzero(np.diff(is_fill.astype(int), prepend=0) == 1)
    if runs > 1 and blank[0].stop - blank[0].start >= _MIN_SUSPECT_ROWS:
        remedy = (
            " If that is right, write the array with `write_empty_chunks=True`, "
            "or give the labels with `labels:`."
        )
        return report.with_label_warning(text + remedy, fatal=True)
    return report.with_label_warning(f"{text} That is right only if they all belong to that class.")


def _npz_arrays(path: str, archive: zipfile.ZipFile) -> dict[str, FileArray]:
    arrays = {}
    for member in archive.namelist():
        name = member.removesuffix(".npy")
        try:
            arrays[name] = _npy_array(functools.partial(archive.open, member), f"'{name}' in {path}")
        except InputError as error:
            arrays[name] = FileArray.unreadable(error)
    return arrays


def _read_header(stream: IO[bytes], what: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an `.npy` header: the shape, whether the order is Fortran's, and the type."""
    try:
        first = np.lib.format.read_magic(stream) == (1, 0)
        header = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
            stream
        )
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(f"{what} is not a NumPy array: {error}.") from None
    if header[2].hasobject:
        raise InputError(
            f"{what} holds Python objects, which farfield does not unpickle. Save numbers, or text by "
            "`.astype(str)`."
        )
    return header


def _npy_array(open_stream: Callable[[], IO[bytes]], what: str) -> FileArray:
    with open_stream() as stream:
        shape, fortran_order, dtype = _read_header(stream, what)
        byte_offset = stream.tell() if dtype == np.uint8 and not fortran_order else None

    def whole() -> Array:
        with open_stream() as stream:
            _read_header(stream, what)
            try:
                return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if fortran_order else "C")
            except ValueError:
                raise InputError(f"{what} is cut short.") from None

    def blocks(size: int) -> Iterator[Array]:
        with open_stream() as stream, tempfile.TemporaryFile() as spool:
            _read_header(stream, what)
            if fortran_order:  # a block's rows are scattered, and a zip member cannot seek cheaply
                shutil.copyfileobj(stream, spool)
                spool.flush()
            for span in spans(shape[0], size):
                count = span.stop - span.start
                if fortran_order:
                    starts = (np.arange(shape[1]) * shape[0] + span.start) * dtype.itemsize
                    data = b"".join(
                        os.pread(spool.fileno(), count * dtype.itemsize, start) for start in starts
                    )
                else:
                    data = stream.read(count * shape[1] * dtype.itemsize)
                if len(data) < count * shape[1] * dtype.itemsize:
                    raise InputError(f"{what} is cut short, at about row {span.start:,}.")
                yield np.frombuffer(data, dtype).reshape((count, -1), order="F" if fortran_order else "C")

    return FileArray(shape, dtype.kind, blocks, whole, dtype=str(dtype), byte_offset=byte_offset)


def _zarr_arrays(path: str, open_zarr: OpenZarr) -> dict[str, FileArray]:
    def wrap(array: Any) -> FileArray:
        def read(span: Any) -> Any:
            try:
                return array[span]
            except (RuntimeError, ValueError) as error:
                raise InputError(f"Cannot read {path}: a chunk is damaged ({error}).") from None

        return FileArray(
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
    return {name: wrap(array) for name, array in arrays.items()}


def _parquet_arrays(path: str, stack: contextlib.ExitStack) -> dict[str, FileArray]:
    """Open each list column as a matrix, and each other column as raw labels."""
    import pyarrow as pa

    from farfield.features.data.parquet import open_parquet, read_label_column

    parquet = stack.enter_context(open_parquet(path))
    rows = parquet.metadata.num_rows

    def lists(name: str, size: int) -> Iterator[Any]:
        for batch in parquet.iter_batches(size, columns=[name], use_threads=False):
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

    def labels(name: str) -> Array:
        if SEVERAL in (cells := read_label_column(parquet, name)):
            raise InputError(
                f"The column {name!r} holds several values in a row. Choose another with `label_column:`, "
                "or set `labelled: false`."
            )
        return np.array(cells)

    def column(field: Any) -> FileArray:
        name, kind = field.name, getattr(field.type, "storage_type", field.type)
        if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
            return FileArray(
                (rows,),
                "U",
                lambda _: iter(()),
                lambda: labels(name),
            )
        width = len(next(lists(name, 1))[0].as_py() or ()) if rows else 0
        is_whole = pa.types.is_integer(kind.value_type) or pa.types.is_boolean(kind.value_type)
        letter = "f" if pa.types.is_floating(kind.value_type) else "i" if is_whole else "O"
        sides = [side for side in getattr(field.type, "shape", ()) if side != 1]
        stream = functools.partial(blocks, name, width)
        return FileArray(
            (rows, *sides) if len(sides) > 1 else (rows, width),
            letter,
            stream,
            lambda: np.concatenate(list(stream(rows))),
        )

    return {field.name: column(field) for field in parquet.schema_arrow}


def _safetensors_arrays(path: str) -> dict[str, FileArray]:
    from safetensors import SafetensorError, safe_open

    def read(name: str, dtype: str, span: slice) -> Array:
        in_numpy = dtype != "BF16" and not dtype.startswith("F8")
        with safe_open(path, "np" if in_numpy else "pt") as file:
            values = file.get_slice(name)[span]
        return np.asarray(values if in_numpy else values.float())

    def wrap(name: str, dtype: str, shape: tuple[int, ...]) -> FileArray:
        def blocks(size: int) -> Iterator[Array]:
            return (read(name, dtype, span) for span in spans(shape[0], size))

        return FileArray(
            shape, "f" if "F" in dtype else "i", blocks, functools.partial(read, name, dtype, slice(None))
        )

    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            return {
                name: wrap(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()
            }
    except SafetensorError as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}.") from None


def _torch_arrays(path: str) -> dict[str, FileArray]:
    """Open a tensor, a dictionary of tensors and lists, or the pair (embeddings, labels)."""
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which farfield does not "
            "unpickle. Save only "
            "tensors and lists: `torch.from_numpy` converts an array."
        ) from None
    except Exception as error:  # a damaged file raises many kinds
        raise InputError(
            f"Cannot read {path} as a torch file: "
            f"{str(error).splitlines()[0] if str(error) else 'it is cut short'}."
        ) from None
    if isinstance(content, torch.Tensor):
        content = {BARE: content}
    elif (
        isinstance(content, list | tuple)
        and len(content) == 2
        and getattr(content[0], "ndim", 0) == 2
        and getattr(content[1], "ndim", 1) == 1
    ):
        content = {BARE: content[0], "label": content[1]}
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds a {type(content).__name__}. Save one tensor (`torch.cat` joins batches), "
            "or a dictionary of tensors."
        )
    return {str(name): _torch_array(value, f"{name!r} in {path}") for name, value in content.items()}


def _torch_array(value: Any, what: str) -> FileArray:
    import torch

    if isinstance(value, list | tuple) and all(isinstance(item, str | int) for item in value):
        return FileArray.of(np.array(value))
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
        return FileArray.unreadable(InputError(f"{what} is not a dense tensor, nor a list of labels."))
    tensor = value.detach()

    def read(span: Any) -> Array:
        part = tensor[span]
        return np.asarray(part.float() if part.is_floating_point() and part.itemsize < 4 else part)

    kind = "f" if tensor.is_floating_point() else "c" if tensor.is_complex() else "i"
    return FileArray(
        tuple(tensor.shape), kind, lambda size: map(read, spans(len(tensor), size)), lambda: read(...)
    )
