"""Zip and tar archives of folders, and WebDataset shards, read in place."""

import json
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError
from farfield.features.datasets.folders import folder_labels, layout_notes
from farfield.features.datasets.listing import Listing, class_name, is_clutter, is_image, objects
from farfield.features.datasets.lists import LABEL_COLUMNS, choose_column
from farfield.features.datasets.options import Dataset
from farfield.features.datasets.streams import explaining, opened, require_image_size
from farfield.features.fingerprints import as_digests, remembered

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")

Member = tuple[str, int, int, Callable[[], bytes]]
"""A name, a place (a zip member's number or a tar member's offset), a size, and a way to read it."""


def read_archives(files: Sequence[str], options: Dataset) -> Listing:
    """The images in one or more archives, sorted by path as a folder's are.

    Labels come from WebDataset's `.cls` or `.json` files if there are any, and otherwise from the folders.
    """
    parts, names = [], []
    for file in files:
        found, digests = remembered(file, ["archive", options.label_column], partial(_scan, file, options))
        prefix = (
            f"{stem}/" if re.fullmatch(r"n\d{8}", stem := PurePosixPath(file).stem) and len(files) > 1 else ""
        )
        names += found["others"]
        parts.append(
            Listing(
                "zip" if file.lower().endswith(".zip") else "ranges",
                objects(prefix + path for path in found["paths"]),  # ImageNet comes as one tar for each class
                objects(found["labels"]),
                objects([file] * len(digests)),
                np.array(found["places"], np.int64).reshape(-1, 2),
                digests,
            )
        )
    listing = Listing.joined(parts)
    listing = listing.take(np.argsort(listing.paths, kind="stable"))
    if options.subfolder:
        prefix = options.subfolder.replace("\\", "/").strip("/") + "/"
        listing = listing.take(np.array([path.startswith(prefix) for path in listing.paths], bool))
    else:
        prefix = _wrapper(listing.paths, files[0])
    listing = listing.replace(paths=objects(path.removeprefix(prefix) for path in listing.paths))
    if all(label is None for label in listing.labels):
        listing = listing.replace(labels=objects(folder_labels(list(listing.paths))))
    else:
        listing = listing.replace(
            labels=objects(None if label == "-1" else label for label in listing.labels)
        )
    return listing.noting(*layout_notes(PurePosixPath(files[0]).name, [*listing.paths, *names], listing))


def _wrapper(paths: Array, file: str) -> str:
    """The folders that merely wrap an archive's content. A lone folder of images is a class, unless the
    archive is named after it."""
    folders = {path.rpartition("/")[0] for path in paths}
    common = posixpath.commonpath(folders) if folders else ""
    if len(folders) == 1 and not PurePosixPath(file).name.startswith(f"{PurePosixPath(common).name}."):
        common = posixpath.dirname(common)
    return f"{common}/" if common else ""


def _scan(file: str, options: Dataset) -> tuple[dict[str, Any], Array]:
    images: dict[str, tuple[int, int, bytes]] = {}
    sidecars: dict[str, dict[str, str]] = {".cls": {}, ".json": {}}
    others = []
    for stored_name, place, size, read in _members(file):
        name = posixpath.normpath(stored_name.replace("\\", "/")).lstrip("/")
        key, suffix = posixpath.splitext(name)
        if any(is_clutter(part) and part != ".." for part in name.split("/")):
            continue
        if is_image(name):
            require_image_size(size, name, file)
            images[name] = place, size, digest_bytes(read())
        elif suffix in sidecars and size < 1 << 20:
            text = read().decode(errors="replace").strip()
            if label := text if suffix == ".cls" else _json_label(text, f"{name} in {file}", options):
                sidecars[suffix][key] = class_name(label)
        else:
            others.append(name)
    labels = sidecars[".json"] if options.label_column else sidecars[".json"] | sidecars[".cls"]
    found = {
        "paths": list(images),
        "labels": [labels.get(posixpath.splitext(name)[0]) for name in images],
        "places": [image[:2] for image in images.values()],
        "others": others,
    }
    return found, as_digests([image[2] for image in images.values()])


def _json_label(text: str, source: str, options: Dataset) -> str | None:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    column = choose_column(source, list(fields), options.label_column, LABEL_COLUMNS, "label_column")
    value = None if column is None else list(fields.values())[column]
    return str(value) if isinstance(value, str | int) else None


def _members(file: str) -> Iterator[Member]:
    def guarded(read: Callable[..., bytes], *arguments: Any) -> Callable[[], bytes]:
        def run() -> bytes:
            with explaining(file):
                return read(*arguments)

        return run

    with opened(file) as stream:
        if file.lower().endswith(".zip"):
            with zipfile.ZipFile(stream) as zipped:
                for number, entry in enumerate(zipped.infolist()):
                    if entry.flag_bits & 1:
                        raise InputError(f"{file} is encrypted. Unpack it first.")
                    if not entry.is_dir():
                        yield _zip_name(entry), number, entry.file_size, guarded(zipped.read, entry)
            return

        def read_range(member: tarfile.TarInfo) -> bytes:
            stream.seek(member.offset_data)
            return stream.read(member.size)

        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                target = _link_target(tar, member, file) if member.islnk() or member.issym() else member
                if target.isfile():
                    yield member.name, target.offset_data, target.size, guarded(read_range, target)
            stream.seek(tar.offset)
            if stream.read(512) != bytes(512):  # tarfile takes a cut between members for the end
                raise InputError(
                    f"Cannot read {file}: it is cut short or damaged, since it lacks a tar's ending."
                )


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 names without the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _link_target(tar: tarfile.TarFile, link: tarfile.TarInfo, file: str) -> tarfile.TarInfo:
    if not is_image(link.name):
        return link
    name = posixpath.join(posixpath.dirname(link.name), link.linkname) if link.issym() else link.linkname
    wanted = posixpath.normpath(name)
    for member in tar.getmembers():
        if member.isfile() and posixpath.normpath(member.name) == wanted:
            return member
    raise InputError(
        f"{link.name} in {file} is a link to {link.linkname}, which is not a file in the archive."
    )
