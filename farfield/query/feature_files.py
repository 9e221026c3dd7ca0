"""Writing cached features to a file that other tools read: Parquet, `.npy` or zarr."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xarray as xr

from farfield._utils.arrays import Array, spans
from farfield._utils.progress import tracking
from farfield.errors import InputError
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.features.data.thumbnails import thumbnails_of
from farfield.writing import Destination, kinds, writing
from farfield.writing.tables import write_table

_BLOCK_BYTES = 64 << 20
_THUMBNAIL_BYTES = 32 << 10  # generous, so that progress is reported every few seconds
_KINDS = {".parquet": kinds.FEATURE_PARQUET, ".npy": kinds.FEATURE_NPY, ".zarr": kinds.FEATURE_ZARR}


def feature_destinations(file: Path, inputs: Sequence[str], *, thumbnails: bool = False) -> list[Destination]:
    """Check the files that features under this name would be written to."""
    if file.suffix not in _KINDS:
        raise InputError(f"Features are written as {', '.join(_KINDS)}, and {file} is none of these.")
    if thumbnails and file.suffix != ".parquet":
        raise InputError(f"Only Parquet can hold thumbnails, so write {file.with_suffix('.parquet')}.")
    destinations = [Destination(file, _KINDS[file.suffix], inputs)]
    if file.suffix == ".npy":
        destinations.append(Destination(kinds.paths_file(file), kinds.FEATURE_PATHS, inputs))
    return destinations


def write_features(
    features: xr.Dataset, destinations: Sequence[Destination], images: Listing | None = None
) -> None:
    """Write the rows with their paths, a block at a time. With their `images`, Parquet gets thumbnails."""
    with writing(*destinations) as staged:
        if (suffix := destinations[0].path.suffix) == ".parquet":
            _write_parquet(features, staged[0], images)
        elif suffix == ".npy":
            _write_npy(features, *staged)
        else:
            _write_zarr(features, *staged)


def _text_columns(features: xr.Dataset) -> list[str]:
    """List the text columns to write, which include `label` only if some row has one."""
    labelled = any(label is not None for label in features["label"].values)
    return ["path", "label", "digest"] if labelled else ["path", "digest"]


def _blocks(features: xr.Dataset, other_bytes: int = 0) -> Iterator[tuple[slice, Array]]:
    """Yield each block's slice and its embeddings (rows, d), so that memory stays bounded.

    `other_bytes` is what the caller holds for each row besides.
    """
    count, width = features["embedding"].shape
    for span in spans(count, max(1, _BLOCK_BYTES // (4 * width + other_bytes))):
        yield span, features["embedding"][span].values


def _write_parquet(features: xr.Dataset, file: Path, images: Listing | None) -> None:
    texts, (count, width) = _text_columns(features), features["embedding"].shape
    names = [*texts[:-1], "thumbnail", texts[-1]] if images else texts  # before the digest, to be in view
    schema = pa.schema({**dict.fromkeys(names, pa.string()), "embedding": pa.list_(pa.float32(), width)})
    if images:  # the listing also has the images that `on_error: skip` left out
        digests = as_digests([bytes.fromhex(digest) for digest in features["digest"].values])
        images = images.take(find_rows(digests, images.digests))

    def tables() -> Iterator[pa.Table]:
        with tracking("thumbnails", count if images else 0, "images") as advance:
            for span, rows in _blocks(features, _THUMBNAIL_BYTES if images else 0):
                columns = {name: features[name].values[span] for name in texts}
                columns["embedding"] = pa.FixedSizeListArray.from_arrays(rows.ravel(), width)
                if images:
                    columns["thumbnail"] = pa.array(thumbnails_of(images.take(span)))
                    advance(len(rows))
                yield pa.table(columns, schema)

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
