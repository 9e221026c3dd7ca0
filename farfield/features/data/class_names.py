"""The option `class_names`, and the files that give integer labels their names."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from farfield._utils.files import read_text
from farfield.errors import InputError
from farfield.features.data.labels import NO_LABEL, Labels, is_integer, name_integers, to_label
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import has_usual_name
from farfield.features.data.tables import Table, cell_text
from farfield.features.data.text_tables import table_with_columns

_NAME_COLUMNS = (
    ("name", "names", "classname", "classnames", "labelname", "categoryname", "displayname"),
    ("wnid", "synset"),
    ("class", "classes", "label", "labels", "category", "categories", "species"),
)
_NUMBER_COLUMNS = (
    ("id", "index", "idx", "number", "classid", "labelid", "classindex", "categoryid", "target"),
)
_NUMBER_FIRST = re.compile(r"""(?P<number>\d+)(?:\s*[,;:\t]\s*|\s+(?!-))["']?(?P<name>.+?)["']?,?""")
_NUMBER_LAST = re.compile(r"""["']?(?P<name>.+?)["']?\s*[,;:\t]\s*(?P<number>\d+),?""")


def read_class_names(file: str) -> list[str]:
    """Read a file of class names, and return them in the order of their numbers."""
    names, _ = _read_names(file, ReadReport())
    return [names[number] for number in sorted(names)]


def with_class_names(
    labels: Labels, given: str | Sequence[str], what: str, report: ReadReport
) -> tuple[Labels, ReadReport]:
    """Name integer labels by a file or a list, and warn of names that merge classes or may be shifted."""
    from_file = isinstance(given, str)
    if isinstance(given, str):
        source = Path(given).name
        names, report = _read_names(given, report)
    else:
        source, names = "`class_names`", dict(enumerate(given))
    renamed = name_integers(labels, names, what)
    used = sorted({int(label) for label in labels.names if is_integer(label)})
    if not used:
        raise InputError(
            f"`class_names:` has no meaning for {what}, since no label is an integer. Remove it."
        )
    first_numbers: dict[str, int] = {}
    for number in used:
        if (first := first_numbers.setdefault(names[number], number)) != number:
            text = f"{source} calls both {first} and {number} {names[number]!r}, which makes them one class."
            if from_file:
                text += " Give them different names. To merge them, list the names in the study itself."
            report = report.with_label_warning(text, fatal=from_file)
            break
    if from_file and used == sorted(names)[:-1]:
        report = report.with_label_warning(
            f"{source} has one name more than there are classes. If its first, {names[used[0]]!r}, is "
            "a header, then every name is shifted by one: remove it."
        )
    return renamed, report.replace(labels_from=f"{report.labels_from}, named by {source}")


def _read_names(file: str, report: ReadReport) -> tuple[dict[int, str], ReadReport]:
    """Read class names by their numbers from JSON, a table with a header, or lines of text."""
    text = read_text(file, max_bytes=64 << 20).strip()
    if file.lower().endswith(".json") or re.match(r"""[\[{]\s*["'\[{\d]""", text):
        table = _json_table(file, text)
    else:
        table = table_with_columns(file, text, _NUMBER_COLUMNS, _NAME_COLUMNS) or _line_table(file, text)
    numbers, cells = (
        table.column(table.find(None, usual, "class_names") or 0)
        for usual in (_NUMBER_COLUMNS, _NAME_COLUMNS)
    )
    names: dict[int, str] = {}
    for line, written, name in zip(table.numbers, numbers, cells, strict=True):
        number = to_label(written) or NO_LABEL
        if not (written and is_integer(number)) or int(number) in names or not name:
            raise InputError(
                f"{file}, {table.unit} {line}: expected a number that no other line has, and a class name."
            )
        # A name that starts with a WordNet id stands for that id.
        names[int(number)] = re.sub(r"^(n\d{8})[\s,].*", r"\1", name)
    if not names:
        raise InputError(f"{file} has no class names.")
    return names, ReadReport.joined([report, table.report])


def _table(file: str, pairs: Iterable[tuple[Any, Any]], report: ReadReport) -> Table:
    rows = [(cell_text(number), cell_text(name)) for number, name in pairs]
    return Table.of_rows(file, ["id", "name"], rows, range(1, len(rows) + 1), report, "row")


def _line_table(file: str, text: str) -> Table:
    """Parse one name on each line, perhaps with its number, and perhaps under comments or a header."""
    lines = [line for line in map(str.strip, text.split("\n")) if line.strip(",;")]
    comments = [line for line in lines if re.match(r"(#|//).", line)]
    lines = [line for line in lines if line not in comments]
    report = ReadReport().with_left_out("line", comments, f"a comment in {Path(file).name}")
    cells = [cell for cell in re.split(r"[,;\t]", lines[0]) if cell] if lines else []
    if cells and all(has_usual_name(cell, _NAME_COLUMNS + _NUMBER_COLUMNS) for cell in cells):
        report = report.with_left_out("line", [lines.pop(0)], f"the header of {Path(file).name}", warn=True)
    from_zero, from_one = list(range(len(lines))), list(range(1, len(lines) + 1))
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for match in map(pattern.fullmatch, lines) if match]
        numbers = sorted(int(match["number"]) for match in matches)
        if numbers in (from_zero, from_one):
            return _table(file, [(match["number"], match["name"]) for match in matches], report)
        if len(lines) > len(matches) > max(1, len(lines) / 2) and numbers == from_zero[: len(numbers)]:
            odd = next(line for line in lines if not pattern.fullmatch(line))
            raise InputError(
                f"{file} numbers its class names, but not in the line {odd[:80]!r}. Remove or number it."
            )
    if len(lines) == 1 and "," in lines[0]:
        raise InputError(
            f"{file} has all its names on one line. Put each on a line of its own, or list them in the "
            "study, as in `class_names: [cat, dog]`."
        )
    return _table(file, enumerate(lines), report)


def _json_table(file: str, text: str) -> Table:
    """Parse a list of names, names by number, or numbers by name, perhaps under a key like `id2label`."""
    try:
        content: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid JSON: {error}. Give a JSON list, or one name on each line."
        ) from None
    if isinstance(content, dict):
        nested = [
            content[key]
            for key in ("id2label", "names", "classes", "class_names", "labels")
            if isinstance(content.get(key), list | dict)
        ]
        content = nested[0] if nested else content
    pairs: list[tuple[Any, Any]] = []
    if isinstance(content, list):
        pairs = list(enumerate(content))
    elif isinstance(content, dict) and all(isinstance(value, int) for value in content.values()):
        pairs = [(number, name) for name, number in content.items()]
    elif isinstance(content, dict) and all(map(is_integer, content)):
        pairs = [(int(number), name) for number, name in content.items()]
    names = {number: name[0] if isinstance(name, list) and name else name for number, name in pairs}
    if (
        not pairs
        or len(names) < len(pairs)
        or not all(isinstance(name, str | int) for name in names.values())
    ):
        raise InputError(
            f"{file} must hold a list of class names, or one name for each number. It starts with "
            f"{text[:60]!r}."
        )
    return _table(file, names.items(), ReadReport())
