"""Text with columns: CSV, TSV, and tables that are divided by spaces."""

import csv
import io
from collections.abc import Iterator, Sequence

from farfield.errors import InputError
from farfield.features.data.accounting import Account
from farfield.features.data.columns import ID_COLUMNS, LABEL_COLUMNS, PATH_COLUMNS, column_key, is_among
from farfield.features.data.listing import is_image
from farfield.features.data.options import Dataset
from farfield.features.data.tables import Table

MOST_TITLE_LINES = 20
INVISIBLE = " \t\n\xa0\u200b\u202f\u3000"
_MARKS = ",;\t|"


def parse_delimited(file: str, text: str, options: Dataset) -> Table | None:
    """The table under a header, or with numbered columns if the options number them. Else None."""
    top = text.split("\n", 2 * MOST_TITLE_LINES)[: 2 * MOST_TITLE_LINES]
    if (options.path_column or "").isdigit():
        return numbered_columns(file, text)
    if header := _header_with_path(top, options) or _other_header(top, options):
        return _table(file, text, *header)
    return numbered_columns(file, text) if (options.label_column or "").isdigit() else None


def table_with_columns(file: str, text: str, *wanted: Sequence[Sequence[str]]) -> Table | None:
    """The table under the first line that has a column from each of the `wanted` groups of names."""
    for number, line in enumerate(text.split("\n")[:MOST_TITLE_LINES], 1):
        for mark in _MARKS:
            cells = _split(line, mark)
            if all(any(is_among(cell, names) for cell in cells) for names in wanted):
                return _table(file, text, number, mark)
    return None


def numbered_columns(file: str, text: str) -> Table:
    """A table without a header, whose columns are named 1, 2 and so on."""
    first = next((line for line in text.split("\n") if line.strip() and not line.startswith("#")), "")
    mark = next((mark for mark in "\t,;|" if mark in first), " ")
    names = [str(number + 1) for number in range(len(_split(first, mark)))]
    return _table(file, text, 0, mark, names)


def _split(line: str, mark: str) -> list[str]:
    cells = next(csv.reader([line[:100_000].strip(" ")], delimiter=mark, skipinitialspace=True), [])
    return [cell.strip(INVISIBLE + '"') for cell in cells]


def _has_image(line: str) -> bool:
    return any(is_image(cell) for mark in _MARKS for cell in _split(line, mark))


def _header_with_path(top: Sequence[str], options: Dataset) -> tuple[int, str] | None:
    """The line number and delimiter of the widest line, above the first image, that names a path column."""
    usual = [[column_key(options.path_column)]] if options.path_column else PATH_COLUMNS
    widest: tuple[int, int, str] | None = None
    for number, line in enumerate(top[:MOST_TITLE_LINES], 1):
        if _has_image(line):
            break
        for mark in _MARKS:
            cells = _split(line, mark)
            width = sum(map(bool, cells))
            if any(is_among(cell, usual) for cell in cells) and (widest is None or width > widest[0]):
                widest = width, number, mark
    return widest and widest[1:]


def _other_header(top: Sequence[str], options: Dataset) -> tuple[int, str] | None:
    """A header without a usual name for the paths. The lines below it must be as wide as it is."""
    asked = [
        column_key(name)
        for name in (options.path_column, options.label_column, *options.where)
        if name and not name.isdigit()
    ]
    known = (*PATH_COLUMNS, *ID_COLUMNS, *LABEL_COLUMNS, asked)
    for number, line in enumerate(top[:MOST_TITLE_LINES], 1):
        if _has_image(line):
            break
        below = [other for other in top[number:] if other.strip(INVISIBLE + _MARKS) and other[0] != "#"][:5]
        for mark in _MARKS + " ":
            cells = _split(line, mark)
            rows = [_split(other, mark) for other in below]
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
            known_names = sum(is_among(cell, known) for cell in cells)
            above_images = any(map(is_image, rows[0]))
            if known_names > 1 if mark == " " else known_names or above_images:
                return number, mark
    return None


def _table(file: str, text: str, header_line: int, delimiter: str, names: Sequence[str] = ()) -> Table:
    *title, body = text.split("\n", max(header_line - 1, 0))
    records = _records(file, body, delimiter, len(title))
    names = names or next(records)[1]
    rows, numbers, comments, headers = [], [], [], []
    for number, cells in records:
        if not any(cells):
            continue
        if cells == names:
            headers.append(f"line {number}")
        elif cells[0].startswith("#") and not any(map(is_image, cells)):
            comments.append(delimiter.join(cells))
        elif any(cells[len(names) :]):
            raise InputError(
                f"{file}, line {number}: the cells do not match the table's {len(names)} columns. "
                f"Check its quotes, and put them round any value that holds {delimiter!r}."
            )
        else:
            rows.append(cells + [""] * (len(names) - len(cells)))
            numbers.append(number)
    account = (
        Account("manifest")
        .leaving_out("line", [line for line in title if line.strip(INVISIBLE + _MARKS)], "above the header")
        .leaving_out("line", comments, "a comment")
        .leaving_out("line", headers, "the header again")
    )
    return Table(file, names, rows, numbers, account)


def _records(file: str, body: str, delimiter: str, lines_above: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield lines_above + reader.line_num, [cell.strip(INVISIBLE) for cell in cells]
    except csv.Error as error:
        raise InputError(f"{file}, line {lines_above + reader.line_num}: {error}.") from None
