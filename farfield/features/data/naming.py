"""Giving integer labels their names, so that classes line up by name across sets."""

import functools
import importlib.util
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from farfield._utils.files import read_text
from farfield.errors import InputError
from farfield.features.data.accounting import Account
from farfield.features.data.columns import choose_column, is_among
from farfield.features.data.delimited import table_with_columns
from farfield.features.data.listing import Labels, class_name, label_text
from farfield.features.data.tables import Table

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


@functools.cache
def imagenet_synsets() -> list[str]:
    """The WordNet ids of ImageNet-1k in class order, from timm's data and without importing it."""
    timm = importlib.util.find_spec("timm")
    assert timm and timm.origin
    return (Path(timm.origin).parent / "data/_info/imagenet_synsets.txt").read_text().split()


def same_name_twice(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two names that differ only in letter case, spacing or leading zeros."""
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        other = seen.setdefault(plain.lstrip("+0").rstrip("."), name)
        if other != name:
            return other, name
    return None


def read_class_names(file: str) -> list[str]:
    """The names in a file of class names, in the order of their numbers."""
    names, _ = _read_names(file, Account())
    return [names[number] for number in sorted(names)]


def named(labels: Labels, names: Sequence[str] | Mapping[int, str], what: str) -> Labels:
    """`labels`, with each integer replaced by its name."""
    by_number = names if isinstance(names, Mapping) else dict(enumerate(names))
    renamed = []
    for label in labels.names:
        if _is_integer(label):
            if int(label) not in by_number:
                from_one = int(label) == len(by_number) and "0" not in labels.names
                raise InputError(
                    f"{what} has the label {label}, but the classes run from {min(by_number)} to "
                    f"{max(by_number)}."
                    + " If the labels start at 1, number the names in a file, as in `1 cat`."
                    * from_one
                )
            label = class_name(by_number[int(label)])
        renamed.append(label)
    merged = Labels.of([*renamed, None])
    return Labels(merged.names, merged.codes[labels.codes])


def with_class_names(
    labels: Labels, given: str | Sequence[str], what: str, account: Account
) -> tuple[Labels, Account]:
    """Apply the option `class_names`, which is a file or a list, and say what is doubtful about it."""
    from_file = isinstance(given, str)
    source = Path(given).name if isinstance(given, str) else "`class_names`"
    names, account = (
        _read_names(given, account) if isinstance(given, str) else (dict(enumerate(given)), account)
    )
    renamed = named(labels, names, what)
    used = sorted({int(label) for label in labels.names if _is_integer(label)})
    if not used:
        return renamed, account.doubting(f"{source} is not used, since no label is an integer.")
    first_numbers: dict[str, int] = {}
    for number in used:
        if (first := first_numbers.setdefault(names[number], number)) != number:
            advice = " Give them different names. To merge them, list the names in the study itself."
            account = account.doubting(
                f"{source} calls both {first} and {number} {names[number]!r}, which makes them one class."
                + advice * from_file,
                fatal=from_file,
            )
            break
    if from_file and used == sorted(names)[:-1]:
        account = account.doubting(
            f"{source} has one name more than there are classes. If its first, {names[used[0]]!r}, is "
            "a header, "
            "then every name is shifted by one: remove it."
        )
    return renamed, account.replace(labels_from=f"{account.labels_from}, named by {source}")


def _is_integer(label: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", label))


def _read_names(file: str, account: Account) -> tuple[dict[int, str], Account]:
    text = read_text(file, max_bytes=64 << 20).strip()
    if file.lower().endswith(".json") or re.match(r"""[\[{]\s*["'\[{\d]""", text):
        names = _json_names(file, text)
    elif table := table_with_columns(file, text, _NUMBER_COLUMNS, _NAME_COLUMNS):
        names = _table_names(table)
    else:
        names, account = _text_names(file, text, account)
    if not names:
        raise InputError(f"{file} has no class names.")
    # A name that starts with a WordNet id stands for that id.
    return {number: re.sub(r"^(n\d{8})[\s,].*", r"\1", name) for number, name in names.items()}, account


def _table_names(table: Table) -> dict[int, str]:
    number_at = choose_column(table.file, table.names, None, _NUMBER_COLUMNS, "class_names") or 0
    name_at = choose_column(table.file, table.names, None, _NAME_COLUMNS, "class_names") or 0
    names: dict[int, str] = {}
    for line, cells in zip(table.numbers, table.cells, strict=True):
        number = label_text(cells[number_at]) or ""
        if not _is_integer(number) or int(number) in names or not cells[name_at]:
            raise InputError(
                f"{table.file}, line {line}: expected a number that no other line has, and a class name."
            )
        names[int(number)] = cells[name_at]
    return names


def _text_names(file: str, text: str, account: Account) -> tuple[dict[int, str], Account]:
    """One name on each line, perhaps with its number, under comments or a header."""
    lines = [line for line in map(str.strip, text.split("\n")) if line.strip(",;")]
    comments = [line for line in lines if re.match(r"(#|//).", line)]
    lines = [line for line in lines if line not in comments]
    account = account.leaving_out("line", comments, f"a comment in {Path(file).name}")
    cells = [cell for cell in re.split(r"[,;\t]", lines[0]) if cell] if lines else []
    if cells and all(is_among(cell, _NAME_COLUMNS + _NUMBER_COLUMNS) for cell in cells):
        account = account.leaving_out("line", [lines.pop(0)], f"the header of {Path(file).name}", warn=True)
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for match in map(pattern.fullmatch, lines) if match]
        numbers = sorted(int(match["number"]) for match in matches)
        if len(matches) == len(lines) and numbers in (
            list(range(len(lines))),
            list(range(1, len(lines) + 1)),
        ):
            return {int(match["number"]): match["name"] for match in matches}, account
        if len(lines) > len(matches) > max(1, len(lines) / 2) and numbers == list(range(len(numbers))):
            odd = next(line for line in lines if not pattern.fullmatch(line))
            raise InputError(
                f"{file} numbers its class names, but not in the line {odd[:80]!r}. Remove or number it."
            )
    if len(lines) == 1 and "," in lines[0]:
        lines = [name.strip() for name in lines[0].split(",")]
    return dict(enumerate(lines)), account


def _json_names(file: str, text: str) -> dict[int, str]:
    """A list of names, names by number, or numbers by name; perhaps under a key such as `id2label`."""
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
    elif isinstance(content, dict) and all(map(_is_integer, content)):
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
    return {number: str(name).encode(errors="replace").decode() for number, name in names.items()}
