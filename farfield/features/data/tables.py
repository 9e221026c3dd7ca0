"""`Table`, which every list, manifest and Parquet file becomes, and the choice of its columns and rows."""

import functools
import itertools
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.labels import FOLDER_SOURCES, NO_LABEL, to_label
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    UsualNames,
    choose_column,
    column_key,
    has_usual_name,
    is_image,
)
from farfield.features.data.options import Dataset

SEVERAL = "\0"
"""The mark of a cell that holds several values, such as a JSON list."""
_TRUTH = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Table:
    """Named columns of text. `column(i)` returns the cells of column i, and may read them only then.

    `numbers` has each row's line in the file, or its position from 1 if `unit` is "row".
    """

    file: str
    names: Sequence[str]
    column: Callable[[int], Sequence[str]]
    numbers: Sequence[int]
    report: ReadReport
    unit: str = "line"

    @classmethod
    def of_rows(
        cls,
        file: str,
        names: Sequence[str],
        rows: Sequence[Sequence[str]],
        numbers: Sequence[int],
        report: ReadReport,
        unit: str = "line",
    ) -> "Table":
        return cls(file, names, functools.cache(lambda at: [row[at] for row in rows]), numbers, report, unit)

    def find(self, asked: str | None, usual: UsualNames, option: str) -> int | None:
        """Return a column's index, as `choose_column` does."""
        return choose_column(self.file, self.names, asked, usual, option)


@dataclass(frozen=True)
class TableEntries:
    """The path, raw label and group in each chosen row of a table. `numbers` and `unit` are as in `Table`."""

    file: str
    unit: str
    numbers: Sequence[int]
    paths: Sequence[str]
    labels: Sequence[str]
    groups: Sequence[str] | None
    label_column: str | None
    report: ReadReport

    def line(self, row: int) -> str:
        """Name a row for a message, as in `line 5`."""
        return f"{self.unit} {self.numbers[row]}"

    def label_lines(self) -> dict[str, tuple[str, str]]:
        """Return the file and the line in which each raw label first occurs."""
        first_rows = dict(zip(reversed(self.labels), reversed(range(len(self.labels))), strict=True))
        return {label: (self.file, self.line(row)) for label, row in first_rows.items()}


def cell_text(value: object) -> str:
    """Convert a JSON or Parquet value to a cell. A list of one value counts as that value."""
    if isinstance(value, list) and len(value) < 2:
        return cell_text(value[0]) if value else ""
    if isinstance(value, list | dict):
        return SEVERAL
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    return str(value).encode(errors="replace").decode().strip()


def read_table(table: Table, options: Dataset) -> TableEntries:
    """Choose the columns of paths, labels and groups, apply `where`, and report what is left out."""
    path_at = _path_column(table, options.path_column)
    group_at = table.find(options.group_column, (), "group_column")
    filters = {table.find(name, (), "where") or 0: value for name, value in options.where.items()}
    used = {path_at, group_at, *filters}
    others = [at for at, name in enumerate(table.names) if name and at not in used]
    label_columns, report = _label_columns(table, others, options)
    mask, report = _where(table, filters, report)
    unused = [
        name or f"number {at + 1}" for at, name in enumerate(table.names) if at not in {*used, *label_columns}
    ]
    dropped = [path for path, keep in zip(table.column(path_at), mask, strict=True) if not keep]
    report = report.with_left_out("column", unused, "not needed")
    report = report.with_left_out(table.unit, dropped, "not matched by `where`")

    paths = _cells(table, path_at, mask)
    labels, label_column = [NO_LABEL] * len(paths), None
    if len(label_columns) == 1:
        label_column = table.names[label_columns[0]]
        labels = _cells(table, label_columns[0], mask, are_labels=True)
    elif label_columns:
        one_hot = _flags(table, label_columns)[np.array(mask, bool)]
        labels = [table.names[label_columns[index]] for index in one_hot.argmax(axis=1)]
    if column_key(label_column or "") == "predictionstring":
        # ImageNet's val has ids without a suffix, and follows each class by its boxes.
        paths = [path if is_image(path) else f"{path}.JPEG" for path in paths]
        labels = [label.partition(" ")[0] for label in labels]
    groups = None if group_at is None else _cells(table, group_at, mask)
    numbers = list(itertools.compress(table.numbers, mask))
    return TableEntries(table.file, table.unit, numbers, paths, labels, groups, label_column, report)


def _cells(table: Table, at: int, mask: Sequence[bool], *, are_labels: bool = False) -> list[str]:
    """Return a column's cells in the rows of `mask`. Each must hold one value, but labels may be empty."""
    cells = list(itertools.compress(table.column(at), mask))
    for number, cell in zip(itertools.compress(table.numbers, mask), cells, strict=True):
        if cell == SEVERAL:
            problem = f"the column {table.names[at]!r} holds several values."
            if are_labels:
                problem += (
                    " An image has one class: choose another with `label_column:`, or set `labelled: false`."
                )
        elif "\n" in cell:
            problem = "the cells do not match the header, since one spans lines. Check its quotes."
        elif not cell and not are_labels:
            problem = f"the column {table.names[at]!r} is empty."
        else:
            continue
        raise InputError(f"{table.file}, {table.unit} {number}: {problem}")
    return cells


def _where(table: Table, filters: Mapping[int, str], report: ReadReport) -> tuple[list[bool], ReadReport]:
    """Mask the rows that have the wanted value in each filtered column. Warn if they mix splits."""
    mask = [True] * len(table.numbers)
    for at, wanted in filters.items():
        name, cells = table.names[at], table.column(at)
        matching = {value for value in set(cells) if _comparable(value) == _comparable(wanted)}
        if cells and not matching:
            raise InputError(
                f"No row of {table.file} has {wanted!r} in the column {name!r}, as `where:` asks. "
                f"It holds {abbreviate([repr(value) for value in sorted(set(cells))])}."
            )
        if wanted and (blank := cells.count("")):
            report = report.with_warning(
                f"`where:` leaves out {pluralise(blank, 'row')} whose {name!r} is empty."
            )
        mask = [keep and cell in matching for keep, cell in zip(mask, cells, strict=True)]
    for at, name in enumerate(table.names):
        if column_key(name) in SPLIT_COLUMNS:
            splits = sorted(set(map(_comparable, itertools.compress(table.column(at), mask))))
            if len(splits) > 1:
                report = report.with_warning(
                    f"The rows of several splits are read together: the column {name!r} holds "
                    f"{abbreviate(splits)}. Choose one with `where:`."
                )
    return mask, report


@functools.lru_cache(maxsize=4096)
def _comparable(cell: str) -> str:
    """Normalise a cell for comparison, so that 1, 1.0 and True are equal."""
    if not cell:
        return cell
    text = (to_label(unicodedata.normalize("NFKC", cell)) or NO_LABEL).lower()
    return _TRUTH.get(text, text)


def _path_column(table: Table, asked: str | None) -> int:
    """Find the column of paths by its name. An id serves only if no other column holds image names."""
    at = table.find(asked, PATH_COLUMNS, "path_column")
    if at is None:
        with_images = [
            index for index in range(len(table.names)) if any(map(is_image, table.column(index)[:1]))
        ]
        id_columns = [index for index in with_images if has_usual_name(table.names[index], ID_COLUMNS)]
        if not with_images:
            at = table.find(None, ID_COLUMNS, "path_column")
        elif len(id_columns) == 1:
            at = id_columns[0]
    if at is None:
        raise InputError(
            f"{table.file}: cannot tell which of {abbreviate(table.names)} holds the images' paths. "
            "Name it with `path_column:`."
        )
    return at


def _label_columns(table: Table, others: Sequence[int], options: Dataset) -> tuple[list[int], ReadReport]:
    """Find the one column of labels, the several columns of one-hot labels, or none."""
    file, names, report = table.file, table.names, table.report
    if not options.labelled or options.labels_from in FOLDER_SOURCES:
        return [], report
    source = PurePosixPath(file).name
    at = table.find(options.label_column, LABEL_COLUMNS, "label_column")
    flags = [] if options.label_column else _flag_columns(table, others, at)
    # Two complementary columns divide the rows as the label column alone does.
    if len(flags) > (1 if at is None else 2):
        counts = _flags(table, flags).sum(axis=1)
        if (counts == 1).all():
            return flags, report.replace(labels_from=f"the one-hot columns of {source}")
        row = int(np.argmax(counts != 1))
        problem = (
            f"{abbreviate([names[index] for index in flags])} look like one-hot labels, but {table.unit} "
            f"{table.numbers[row]} marks {counts[row]} of them"
        )
        if at is None:
            return [], report.with_label_warning(
                f"{file}: {problem}. An image has one class: add a column of classes and name it with "
                "`label_column:`, or set `labelled: false`.",
                fatal=True,
            )
        report = report.with_label_warning(
            f"In {source}, {problem}. Only {names[at]!r} is read: confirm that with `label_column:`."
        )
    if at is not None:
        return [at], report.replace(labels_from=report.labels_from or f"the column {names[at]!r} of {source}")
    if others:
        report = report.with_label_warning(
            f"{file}: cannot tell which of {abbreviate([names[index] for index in others])} holds the "
            "labels. Name it with `label_column:`, or set `labelled: false`.",
            fatal=True,
        )
    return [], report


def _flag_columns(table: Table, others: Sequence[int], label_at: int | None) -> list[int]:
    """Find the columns that hold only 0 and 1. None count if the label column holds anything else."""

    def is_flag(at: int) -> bool:
        return bool(table.numbers) and all(_comparable(cell) in ("0", "1") for cell in table.column(at))

    if label_at is not None and not is_flag(label_at):
        return []
    return [at for at in others if column_key(table.names[at]) not in SPLIT_COLUMNS and is_flag(at)]


def _flags(table: Table, columns: Sequence[int]) -> Array:
    """Read columns of 0 and 1 as a boolean array (rows, columns)."""
    return np.array([[_comparable(cell) == "1" for cell in table.column(at)] for at in columns]).T
