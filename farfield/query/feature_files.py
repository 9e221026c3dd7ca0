"""Writing cached features to a file that other tools read: Parquet, `.npy` or zarr."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xarray as xr

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError
from farfield.writing import Destination, kinds, writing
from farfield.writing.tables import write_table

_BLOCK_BYTES = 64 << 20
_KINDS = {".parquet": kinds.FEATURE_PARQUET, ".npy": kinds.FEATURE_NPY, ".zarr": kinds.FEATURE_ZARR}


def feature_destinations(file: Path, inputs: Sequence[str]) -> list[Destination]:
    """Check the files that features under this name would be written to."""
    if file.suffix not in _KINDS:
        raise InputError(f"Features are written as {', '.join(_KINDS)}, and {file} is none of these.")
    destinations = [Destination(file, _KINDS[file.suffix], inputs)]
    if file.suffix == ".npy":
        destinations.append(Destination(kinds.paths_file(file), kinds.FEATURE_PATHS, inputs))
    return destinations


def write_features(features: xr.Dataset, destinations: Sequence[Destination]) -> None:
    """Write the rows with their paths, a block at a time."""
    with writing(*destinations) as staged:
        _WRITERS[destinations[0].path.suffix](features, *staged)


def _text_columns(features: xr.Dataset) -> list[str]:
    """List the text columns to write, which include `label` only if some row has one."""
    labelled = any(label is not None for label in features["label"].values)
    return ["path", "label", "digest"] if labelled else ["path", "digest"]


def _blocks(features: xr.Dataset) -> Iterator[tuple[slice, Array]]:
    """Yield each block's slice and its embeddings (rows, d), so that memory stays bounded."""
    count, width = features["embedding"].shape
    for span in spans(count, max(1, _BLOCK_BYTES // (4 * width))):
        yield span, features["embedding"][span].values


def _write_parquet(features: xr.Dataset, file: Path) -> None:
    texts, width = _text_columns(features), features.sizes["feature"]
    schema = pa.schema({**dict.fromkeys(texts, pa.string()), "embedding": pa.list_(pa.float32(), width)})

    def tables() -> Iterator[pa.Table]:
        for span, rows in _blocks(features):
            columns = {name: features[name].values[span] for name in texts}
            embedding = pa.FixedSizeListArray.from_arrays(rows.ravel(), width)
            yield pa.table({**columns, "embedding": embedding}, schema)

    write_table(file, "parquet", schema, tables())


def _write_npy(features: xr.Dataset, file: Path, paths_file: Path) -> None:
    """Write the rows, and a line for each into `paths_file`."""
    paths = features["path"].values
    if broken := next((path for path in paths if path.splitlines() != [path]), None):
        raise InputError(f"The path {broken!r} holds a line break, so write Parquet or zarr instead of .npy.")
    paths_file.write_text("".join(f"{path}\n" for path in paths), encoding="utf-8")
    header = {"descr": "<f4", "fortran_order": False, "shape": features["embedding"].shape}
    with file.open("wb") as opened:
        np.lib.format.write_array_header_1_0(opened, header)
        for _, rows in _blocks(features):
            opened.write(rows.astype("<f4").tobytes())


def _write_zarr(features: xr.Dataset, file: Path) -> None:
    texts = {name: features[name].fillna("") for name in _text_columns(features)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Consolidated metadata")
        xr.Dataset({"embedding": features["embedding"], **texts}).to_zarr(file, zarr_format=3)


_WRITERS: dict[str, Callable[..., None]] = {
    ".parquet": _write_parquet,
    ".npy": _write_npy,
    ".zarr": _write_zarr,
}
