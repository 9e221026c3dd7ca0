"""Where a set of precomputed embeddings lies: in one file, or in parts that a pattern or a folder names."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from farfield._utils.hashing import digest_bytes
from farfield._utils.options import Location, Options
from farfield.errors import InputError, abbreviate
from farfield.features.data.accounting import Account
from farfield.features.data.columns import suggests_labels
from farfield.features.data.fingerprints import file_digest, file_digests
from farfield.features.data.listing import natural_order
from farfield.features.data.parts import account_for_parts, local_files, require_one_split
from farfield.features.data.precomputed.formats import SUFFIXES, is_zarr
from farfield.features.data.trees import scan_tree, walk


class EmbeddingFile(Options):
    """A file with `embedding` (N, d), and optionally `label` (N) and `logits` (N, K)."""

    path: Location
    """A file, a zarr folder, or parts that are named by their folder or by a pattern."""
    labels: Location | None = None
    """A file of labels, for embeddings in a bare array: an array, or text with one on each line."""
    array: str | None = None
    """The array or column that holds the embeddings, if several could."""
    label_column: str | None = None
    """The array or column that holds the labels, if it has no usual name."""
    labelled: bool = True
    """False ignores whatever labels the file has."""
    group: str | None = None
    """For an OOD set: a name such as `near` or `far` to report it under."""
    role: Literal["test", "tune"] = "test"
    """For an OOD set: `tune` makes it choose settings, and keeps it out of every average."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


def find_parts(path: str) -> tuple[list[str], Account]:
    """The files that hold a set's rows, in order, and an account of the others in their folder."""
    parts, account = local_files(path), Account()
    if parts == [path] and Path(path).is_dir() and not is_zarr(path):
        tree = scan_tree(path)
        arrays = [name for name in tree.others if name.lower().endswith(SUFFIXES)]
        names = (
            sorted((name for name in arrays if not suggests_labels(Path(name).name)), key=natural_order)
            or arrays
        )
        if not names:
            raise InputError(
                f"{path} is a folder, but it is no zarr array or group, and has no file that ends in "
                f"{abbreviate(SUFFIXES)}."
            )
        parts = [f"{path}/{name}" for name in names]
        require_one_split(path, parts)
        if len(series := sorted({re.sub(r"[0-9a-f-]{32,}|\d+", "*", name) for name in names})) > 1:
            raise InputError(
                f"{path} holds several series of files: {abbreviate(series)}. Give one of these "
                "patterns as the path."
            )
        account = (
            account.leaving_out(
                "file", sorted({*tree.others, *tree.images} - set(names)), "not a part of the embeddings"
            )
            .leaving_out("file", sorted(tree.hidden), "hidden")
            .leaving_out("link", sorted(tree.broken), "leading to no file or folder", warn=True)
        )
    return parts, account_for_parts(parts, account)


def files_of(path: str) -> list[str]:
    """The file itself, or those in a folder. zarr 2 keeps its metadata in hidden ones."""
    if not Path(path).is_dir():
        return [path]
    return sorted([*(f"{path}/{name}" for name in walk(path)), *map(str, Path(path).rglob(".z*"))])


def content_digest(path: str) -> str:
    """The digest of a file, or of the names and contents of a folder's files."""
    if not Path(path).is_dir():
        return file_digest(path)
    files = files_of(path)
    names = "\0".join(file.removeprefix(path) for file in files)
    return digest_bytes(names.encode(errors="surrogateescape") + file_digests(files, path).tobytes()).hex()
