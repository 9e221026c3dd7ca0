"""The files and folders of a tree, on disk or in an archive, and an account of those that are not images."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from farfield.errors import InputError, abbreviate
from farfield.features.data.accounting import Account
from farfield.features.data.columns import split_in, suggests_labels
from farfield.features.data.listing import is_clutter, is_image

UNDECODED_SUFFIXES = (
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".svs", ".svg", ".jxl", ".exr", ".hdr", ".psd", ".tga", ".ico"),
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".fits"),
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".xls", ".mat", ".cls")
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".yaml", ".yml", ".lst", ".list")
_HARMLESS_SUFFIXES = (
    ".md",
    ".rst",
    ".html",
    ".pdf",
    ".py",
    ".sh",
    ".ipynb",
    ".db",
    ".ini",
    ".xmp",
    ".aae",
    ".log",
)
_DOCUMENTS = ("readme", "license", "licence", "copying", "citation", "notice", "changelog")


@dataclass
class Tree:
    """Relative paths. `hidden` has the files and folders that systems and tools leave among images."""

    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)


def scan_tree(folder: str) -> Tree:
    """Everything under a folder. Links are followed, but not round a loop."""
    tree = Tree()
    _scan(folder, "", (os.path.realpath(folder),), tree)
    return tree


def walk(folder: str) -> Iterator[str]:
    """The relative path of every file that is not hidden."""
    tree = scan_tree(folder)
    return iter(tree.images + tree.others)


def _scan(folder: str, prefix: str, above: tuple[str, ...], tree: Tree) -> None:
    """Add a folder's content to the tree. `above` has the real paths from the top down to this folder."""
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        path = prefix + entry.name
        try:
            if is_clutter(entry.name):
                tree.hidden.append(path)
            elif entry.is_file():
                (tree.images if is_image(path) else tree.others).append(path)
            elif not entry.is_dir():
                # An image that has not been fetched stays a row, so that reading it fails by name.
                (tree.images if entry.is_symlink() and is_image(path) else tree.broken).append(path)
            elif (real := _real_path(entry, above[-1])) in above:
                tree.loops.append(path)
            else:
                tree.folders.append(path)
                _scan(entry.path, f"{path}/", (*above, real), tree)
        except OSError:  # a link to itself
            tree.broken.append(path)


def _real_path(entry: os.DirEntry[str], real_parent: str) -> str:
    """Only a link is resolved, since that costs a system call for each part of its path."""
    return os.path.realpath(entry.path) if entry.is_symlink() else f"{real_parent.rstrip('/')}/{entry.name}"


def account_for_tree(
    tree: Tree, used: Collection[str], account: Account, *, labels_are_settled: bool
) -> Account:
    """Report all but the images and the `used` label files. Files that may hold labels raise a doubt."""
    undecoded, possible_labels, harmless, unknown = [], [], [], []
    for path in sorted(tree.others):
        name = path.rpartition("/")[2].lower()
        if path in used:
            continue
        if name.endswith(UNDECODED_SUFFIXES):
            undecoded.append(path)
        elif name.startswith(_DOCUMENTS) or name.endswith(_HARMLESS_SUFFIXES):
            harmless.append(path)
        elif name.endswith(_TABLE_SUFFIXES):
            possible_labels.append(path)
        elif name.endswith(_TEXT_SUFFIXES):
            (possible_labels if suggests_labels(name) or split_in(name) else harmless).append(path)
        else:
            unknown.append(path)
    account = (
        account.leaving_out("file", undecoded, "in a format that farfield cannot decode", warn=True)
        .leaving_out("file", unknown, "without an image suffix", warn=True)
        .leaving_out("file", harmless + possible_labels, "not an image")
        .leaving_out("file", sorted(tree.hidden), "hidden")
        .leaving_out("link", sorted(tree.broken), "leading to no file or folder", warn=True)
        .leaving_out("link", sorted(tree.loops), "leading back to a folder above")
        .leaving_out("folder", _without_images(tree, used), "with no images, and so no class", warn=True)
    )
    if labels_are_settled:
        return account
    possible_labels += [path for path in unknown if suggests_labels(path.rpartition("/")[2])]
    if account.labels_from is None and len(harmless) >= len(tree.images) > 1:
        possible_labels += harmless  # one for each image, as YOLO and VOC have
    if possible_labels:
        source = (
            f"The labels come from {account.labels_from}"
            if account.labels_from
            else "The images have no labels"
        )
        confirm = "`labels_from: top_folder`" if account.labels_from else "`labelled: false`"
        account = account.doubting(
            f"{source}, and {abbreviate(possible_labels, 3)} may hold labels that are not read. To "
            "use a list "
            f"or manifest, give it as the path. Otherwise set {confirm}."
        )
    return account


def _without_images(tree: Tree, used: Collection[str]) -> Sequence[str]:
    """The top folders that would have been classes."""
    tops = {path.partition("/")[0] for path in tree.folders}
    if tops:
        tops -= {path.partition("/")[0] for paths in (tree.images, used) for path in paths}
    return sorted(tops)
