"""Parquet image sets, as Hugging Face publishes them."""

import contextlib
import dataclasses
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
from farfield.features.data.accounting import Account
from farfield.features.data.columns import (
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    choose_column,
    column_key,
    is_among,
)
from farfield.features.data.fingerprints import as_digests, remembered
from farfield.features.data.listing import Listing, class_name, is_image, label_text, objects
from farfield.features.data.lists import locate
from farfield.features.data.options import Dataset
from farfield.features.data.streams import opened
from farfield.features.data.tables import Manifest, Row, Table, cell_text, filter_rows, read_table

_SCAN_VERSION = 2
_WORDNET_ID = re.compile(r"n\d{8}")


def read_parquet(files: Sequence[str], options: Dataset) -> Listing:
    """The rows of the files, in order. A file without image bytes is a manifest of paths."""
    asked = {"path_column", "label_column", "group_column", "label_space", "where", "labelled", "labels_from"}
    question = ["parquet", _SCAN_VERSION, options.model_dump(include=asked), bool(options.class_names)]
    parts = []
    for file in files:
        scan, digests = remembered(file, question, partial(_scan, file, options))
        account = Account.from_json(scan["account"])
        if scan["column"] is None:
            parts.append(locate(file, Manifest([Row(*row) for row in scan["rows"]], account, "row"), options))
            continue
        if options.root:
            raise InputError(f"`root:` has no meaning for {file}, which holds its images. Remove it.")
        parts.append(
            Listing(
                "parquet",
                objects(scan["paths"]),
                objects(scan["labels"]),
                objects([file] * len(digests)),
                np.array(scan["rows"], np.int64)[:, None],
                digests,
                groups=objects(scan["groups"]) if options.group_column else None,
                detail=scan["column"],
                account=account,
            )
        )
    for file, part in zip(files, parts, strict=True):
        if part.detail != parts[0].detail:
            raise InputError(f"{file} and {files[0]} do not keep their images in the same column.")
    return Listing.joined(parts)


def read_rows(file: str, column: str, rows: Sequence[int]) -> Iterator[bytes]:
    """The images in ascending `rows`. Only their row groups are read."""
    with open_parquet(file) as table:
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


def label_texts(table: Any, name: str, *, imagenet: bool = False) -> tuple[list[str | None], Account]:
    """A column as class names. Hugging Face keeps the names of integer labels in the file's metadata.

    With `imagenet`, integers stay integers unless their names are WordNet ids or numbers.
    """
    values = table.read(columns=[name]).column(0).to_pylist()
    if any(isinstance(value, list | dict) for value in values):
        raise InputError(
            f"The column {name!r} holds several values in a row. Choose another with `label_column:`, or set "
            "`labelled: false`."
        )
    names, account = _declared_names(table, name), Account(labels_from=f"the column {name!r}")
    if imagenet and names and all(_WORDNET_ID.match(text) for text in names):
        names = [text[:9] for text in names]
    elif imagenet and not all(text.isdigit() for text in names):
        if len(names) < 1000:
            account = account.doubting(
                f"The column {name!r} numbers {len(names)} classes of its own "
                f"({abbreviate(names, 3)}), so its integers "
                "are not ImageNet's. Remove `label_space`, or add `class_names:` with their WordNet ids.",
                fatal=True,
            )
        names = []
    if len(set(names)) < len(names):
        account = account.doubting(
            f"Some classes of the column {name!r} have the same name, so all go by their numbers."
        )
        names = []
    spelled = dict(enumerate(names))
    texts = {
        value: label_text(value)
        if isinstance(value, float | bytes)
        else None
        if value in (None, -1)
        else class_name(str(value))
        for value in set(values)
    }
    texts |= {value: class_name(spelled[value]) for value in texts if value in spelled}
    return [texts[value] for value in values], account


def _declared_names(table: Any, column: str) -> list[str]:
    try:
        described = json.loads((table.schema_arrow.metadata or {})[b"huggingface"])
        return [str(name) for name in described["info"]["features"][column]["names"]]
    except (KeyError, TypeError, ValueError):
        return []


@contextlib.contextmanager
def open_parquet(file: str) -> Iterator[Any]:
    with opened(file) as stream:
        try:
            yield pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read {file} as Parquet: {error}") from None


def _image_bytes(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _holds_images(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _scan(file: str, options: Dataset) -> tuple[dict[str, Any], Array]:
    with open_parquet(file) as table:
        images = [field.name for field in table.schema_arrow if _holds_images(field.type)]
        if not images:
            return _scan_manifest(file, table, options)
        chosen = choose_column(file, images, options.path_column, (), "path_column")
        if chosen is None and len(images) > 1:
            raise InputError(
                f"{file} has several columns of image bytes: {abbreviate(images)}. Choose one with "
                "`path_column:`."
            )
        column, paths, digests, empty = images[chosen or 0], list[str](), [], []
        for batch in table.iter_batches(256, columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                path = cell.get("path") if isinstance(cell, dict) else None
                paths.append(path or f"{PurePosixPath(file).name}/{len(paths)}")
                digests.append(digest_bytes(_image_bytes(cell)))
                empty += [] if _image_bytes(cell) else [paths[-1]]
        if paths and len(empty) == len(paths):
            return _scan_manifest(file, table, options.model_copy(update={"path_column": column}))
        scan, account = _other_columns(file, table, column, paths, options)
    if empty:
        account = account.assuming(
            f"{PurePosixPath(file).name} has no image bytes in {pluralise(len(empty), 'row')}: "
            f"{abbreviate(empty, 3)}."
        )
    scan |= {"column": column, "account": dataclasses.asdict(account.replace(format="Parquet"))}
    return scan, as_digests([digests[row] for row in scan["rows"]])


def _other_columns(
    file: str, table: Any, images: str, paths: Sequence[str], options: Dataset
) -> tuple[dict[str, Any], Account]:
    """The paths, labels and groups of the rows that `where` keeps."""
    names = [field.name for field in table.schema_arrow if not _holds_images(field.type)]

    def chosen(asked: str | None, usual: Sequence[Sequence[str]], option: str) -> str | None:
        at = choose_column(file, names, asked, usual, option)
        return None if at is None else names[at]

    path = chosen(None, PATH_COLUMNS[:2], "path_column")
    label = chosen(options.label_column, LABEL_COLUMNS, "label_column") if options.labelled else None
    group = chosen(options.group_column, (), "group_column")
    filters = {chosen(name, (), "where") or "": value for name, value in options.where.items()}
    unused = [name for name in table.schema_arrow.names if name not in (images, path, label, group, *filters)]
    nothing: list[str | None] = [None] * len(paths)
    labels, account = _labels(table, label, options) if label else (nothing, Account())
    if not label and unused:
        account = account.doubting(
            f"The images have no labels. If one of {abbreviate(unused)} holds them, name it with "
            "`label_column:`."
        )
    given = label_texts(table, path)[0] if path else nothing
    groups = label_texts(table, group)[0] if group else nothing
    paths = [text or made for text, made in zip(given, paths, strict=True)]

    watched = [*filters, *(name for name in unused if column_key(name) in SPLIT_COLUMNS)]
    cells = (
        list(zip(*(_cells(table, name) for name in watched), strict=True)) if watched else [()] * len(paths)
    )
    kept, account = filter_rows(file, watched, cells, dict(enumerate(filters.values())), account)
    account = account.leaving_out("column", unused, "not needed")
    account = account.leaving_out(
        "row", [text for text, keep in zip(paths, kept, strict=True) if not keep], "not matched by `where`"
    )
    rows = [row for row, keep in enumerate(kept) if keep]
    columns: dict[str, Sequence[str | None]] = {"paths": paths, "labels": labels, "groups": groups}
    return {"rows": rows} | {name: [values[row] for row in rows] for name, values in columns.items()}, account


def _labels(table: Any, column: str, options: Dataset) -> tuple[list[str | None], Account]:
    labels, account = label_texts(table, column, imagenet=bool(options.label_space))
    return labels, account.replace(doubts=()) if options.class_names else account


def _cells(table: Any, name: str) -> list[str]:
    values = table.read(columns=[name]).column(0).to_pylist()
    return [
        cell_text(value.get("path") if isinstance(value, dict) and "bytes" in value else value)
        for value in values
    ]


def _scan_manifest(file: str, table: Any, options: Dataset) -> tuple[dict[str, Any], Array]:
    names = table.schema_arrow.names
    columns = [_cells(table, name) for name in names]
    names_files = options.path_column or any(is_image(cells[0]) for cells in columns if cells)
    if file.startswith("s3://") or not (names_files or any(is_among(name, PATH_COLUMNS) for name in names)):
        raise InputError(
            f"{file} has no column of image bytes, nor of local paths. It has: {abbreviate(names)}. "
            "Precomputed embeddings go under a model's `embeddings:`."
        )
    account = Account("Parquet manifest")
    at = (
        choose_column(file, names, options.label_column, LABEL_COLUMNS, "label_column")
        if options.labelled
        else None
    )
    if at is not None:
        labels, naming = _labels(table, names[at], options)
        columns[at], account = [label or "-1" for label in labels], account.replace(doubts=naming.doubts)
    if options.path_column and not any(
        columns[choose_column(file, names, options.path_column, (), "path_column") or 0]
    ):
        raise InputError(f"The column {options.path_column!r} of {file} holds neither image bytes nor paths.")
    numbers = range(1, table.metadata.num_rows + 1)
    manifest = read_table(
        Table(file, names, list(zip(*columns, strict=True)), numbers, account, "row"), options
    )
    return {
        "column": None,
        "rows": manifest.rows,
        "account": dataclasses.asdict(manifest.account),
    }, as_digests([])
