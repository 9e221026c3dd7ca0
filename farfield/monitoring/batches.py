"""The batches that `monitor` watches: the subfolders and archives of a folder, or of its dated folders."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.files import TAR_SUFFIXES
from farfield.features.data.fingerprints import file_digests, file_stamps
from farfield.features.data.labels import objects
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.names import is_clutter, is_image, natural_order, valid_text
from farfield.features.data.options import Dataset, Decoding
from farfield.features.data.reader import EmptyDatasetError, read_dataset
from farfield.features.data.trees import NO_IMAGE_SUFFIX, scan_folder
from farfield.monitoring.dates import names_a_day, names_a_year_or_month
from farfield.steps.monitoring import ImageBatch

_ARCHIVES = (".zip", *TAR_SUFFIXES)
_COARSEST_CLOCK = 2 * 10**9  # nanoseconds, as on FAT
_MAX_DEPTH = 4  # as in CAMERA/YEAR/MONTH/DAY


@dataclass(frozen=True)
class ScannedFolder:
    """A folder's batches by name. `faults` says why one cannot be read; the others go on."""

    batches: Mapping[str, ImageBatch]
    faults: Mapping[str, str]
    notes: list[str]
    decoding: Decoding
    settled: Mapping[str, Path] = field(default_factory=dict)
    """The batches that were not read, since none of their files has changed."""
    stamps: Mapping[str, str] = field(default_factory=dict)
    """For each batch, a digest that changes with any of its files. One that was just written has none."""

    def listings(self, name: str) -> Sequence[Listing]:
        """List the images of a batch, if it is in the folder and can be read."""
        if name in self.settled:
            with contextlib.suppress(InputError):
                return _read_batch(name, str(self.settled[name]), self.decoding).parts
        return self.batches[name].parts if name in self.batches else ()


def scan_batches(
    folder: Path, decoding: Decoding, ignored: Collection[Path] = (), known: Mapping[str, str] | None = None
) -> ScannedFolder:
    """List and hash the images of each batch, unless it is `ignored` or has its `known` stamp."""
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Give a folder with a subfolder for each batch.")
    entries = list(_walk(folder, "", set(map(_file_id, ignored)) - {None}))
    found = [(name, path) for name, path in entries if path.is_dir() or _is_archive(path.name)]
    loose = [name for name, path in entries if is_image(name) and not path.is_dir()]
    if loose and not found:
        raise InputError(
            f"{folder} has images but no subfolders, and each batch is a subfolder. Move the images into "
            "one, or give the folder above."
        )
    batches, faults, notes = dict[str, ImageBatch](), dict[str, str](), []
    settled, stamps = dict[str, Path](), dict[str, str]()
    if loose:
        notes.append(f"Left out {pluralise(len(loose), 'image')} outside any batch: {abbreviate(loose, 3)}.")
    for full_name, path in _without_links(found):
        # An archive is named as its folder would be, so a day that is packed later stays the same batch.
        name = full_name if path.is_dir() else _without_suffix(full_name)
        name = full_name if name in batches or name in faults or name in settled else name
        if stamp := _stamp(path):
            stamps[name] = stamp
        if stamp and known and known.get(name) == stamp:
            settled[name] = path
            continue
        try:
            batches[name] = _read_batch(name, str(path), decoding)
        except InputError as error:
            faults[name] = valid_text(str(error))
    return ScannedFolder(batches, faults, notes, decoding, settled, stamps)


def _stamp(path: Path) -> str | None:
    """Digest the names, sizes and times of a batch's files, if another write would surely change them."""
    try:
        tree = scan_folder(str(path)) if path.is_dir() else None
        files = [f"{path}/{name}" for name in sorted(tree.images + tree.others)] if tree else [str(path)]
        stamps = file_stamps(files)
    except InputError:
        return None
    is_recent = (stamps[:, 0] > time.time_ns() - _COARSEST_CLOCK).any()
    return None if is_recent else digest_bytes(stamps.tobytes()).hex()


def _file_id(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _walk(folder: Path, prefix: str, ignored: Collection[object]) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each entry, or of the entries within it if it holds several days."""
    for entry in sorted(folder.iterdir(), key=lambda entry: natural_order(entry.name)):
        if is_clutter(entry.name) or _file_id(entry) in ignored:
            continue
        name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
        if entry.is_dir() and _holds_days(entry, name):
            yield from _walk(entry, f"{name}/", ignored)
        elif not (entry.is_dir() and prefix and names_a_year_or_month(name) and not _entries(entry)):
            yield name, entry  # but not a month whose first day is still to come, or that was cleared


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # reading the batch reports the error
        return [entry for entry in entries if not is_clutter(entry.name)]
    return []


def _holds_days(folder: Path, name: str) -> bool:
    """Tell whether a folder is no day itself, but has days below it."""
    if names_a_day(name) or name.count("/") + 1 >= _MAX_DEPTH:
        return False
    entries = _entries(folder)
    if not names_a_year_or_month(name) and any(is_image(entry.name) for entry in entries):
        return False
    below = [(entry, f"{name}/{entry.name}") for entry in entries]
    return any(
        names_a_day(path) or _holds_days(Path(entry), path)
        for entry, path in below
        if Path(entry).is_dir() or _is_archive(path)
    )


def _without_links(found: list[tuple[str, Path]]) -> list[tuple[str, Path]]:
    """Drop those that lead to, into or above another batch, as `latest` does. Dated names win."""
    if len({_file_id(path) for _, path in found}) == len(found) and not any(
        path.is_symlink() for _, path in found
    ):
        return found
    by_target: dict[Path, tuple[str, Path]] = {}
    for name, path in sorted(
        found, key=lambda item: (not names_a_day(item[0]), item[1].absolute() != item[1].resolve())
    ):
        by_target.setdefault(path.resolve(), (name, path))
    above = {parent for target in by_target for parent in target.parents}
    kept = {
        (name, path)
        for target, (name, path) in by_target.items()
        if not path.is_symlink() or (target not in above and by_target.keys().isdisjoint(target.parents))
    }
    return [item for item in found if item in kept]


def _is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES)


def _without_suffix(name: str) -> str:
    return next(name[: -len(suffix)] for suffix in _ARCHIVES if name.lower().endswith(suffix))


def _read(path: str) -> Listing:
    options = Dataset.model_construct(path=path, labelled=False)  # validation would respell the path
    try:
        return read_dataset(options, needs_labels=False, digests=False, allow_empty=True)
    except EmptyDatasetError as error:  # an archive without images
        left_out = [line.strip() for line in valid_text(str(error)).splitlines()[1:]]
        return Listing.of_files([], [], [], ReadReport(warnings=tuple(left_out)))


def _read_batch(name: str, path: str, decoding: Decoding) -> ImageBatch:
    try:
        parts, unopened = _read_parts(path)
    except InputError as error:
        if Path(path).is_dir():
            raise
        # A damaged archive is a day whose images cannot be read, which is an alarm.
        parts, unopened = (
            [Listing.of_files([], [], [])],
            {valid_text(Path(path).name): valid_text(str(error))},
        )
    return ImageBatch(name, [part.replace(decoding=decoding) for part in parts], unopened)


def _read_parts(path: str) -> tuple[list[Listing], dict[str, str]]:
    """List and hash a batch's own images, and those of each archive in it. Say which cannot be opened."""
    listing, unopened = _read(path), {}
    if listing.storage == "files":
        readable = np.array([os.access(file, os.R_OK) for file in listing.files], bool)
        reason = "Cannot open it: it is a broken link, or permission is denied."
        unopened = {valid_text(name): reason for name in listing.paths[~readable]}
        listing = listing.take(readable)
        listing = listing.replace(digests=file_digests(list(listing.files), path))
    if not (Path(path).is_dir() and any(item.reason == NO_IMAGE_SUFFIX for item in listing.report.left_out)):
        return [listing], unopened
    read = set(listing.files)
    archives = sorted(
        name for name in scan_folder(path).others if _is_archive(name) and f"{path}/{name}" not in read
    )
    parts = [_without_note_of(archives, listing)]
    for name in archives:
        try:
            part = _read(f"{path}/{name}")
        except InputError as error:
            unopened[valid_text(name)] = valid_text(str(error))
        else:
            parts.append(part.replace(paths=objects(f"{name}/{inner}" for inner in part.paths)))
    return parts, unopened


def _without_note_of(archives: list[str], listing: Listing) -> Listing:
    """Take the archives, which are read apart, out of a listing's report of unused files."""
    left_out = [
        dataclasses.replace(
            item,
            count=item.count - len(archives),
            examples=tuple(name for name in item.examples if not _is_archive(name)),
        )
        if item.reason == NO_IMAGE_SUFFIX and archives
        else item
        for item in listing.report.left_out
    ]
    return listing.replace(
        report=listing.report.replace(left_out=tuple(item for item in left_out if item.count > 0))
    )
