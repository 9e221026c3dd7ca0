"""Class folders, nested folders and flat folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.datasets.listing import UNREAD_SUFFIXES, Listing, class_name, is_clutter, is_image

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The relative path of every file that is not clutter. Links are followed, but not round a loop."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def read_folder(folder: str, names: Sequence[str]) -> Listing:
    """The images among `names`, which are relative to `folder`, sorted by that path."""
    paths = sorted(filter(is_image, names))
    listing = Listing.of_files(paths, folder_labels(paths), [f"{folder}/{path}" for path in paths])
    return listing.noting(*layout_notes(Path(folder).name, names, listing))


def folder_labels(paths: Sequence[str]) -> list[str | None]:
    """An image's class is its top folder, however deep it lies. One in no folder has no label."""
    tops = [path[: path.find("/") + 1] for path in paths]
    names = {top: class_name(top[:-1]) or None for top in set(tops)}
    return [names[top] for top in tops]


def layout_notes(source: str, names: Sequence[str], listing: Listing) -> Iterator[str]:
    """Signs that a tree is not what its owner takes it for."""
    if len(names) > len(listing) and (unread := [n for n in names if n.lower().endswith(UNREAD_SUFFIXES)]):
        yield (
            f"{source} has {pluralise(len(unread), 'picture')} in formats that farfield cannot decode, "
            f"which are left out: {abbreviate(sorted(unread), 3)}."
        )
    classes = set(listing.labels) - {None}
    if classes and {name.lower() for name in classes} <= _SPLITS:
        yield f"The classes of {source} look like splits: {abbreviate(sorted(classes))}. Point at one."
    elif len(classes) == 1 and len({path.rpartition("/")[0] for path in listing.paths}) > 1:
        yield f"All of {source} is one class, {classes.pop()!r}. If the classes are inside it, point at it."
