"""Parquet image sets, as Hugging Face publishes them, and Parquet manifests of paths."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.files import opened
from farfield.features.data.fingerprints import as_digests, cached_by_file
from farfield.features.data.labels import Labels, objects
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.lists import locate
from farfield.features.data.names import (
    ID_COLUMNS,
    PATH_COLUMNS,
    choose_column,
    has_usual_name,
    is_image,
    normalise_name,
)
from farfield.features.data.options import Dataset, refuse_options
from farfield.features.data.tables import Table, TableEntries, cell_text, read_table

_CACHE_VERSION = 3
_WORDNET_ID = re.compile(r"n\d{8}")


def read_parquet(files: Sequence[str], options: Dataset) -> Listing:
    """List the rows of the files, in order. A file without image bytes is a manifest of paths."""
    asked = {"path_column", "label_column", "group_column", "label_space", "where", "labelled", "labels_from"}
    key = ["parquet", _CACHE_VERSION, options.model_dump(include=asked), bool(options.class_names)]
    parts = []
    for file in files:
        (column, fields), digests = cached_by_file(file, key, partial(_scan, file, options))
        entries = TableEntries(**fields | {"report": ReadReport.from_json(fields["report"])})
        if column is None:
            parts.append(locate(entries, options))
            continue
        refuse_options(options, ["root"], f"for {file}, which holds its images")
        parts.append(
            Listing(
                "parquet",
                objects(entries.paths),
                objects(entries.labels),
                objects([file] * len(digests)),
                np.array(entries.numbers, np.int64)[:, None] - 1,
                digests,
                groups=None if entries.groups is None else objects(entries.groups),
                detail=column,
                report=entries.report,
                label_lines=entries.label_lines(),
            )
        )
    for file, part in zip(files, parts, strict=True):
        if part.detail != parts[0].detail:
            raise InputError(f"{file} and {files[0]} do not keep their images in the same column.")
    return Listing.joined(parts)


def read_rows(file: str, column: str, rows: Sequence[int]) -> Iterator[bytes]:
    """Yield the image bytes of ascending `rows`, reading only their row groups."""
    with open_parquet(file) as parquet:
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        starts, wanted = np.cumsum([0, *sizes]), np.array(rows)
        for group in np.unique(np.searchsorted(starts, wanted, "right") - 1):
            first = starts[group]
            for batch in parquet.iter_batches(
                256, row_groups=[int(group)], columns=[column], use_threads=False
            ):
                here = wanted[(wanted >= first) & (wanted < first + len(batch))] - first
                yield from map(_image_bytes, batch.column(0).take(here).to_pylist())
                first += len(batch)
                if first > wanted[-1]:
                    return


@contextlib.contextmanager
def open_parquet(file: str) -> Iterator[Any]:
    with opened(file) as stream:
        try:
            yield pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read {file} as Parquet: {error}") from None


def read_label_column(parquet: Any, name: str) -> list[str]:
    """Read a column as raw labels, under the names that Hugging Face's metadata gives its integers."""
    names, _ = _label_names(parquet, name, imagenet=False)
    return [names.get(cell, cell) for cell in _cells(parquet, name)]


def _label_names(parquet: Any, column: str, *, imagenet: bool) -> tuple[dict[str, str], ReadReport]:
    """Return the class name of each integer cell, from Hugging Face's metadata.

    With `imagenet`, integers stay integers unless their names are WordNet ids or numbers.
    """
    try:
        described = json.loads((parquet.schema_arrow.metadata or {})[b"huggingface"])
        names = [str(name) for name in described["info"]["features"][column]["names"]]
    except (KeyError, TypeError, ValueError):
        return {}, ReadReport()
    report = ReadReport()
    if imagenet and all(_WORDNET_ID.match(text) for text in names):
        names = [text[:9] for text in names]
    elif imagenet and not all(text.isdigit() for text in names):
        if len(names) < 1000:
            report = report.with_label_warning(
                f"The column {column!r} numbers {len(names)} classes of its own ({abbreviate(names, 3)}), "
                "so its integers are not ImageNet's. Remove `label_space`, or add `class_names:` with "
                "their WordNet ids.",
                fatal=True,
            )
        names = []
    if len(set(names)) < len(names):
        report = report.with_label_warning(
            f"Some classes of the column {column!r} have the same name, so all go by their numbers."
        )
        names = []
    return {cell: name for code, name in enumerate(names) for cell in (str(code), f"{code}.0")}, report


def _image_bytes(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _holds_images(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _cells(parquet: Any, name: str) -> list[str]:
    """Read a column as text. A Hugging Face image cell gives its path."""
    return [
        cell_text(value.get("path") if isinstance(value, dict) and "bytes" in value else value)
        for batch in parquet.iter_batches(4096, columns=[name], use_threads=False)
        for value in batch.column(0).to_pylist()
    ]


def _table(file: str, parquet: Any, names: Sequence[str], report: ReadReport) -> Table:
    column = functools.cache(lambda at: _cells(parquet, names[at]))
    return Table(file, names, column, range(1, parquet.metadata.num_rows + 1), report, "row")


def _scan(file: str, options: Dataset) -> tuple[Any, Array]:
    """Return the image column (None in a manifest) and the entries as JSON, and the digests (N, 16)."""
    with open_parquet(file) as parquet:
        binary = [field.name for field in parquet.schema_arrow if _holds_images(field.type)]
        column, digests = _image_column(file, binary, options), list[bytes]()
        paths, all_digests, empty = _hash_images(file, parquet, column) if column else ([], [], [])
        if column and (not paths or len(empty) < len(paths)):
            entries = _image_entries(file, parquet, column, binary, paths, options)
            digests = [all_digests[number - 1] for number in entries.numbers]
        else:
            entries = _manifest_entries(file, parquet, column or options.path_column, options)
            column, empty = None, []
        labels, report = entries.labels, entries.report
        if entries.label_column:
            names, of_names = _label_names(parquet, entries.label_column, imagenet=bool(options.label_space))
            labels = [names.get(label, label) for label in labels]
            if not options.class_names:
                report = ReadReport.joined([report, of_names])
    if empty:
        report = report.with_warning(
            f"{PurePosixPath(file).name} has no image bytes in {pluralise(len(empty), 'row')}: "
            f"{abbreviate(empty, 3)}."
        )
    fields = vars(entries) | {"labels": labels, "report": dataclasses.asdict(report)}
    return (column, fields), as_digests(digests)


def _image_column(file: str, binary: Sequence[str], options: Dataset) -> str | None:
    if not binary:
        return None
    chosen = choose_column(file, binary, options.path_column, (), "path_column")
    if chosen is None and len(binary) > 1:
        raise InputError(
            f"{file} has several columns of image bytes: {abbreviate(binary)}. Choose one with "
            "`path_column:`."
        )
    return binary[chosen or 0]


def _hash_images(file: str, parquet: Any, column: str) -> tuple[list[str], list[bytes], list[str]]:
    """Return each row's path and digest, and the paths of the rows that have no bytes."""
    paths, digests, empty = list[str](), [], []
    for batch in parquet.iter_batches(256, columns=[column], use_threads=False):
        for cell in batch.column(0).to_pylist():
            path = cell.get("path") if isinstance(cell, dict) else None
            paths.append(path or f"{PurePosixPath(file).name}/{len(paths)}")
            digests.append(digest_bytes(_image_bytes(cell)))
            if not _image_bytes(cell):
                empty.append(paths[-1])
    return paths, digests, empty


def _image_entries(
    file: str, parquet: Any, column: str, binary: Sequence[str], paths: Sequence[str], options: Dataset
) -> TableEntries:
    """Choose among the other columns of a file of images. A column of paths outranks the images' `paths`."""
    names = [name for name in parquet.schema_arrow.names if name not in binary]
    path_at = choose_column(file, names, None, PATH_COLUMNS[:2], "path_column")
    if path_at is None:
        path_at, names = len(names), [*names, column]
    else:
        given = _cells(parquet, names[path_at])
        paths = [normalise_name(path) or fallback for path, fallback in zip(given, paths, strict=True)]
    unused = [name for name in binary if name != column]
    stored = _table(file, parquet, names, ReadReport("Parquet").with_left_out("column", unused, "not needed"))
    table = dataclasses.replace(stored, column=lambda at: paths if at == path_at else stored.column(at))
    entries = read_table(table, options.model_copy(update={"path_column": names[path_at]}))
    if entries.label_column:  # one description serves all the files of a set
        report = entries.report.replace(labels_from=f"the column {entries.label_column!r}")
        entries = dataclasses.replace(entries, report=report)
    if entries.groups is not None:  # splits hash the groups' names
        group_column = names[table.find(options.group_column, (), "group_column") or 0]
        groups = Labels.parse(read_label_column(parquet, group_column)).per_row()
        entries = dataclasses.replace(entries, groups=[groups[number - 1] for number in entries.numbers])
    return entries


def _manifest_entries(file: str, parquet: Any, path_column: str | None, options: Dataset) -> TableEntries:
    """Choose the columns and rows of a file that holds paths and no image bytes."""
    names = parquet.schema_arrow.names
    table = _table(file, parquet, names, ReadReport("Parquet manifest"))
    has_text = any(
        pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in parquet.schema_arrow.types
    )
    has_paths = (
        path_column
        or any(has_usual_name(name, (*PATH_COLUMNS, ID_COLUMNS[0])) for name in names)
        or (has_text and any(is_image(cell_text(value)) for value in _first_row(parquet)))
    )
    if file.startswith("s3://") or not has_paths:
        raise InputError(
            f"{file} has no column of image bytes, nor of local paths. It has: {abbreviate(names)}. "
            "Precomputed embeddings go under a model's `embeddings:`."
        )
    if path_column and not any(table.column(table.find(path_column, (), "path_column") or 0)):
        raise InputError(f"The column {path_column!r} of {file} holds neither image bytes nor paths.")
    return read_table(table, options.model_copy(update={"path_column": path_column}))


def _first_row(parquet: Any) -> list[Any]:
    batch = next(parquet.iter_batches(1, use_threads=False), None)
    return list(batch.to_pylist()[0].values()) if batch else []
