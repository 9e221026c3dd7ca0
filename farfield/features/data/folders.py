"""Class folders, nested folders and flat folders."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.files import read_text
from farfield._utils.hashing import digest_bytes
from farfield.features.data.accounting import Account
from farfield.features.data.fingerprints import file_stamps, remembered, remembered_for
from farfield.features.data.label_files import (
    MOST_SIDECAR_BYTES,
    SIDECAR_SUFFIXES,
    FileLabels,
    choose_labels,
    is_metadata,
    metadata_labels,
    parse_metadata,
    sidecar_label,
)
from farfield.features.data.layouts import FOLDER_SOURCES
from farfield.features.data.listing import Listing
from farfield.features.data.options import Dataset
from farfield.features.data.plain_lists import MOST_LIST_BYTES
from farfield.features.data.streams import explaining
from farfield.features.data.trees import Tree, account_for_tree

_SAMPLED_SIDECARS = 16
_NO_ARRAY = np.empty(0)


def read_folder(folder: str, tree: Tree, options: Dataset) -> Listing:
    """The images of a folder, sorted by their relative paths."""
    paths, account = sorted(tree.images), Account("folder")
    from_files = None
    if tree.others and options.labelled and options.labels_from not in FOLDER_SOURCES:
        parsed = {name: _metadata(folder, name, options) for name in sorted(filter(is_metadata, tree.others))}
        from_files, account = metadata_labels(paths, parsed, account)
        from_files = from_files or _sidecars(folder, paths, tree.others, options)
    labels, used, account = choose_labels(paths, from_files, options, account)
    settled = bool(used or options.labels_from or account.doubts)
    account = account_for_tree(tree, set(used), account, labels_are_settled=settled)
    return Listing.of_files(paths, labels, [f"{folder}/{path}" for path in paths], account)


def _metadata(folder: str, name: str, options: Dataset) -> dict[str, str | None] | str:
    def parse() -> tuple[dict[str, str | None] | str, Array]:
        return parse_metadata(
            name, read_text(f"{folder}/{name}", max_bytes=MOST_LIST_BYTES), options
        ), _NO_ARRAY

    question = ["metadata", name, options.label_column, options.labels_from]
    labels: dict[str, str | None] | str = remembered(f"{folder}/{name}", question, parse)[0]
    return labels


def _sidecars(
    folder: str, images: Sequence[str], others: Sequence[str], options: Dataset
) -> FileLabels | None:
    """The labels in the `.cls` or `.json` files beside the images, if a sample of those has any."""
    for suffix in (".json",) if options.label_column else SIDECAR_SUFFIXES:
        present = {name for name in others if name.endswith(suffix)}
        beside = {
            image: name
            for image in images
            if present
            for name in (posixpath.splitext(image)[0] + suffix, image + suffix)
            if name in present
        }
        names = sorted(set(beside.values()))
        sample = names[:: max(1, len(names) // _SAMPLED_SIDECARS)]
        if any(_read_sidecars(folder, sample, options)[0].values()):
            files = [f"{folder}/{name}" for name in names]
            version = digest_bytes(file_stamps(files).tobytes()).hex()
            labels, _ = remembered_for(
                ["sidecars", folder, options.label_column],
                version,
                partial(_read_sidecars, folder, names, options),
            )
            per_image = [labels.get(beside.get(image, "")) for image in images]
            return FileLabels(
                [None if label == "-1" else label for label in per_image],
                f"the {suffix} file beside each image",
                names,
            )
    return None


def _read_sidecars(
    folder: str, names: Sequence[str], options: Dataset
) -> tuple[Mapping[str, str | None], Array]:
    labels = {}
    for name in names:
        file = f"{folder}/{name}"
        with explaining(file), Path(file).open("rb") as stream:
            labels[name] = sidecar_label(file, stream.read(MOST_SIDECAR_BYTES), options.label_column)
    return labels, _NO_ARRAY
