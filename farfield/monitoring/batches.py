"""The batches that `monitor` watches: each subfolder of a folder."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.accounting import Account, valid_text
from farfield.features.data.fingerprints import file_digests
from farfield.features.data.formats import read_dataset
from farfield.features.data.listing import Listing, is_clutter, is_image, natural_order
from farfield.features.data.options import Dataset, Decoding
from farfield.features.data.parts import shards_among
from farfield.features.data.trees import Tree, account_for_tree, scan_tree
from farfield.steps.monitoring import ImageBatch


@dataclass(frozen=True)
class ScannedFolder:
    """A folder's batches by name. `faults` says why a subfolder cannot be read; the others go on."""

    batches: Mapping[str, ImageBatch]
    faults: Mapping[str, str]
    notes: list[str]


def scan_batches(folder: Path, decoding: Decoding, ignored: Collection[Path] = ()) -> ScannedFolder:
    """List and hash the images of each subfolder but the `ignored`, in the order of their names."""
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Give a folder with a subfolder for each batch.")
    entries = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    entries.sort(key=lambda entry: natural_order(entry.name))
    skipped = {path.resolve() for path in ignored}
    subfolders = [entry for entry in entries if entry.is_dir() and entry.resolve() not in skipped]
    loose = [valid_text(entry.name) for entry in entries if is_image(entry.name) and not entry.is_dir()]
    if loose and not subfolders:
        raise InputError(
            f"{folder} has images but no subfolders, and each batch is a subfolder. Move the images into "
            "one, or give the folder above."
        )
    batches, faults, notes = {}, {}, []
    if loose:
        notes.append(f"Left out {pluralise(len(loose), 'image')} outside any batch: {abbreviate(loose, 3)}.")
    for subfolder in subfolders:
        name = valid_text(subfolder.name)
        try:
            listing, unopened = _read_batch(str(subfolder))
        except InputError as error:
            faults[name] = valid_text(str(error))
            continue
        listing = listing.replace(decoding=decoding)
        batches[name] = ImageBatch(name, listing, unopened)
    return ScannedFolder(batches, faults, notes)


def _read_batch(folder: str) -> tuple[Listing, dict[str, str]]:
    """The images at any depth, or else those in the folder's shards, and the files that cannot be opened."""
    tree = scan_tree(folder)
    if not tree.images and shards_among(folder, [f"{folder}/{name}" for name in tree.others]):
        return read_dataset(Dataset(path=folder, labelled=False), needs_labels=False), {}
    paths, unopened = [], {}
    for path in sorted(tree.images):
        if os.access(f"{folder}/{path}", os.R_OK):
            paths.append(path)
        else:
            unopened[valid_text(path)] = "Cannot open it: it is a broken link, or permission is denied."
    files = [f"{folder}/{path}" for path in paths]
    listing = Listing.of_files(paths, [None] * len(paths), files, _account(tree))
    return listing.replace(digests=file_digests(files, folder)), unopened


def _account(tree: Tree) -> Account:
    """What else the folder holds. A batch has no classes, so an empty folder in it is no fault."""
    without_folders = dataclasses.replace(tree, folders=[])
    return account_for_tree(without_folders, (), Account("folder"), labels_are_settled=True)
