"""Local files: text as editors and spreadsheets save it, and the user's cache folder."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from farfield.errors import InputError


def read_text(path: str | Path, *, max_bytes: int) -> str:
    """Read a file in UTF-8, UTF-16, UTF-32 or Windows-1252, and convert its line ends to `\\n`."""
    try:
        if (size := Path(path).stat().st_size) > max_bytes:
            raise InputError(f"{path} has {size:,} bytes, and the limit for such a file is {max_bytes:,}.")
        return decode_text(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def decode_text(data: bytes, name: str) -> str:
    """Decode bytes as `read_text` does. `name` is the file's name in errors."""
    # `detect_encoding` tells the UTFs apart by rule. Statistical detectors take short UTF-8 for UTF-16.
    detected = json.detect_encoding(data)
    for encoding in ("utf-8", "cp1252") if detected == "utf-8" else (detected,):
        with contextlib.suppress(UnicodeDecodeError):
            text = re.sub("\r\r?\n?", "\n", data.decode(encoding))
            if "\0" in text:
                line = text.count("\n", 0, text.index("\0")) + 1
                raise InputError(
                    f"{name} is not text: line {line} has a NUL byte. Save it as UTF-8 without one."
                )
            return text.replace("\ufeff", "").removesuffix("\x1a")
    raise InputError(f"{name} is not text in an encoding that farfield reads. Save it as UTF-8.")


def cache_folder(name: str) -> Path:
    """Return the path of a folder in the user's cache. Everything there can be deleted."""
    if chosen := os.environ.get("FARFIELD_CACHE"):
        return Path(chosen, name)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "farfield", name)


@contextlib.contextmanager
def writing_to_cache(file: Path) -> Iterator[IO[bytes]]:
    """Open a file of the cache for writing. Other processes see it only once it is whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = file.with_name(f".{uuid.uuid4().hex}")
    try:
        with staged.open("wb") as stream:
            yield stream
        staged.replace(file)
    finally:
        staged.unlink(missing_ok=True)
