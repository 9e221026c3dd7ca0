"""`read_dataset`, through which every command reads an image set."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate
from farfield.features.data import published
from farfield.features.data.checks import check_bit_depth, check_layout, check_missing_labels, check_spellings
from farfield.features.data.class_names import with_class_names
from farfield.features.data.files import (
    TAR_SUFFIXES,
    local_files,
    remote_files,
    report_parts,
    shards_among,
    unsupported_format_hint,
)
from farfield.features.data.fingerprints import file_digests
from farfield.features.data.folders import read_archives, read_folder
from farfield.features.data.label_files import METADATA_NAMES
from farfield.features.data.labels import (
    FOLDER_SOURCES,
    Labels,
    folder_labels,
    imagenet_synsets,
    name_integers,
    objects,
)
from farfield.features.data.listing import Listing
from farfield.features.data.lists import LIST_SUFFIXES, TINY_IMAGENET_LIST, read_lists
from farfield.features.data.names import is_clutter, is_image
from farfield.features.data.options import Dataset, refuse_options
from farfield.features.data.pixel_arrays import (
    CIFAR_NAME_FILES,
    IDX_SUFFIXES,
    LABELS_ARRAY,
    read_pixel_arrays,
)
from farfield.features.data.selection import exclude, select
from farfield.features.data.text_tables import CUB_FILES
from farfield.features.data.trees import FileTree, report_unused, scan_folder

LABEL_FILE_NAMES = (
    *METADATA_NAMES,
    LABELS_ARRAY,
    TINY_IMAGENET_LIST,
    *CUB_FILES.values(),
    *CIFAR_NAME_FILES.values(),
)
"""The files that are read for their labels if they lie in or beside a data set, without being named."""

_MAX_STRAY_PICTURES = 20
_SEVERITIES = 5


class _Format(NamedTuple):
    """A kind of file, the function that lists its raw entries, and the `_FORMAT_OPTIONS` that it uses."""

    suffixes: tuple[str, ...]
    read: Callable[[Sequence[str], Dataset], Listing]
    options: set[str]


def _read_parquet(files: Sequence[str], options: Dataset) -> Listing:
    from farfield.features.data.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(files, options)


_FORMAT_OPTIONS = {"root", "where", "subfolder", "path_column", "label_column", "labels", "array"}
_COLUMNS = {"path_column", "label_column"}
_FORMATS = (
    _Format(LIST_SUFFIXES, read_lists, {"root", "where", *_COLUMNS}),
    _Format(TAR_SUFFIXES, read_archives, {"subfolder", *_COLUMNS}),
    _Format((".zip",), read_archives, {"subfolder", *_COLUMNS}),
    _Format((".parquet",), _read_parquet, {"root", "where", *_COLUMNS}),
    _Format((".npy",), read_pixel_arrays, {"labels"}),
    _Format((".npz",), read_pixel_arrays, {"labels", "array", "label_column"}),
    _Format((".bin",), read_pixel_arrays, set()),
    _Format(IDX_SUFFIXES, read_pixel_arrays, {"labels"}),
)


class EmptyDatasetError(InputError):
    """A data set has no images."""


def has_dataset_suffix(name: str) -> bool:
    return any(name.lower().endswith(kind.suffixes) for kind in _FORMATS)


def read_dataset(
    options: Dataset,
    *,
    download: bool = False,
    needs_labels: bool = True,
    digests: bool = True,
    allow_missing_labels: bool = False,
    allow_empty: bool = False,
) -> Listing:
    """List the selected images of a data set with their classes and digests, and report the rest.

    Args:
        options: The set's path and options. One that has no effect raises `InputError`.
        download: Download a torchvision set that is not in the cache.
        needs_labels: Refuse ambiguous labels, and warn about odd ones. `classes` implies it.
        digests: Hash whole files, and check their bit depth. If false, they are not opened.
        allow_missing_labels: Take an empty label for -1, instead of refusing it.
        allow_empty: Return an empty listing for a folder without images, instead of raising
            `EmptyDatasetError`.
    """
    assert options.path
    options.refuse_conflicts()
    listing = _read_entries(options.path, options, download=download, allow_empty=allow_empty)
    if not len(listing) and not (allow_empty and listing.storage == "files"):
        left_out = "".join(f"\n  Left out {item}." for item in listing.report.left_out)
        images = "images that match" if options.where else "images"
        raise EmptyDatasetError(f"{options.path} is empty: it has no {images}.{left_out}")
    listing = _with_classes(exclude(_with_distinct_paths(listing), options), options, allow_missing_labels)
    labels_are_used = options.labelled and (needs_labels or bool(options.classes))
    listing.report.check_labels(labels_are_used=labels_are_used)
    listing = select(listing, options)
    report = check_layout(listing, options).check_labels(labels_are_used=labels_are_used)
    listing = listing.replace(report=report, decoding=options.decoding())
    if not digests:
        return listing
    if listing.storage == "files":
        selection = [options.classes, options.limit_per_class, options.seed, options.where, options.root]
        scope = f"{digest_json([*selection, *options.exclude])}/{options.path}"
        listing = listing.replace(digests=file_digests(list(listing.files), scope))
    check_bit_depth(listing)
    return listing


def _with_classes(listing: Listing, options: Dataset, allow_missing: bool) -> Listing:
    """Turn raw labels into classes, by `labelled`, `labels_from`, `class_names` and `label_space`."""
    path, raw, report = options.path or "", listing.labels, listing.report
    if not options.labelled:
        unlabelled = Labels((), np.full(len(listing), -1, np.int32))
        return listing.with_classes(unlabelled).replace(report=report.replace(labels_from=None))
    if options.labels_from and options.labels_from in FOLDER_SOURCES:
        raw = objects(folder_labels(listing.own_paths, options.labels_from))
        report = report.replace(labels_from=FOLDER_SOURCES[options.labels_from], label_warnings=())
    elif not (allow_missing or options.classes):
        report = check_missing_labels(listing, report)
    classes = Labels.parse(raw)
    if not options.labels_from:
        report = check_spellings(raw, path, report, listing.label_lines, options.classes)
    elif not classes.names:
        refuse_options(options, ["labels_from"], f"for {path}, which has no labels there")
    if options.class_names:
        if not classes.names:  # say why there are no labels, before `class_names` is refused for that
            report.check_labels(labels_are_used=True)
        classes, report = with_class_names(classes, options.class_names, path, report)
    elif options.label_space:
        classes = name_integers(classes, imagenet_synsets(), path)
    return listing.with_classes(classes).replace(report=report)


def _with_distinct_paths(listing: Listing) -> Listing:
    """Lengthen the paths if two images share one: by their container's name, and then by `#2`, `#3`, ..."""
    paths = listing.paths
    if (distinct := len(set(paths))) == len(paths):
        return listing
    if len(set(zip(listing.files, paths, strict=True))) > distinct:
        shared = os.path.commonprefix(list(set(listing.files)))  # noqa: RUF071 (it also takes S3 addresses)
        start = shared.rfind("/") + 1
        if listing.storage == "files":
            paths = objects(file[start:] for file in listing.files)
        else:
            paths = objects(f"{file[start:]}/{path}" for file, path in zip(listing.files, paths, strict=True))
    if listing.storage != "files":  # a file that is listed twice is still one image
        paths, seen = paths.copy(), Counter[str]()
        for row, path in enumerate(paths):
            seen[path] += 1
            if seen[path] > 1:
                paths[row] = f"{path}#{seen[path]}"
    return listing.replace(paths=paths, inner_paths=listing.paths)


def _read_entries(path: str, options: Dataset, *, download: bool, allow_empty: bool) -> Listing:
    """Recognise a set's format from its path, and list its images with their raw labels."""
    if path.startswith(published.PREFIX):
        listing = _read_files(path, [published.local_copy(path, download=download)], options)
        return listing.replace(report=listing.report.replace(format="torchvision", labels_from="torchvision"))
    if path.startswith("s3://"):
        return _read_files(path, remote_files(path), options)
    files = local_files(path)
    if files != [path] and all(map(is_image, files)):
        return _read_matched_images(path, files, options)
    if files != [path] or not Path(path).is_dir():
        return _read_files(path, files, options)
    if Path(path, TINY_IMAGENET_LIST).is_file():
        return _read_files(path, [f"{path}/{TINY_IMAGENET_LIST}"], options)
    tree = scan_folder(path)
    if len(tree.images) <= _MAX_STRAY_PICTURES and (shards := _read_shards(tree, options)) is not None:
        return shards
    if not tree.images and not allow_empty:
        if raw := sorted(name for name in tree.others if name.endswith((".bin", ".npy", *IDX_SUFFIXES))):
            raise InputError(
                f"{path} holds {abbreviate(raw, 4)}. Name the file that you mean, or several with `*`."
            )
        if advice := unsupported_format_hint(sorted(tree.others)):
            raise EmptyDatasetError(f"{path} has no image files. {advice}")
    refuse_options(options, sorted(_FORMAT_OPTIONS - {"label_column"}), f"for a data set such as {path}")
    return read_folder(tree, options)


def _read_matched_images(pattern: str, files: Sequence[str], options: Dataset) -> Listing:
    """List the images that a pattern matches, as part of the folder in which the pattern starts."""
    refuse_options(options, sorted(_FORMAT_OPTIONS), f"for a data set such as {pattern}")
    folder = re.split(r"[*{]", pattern)[0].rpartition("/")[0]
    return read_folder(FileTree(folder, [file.removeprefix(f"{folder}/") for file in files]), options)


def _read_shards(tree: FileTree, options: Dataset) -> Listing | None:
    """Read the shards or Parquet files in a folder, if they hold more images than lie loose in it."""
    folder = tree.location
    shards = shards_among(folder, [f"{folder}/{name}" for name in tree.others])
    if not shards:
        return None
    try:
        listing = _read_files(folder, shards, options)
    except InputError:
        if len(tree.images) < 2:
            raise
        return None  # they become a warning of the folder
    if tree.images and len(listing) <= len(tree.images):
        return None
    others = set(tree.others) - {shard.removeprefix(f"{folder}/") for shard in shards}
    metadata = sorted(name for name in others if name.lower().endswith(".parquet"))
    loose = sorted(tree.images) if listing.storage != "files" else []
    report = listing.report.with_left_out("file", loose, "a picture beside the shards", warn=True)
    report = report.with_left_out("file", metadata, "Parquet beside tar shards, taken for their metadata")
    rest = dataclasses.replace(tree, images=[], folders=[], others=sorted(others.difference(metadata)))
    settled = report.labels_from is not None
    return listing.replace(report=report_unused(rest, (), report, labelled=False, labels_are_settled=settled))


def _read_files(path: str, files: Sequence[str], options: Dataset) -> Listing:
    for kind in _FORMATS:
        if all(file.lower().endswith(kind.suffixes) for file in files):
            refuse_options(options, sorted(_FORMAT_OPTIONS - kind.options), f"for a data set such as {path}")
            if kind.read is read_pixel_arrays and options.labels_from in FOLDER_SOURCES:
                refuse_options(options, ["labels_from"], f"for {path}, which has no folders")
            listing = kind.read(files, options)
            return listing.replace(report=report_parts(files, listing.report))
    kinds = sorted({Path(file).suffix or "folders" for file in files})
    if any(map(is_image, files)):
        advice = "Give the folder of the images, a pattern such as `*.jpg`, or a text file that lists them."
    elif len(kinds) > 1:
        advice = f"It matches files of several kinds: {abbreviate(kinds)}. Choose one, as in `*{kinds[-1]}`."
    else:
        known = abbreviate([suffix for kind in _FORMATS for suffix in kind.suffixes], 30)
        advice = (
            unsupported_format_hint(files) or f"Give one folder, or files that all end in one of {known}."
        )
    raise InputError(f"Cannot tell what kind of data set {path} is. {advice}")


def read_corrupted(options: Dataset, severities: Sequence[int]) -> Iterator[tuple[str, int, Listing]]:
    """Yield the kind, severity and images of each set in a corruption benchmark. Other paths yield nothing.

    ImageNet-C and -C-bar have `KIND/SEVERITY/CLASS/`, perhaps under a folder for each family of kinds.
    CIFAR-C has `labels.npy`, and a `KIND.npy` that holds the five severities one after another.
    """
    folder = Path(options.path or "")
    read = _read_cifar_c if (folder / LABELS_ARRAY).is_file() else _read_imagenet_c
    return read(folder, options, severities)


def _read_cifar_c(
    folder: Path, options: Dataset, severities: Sequence[int]
) -> Iterator[tuple[str, int, Listing]]:
    options.refuse_conflicts()
    unselected = options.model_copy(update={"classes": None, "limit_per_class": None, "seed": 0})
    for file in sorted(folder.glob("*.npy")):
        if file.name == LABELS_ARRAY or is_clutter(file.name):
            continue
        whole = read_dataset(unselected.model_copy(update={"path": str(file)}))
        size, rest = divmod(len(whole), _SEVERITIES)
        if rest:
            raise InputError(
                f"{file} has {len(whole):,} images, which is not {_SEVERITIES} severities of equal size."
            )
        for severity in severities:
            rows = slice((severity - 1) * size, severity * size)
            yield file.stem, severity, select(whole.take(rows), options)


def _read_imagenet_c(
    folder: Path, options: Dataset, severities: Sequence[int]
) -> Iterator[tuple[str, int, Listing]]:
    """Read each `KIND/SEVERITY` folder. The first set of a kind reports the folders that are left out."""
    kinds = _kind_folders(folder, depth=2)
    unread = [
        item.name for item in _subfolders(folder) if not any(kind.is_relative_to(item) for kind in kinds)
    ]
    for kind in kinds:
        levels = _severity_folders(kind)
        present = [severity for severity in severities if severity in levels]
        for severity in present:
            listing = read_dataset(options.model_copy(update={"path": str(levels[severity])}))
            report = listing.report
            if levels[severity].name != str(severity):
                report = report.replace(format=f"folder {levels[severity].name}, severity {severity} by rank")
            if severity == present[0]:
                others = [
                    f"{kind.name}/{item.name}" for level, item in levels.items() if level not in present
                ]
                report = report.with_left_out("folder", others, "not in `severities`")
                if absent := [level for level in severities if level not in levels]:
                    report = report.with_warning(f"{kind.name} has no severity {abbreviate(absent)}.")
            if kinds != [folder]:
                report = report.with_left_out(
                    "folder", unread, "not laid out as KIND/SEVERITY/CLASS", warn=True
                )
                unread = []
            yield kind.name, severity, listing.replace(report=report)


def _subfolders(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
    return [folder / name for name in names if not is_clutter(name) and os.path.isdir(folder / name)]  # noqa: PTH112


def _severity_folders(kind: Path) -> dict[int, Path]:
    """Return a kind's folders by severity. ImageNet-C-bar's, named like `0.80`, are ranked."""
    folders = _subfolders(kind)
    if not all(re.fullmatch(r"[1-5]|[0-9]+\.[0-9]+", item.name) and _subfolders(item) for item in folders):
        return {}
    if all(item.name.isdigit() for item in folders):
        return {int(item.name): item for item in folders}
    return dict(enumerate(sorted(folders, key=lambda item: float(item.name)), 1))


def _kind_folders(folder: Path, depth: int) -> list[Path]:
    """Find the folders that hold severities, down to `depth` levels."""
    if _severity_folders(folder):
        return [folder]
    return [kind for item in _subfolders(folder) for kind in _kind_folders(item, depth - 1)] if depth else []
