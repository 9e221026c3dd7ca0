"""Reading text files as editors and spreadsheets save them."""

import codecs
import re
from pathlib import Path

from farfield.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: str | Path, *, most_bytes: int) -> str:
    """A file's text with `\\n` line ends. It may be UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        if (size := Path(path).stat().st_size) > most_bytes:
            raise InputError(f"{path} has {size:,} bytes, and the limit for such a file is {most_bytes:,}.")
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    encodings = [name for mark, name in _MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return re.sub("\r\r?\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
    raise InputError(f"{path} is not text in an encoding that farfield reads. Save it as UTF-8.")
