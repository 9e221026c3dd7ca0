"""Listing the images of a folder, or of archives and WebDataset shards, which are read in place."""

import dataclasses
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import InputError, abbreviate, suggestion
from farfield.features.data.checks import look_like_batches
from farfield.features.data.fingerprints import as_digests, cached_by_file, cached_by_files
from farfield.features.data.label_files import (
    METADATA_NAMES,
    FileLabels,
    find_label_files,
    match_label_files,
    parse_label_files,
    split_sample_name,
)
from farfield.features.data.labels import FOLDER_SOURCES, NO_LABEL, Labels, folder_labels, objects, to_label
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.options import Dataset
from farfield.features.data.trees import FileTree, is_zip, report_unused, scan_archive

_CACHE_VERSION = 4
_NOT_IMAGES = ("others", "folders", "hidden", "broken")
_MAX_FIELDS = 8
_NOT_THE_PICTURE = re.compile(
    r"(^|[._])(seg|segmentation|mask|label|gt|depth|normal|target)s?[._]", re.IGNORECASE
)


def read_folder(tree: FileTree, options: Dataset) -> Listing:
    """List a folder's images, sorted by their relative paths."""
    folder, paths = tree.location, sorted(tree.images)
    from_files, report = None, ReadReport()
    if options.labelled and (names := find_label_files(tree, options)):
        parsed, _ = cached_by_files(
            [f"{folder}/{name}" for name in names],
            ["label files", _CACHE_VERSION, folder, options.label_column, options.labels_from],
            lambda: (parse_label_files(tree, names, options), np.empty(0)),
        )
        _, from_files, report = match_label_files(tree, paths, *parsed)
    labels, report = _label_tree(tree, paths, from_files, options, report.replace(format="folder"))
    return Listing.of_files(paths, labels, [f"{folder}/{path}" for path in paths], report)


def read_archives(files: Sequence[str], options: Dataset) -> Listing:
    """List the images of one or more archives, sorted by path as a folder's are."""
    asked = [options.label_column, options.path_column, options.labels_from, options.subfolder]
    parts, tree, label_files, has_sidecars = [], FileTree(files[0]), [], False
    for file in files:
        scan, digests = cached_by_file(
            file, ["archive", _CACHE_VERSION, *asked], partial(_scan_archive, file, options)
        )
        stem = PurePosixPath(file).stem
        # ImageNet comes as one tar for each class.
        folder = f"{stem}/" if re.fullmatch(r"n\d{8}", stem) and len(files) > 1 else ""
        for kind in _NOT_IMAGES:
            getattr(tree, kind).extend(folder + path for path in scan[kind])
        label_files += [folder + path for path in scan["metadata_files"]]
        has_sidecars |= scan["has_sidecars"]
        parts.append(
            Listing(
                "zip" if is_zip(file) else "ranges",
                objects(folder + path for path in scan["paths"]),
                objects(scan["labels"]),
                objects([file] * len(digests)),
                np.array(scan["places"], np.int64).reshape(-1, 2),
                digests,
                report=ReadReport.from_json(scan["report"]),
            )
        )
    listing = Listing.joined(parts)
    listing = listing.take(np.argsort(listing.paths, kind="stable"))
    if prefix := options.subfolder_prefix:
        inside = np.array([path.startswith(prefix) for path in listing.paths], bool)
        listing = listing.keep(inside, "outside `subfolder`")
    else:
        prefix = _wrapper(listing.paths, files[0])

    tree.images = [path.removeprefix(prefix) for path in listing.paths]
    tree.others = [path.removeprefix(prefix) for path in tree.others]
    tree.folders = [path.removeprefix(prefix) for path in tree.folders if path.startswith(prefix)]
    from_files, report = None, listing.report
    if any(listing.labels):
        used = [path.removeprefix(prefix) for path in label_files]
        from_files = FileLabels(list(listing.labels), report.labels_from or "", used)
    labels, report = _label_tree(tree, tree.images, from_files, options, report, files_win=has_sidecars)
    return listing.replace(paths=objects(tree.images), labels=objects(labels), report=report)


def _scan_archive(file: str, options: Dataset) -> tuple[dict[str, Any], Array]:
    """Read one archive and resolve its label files. Return what the cache keeps, and the digests (N, 16)."""
    tree = scan_archive(file)
    mask, of_fields = _choose_field(tree, options.path_column)
    candidates = list(itertools.compress(range(len(mask)), mask))
    parsed = parse_label_files(tree, find_label_files(tree, options), options)
    kept, labels, of_labels = match_label_files(tree, [tree.images[row] for row in candidates], *parsed)
    rows = [candidates[position] for position in kept]
    # Sidecars are only counted, since a shard's list of them would double its entry in the cache.
    sidecars = labels.files if labels and labels.are_sidecars else []
    report = ReadReport.joined([of_fields, of_labels]).replace(
        format="WebDataset" if sidecars else "zip" if is_zip(file) else "tar",
        labels_from=labels.source if labels else None,
        label_files=len(sidecars),
    )
    tree.others = list(itertools.filterfalse(set(sidecars).__contains__, tree.others))
    scan = {
        "paths": [tree.images[row] for row in rows],
        "places": [tree.places[row] for row in rows],
        "labels": labels.labels if labels else [""] * len(rows),
        "metadata_files": labels.files if labels and not sidecars else [],
        "has_sidecars": bool(sidecars),
        "report": dataclasses.asdict(report),
    }
    scan |= {kind: getattr(tree, kind) for kind in _NOT_IMAGES}
    return scan, as_digests([tree.digests[row] for row in rows])


def _wrapper(paths: Array, file: str) -> str:
    """Return the leading folders that merely wrap an archive's content, as a prefix.

    A lone folder of images is a class, unless the archive is named after it.
    """
    folders = {path.rpartition("/")[0] for path in paths}
    common = posixpath.commonpath(folders) if folders else ""
    if len(folders) == 1 and not PurePosixPath(file).name.startswith(f"{PurePosixPath(common).name}."):
        common = posixpath.dirname(common)
    return f"{common}/" if common else ""


def _choose_field(tree: FileTree, asked: str | None) -> tuple[list[bool], ReadReport]:
    """Mask the images that are samples, if WebDataset samples have several, such as a photo and its mask."""
    file, images, others, report = tree.location, tree.images, set(tree.others), ReadReport()
    parts = [split_sample_name(image) for image in images]
    fields = sorted({field for _, field in parts})
    if asked:
        if asked not in fields:
            raise InputError(f"{file} has no images in the field {asked!r}. {suggestion(asked, fields)}")
        chosen = [asked]
    else:
        by_key = Counter(key for key, _ in set(parts))
        shared = sum(count > 1 for count in by_key.values())
        # In `cat.1.jpg` and `cat.2.jpg`, what follows the dot numbers the images, and is no field.
        are_fields = len(fields) <= _MAX_FIELDS and not any(field[0].isdigit() for field in fields)
        if not are_fields or 2 * shared <= len(by_key):
            return [True] * len(images), report
        chosen = [field for field in fields if not _NOT_THE_PICTURE.search(field)] or fields
        has_own_label = all(
            posixpath.splitext(image)[0] + ".cls" in others and "." in field
            for image, (_, field) in zip(images, parts, strict=True)
        )
        if has_own_label:
            return [True] * len(images), report
        if max(Counter(key for key, field in set(parts) if field in chosen).values()) > 1:
            report = report.with_warning(
                f"Each sample has several images ({abbreviate(chosen)}), and each image counts as a sample. "
                f"Choose one, as in `path_column: {chosen[0]}`."
            )
    kept = [field in chosen for _, field in parts]
    dropped = [image for image, keep in zip(images, kept, strict=True) if not keep]
    reason = "in another field of its sample, which `path_column:` can choose"
    return kept, report.with_left_out("file", dropped, reason, warn=not asked)


def _label_tree(
    tree: FileTree,
    paths: Sequence[str],
    from_files: FileLabels | None,
    options: Dataset,
    report: ReadReport,
    *,
    files_win: bool = False,
) -> tuple[Sequence[str], ReadReport]:
    """Take the raw labels from the top folders or from the label files, and report the unused files."""
    if (
        from_files is None
        and options.labelled
        and (options.labels_from == "label_files" or options.label_column)
    ):
        raise InputError(
            f"`{'label_column' if options.label_column else 'labels_from'}:` has no meaning for "
            f"{options.path}, which has no labels in a {' or '.join(METADATA_NAMES)}, "
            "or in a .json or .cls file beside each image. Remove it, or give a manifest as the path."
        )
    labels: Sequence[str] = folder_labels(paths)
    folders = sorted(set(labels) - {NO_LABEL})
    source = FOLDER_SOURCES["top_folder"] if folders else None
    used = from_files.files if from_files else ()
    if from_files:
        if files_win or options.labels_from or options.label_column or not folders:
            labels, source = from_files.labels, from_files.source
        elif _same_grouping(labels, from_files.labels):
            source = f"{source}, as in {from_files.source}"
        elif len(folders) == 1 or look_like_batches(folders):
            labels, source = from_files.labels, from_files.source
        else:
            used = ()
            report = report.with_label_warning(
                f"The folders of {options.path} ({abbreviate(folders, 4)}) divide its images otherwise "
                f"than the labels in {from_files.source} "
                f"({abbreviate(Labels.parse(from_files.labels).names, 4)}). "
                "Choose with `labels_from: label_files` or `labels_from: top_folder`.",
                fatal=True,
            )
    elif report.label_warnings and (len(folders) < 2 or look_like_batches(folders)):
        # The folders are no classes, so metadata that cannot be read is the only source of labels.
        otherwise = "labels_from: top_folder" if folders else "labelled: false"
        remedy = f"Give that file as the path, where options can choose its columns, or set `{otherwise}`."
        report = report.with_label_warning(f"{report.label_warnings[0].text} {remedy}", fatal=True)
    report = report.replace(labels_from=source, label_files=report.label_files + len(used))
    settled = bool(from_files or options.labels_from or report.label_warnings)
    return labels, report_unused(
        tree, set(used), report, labelled=options.labelled, labels_are_settled=settled
    )


def _same_grouping(by_folder: Sequence[str], by_file: Sequence[str]) -> bool:
    """Tell whether folders and label files group the images alike, where the files give a label."""
    raw_pairs = set(zip(by_folder, by_file, strict=True))
    pairs = {(folder, label) for folder, raw in raw_pairs if (label := to_label(raw))}
    return len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
