"""Parquet image sets, as Hugging Face publishes them."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError
from farfield.features.datasets.listing import Listing, class_name, objects
from farfield.features.datasets.lists import LABEL_COLUMNS, PATH_COLUMNS, choose_column
from farfield.features.datasets.options import Dataset
from farfield.features.datasets.streams import opened
from farfield.features.fingerprints import as_digests, remembered


def read_parquet(files: Sequence[str], options: Dataset) -> Listing:
    """The rows of the files, in order."""
    question = [
        "parquet",
        options.path_column,
        options.label_column,
        options.group_column,
        options.label_space,
    ]
    parts = []
    for file in files:
        found, digests = remembered(file, question, partial(_scan, file, options))
        count = len(digests)
        parts.append(
            Listing(
                "parquet",
                objects(found["paths"]),
                objects(found["labels"]),
                objects([file] * count),
                np.arange(count)[:, None],
                digests,
                groups=objects(found["groups"]) if options.group_column else None,
                detail=found["column"],
            )
        )
    return Listing.joined(parts)


def read_rows(file: str, column: str, rows: Sequence[int]) -> Iterator[bytes]:
    """The images in ascending `rows`. Only their row groups are read."""
    with _open(file) as table:
        sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
        starts, wanted = np.cumsum([0, *sizes]), np.array(rows)
        for group in np.unique(np.searchsorted(starts, wanted, "right") - 1):
            first = starts[group]
            for batch in table.iter_batches(
                256, row_groups=[int(group)], columns=[column], use_threads=False
            ):
                here = wanted[(wanted >= first) & (wanted < first + len(batch))] - first
                yield from map(_image_bytes, batch.column(0).take(here).to_pylist())
                first += len(batch)
                if first > wanted[-1]:
                    return


def label_texts(table: Any, name: str, *, by_name: bool = True) -> list[str | None]:
    """A column as class names. Hugging Face keeps the names of integer labels in the file's metadata."""
    values = table.read(columns=[name]).column(0).to_pylist()
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    names = described.get("info", {}).get("features", {}).get(name, {}).get("names") or []
    spelled = dict(enumerate(names)) if by_name and len(set(names)) == len(names) else {}
    if any(isinstance(value, list | dict) for value in values):
        raise InputError(
            f"The column {name!r} holds several values in a row. Choose another with `label_column:`."
        )
    whole = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
    return [None if value in (None, -1) else class_name(str(spelled.get(value, value))) for value in whole]


@contextlib.contextmanager
def _open(file: str) -> Iterator[Any]:
    with opened(file) as stream:
        try:
            yield pq.ParquetFile(stream, pre_buffer=False)
        except pa.ArrowException as error:
            raise InputError(f"Cannot read {file} as Parquet: {error}") from None


def _image_bytes(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _holds_images(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _scan(file: str, options: Dataset) -> tuple[dict[str, Any], Array]:
    with _open(file) as table:
        images = [field.name for field in table.schema_arrow if _holds_images(field.type)]
        others = [field.name for field in table.schema_arrow if field.name not in images]
        chosen = choose_column(file, images, options.path_column, (), "path_column")
        if chosen is None and len(images) != 1:
            raise InputError(
                f"{file} has {len(images)} columns of image bytes, and needs one. Choose with "
                "`path_column:`; precomputed embeddings go under a model's `embeddings:`."
            )
        column, paths, digests = images[chosen or 0], list[str](), []
        for batch in table.iter_batches(256, columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                own = cell.get("path") if isinstance(cell, dict) else None
                paths.append(own or f"{PurePosixPath(file).name}/{len(paths)}")
                digests.append(digest_bytes(_image_bytes(cell)))

        found: dict[str, Any] = {"column": column, "paths": paths, "labels": [None] * len(paths)}
        for field, index in (
            ("paths", choose_column(file, others, None, PATH_COLUMNS[:2], "path_column")),
            ("labels", choose_column(file, others, options.label_column, LABEL_COLUMNS, "label_column")),
            ("groups", choose_column(file, others, options.group_column, (), "group_column")),
        ):
            if index is not None:
                found[field] = label_texts(table, others[index], by_name=not options.label_space)
        found["paths"] = [given or made for given, made in zip(found["paths"], paths, strict=True)]
    return found, as_digests(digests)
