"""Data sets that come in several files: patterns, numbered ranges, and folders of shards."""

import fnmatch
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from farfield.errors import InputError, abbreviate, suggestion
from farfield.features.data.accounting import Account
from farfield.features.data.columns import split_in
from farfield.features.data.listing import is_clutter, natural_order

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_MOST_SHARDS = 1_000_000
_NUMBERED_PART = re.compile(r"(?P<split>.+)-\d+-of-(?P<total>\d+)\b")


def shards_among(folder: str, files: Sequence[str]) -> list[str]:
    """The tar shards in a folder, or else its Parquet files. Beside shards, Parquet holds their metadata."""
    tars = [file for file in files if file.lower().endswith(TAR_SUFFIXES)]
    shards = sorted(tars or (file for file in files if file.lower().endswith(".parquet")), key=natural_order)
    require_one_split(folder, shards)
    return shards


def require_one_split(folder: str, files: Sequence[str]) -> None:
    if len(splits := _splits([file[len(folder) :].lstrip("/") for file in files])) > 1:
        raise InputError(
            f"{folder} holds several splits: {abbreviate(splits)}. Choose one by its folder, or by a pattern "
            f"such as `{splits[-1]}-*`."
        )


def account_for_parts(files: Sequence[str], account: Account) -> Account:
    """Note a pattern that joins several splits, and parts that their own names show to be missing."""
    common = os.path.commonpath(files) if len(files) > 1 and "://" not in files[0] else ""
    if len(splits := _splits([file[len(common) :].lstrip("/") for file in files])) > 1:
        account = account.assuming(f"The files of several splits are read together: {abbreviate(splits)}.")
    numbered = _NUMBERED_PART.match(PurePosixPath(files[0]).name)
    if numbered and len(files) < int(numbered["total"]):
        account = account.assuming(
            f"Only {len(files)} of the {int(numbered['total'])} parts of {numbered['split']} are read."
        )
    return account


def _splits(names: Sequence[str]) -> list[str]:
    """Hugging Face names each part `SPLIT-00000-of-00004`. Elsewhere only the usual words are known."""
    numbered = [_NUMBERED_PART.match(name) for name in names]
    splits = {
        match["split"] if match else split_in(name) for match, name in zip(numbered, names, strict=True)
    }
    return sorted(filter(None, splits))


def _expand_braces(pattern: str) -> list[str]:
    """WebDataset's `shard-{000..127}.tar`."""
    match = re.search(r"\{(\d+)\.\.(\d+)\}", pattern)
    if not match:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= _MOST_SHARDS:
        raise InputError(f"The range in {pattern} must hold from 1 to {_MOST_SHARDS:,} shards.")
    return [
        f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}" for number in numbers
    ]


def local_files(path: str) -> list[str]:
    """The file at a path, or those that match its `*` or its range of numbers."""
    if os.path.exists(path):  # noqa: PTH110 (false, and no error, for a name that is too long)
        return [path]
    if "*" in path:
        pattern = "*".join(map(glob.escape, path.split("*")))
        files = sorted(glob.glob(pattern), key=natural_order)  # noqa: PTH207 (an absolute pattern)
        if not files:
            raise InputError(f"No file matches {path}.")
        return files
    if os.path.islink(path):  # noqa: PTH114
        raise InputError(f"{path} is a link to {Path(path).readlink()}, which leads to no file or folder.")
    files = _expand_braces(path)
    if missing := [file for file in files if not os.path.exists(file)]:  # noqa: PTH110
        parent = Path(path).parent
        beside = (
            [item.name for item in parent.iterdir() if not is_clutter(item.name)] if parent.is_dir() else []
        )
        hint = suggestion(Path(path).name, beside) if len(files) == 1 else ""
        raise InputError(
            f"{abbreviate(missing)} does not exist. {hint if hint.startswith('Did') else ''}".strip()
        )
    return files


def remote_files(address: str) -> list[str]:
    from farfield.features.data.remote import list_objects

    if address.lower().endswith((*TAR_SUFFIXES, ".zip", ".parquet")) or "*" in address:
        present = list_objects(re.split(r"[*{]", address)[0].rpartition("/")[0])
        files = (
            sorted(fnmatch.filter(present, address), key=natural_order)
            if "*" in address
            else _expand_braces(address)
        )
        if missing := sorted(set(files) - set(present)):
            raise InputError(f"{abbreviate(missing)} does not exist.")
    else:
        files = shards_among(address, list_objects(address))
    if not files:
        raise InputError(f"{address} has no shards or Parquet files, which are what farfield reads from S3.")
    return files
