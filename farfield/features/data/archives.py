"""Zip and tar archives of folders, and WebDataset shards, read in place."""

import dataclasses
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.files import decode_text
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError
from farfield.features.data.accounting import Account
from farfield.features.data.fingerprints import as_digests, remembered
from farfield.features.data.label_files import (
    MOST_SIDECAR_BYTES,
    SIDECAR_SUFFIXES,
    choose_labels,
    is_metadata,
    metadata_labels,
    parse_metadata,
    sidecar_label,
)
from farfield.features.data.layouts import FOLDER_SOURCES
from farfield.features.data.listing import Listing, is_clutter, is_image, objects
from farfield.features.data.members import Member, members
from farfield.features.data.options import Dataset
from farfield.features.data.plain_lists import MOST_LIST_BYTES
from farfield.features.data.samples import choose_field, match_sidecars
from farfield.features.data.streams import require_image_size
from farfield.features.data.trees import Tree, account_for_tree

_SCAN_VERSION = 2
_NOT_IMAGES = ("others", "folders", "hidden", "broken")


def read_archives(files: Sequence[str], options: Dataset) -> Listing:
    """The images in one or more archives, sorted by path as a folder's are.

    Labels come from WebDataset's `.cls` or `.json` files if there are any, and otherwise as in a folder.
    """
    question = ["archive", _SCAN_VERSION, options.label_column, options.path_column, options.labels_from]
    parts, tree = [], Tree()
    metadata: dict[str, dict[str, str | None] | str] = {}
    for file in files:
        scan, digests = remembered(file, question, partial(_scan, file, options))
        stem = PurePosixPath(file).stem
        # ImageNet comes as one tar for each class.
        folder = f"{stem}/" if re.fullmatch(r"n\d{8}", stem) and len(files) > 1 else ""
        for kind in _NOT_IMAGES:
            getattr(tree, kind).extend(folder + path for path in scan[kind])
        metadata |= scan["metadata"]
        parts.append(
            Listing(
                "zip" if file.lower().endswith(".zip") else "ranges",
                objects(folder + path for path in scan["paths"]),
                objects(scan["labels"]),
                objects([file] * len(digests)),
                np.array(scan["places"], np.int64).reshape(-1, 2),
                digests,
                account=Account.from_json(scan["account"]),
            )
        )
    listing = Listing.joined(parts)
    listing = listing.take(np.argsort(listing.paths, kind="stable"))
    if options.subfolder:
        prefix = options.subfolder.replace("\\", "/").strip("/") + "/"
        listing = listing.keeping(
            np.array([path.startswith(prefix) for path in listing.paths], bool), "outside `subfolder`"
        )
    else:
        prefix = _wrapper(listing.paths, files[0])

    account, whole_paths = listing.account, listing.paths
    paths = [path.removeprefix(prefix) for path in whole_paths]
    has_sidecars = options.labels_from not in FOLDER_SOURCES and any(listing.labels)
    labels: Sequence[str | None] = [None if label == "-1" else label for label in listing.labels]
    used: Sequence[str] = ()
    if not has_sidecars:
        from_files, account = metadata_labels(whole_paths, metadata, account)
        sidecars = account.label_files
        labels, used, account = choose_labels(paths, from_files, options, account.replace(label_files=0))
        account = account.replace(label_files=account.label_files + sidecars)
    tree.images = paths
    tree.others = [path.removeprefix(prefix) for path in tree.others if path not in used]
    tree.folders = [path.removeprefix(prefix) for path in tree.folders if path.startswith(prefix)]
    settled = bool(has_sidecars or used or options.labels_from or account.doubts)
    account = account_for_tree(tree, (), account, labels_are_settled=settled)
    return listing.replace(paths=objects(paths), labels=objects(labels), account=account)


def _wrapper(paths: Array, file: str) -> str:
    """The folders that merely wrap an archive's content.

    A lone folder of images is a class, unless the archive is named after it.
    """
    folders = {path.rpartition("/")[0] for path in paths}
    common = posixpath.commonpath(folders) if folders else ""
    if len(folders) == 1 and not PurePosixPath(file).name.startswith(f"{PurePosixPath(common).name}."):
        common = posixpath.dirname(common)
    return f"{common}/" if common else ""


def _scan(file: str, options: Dataset) -> tuple[dict[str, Any], Array]:
    """Read an archive once: its images' places, digests and labels, and the names of all else."""
    tree, places, digests, metadata = Tree(), [], [], {}
    sidecars: dict[str, list[str | None]] = defaultdict(list)
    for member in members(file):
        name = posixpath.normpath(member.name.replace("\\", "/")).lstrip("/")
        if any(is_clutter(part) and part != ".." for part in name.split("/")):
            tree.hidden += [name] if member.kind == "file" else []
        elif member.kind != "file":
            (tree.folders if member.kind == "folder" else tree.broken).append(name)
        elif is_image(name):
            require_image_size(member.size, name, file)
            tree.images.append(name)
            places.append((member.place, member.size))
            digests.append(digest_bytes(member.read()))
        else:
            tree.others.append(name)
            if options.labels_from in FOLDER_SOURCES:
                continue
            if name.endswith(SIDECAR_SUFFIXES) and member.size < MOST_SIDECAR_BYTES:
                sidecars[name].append(sidecar_label(f"{file}/{name}", member.read(), options.label_column))
            elif is_metadata(name) and member.size < MOST_LIST_BYTES:
                metadata[name] = _metadata(name, member, options)

    account = Account("zip" if file.lower().endswith(".zip") else "tar")
    kept, account = choose_field(file, tree.images, sidecars, options.path_column, account)
    rows = [row for row, keep in enumerate(kept) if keep]
    images = [tree.images[row] for row in rows]
    label_files = match_sidecars(images, sidecars, (".json",) if options.label_column else SIDECAR_SUFFIXES)
    labels, account = _labels_by_occurrence(file, images, label_files, sidecars, account)
    if used := set(filter(None, label_files)):
        suffixes = " or ".join(sorted({posixpath.splitext(name)[1] for name in used}))
        account = account.replace(
            format="WebDataset",
            labels_from=f"the {suffixes} file beside each image",
            label_files=sum(len(sidecars[name]) for name in used),
        )
    scan = {
        "paths": [images[index] for index in labels],
        "labels": list(labels.values()),
        "places": [places[rows[index]] for index in labels],
        "metadata": metadata,
        "account": dataclasses.asdict(account),
        "others": [name for name in tree.others if name not in used],
        "folders": tree.folders,
        "hidden": tree.hidden,
        "broken": tree.broken,
    }
    return scan, as_digests([digests[rows[index]] for index in labels])


def _metadata(name: str, member: Member, options: Dataset) -> dict[str, str | None] | str:
    data = member.read()
    try:
        text = decode_text(data, name)
    except InputError as error:
        return str(error)
    return parse_metadata(name, text, options)


def _labels_by_occurrence(
    file: str,
    images: Sequence[str],
    label_files: Sequence[str | None],
    sidecars: dict[str, list[str | None]],
    account: Account,
) -> tuple[dict[int, str | None], Account]:
    """The label of each image that is kept, by its position.

    A name may recur. If its label file recurs as often, each is a sample. Otherwise the last replaces the
    others, as it does when the archive is unpacked.
    """
    totals, seen = Counter(images), Counter[str]()
    labels: dict[int, str | None] = {}
    replaced, repeated = [], []
    for index, (image, label_file) in enumerate(zip(images, label_files, strict=True)):
        given = sidecars[label_file] if label_file else [None]
        seen[image] += 1
        if len(given) == totals[image]:
            labels[index] = given[seen[image] - 1]
            repeated += [image] if seen[image] > 1 else []
        elif seen[image] == totals[image]:
            labels[index] = given[-1]
            if len(set(given)) > 1:
                account = account.doubting(
                    f"{file} holds {label_file} several times, with different labels. Give each "
                    "sample its own key.",
                    fatal=True,
                )
        else:
            replaced.append(image)
    if repeated:
        account = account.assuming(
            "Some samples have the same key as another. Each is read, with its own label."
        )
    return labels, account.leaving_out(
        "file", replaced, "replaced by a later one of the same name", warn=True
    )
