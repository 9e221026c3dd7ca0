"""Telling from their names which columns, fields and arrays hold paths, labels and splits."""

import re
from collections.abc import Sequence

from farfield.errors import InputError, abbreviate, suggestion

# Each tuple runs from the most to the least telling name.
PATH_COLUMNS = (
    ("path", "filepath", "imagepath", "imgpath", "relativepath"),
    ("file", "filename", "imagefile", "imagename"),
    ("image", "img"),
    ("imageid",),
)
ID_COLUMNS = (
    ("imgid", "imgname", "imgfilename", "imageindex", "idcode", "isicid", "fname"),
    ("id",),
    ("name",),
)
"""Names that mean a path only where no column has a plainer one."""
LABEL_COLUMNS = (
    ("label", "labels", "class", "classname", "labelname", "category", "target", "predictionstring"),
    ("classid", "labelid", "classindex", "cls", "wnid", "synset", "finelabel"),
)
SPLIT_COLUMNS = ("split", "subset", "set", "partition", "usage", "isvalid", "istrain", "istrainingimage")

_LABEL_WORDS = re.compile(
    r"label|class|categor|target|annot|metadata|ground.?truth|(?<![a-z])(y|gt|cls)(?![a-z])", re.IGNORECASE
)
_SPLIT_WORDS = re.compile(
    r"(?<![a-z])(train|training|trainval|val|valid|validation|dev|eval|evaluation|test|testing|holdout)(?![a-z])"
)


def column_key(name: str) -> str:
    """A column's name, whatever its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def is_among(name: str, usual: Sequence[Sequence[str]]) -> bool:
    return any(column_key(name) in names for names in usual)


def suggests_labels(name: str) -> bool:
    """Whether a file or array is named as labels often are."""
    return bool(_LABEL_WORDS.search(name))


def split_in(name: str) -> str | None:
    """The split that a file or folder is named after, such as `train` in `seg_train` or `train2017`."""
    match = _SPLIT_WORDS.search(name.lower())
    return match[1] if match else None


def choose_column(
    file: str, names: Sequence[str], asked: str | None, usual: Sequence[Sequence[str]], option: str
) -> int | None:
    """The column that was asked for, or else the only one with a usual name."""
    if asked and names.count(asked) == 1:
        return names.index(asked)
    keys = [column_key(name) for name in names]
    for wanted in [[column_key(asked)]] if asked else usual:
        matches = [index for index, key in enumerate(keys) if key in wanted]
        if len(matches) > 1:
            raise InputError(
                f"{file} has the columns {abbreviate([repr(names[index]) for index in matches])}, and any "
                f"could be meant. Choose one with `{option}:`, by a name that no other has."
            )
        if matches:
            return matches[0]
    if asked:
        raise InputError(f"{file} has no column {asked!r}. {suggestion(asked, filter(None, names))}")
    return None
