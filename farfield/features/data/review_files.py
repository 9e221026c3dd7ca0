"""Reading the files in which a person has reviewed images: a verdict for each, and perhaps a class."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

from farfield._utils.files import read_text
from farfield._utils.hashing import DIGEST_BYTES, digest_json
from farfield.errors import InputError, abbreviate
from farfield.features.data.labels import to_label
from farfield.features.data.lists import posix_path
from farfield.features.data.names import LABEL_COLUMNS, PATH_COLUMNS, column_key
from farfield.features.data.tables import Table
from farfield.features.data.text_tables import MAX_LIST_BYTES, table_with_columns

Judgement = Literal["in", "out", "drop"]

_COLUMNS = {
    "path": PATH_COLUMNS,
    "verdict": (("verdict",),),
    "label": LABEL_COLUMNS[:1],
    "digest": (("digest",),),
}
_DIGEST = re.compile(rf"[0-9a-f]{{{2 * DIGEST_BYTES}}}", re.IGNORECASE)
_NUMBER = re.compile(r"[\d.,]+(e[+-]?\d+)?|inf|#NUM!", re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"^'(?=\s*[=+\-@]|[\t\r])")


@dataclass(frozen=True)
class Review:
    """One line of a reviews file. `place` names that line, and `path` is absolute."""

    place: str
    path: str
    verdict: Judgement
    label: str | None
    digest: bytes | None

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


def read_reviews(files: Sequence[str]) -> list[Review]:
    """Read the lines that have a verdict, in order. The errors of all lines are raised together."""
    reviews, errors = [], []
    for file in files:
        for place, *cells in _lines(file):
            try:
                reviews.append(_parse(place, str(Path(file).parent), *cells))
            except InputError as error:
                errors.append(f"{place}: {error}")
    if errors:
        raise InputError(abbreviate(errors, 10, "\n"))
    return reviews


def relative_path(path: str, folder: str) -> str:
    """Spell a path from a folder, so that it stays the same when both move. An address is left as it is."""
    return path if "://" in path else os.path.relpath(path, folder)


def reviews_digest(reviews: Sequence[Review], folder: str) -> str | None:
    """Hash what the reviews say, if there are any, whatever their files' layout. `folder` is the study's."""
    if not reviews:
        return None
    return digest_json(
        [
            # A page's absolute paths stay the same when the study moves, and relative ones move with it.
            [review.digest.hex(), *review.path.split("/")[-2:], review.verdict, review.label]
            if review.digest
            else [relative_path(review.path, folder), review.verdict, review.label]
            for review in reviews
        ]
    )


def _lines(file: str) -> Iterator[tuple[str, ...]]:
    """Yield the place and then the cells of `_COLUMNS` for each line with a verdict."""
    text = read_text(file, max_bytes=MAX_LIST_BYTES)
    table = table_with_columns(file, text, _COLUMNS["path"], _COLUMNS["verdict"])
    if table is None:
        raise InputError(f"{file} needs a first line that names its columns, as in `path,verdict,label`.")
    columns = (_column(table, name) for name in _COLUMNS)
    for number, path, verdict, *others in zip(table.numbers, *columns, strict=True):
        if verdict:
            yield f"{file}, line {number}", path, verdict, *others


def _column(table: Table, name: str) -> list[str]:
    """Return a column's cells without their guards against formulas. A missing column is empty."""
    keys = list(map(column_key, table.names))
    for usual in ((name,), *_COLUMNS[name]):
        if found := [at for at, key in enumerate(keys) if key in usual]:
            if len(found) > 1:
                raise InputError(f"{table.file} has {len(found)} columns that could be `{name}`. Keep one.")
            return [_FORMULA_GUARD.sub("", cell) for cell in table.column(found[0])]
    return [""] * len(table.numbers)


def _parse(place: str, folder: str, path: str, verdict: str, label: str, digest: str) -> Review:
    if verdict.lower() not in get_args(Judgement):
        raise InputError(f"the verdict {verdict!r:.60} is none of `in`, `out` and `drop`.")
    if not path:
        raise InputError("the path is empty.")
    # A spreadsheet rounds a digest that looks like a number. The path alone then names the image.
    is_digest = _DIGEST.fullmatch(digest)
    if digest and not is_digest and not _NUMBER.fullmatch(digest):
        raise InputError(f"the digest {digest!r:.60} is not {2 * DIGEST_BYTES} hexadecimal digits.")
    if "://" not in path:
        path = os.path.normpath(Path(folder, path if path.startswith("/") else posix_path(path)))
    judgement = cast(Judgement, verdict.lower())
    return Review(
        place,
        path,
        judgement,
        to_label(label) if judgement == "in" else None,
        bytes.fromhex(digest) if is_digest else None,
    )
