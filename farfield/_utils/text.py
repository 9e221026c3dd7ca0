"""Reading text files as editors and spreadsheets save them."""

import contextlib
import json
import re
from pathlib import Path

from farfield.errors import InputError


def read_text(path: str | Path, *, most_bytes: int) -> str:
    """A file's text with `\\n` line ends. It may be UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        if (size := Path(path).stat().st_size) > most_bytes:
            raise InputError(f"{path} has {size:,} bytes, and the limit for such a file is {most_bytes:,}.")
        return decode_text(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def decode_text(data: bytes, name: str) -> str:
    """Bytes as text with `\\n` line ends. `name` is for errors."""
    # `detect_encoding` tells the UTFs apart by rule. Statistical detectors take short UTF-8 for UTF-16.
    detected = json.detect_encoding(data)
    for encoding in ("utf-8", "cp1252") if detected == "utf-8" else (detected,):
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return re.sub("\r\r?\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
    raise InputError(f"{name} is not text in an encoding that farfield reads. Save it as UTF-8.")
