"""What the name of a file, column or array says about its content."""

import re
import unicodedata
from collections.abc import Sequence

from farfield.errors import InputError, abbreviate, suggestion

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
)
_SYSTEM_FOLDERS = frozenset(
    {
        *("__MACOSX", "__pycache__", "lost+found"),
        *("$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "System Volume Information"),  # Windows
        *(
            "#recycle",
            "#snapshot",
            "@eaDir",
            "@Recycle",
            "@Recently-Snapshot",
            "@__thumb",
            "~snapshot",
        ),  # NAS
    }
)

UsualNames = Sequence[Sequence[str]]
"""Groups of column names, spelled as `column_key` gives them. An earlier group outranks a later one."""

PATH_COLUMNS = (
    ("path", "filepath", "imagepath", "imgpath", "relativepath"),
    ("file", "filename", "imagefile", "imagename"),
    ("image", "img"),
    ("imgfilename", "imgname", "fname"),
)
ID_COLUMNS = (("imageid",), ("imgid", "imageindex", "idcode", "isicid"), ("id",), ("name",))
"""Names that mean a path only if no column has one of `PATH_COLUMNS`."""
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


def is_clutter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or belongs to the system, as a recycle bin does."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def valid_text(name: str) -> str:
    """Make a file name safe for JSON and Parquet: bytes that are not UTF-8 become U+FFFD."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="replace")


def normalise_name(text: str) -> str:
    """Compose accents, which macOS decomposes, and read bytes that are not UTF-8 as Windows-1252."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.encode(errors="surrogateescape").decode("cp1252", "backslashreplace")
    return unicodedata.normalize("NFC", text)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a sort key under which `a2` comes before `a10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def suggests_labels(name: str) -> bool:
    """Tell whether a file or array is named as labels often are."""
    return bool(_LABEL_WORDS.search(name))


def split_in(name: str) -> str | None:
    """Return the split that a name mentions, such as `train` in `seg_train` or `train2017`."""
    match = _SPLIT_WORDS.search(name.lower())
    return match[1] if match else None


def column_key(name: str) -> str:
    """Reduce a column's name to its lower-case letters and digits."""
    return re.sub(r"[\W_]+", "", name.lower())


def has_usual_name(name: str, usual: UsualNames) -> bool:
    return any(column_key(name) in names for names in usual)


def is_label_array(name: str) -> bool:
    """Tell whether an array is named like labels, as `Labels`, `y_train` and `label_list` are."""
    words = [
        word
        for word in re.split(r"[\W_]+", name.lower())
        if not split_in(word) and word not in ("list", "all")
    ]
    return has_usual_name("".join(words), (*LABEL_COLUMNS, ("y", "ys", "targets", "classids", "labelids")))


def choose_column(
    file: str, names: Sequence[str], asked: str | None, usual: UsualNames, option: str
) -> int | None:
    """Return the index of the column `asked` for, else of the only one with a `usual` name, else None.

    If several fit, raise an `InputError` that advises setting `option`.
    """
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
