"""`FileTree`: the files of a folder, a zip or a tar, and the report of those that are not used."""

import contextlib
import functools
import os
import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, NamedTuple

from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError, abbreviate
from farfield.features.data.files import explaining, opened, require_image_size
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import is_clutter, is_image, split_in, suggests_labels

NO_IMAGE_SUFFIX = "without an image suffix"
_UNDECODED_SUFFIXES = (
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".svs", ".svg", ".jxl", ".exr", ".hdr", ".psd", ".tga", ".ico"),
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".fits"),
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".xls", ".mat", ".cls")
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".yaml", ".yml", ".lst", ".list")
_HARMLESS_SUFFIXES = (
    *(".md", ".rst", ".html", ".pdf", ".py", ".sh", ".ipynb"),
    *(".db", ".ini", ".xmp", ".aae", ".log"),
)
_DOCUMENTS = ("readme", "license", "licence", "copying", "citation", "notice", "changelog")
_MAX_KEPT_BYTES = 4096
"""A member up to this size is kept in memory, so that a shard's label files need no second pass."""


@dataclass
class FileTree:
    """The relative paths in a folder, by kind. `ArchiveTree` is the same for a zip or a tar.

    `others` are the files that are no images, `broken` the links that lead nowhere, and `loops` those that
    lead to a folder above.
    """

    location: str
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)

    def read(self, names: Collection[str], max_bytes: int) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of these `others`, except for those over `max_bytes`."""
        for name in names:
            file = f"{self.location}/{name}"
            with explaining(file):
                if Path(file).stat().st_size <= max_bytes:
                    yield name, Path(file).read_bytes()


class _Member(NamedTuple):
    """An archive's entry. Its `place` is its number in a zip, or the offset of its content in a tar."""

    name: str
    kind: Literal["file", "folder", "link"]
    place: int
    size: int


@dataclass
class ArchiveTree(FileTree):
    """The members of a zip or a tar, in which a name may recur. `places` and `digests` go with `images`."""

    places: list[tuple[int, int]] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    other_members: list[tuple[_Member, bytes | None]] = field(default_factory=list)
    """Each of the `others`, with its content if that is small."""

    def read(self, names: Collection[str], max_bytes: int) -> Iterator[tuple[str, bytes]]:
        wanted = set(names)
        with contextlib.ExitStack() as stack:
            open_once = functools.cache(lambda: stack.enter_context(_open_archive(self.location)))
            for member, content in self.other_members:
                if member.name in wanted and member.size <= max_bytes:
                    yield member.name, open_once().read(member) if content is None else content


class _OpenArchive(NamedTuple):
    members: Iterator[_Member]
    read: Callable[[_Member], bytes]


def is_zip(file: str) -> bool:
    return file.lower().endswith(".zip")


def scan_folder(folder: str) -> FileTree:
    """List everything under a folder. Links are followed, but not round a loop."""
    tree = FileTree(folder)
    _scan(folder, "", (os.path.realpath(folder),), tree)
    return tree


def _scan(folder: str, prefix: str, above: tuple[str, ...], tree: FileTree) -> None:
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
    """Resolve a folder's path only if it is a link, since that costs a system call for each part."""
    return os.path.realpath(entry.path) if entry.is_symlink() else f"{real_parent.rstrip('/')}/{entry.name}"


def scan_archive(file: str) -> ArchiveTree:
    """List a zip or a tar and hash its images, in one pass."""
    tree = ArchiveTree(file)
    with _open_archive(file) as archive:
        for member in archive.members:
            name = posixpath.normpath(member.name.replace("\\", "/")).lstrip("/")
            if any(is_clutter(part) and part != ".." for part in name.split("/")):
                if member.kind == "file":
                    tree.hidden.append(name)
            elif member.kind != "file":
                (tree.folders if member.kind == "folder" else tree.broken).append(name)
            elif is_image(name):
                require_image_size(member.size, name, file)
                tree.images.append(name)
                tree.places.append((member.place, member.size))
                tree.digests.append(digest_bytes(archive.read(member)))
            else:
                content = archive.read(member) if member.size <= _MAX_KEPT_BYTES else None
                tree.others.append(name)
                tree.other_members.append((member._replace(name=name), content))
    return tree


@contextlib.contextmanager
def _open_archive(file: str) -> Iterator[_OpenArchive]:
    with opened(file) as stream:
        if is_zip(file):
            with zipfile.ZipFile(stream) as zipped:
                entries = zipped.infolist()
                yield _OpenArchive(
                    _zip_members(file, entries), lambda member: zipped.read(entries[member.place])
                )
            return

        def read_range(member: _Member) -> bytes:
            stream.seek(member.place)
            return stream.read(member.size)

        yield _OpenArchive(_tar_members(file, stream), read_range)


def _zip_members(file: str, entries: Sequence[zipfile.ZipInfo]) -> Iterator[_Member]:
    for number, entry in enumerate(entries):
        if entry.flag_bits & 1:
            raise InputError(f"{file} is encrypted. Unpack it first.")
        yield _Member(_zip_name(entry), "folder" if entry.is_dir() else "file", number, entry.file_size)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Decode a member's name, which many tools write in UTF-8 without the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _tar_members(file: str, stream: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for entry in tar:
            target = _link_target(tar, entry, file) if entry.islnk() or entry.issym() else entry
            if target.isfile():
                yield _Member(entry.name, "file", target.offset_data, target.size)
            else:
                yield _Member(entry.name, "folder" if target.isdir() else "link", 0, 0)
        stream.seek(tar.offset)
        if stream.read(512) != bytes(512):  # tarfile takes a cut between members for the end
            raise InputError(
                f"Cannot read {file}: it is cut short or damaged, since it lacks a tar's ending."
            )


def _link_target(tar: tarfile.TarFile, link: tarfile.TarInfo, file: str) -> tarfile.TarInfo:
    """Return the member that a link to an image leads to. Other links are not followed."""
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


def report_unused(
    tree: FileTree, used: Collection[str], report: ReadReport, *, labelled: bool, labels_are_settled: bool
) -> ReadReport:
    """Report everything but the images and the `used` label files.

    Unless `labels_are_settled`, also warn about files that may hold labels. A top folder without images is
    reported only in a set that is `labelled`.
    """
    undecoded, possible_labels, harmless, unknown = [], [], [], []
    for path in sorted(tree.others):
        name = path.rpartition("/")[2].lower()
        if path in used:
            continue
        if name.endswith(_UNDECODED_SUFFIXES):
            undecoded.append(path)
        elif name.startswith(_DOCUMENTS) or name.endswith(_HARMLESS_SUFFIXES):
            harmless.append(path)
        elif name.endswith(_TABLE_SUFFIXES):
            possible_labels.append(path)
        elif name.endswith(_TEXT_SUFFIXES):
            (possible_labels if suggests_labels(name) or split_in(name) else harmless).append(path)
        else:
            unknown.append(path)
    report = (
        report.with_left_out("file", undecoded, "in a format that farfield cannot decode", warn=True)
        .with_left_out("file", unknown, NO_IMAGE_SUFFIX, warn=True)
        .with_left_out("file", harmless + possible_labels, "not an image")
        .with_left_out("file", sorted(tree.hidden), "hidden")
        .with_left_out("link", sorted(tree.broken), "leading to no file or folder", warn=True)
        .with_left_out("link", sorted(tree.loops), "leading back to a folder above")
    )
    if labelled:
        empty = _without_images(tree, used)
        report = report.with_left_out("folder", empty, "with no images, and so no class", warn=True)
    if labels_are_settled:
        return report
    possible_labels += [path for path in unknown if suggests_labels(path.rpartition("/")[2])]
    if report.labels_from is None and len(harmless) >= len(tree.images) > 1:
        possible_labels += harmless  # one for each image, as YOLO and VOC have
    if possible_labels:
        source = (
            f"The labels come from {report.labels_from}"
            if report.labels_from
            else "The images have no labels"
        )
        confirm = "`labels_from: top_folder`" if report.labels_from else "`labelled: false`"
        report = report.with_label_warning(
            f"{source}, and {abbreviate(possible_labels, 3)} may hold labels that are not read. To "
            f"use a list or manifest, give it as the path. Otherwise set {confirm}."
        )
    return report


def _without_images(tree: FileTree, used: Collection[str]) -> Sequence[str]:
    """Return the top folders that hold neither an image nor a label file that is used."""
    tops = {path.partition("/")[0] for path in tree.folders}
    if tops:
        tops -= {path.partition("/")[0] for paths in (tree.images, used) for path in paths}
    return sorted(tops)
