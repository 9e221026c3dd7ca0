"""Parsing text into a `Table`: CSV and its kin, and lists without a header."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from farfield._utils.files import read_text
from farfield.errors import InputError
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import (
    ID_COLUMNS,
    IMAGE_SUFFIXES,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    UsualNames,
    column_key,
    has_usual_name,
    is_image,
)
from farfield.features.data.options import Dataset
from farfield.features.data.tables import Table

MAX_LIST_BYTES = 1 << 30
CUB_FILES = {"label": "image_class_labels.txt", "is_training_image": "train_test_split.txt"}
"""The files beside CUB's `images.txt`, by the column that each holds."""

_MAX_TITLE_LINES = 20
_INVISIBLE = " \t\n\xa0\u200b\u202f\u3000"
_DELIMITERS = ",;\t|"
_COMMENT_MARKS = ("#", "```")

_EXTENSION = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
_SAMPLE = re.compile(rf"""["']?(.+\.(?:{_EXTENSION}))["']?(?:[\s,;|]+(.*))?""", re.IGNORECASE)
_OTHER_SAMPLE = re.compile(r"""(\S*[/\\]\S+|\S+\.[A-Za-z]\w{1,4})\s+(-?\d+)""")
_ID_SAMPLE = re.compile(r"""["']?([^\s,;|"']+)["']?(?:[\s,;|]+(.*))?""")
_NUMBERED = re.compile(rf"(-?\d+)[\s,;]+(?:(-?[\d.]+)[\s,;]+)?(.+\.(?:{_EXTENSION}))", re.IGNORECASE)
_LIKE_A_SAMPLE = re.compile(rf"\w\.(?:{_EXTENSION})", re.IGNORECASE)
_TINY_IMAGENET = re.compile(r"(n\d{8})(?:\s+\d+){4}")
_SEVERAL_LABELS = re.compile(r"[\t;|]|^\S+,\S|^-?\d+\s+\S")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,000)+")


def parse_text(file: str, text: str, options: Dataset, root: str) -> Table:
    """Parse a list or manifest, with or without a header. `root` is where its paths start."""
    if table := _parse_delimited(file, text, options) or _parse_numbered(file, text, root):
        return table
    if options.where or options.group_column or options.label_column or options.path_column:
        raise InputError(
            f"{file} has no header with those columns. Add one, or choose the columns by number, as in "
            "`path_column: 1, label_column: 2`."
        )
    return _parse_plain(file, text)


def table_with_columns(file: str, text: str, *wanted: UsualNames) -> Table | None:
    """Parse the table under the first line that has a column of each `wanted` kind, if any does."""
    for number, line in enumerate(text.split("\n")[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            if all(any(has_usual_name(cell, names) for cell in cells) for names in wanted):
                return _table(file, text, number, delimiter)
    return None


def _parse_delimited(file: str, text: str, options: Dataset) -> Table | None:
    """Parse a table that has a header, or whose columns the options number. Otherwise return None."""
    top = text.split("\n", 2 * _MAX_TITLE_LINES)[: 2 * _MAX_TITLE_LINES]
    if (options.path_column or "").isdigit():
        return _numbered_columns(file, text)
    if header := _header_with_path(top, options) or _other_header(top, options):
        return _table(file, text, *header)
    return _numbered_columns(file, text) if (options.label_column or "").isdigit() else None


def _numbered_columns(file: str, text: str) -> Table:
    """Parse a table without a header, and name its columns 1, 2 and so on."""
    first = next((line for line in text.split("\n") if line.strip() and not line.startswith("#")), "")
    delimiter = next((delimiter for delimiter in "\t,;|" if delimiter in first), " ")
    names = [str(number + 1) for number in range(len(_split(first, delimiter)))]
    return _table(file, text, 0, delimiter, names)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:100_000].strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(_INVISIBLE + '"') for cell in cells]


def _has_image(line: str) -> bool:
    return any(is_image(cell) for delimiter in _DELIMITERS for cell in _split(line, delimiter))


def _header_with_path(top: Sequence[str], options: Dataset) -> tuple[int, str] | None:
    """Find the widest line above the first image that names a path column.

    Return its number and its delimiter.
    """
    usual = [[column_key(options.path_column)]] if options.path_column else (*PATH_COLUMNS, ID_COLUMNS[0])
    widest: tuple[int, int, str] | None = None
    for number, line in enumerate(top[:_MAX_TITLE_LINES], 1):
        if _has_image(line):
            break
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            width = sum(map(bool, cells))
            if any(has_usual_name(cell, usual) for cell in cells) and (widest is None or width > widest[0]):
                widest = width, number, delimiter
    return widest and widest[1:]


def _other_header(top: Sequence[str], options: Dataset) -> tuple[int, str] | None:
    """Find a header without a usual name for the paths, above lines that are as wide as it is."""
    asked = [
        column_key(name)
        for name in (options.path_column, options.label_column, *options.where)
        if name and not name.isdigit()
    ]
    known = (*PATH_COLUMNS, *ID_COLUMNS, *LABEL_COLUMNS, asked)
    for number, line in enumerate(top[:_MAX_TITLE_LINES], 1):
        if _has_image(line):
            break
        below = [
            other for other in top[number:] if other.strip(_INVISIBLE + _DELIMITERS) and other[0] != "#"
        ][:5]
        for delimiter in _DELIMITERS + " ":
            cells = _split(line, delimiter)
            rows = [_split(other, delimiter) for other in below]
            width = sum(map(bool, cells))
            if (
                width < 2
                or not rows
                or any(len(row) != len(cells) for row in rows)
                or any(map(is_image, cells))
            ):
                continue
            if width == 2 and is_image(rows[0][0]) and not asked:
                continue  # `path label` lines, whatever stands above them
            known_names = sum(has_usual_name(cell, known) for cell in cells)
            above_images = any(map(is_image, rows[0]))
            if known_names > 1 if delimiter == " " else known_names or above_images:
                return number, delimiter
    return None


def _table(file: str, text: str, header_line: int, delimiter: str, names: Sequence[str] = ()) -> Table:
    """Parse the rows below `header_line`, or all rows if it is 0 and `names` are given."""
    *title, body = text.split("\n", max(header_line - 1, 0))
    records = _records(file, body, delimiter, len(title))
    names = names or next(records)[1]
    rows, numbers, comments, headers = [], [], [], []
    for number, cells in records:
        if not any(cells):
            continue
        if cells == names:
            headers.append(f"line {number}")
        elif cells[0].startswith(_COMMENT_MARKS) and not any(map(is_image, cells)):
            comments.append(delimiter.join(cells))
        elif any(cells[len(names) :]):
            raise InputError(
                f"{file}, line {number}: the cells do not match the table's {len(names)} columns. "
                f"Check its quotes, and put them round any value that holds {delimiter!r}."
            )
        else:
            rows.append(cells + [""] * (len(names) - len(cells)))
            numbers.append(number)
    report = (
        ReadReport("manifest")
        .with_left_out(
            "line", [line for line in title if line.strip(_INVISIBLE + _DELIMITERS)], "above the header"
        )
        .with_left_out("line", comments, "a comment")
        .with_left_out("line", headers, "the header again")
    )
    return Table.of_rows(file, names, rows, numbers, report)


def _records(file: str, body: str, delimiter: str, lines_above: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each CSV record."""
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield lines_above + reader.line_num, [cell.strip(_INVISIBLE) for cell in cells]
    except csv.Error as error:
        raise InputError(f"{file}, line {lines_above + reader.line_num}: {error}.") from None


def _parse_plain(file: str, text: str) -> Table:
    """Parse lines of a path or an id. Either every line has a label, or none has."""
    lines, report = _content_lines(text)
    has_paths = any(_path_and_label(line) for _, line in lines)
    title: list[str] = []
    rows, numbers = [], []
    cleaned: dict[str, str] = {}
    first: tuple[int, bool] | None = None
    for number, line in lines:
        match = _path_and_label(line) if has_paths else _ID_SAMPLE.fullmatch(line)
        if not match:
            if first or number > _MAX_TITLE_LINES or _LIKE_A_SAMPLE.search(line):
                raise InputError(
                    f"{file}, line {number}: expected an image's path and its label, not {line[:80]!r}."
                )
            title.append(line)
            continue
        if (label := cleaned.get(written := match[2] or "")) is None:
            label = cleaned[written] = _one_label(written, f"{file}, line {number}")
        first = first or (number, bool(label))
        if first[1] != bool(label):
            raise InputError(
                f"{file}, line {number}: this line has {'a' if label else 'no'} label, unlike line "
                f"{first[0]}. Write -1 for an image without a class."
            )
        rows.append((match[1].strip(_INVISIBLE), label))
        numbers.append(number)
    # A lone line without a digit or a slash is a title or a header. Anything else may be a damaged sample.
    suspect = len(title) > 1 or any(re.search(r"[\d/\\]", line) for line in title)
    report = report.with_left_out("line", title, "above the first image, taken for a title", warn=suspect)
    if not (first and first[1]):
        return Table.of_rows(file, ["path"], rows, numbers, report)
    report = report.replace(labels_from=f"the lines of {Path(file).name}")
    return Table.of_rows(file, ["path", "label"], rows, numbers, report)


def _parse_numbered(file: str, text: str, root: str) -> Table | None:
    """Parse CUB's `id path` or MXNet's `id label path`. Return None if the first line is neither."""
    top = (line.strip(_INVISIBLE) for line in text[:10_000].split("\n") if not line.startswith("#"))
    first = next(filter(None, top), "")
    if not _NUMBERED.fullmatch(first) or (len(first) < 255 and Path(root, first).is_file()):
        return None
    lines, report = _content_lines(text)
    rows = []
    for number, line in lines:
        if not (match := _NUMBERED.fullmatch(line)):
            raise InputError(
                f"{file}, line {number}: expected a number and a path, as on the first line, not "
                f"{line[:80]!r}."
            )
        rows.append(match.groups(""))
    ids, labels, paths = zip(*rows, strict=True)
    columns: dict[str, Sequence[str]] = {"path": paths}
    if any(labels):
        columns["label"] = labels
    elif len(set(ids)) < len(ids):
        report = report.with_label_warning(
            f"The numbers that start the lines of {file} repeat, so they are no ids. If they are labels, "
            "set `path_column: 2, label_column: 1`. Otherwise set `labelled: false`.",
            fatal=True,
        )
    else:
        columns |= _columns_beside(Path(file), ids)
        if "label" in columns:
            report = report.replace(format=f"list, with {CUB_FILES['label']}")
        else:
            report = report.with_label_warning(
                f"The numbers that start the lines of {Path(file).name} all differ, so they are taken "
                "for ids and not for labels."
            )
    return Table(
        file, list(columns), list(columns.values()).__getitem__, [number for number, _ in lines], report
    )


def _columns_beside(file: Path, ids: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the columns that CUB keeps in files of their own, as lines of `id value`."""
    for column, name in CUB_FILES.items():
        if file.with_name(name).is_file():
            lines = read_text(file.with_name(name), max_bytes=MAX_LIST_BYTES).split("\n")
            values = {pair[0]: pair[1] for pair in map(str.split, lines) if len(pair) == 2}
            if missing := [number for number in ids if number not in values]:
                raise InputError(
                    f"{file.with_name(name)} has no line `id value` for the image {missing[0]} of "
                    f"{file.name}."
                )
            yield column, [values[number] for number in ids]


def _content_lines(text: str) -> tuple[list[tuple[int, str]], ReadReport]:
    """Return the lines that are neither blank nor comments, each with its number."""
    lines, comments = [], []
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip(_INVISIBLE + ",;")
        if line.startswith("#") and (line.startswith("# ") or not _path_and_label(line)):
            comments.append(line)
        elif line:
            lines.append((number, line))
    return lines, ReadReport("list").with_left_out("line", comments, "a comment")


def _path_and_label(line: str) -> re.Match[str] | None:
    return (_SAMPLE.fullmatch(line) or _OTHER_SAMPLE.fullmatch(line)) if len(line) < 10_000 else None


def _one_label(written: str, place: str) -> str:
    """Return the label in the text after a path. Raise `InputError` if that text holds several."""
    label = written.strip(_INVISIBLE + "\"'")
    if annotated := _TINY_IMAGENET.fullmatch(label):
        return annotated[1]
    if _SEVERAL_LABELS.search(label) and not _THOUSANDS.fullmatch(label):
        raise InputError(
            f"{place}: {label[:80]!r} is more than one label. Choose the columns by number, as in "
            "`path_column: 1, label_column: 2`, or add a header that names them."
        )
    return label
