"""List files and manifests: `path label` lines, CSV, TSV, and the ImageNet and Tiny ImageNet annotations."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from farfield._utils.text import read_text
from farfield.errors import InputError, abbreviate, pluralise, suggestion
from farfield.features.datasets.listing import IMAGE_SUFFIXES, Listing, class_name, is_image, objects
from farfield.features.datasets.options import Dataset

MOST_LIST_BYTES = 1 << 30
_MOST_TITLE_LINES = 20
# Each tuple runs from the most to the least telling name.
PATH_COLUMNS = (
    ("path", "filepath", "imagepath", "imgpath", "relativepath"),
    ("file", "filename", "imagefile", "imagename"),
    ("image", "img"),
    ("imageid",),
)
LABEL_COLUMNS = (
    ("label", "labels", "class", "classname", "labelname", "category", "target", "predictionstring"),
    ("classid", "labelid", "classindex", "cls", "wnid", "synset", "finelabel"),
)
_EXTENSION = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
_SAMPLE = re.compile(rf"""["']?(.+\.(?:{_EXTENSION}))["']?(?:[\s,;|]+(.*))?""", re.IGNORECASE)
_OTHER_SAMPLE = re.compile(r"""(\S*[/\\]\S+|\S+\.[A-Za-z]\w{1,4})\s+(-?\d+)""")
_TINY_IMAGENET = re.compile(r"(n\d{8})(?:\s+\d+){4}")
_INVISIBLE = " \t\n\xa0\u200b\u202f\u3000"


class Row(NamedTuple):
    line: int
    path: str
    label: str | None
    group: str | None = None


def read_list(file: str, options: Dataset) -> Listing:
    """The images that a list names, in its order. Every one must exist."""
    rows = parse_list(file, options)
    root = options.root or str(Path(file).parent)
    if not options.root and Path(file).name == "val_annotations.txt":
        root = f"{root}/images"
    files = [_existing(row.path if row.path.startswith("/") else f"{root}/{row.path}") for row in rows]
    if missing := [
        f"line {row.line}: {row.path}" for row, found in zip(rows, files, strict=True) if not found
    ]:
        hint = " Set `root:` to the folder where its paths start." if len(missing) == len(rows) else ""
        listed = abbreviate(missing, 5 if hint else 200, "\n  ")
        raise InputError(
            f"{file} names {pluralise(len(missing), 'missing file')}, sought in {root}.{hint}\n  {listed}"
        )
    paths = [class_name(row.path.removeprefix(f"{root}/")) for row in rows]
    listing = Listing.of_files(paths, [row.label for row in rows], files)
    return listing.replace(groups=objects(row.group for row in rows) if options.group_column else None)


def parse_list(file: str, options: Dataset) -> list[Row]:
    """A list's rows, with `/` in the paths and None for the label -1."""
    text = read_text(file, most_bytes=MOST_LIST_BYTES)
    if header := _find_header(text, options):
        rows = list(_table_rows(file, text, *header, options))
    elif options.where or options.group_column or options.label_column or options.path_column:
        raise InputError(f"{file} has no header with a path column, so its columns cannot be named.")
    else:
        rows = list(_plain_rows(file, text))
    _require_one_spelling(file, rows)
    return rows


def column_key(name: str) -> str:
    """A column's name, whatever its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def choose_column(
    file: str, names: Sequence[str], asked: str | None, usual: Sequence[Sequence[str]], option: str
) -> int | None:
    """The column that was asked for, or else the only one with a usual name."""
    keys = [column_key(name) for name in names]
    for wanted in [[column_key(asked)]] if asked else usual:
        found = [index for index, key in enumerate(keys) if key in wanted]
        if len(found) > 1:
            raise InputError(
                f"{file} has the columns {abbreviate([repr(names[index]) for index in found])}, and "
                "any could be "
                f"meant. Give them distinct names, and choose one with `{option}:`."
            )
        if found:
            return found[0]
    if asked:
        raise InputError(f"{file} has no column {asked!r}. {suggestion(asked, filter(None, names))}")
    return None


def _existing(file: str) -> str:
    """The file under whichever spelling of its accents exists, or nothing."""
    if os.path.isfile(file):  # noqa: PTH113 (much faster than Path, a million times over)
        return file
    spellings = (os.fsdecode(unicodedata.normalize(form, file).encode()) for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, spellings), "")


def _row(line: int, path: str, label: str | None, group: str | None = None) -> Row:
    if label is not None:
        label = class_name(re.sub(r"^(-?\d+)[.,]0+$", r"\1", label.replace("\u2212", "-")))
    return Row(line, path.replace("\\", "/").removeprefix("./"), None if label == "-1" else label, group)


def _find_header(text: str, options: Dataset) -> tuple[int, str] | None:
    """The header's line number and delimiter. Whatever stands above it is a title."""
    wanted = (
        {column_key(options.path_column)} if options.path_column else {n for ns in PATH_COLUMNS for n in ns}
    )
    found: tuple[int, int, str] | None = None
    for number, line in enumerate(text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES], 1):
        splits = {mark: next(csv.reader([line[:100_000]], delimiter=mark), []) for mark in ",;\t|"}
        if any(is_image(cell.strip(_INVISIBLE + '"')) for cells in splits.values() for cell in cells):
            break
        for mark, cells in splits.items():
            named = sum(bool(cell.strip()) for cell in cells)
            if wanted & set(map(column_key, cells)) and (found is None or named > found[0]):
                found = named, number, mark
    return found and found[1:]


def _table_rows(file: str, text: str, header_line: int, delimiter: str, options: Dataset) -> Iterator[Row]:
    body = io.StringIO(text.split("\n", header_line - 1)[-1])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    names = [cell.strip(_INVISIBLE) for cell in next(reader)]
    path_at = choose_column(file, names, options.path_column, PATH_COLUMNS, "path_column") or 0
    label_at = (
        choose_column(file, names, options.label_column, LABEL_COLUMNS, "label_column")
        if options.labelled
        else None
    )
    group_at = choose_column(file, names, options.group_column, (), "group_column")
    filters = {
        choose_column(file, names, name, (), "where") or 0: value for name, value in options.where.items()
    }
    others = [name for index, name in enumerate(names) if name and index not in (path_at, group_at, *filters)]
    if options.labelled and label_at is None and others:
        raise InputError(
            f"{file}, line {header_line}: cannot tell which of {abbreviate(others)} holds the labels. "
            "Name it with "
            "`label_column:`, or set `labelled: false`."
        )
    is_solution = label_at is not None and column_key(names[label_at]) == "predictionstring"
    try:
        for raw in reader:
            line, cells = header_line - 1 + reader.line_num, [cell.strip(_INVISIBLE) for cell in raw]
            if (
                not any(cells)
                or cells == names
                or (cells[0].startswith("#") and not any(map(is_image, cells)))
            ):
                continue
            if any(cells[len(names) :]) or any(
                "\n" in cells[at] for at in (path_at, label_at) if at is not None and at < len(cells)
            ):
                raise InputError(
                    f"{file}, line {line}: the cells do not match the header's {len(names)} columns. "
                    f"Check its quotes, and put them round any value that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells))
            if any(cells[index].lower() != value.lower() for index, value in filters.items()):
                continue
            for index in (path_at, label_at, group_at):
                if index is not None and not cells[index]:
                    hint = " Write -1 for an image without a class." if index == label_at else ""
                    raise InputError(f"{file}, line {line}: the column {names[index]!r} is empty.{hint}")
            path, label = cells[path_at], None if label_at is None else cells[label_at]
            if is_solution and label:  # ImageNet's val: an id without a suffix, and a class with its boxes
                path, label = path if is_image(path) else f"{path}.JPEG", label.split()[0]
            yield _row(line, path, label, None if group_at is None else cells[group_at])
    except csv.Error as error:
        raise InputError(f"{file}, line {header_line - 1 + reader.line_num}: {error}.") from None


def _plain_rows(file: str, text: str) -> Iterator[Row]:
    first: tuple[int, bool] | None = None
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip(_INVISIBLE + ",;")
        match = len(line) < 10_000 and (_SAMPLE.fullmatch(line) or _OTHER_SAMPLE.fullmatch(line))
        if not line or line.startswith("# ") or (not match and line.startswith("#")):
            continue
        if not match:
            if first is None and number <= _MOST_TITLE_LINES:
                continue
            raise InputError(
                f"{file}, line {number}: expected an image's path and its label, not {line[:80]!r}."
            )
        path, label = match[1].strip(_INVISIBLE), (match[2] or "").strip(_INVISIBLE + "\"'")
        if annotated := _TINY_IMAGENET.fullmatch(label):
            label = annotated[1]
        if re.search(r"[\t;|]|^\S+,\S|^-?\d+\s+\S", label) and not re.fullmatch(r"-?\d+,0+", label):
            raise InputError(
                f"{file}, line {number}: {label!r} is more than one label. Keep one, or add a header that "
                "names the columns, such as `path,label,note`."
            )
        first = first or (number, bool(label))
        if first[1] != bool(label):
            raise InputError(
                f"{file}, line {number}: this line has {'a' if label else 'no'} label, unlike line "
                f"{first[0]}. Write -1 for an image without a class."
            )
        yield _row(number, path, label or None)


def _require_one_spelling(file: str, rows: Sequence[Row]) -> None:
    """`Cat` beside `cat`, or `01` beside `1`, is far more often a slip than two classes."""
    first_lines = {row.label: row.line for row in reversed(rows) if row.label is not None}
    seen: dict[str, str] = {}
    for label in sorted(first_lines, key=first_lines.__getitem__):
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        other = seen.setdefault(plain.lstrip("+0").rstrip("."), label)
        if other != label:
            raise InputError(
                f"{file}, line {first_lines[label]}: the label {label!r} is spelled {other!r} on line "
                f"{first_lines[other]}. Spell one class one way, and give two classes clearly "
                "different names."
            )
