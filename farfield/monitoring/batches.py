"""The batches that `monitor` watches: each subfolder of a folder."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.fingerprints import file_digests
from farfield.features.data.listing import Listing
from farfield.features.data.names import is_clutter, is_image, natural_order, valid_text
from farfield.features.data.options import Dataset, Decoding
from farfield.features.data.reader import read_dataset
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
    """List and hash a batch's images. Also return why each file that is left out cannot be opened."""
    options = Dataset.model_construct(path=folder, labelled=False)  # validation would respell the path
    listing = read_dataset(options, needs_labels=False, digests=False, allow_empty=True)
    if listing.storage != "files":
        return listing, {}
    readable = np.array([os.access(file, os.R_OK) for file in listing.files], bool)
    reason = "Cannot open it: it is a broken link, or permission is denied."
    unopened = {valid_text(path): reason for path in listing.paths[~readable]}
    listing = listing.take(readable)
    return listing.replace(digests=file_digests(list(listing.files), folder)), unopened
