"""Lists without a header: `path label`, `id label`, and lines that start with a number."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from farfield._utils.files import read_text
from farfield.errors import InputError
from farfield.features.data.accounting import Account
from farfield.features.data.delimited import INVISIBLE, MOST_TITLE_LINES
from farfield.features.data.listing import IMAGE_SUFFIXES
from farfield.features.data.tables import Manifest, Table, make_row

MOST_LIST_BYTES = 1 << 30
_EXTENSION = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
_SAMPLE = re.compile(rf"""["']?(.+\.(?:{_EXTENSION}))["']?(?:[\s,;|]+(.*))?""", re.IGNORECASE)
_OTHER_SAMPLE = re.compile(r"""(\S*[/\\]\S+|\S+\.[A-Za-z]\w{1,4})\s+(-?\d+)""")
_ID_SAMPLE = re.compile(r"""["']?([^\s,;|"']+)["']?(?:[\s,;|]+(.*))?""")
_NUMBERED = re.compile(rf"(-?\d+)[\s,;]+(?:(-?[\d.]+)[\s,;]+)?(.+\.(?:{_EXTENSION}))", re.IGNORECASE)
_LIKE_A_SAMPLE = re.compile(rf"\w\.(?:{_EXTENSION})", re.IGNORECASE)
_TINY_IMAGENET = re.compile(r"(n\d{8})(?:\s+\d+){4}")
_SEVERAL_LABELS = re.compile(r"[\t;|]|^\S+,\S|^-?\d+\s+\S")
_CUB_COLUMNS = {"label": "image_class_labels.txt", "is_training_image": "train_test_split.txt"}


def parse_plain(file: str, text: str) -> Manifest:
    """Lines of a path or an id, each with a label or all without."""
    lines, account = _content_lines(text)
    has_paths = any(_path_and_label(line) for _, line in lines)
    title: list[str] = []
    rows = []
    cleaned: dict[str, str] = {}
    first: tuple[int, bool] | None = None
    for number, line in lines:
        match = _path_and_label(line) if has_paths else _ID_SAMPLE.fullmatch(line)
        if not match:
            if first or number > MOST_TITLE_LINES or _LIKE_A_SAMPLE.search(line):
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
        rows.append(make_row(number, match[1].strip(INVISIBLE), label or None))
    # A lone line without a digit or a slash is a title or a header. Anything else may be a spoilt sample.
    suspect = len(title) > 1 or any(re.search(r"[\d/\\]", line) for line in title)
    account = account.leaving_out("line", title, "above the first image, taken for a title", warn=suspect)
    source = f"the lines of {Path(file).name}" if first and first[1] else None
    return Manifest(rows, account.replace(labels_from=source))


def parse_numbered(file: str, text: str, root: str) -> Table | None:
    """Lines that end in the path: CUB's `id path`, MXNet's `id label path`, or `label path`. Else None."""
    first = next(
        (
            line.strip(INVISIBLE)
            for line in text[:10_000].split("\n")
            if line.strip(INVISIBLE) and line[0] != "#"
        ),
        "",
    )
    if not _NUMBERED.fullmatch(first) or _exists(root, first):
        return None
    lines, account = _content_lines(text)
    cells = []
    for number, line in lines:
        if not (match := _NUMBERED.fullmatch(line)):
            raise InputError(
                f"{file}, line {number}: expected a number and a path, as on the first line, not "
                f"{line[:80]!r}."
            )
        cells.append(match.groups(""))
    numbers = [number for number, _ in lines]
    paths, ids = [row[2] for row in cells], [row[0] for row in cells]
    if any(row[1] for row in cells):
        columns = {"label": [row[1] for row in cells]}
    elif len(set(ids)) < len(ids):
        columns = {"label": ids}
    else:
        columns = dict(_columns_beside(Path(file), ids))
        if "label" in columns:
            account = account.replace(format=f"list, with {_CUB_COLUMNS['label']}")
        else:
            account = account.doubting(
                f"The numbers that start the lines of {Path(file).name} all differ, so they are taken "
                "for ids and not for labels."
            )
    return Table(file, ["path", *columns], list(zip(paths, *columns.values(), strict=True)), numbers, account)


def _exists(root: str, name: str) -> bool:
    return len(name) < 255 and Path(root, name).is_file()


def _columns_beside(file: Path, ids: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """CUB keeps each column in a file of its own, as lines of `id value`."""
    for column, name in _CUB_COLUMNS.items():
        if file.with_name(name).is_file():
            lines = read_text(file.with_name(name), max_bytes=MOST_LIST_BYTES).split("\n")
            values = {pair[0]: pair[1] for pair in map(str.split, lines) if len(pair) == 2}
            if missing := [number for number in ids if number not in values]:
                raise InputError(
                    f"{file.with_name(name)} has no line `id value` for the image {missing[0]} of "
                    f"{file.name}."
                )
            yield column, [values[number] for number in ids]


def _content_lines(text: str) -> tuple[list[tuple[int, str]], Account]:
    lines, comments = [], []
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip(INVISIBLE + ",;")
        if line.startswith("#") and (line.startswith("# ") or not _path_and_label(line)):
            comments.append(line)
        elif line:
            lines.append((number, line))
    return lines, Account("list").leaving_out("line", comments, "a comment")


def _path_and_label(line: str) -> re.Match[str] | None:
    return (_SAMPLE.fullmatch(line) or _OTHER_SAMPLE.fullmatch(line)) if len(line) < 10_000 else None


def _one_label(written: str, place: str) -> str:
    label = written.strip(INVISIBLE + "\"'")
    if annotated := _TINY_IMAGENET.fullmatch(label):
        return annotated[1]
    if _SEVERAL_LABELS.search(label) and not re.fullmatch(r"-?\d+,0+", label):
        raise InputError(
            f"{place}: {label[:80]!r} is more than one label. Choose the columns by number, as in "
            "`path_column: 1, label_column: 2`, or add a header that names them."
        )
    return label
