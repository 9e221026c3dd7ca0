"""From a manifest's cells to images and labels, whatever kind of file the cells came from."""

import functools
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.accounting import Account
from farfield.features.data.columns import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    choose_column,
    column_key,
)
from farfield.features.data.listing import is_image, label_text
from farfield.features.data.options import Dataset

SEVERAL = "\0"
"""The mark of a cell that holds several values, such as a JSON list."""
_TRUTH = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Table:
    """A manifest as text cells. `numbers` has each row's line, or its position where `unit` is "row"."""

    file: str
    names: Sequence[str]
    cells: Sequence[Sequence[str]]
    numbers: Sequence[int]
    account: Account
    unit: str = "line"


class Row(NamedTuple):
    number: int
    path: str
    label: str | None
    group: str | None = None


@dataclass(frozen=True)
class Manifest:
    """The images that a table or a list names."""

    rows: Sequence[Row]
    account: Account
    unit: str = "line"


_label_text = functools.lru_cache(maxsize=1 << 16)(label_text)


def make_row(number: int, path: str, label: str | None, group: str | None = None) -> Row:
    """A row with `/` in its path, and None for the label -1."""
    return Row(number, path.replace("\\", "/").removeprefix("./"), _label_text(label), group)


def cell_text(value: object) -> str:
    """A JSON or Parquet value as a cell. A list of one value is that value."""
    if isinstance(value, list) and len(value) < 2:
        return cell_text(value[0]) if value else ""
    if isinstance(value, list | dict):
        return SEVERAL
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    return str(value).encode(errors="replace").decode().strip()


def read_table(table: Table, options: Dataset) -> Manifest:
    """Choose the table's columns and rows, and account for the others."""
    file, names = table.file, table.names
    path_at = _path_column(table, options.path_column)
    group_at = choose_column(file, names, options.group_column, (), "group_column")
    filters = {
        choose_column(file, names, name, (), "where") or 0: text for name, text in options.where.items()
    }
    others = [at for at, name in enumerate(names) if name and at not in (path_at, group_at, *filters)]
    label_columns, account = _label_columns(table, others, options)
    kept, account = filter_rows(file, names, table.cells, filters, account)
    unused = [
        name or f"number {at + 1}"
        for at, name in enumerate(names)
        if at not in (path_at, group_at, *filters, *label_columns)
    ]
    dropped = [cells[path_at] for cells, keep in zip(table.cells, kept, strict=True) if not keep]
    account = account.leaving_out("column", unused, "not needed")
    account = account.leaving_out(table.unit, dropped, "not matched by `where`")

    label_at = label_columns[0] if len(label_columns) == 1 else None
    is_solution = label_at is not None and column_key(names[label_at]) == "predictionstring"
    needed = [at for at in (path_at, label_at, group_at) if at is not None]
    rows = []
    for number, cells, keep in zip(table.numbers, table.cells, kept, strict=True):
        if not keep:
            continue
        for at in needed:
            if not cells[at] or "\n" in cells[at] or cells[at] == SEVERAL:
                raise _bad_cell(f"{file}, {table.unit} {number}", names[at], cells[at], at == label_at)
        path, label = cells[path_at], None if label_at is None else cells[label_at]
        if len(label_columns) > 1:
            label = next(names[at] for at in label_columns if _plain(cells[at]) == "1")
        if is_solution and label:  # ImageNet's val: an id without a suffix, and a class with its boxes
            path, label = path if is_image(path) else f"{path}.JPEG", label.split()[0]
        rows.append(make_row(number, path, label, None if group_at is None else cells[group_at]))
    return Manifest(rows, account, table.unit)


def filter_rows(
    file: str,
    names: Sequence[str],
    cells: Sequence[Sequence[str]],
    filters: Mapping[int, str],
    account: Account,
) -> tuple[list[bool], Account]:
    """Which rows have the wanted value in each filtered column. Splits that stay mixed are noted."""
    kept = [True] * len(cells)
    for at, wanted in filters.items():
        values = {row[at] for row in cells}
        matching = {value for value in values if _plain(value) == _plain(wanted)}
        if cells and not matching:
            raise InputError(
                f"No row of {file} has {wanted!r} in the column {names[at]!r}, as `where:` asks. "
                f"It holds {abbreviate([repr(value) for value in sorted(values)])}."
            )
        if blank := sum(not row[at] for row in cells) * bool(wanted):
            account = account.assuming(
                f"`where:` leaves out {pluralise(blank, 'row')} whose {names[at]!r} is empty."
            )
        kept = [keep and row[at] in matching for keep, row in zip(kept, cells, strict=True)]
    for at, name in enumerate(names):
        if column_key(name) in SPLIT_COLUMNS:
            splits = sorted({_plain(row[at]) for row, keep in zip(cells, kept, strict=True) if keep})
            if len(splits) > 1:
                account = account.assuming(
                    f"The rows of several splits are read together: the column {name!r} holds "
                    f"{abbreviate(splits)}. Choose one with `where:`."
                )
    return kept, account


@functools.lru_cache(maxsize=4096)
def _plain(cell: str) -> str:
    """A cell as it is compared: 1, 1.0 and True are one value."""
    text = (label_text(unicodedata.normalize("NFKC", cell)) or "-1").lower()
    return _TRUTH.get(text, text)


def _bad_cell(place: str, column: str, cell: str, is_label: bool) -> InputError:
    if not cell:
        hint = " Write -1 for an image without a class." if is_label else ""
        return InputError(f"{place}: the column {column!r} is empty.{hint}")
    if cell == SEVERAL:
        hint = " An image has one class: choose another with `label_column:`, or set `labelled: false`."
        return InputError(f"{place}: the column {column!r} holds several values.{hint if is_label else ''}")
    return InputError(f"{place}: the cells do not match the header, since one spans lines. Check its quotes.")


def _path_column(table: Table, asked: str | None) -> int:
    """The column that is named like a path, else the one that holds image names, else an id."""
    at = choose_column(table.file, table.names, asked, PATH_COLUMNS, "path_column")
    first_row = table.cells[0] if table.cells else ()
    with_images = [index for index, cell in enumerate(first_row) if is_image(cell)]
    is_mere_id = at is None or (not asked and column_key(table.names[at]) == "imageid")
    if is_mere_id and at not in with_images and with_images:
        named = [i for i in with_images if any(word in table.names[i].lower() for word in ("img", "image"))]
        candidates = with_images if len(with_images) == 1 else named
        at = candidates[0] if len(candidates) == 1 else None
    elif at is None:
        at = choose_column(table.file, table.names, None, ID_COLUMNS, "path_column")
    if at is None:
        raise InputError(
            f"{table.file}: cannot tell which of {abbreviate(table.names)} holds the images' paths. "
            "Name it with `path_column:`."
        )
    return at


def _label_columns(table: Table, others: Sequence[int], options: Dataset) -> tuple[list[int], Account]:
    """The one column of labels, the several columns of a one-hot table, or none."""
    file, names, account = table.file, table.names, table.account
    if not options.labelled or options.labels_from not in (None, "label_files"):
        return [], account
    source = PurePosixPath(file).name
    at = choose_column(file, names, options.label_column, LABEL_COLUMNS, "label_column")
    flags = [] if options.label_column else _flag_columns(table, others, at)
    # Two complementary columns divide the rows as the label column alone does.
    if len(flags) > (1 if at is None else 2):
        listed = abbreviate([names[index] for index in flags])
        counts = [sum(_plain(row[index]) == "1" for index in flags) for row in table.cells]
        wrong = next((row for row, count in enumerate(counts) if count != 1), None)
        if wrong is None:
            return flags, account.replace(labels_from=f"the one-hot columns of {source}")
        fault = (
            f"{listed} look like one-hot labels, but {table.unit} {table.numbers[wrong]} "
            f"marks {counts[wrong]} of them"
        )
        if at is None:
            raise InputError(
                f"{file}: {fault}. An image has one class: add a column of classes and name it with "
                "`label_column:`, or set `labelled: false`."
            )
        account = account.doubting(
            f"In {source}, {fault}. Only {names[at]!r} is read: confirm that with `label_column:`."
        )
    if at is not None:
        return [at], account.replace(labels_from=f"the column {names[at]!r} of {source}")
    if others:
        raise InputError(
            f"{file}: cannot tell which of {abbreviate([names[index] for index in others])} holds the "
            "labels. "
            "Name it with `label_column:`, or set `labelled: false`."
        )
    return [], account


def _flag_columns(table: Table, others: Sequence[int], label_at: int | None) -> list[int]:
    """The columns that hold only 0 and 1. None count if the label column holds anything else."""

    def is_flag(at: int) -> bool:
        return bool(table.cells) and all(_plain(row[at]) in ("0", "1") for row in table.cells)

    if label_at is not None and not is_flag(label_at):
        return []
    return [at for at in others if column_key(table.names[at]) not in SPLIT_COLUMNS and is_flag(at)]
