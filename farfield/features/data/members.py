"""The entries of zip and tar archives."""

import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from farfield.errors import InputError
from farfield.features.data.listing import is_image
from farfield.features.data.streams import explaining, opened

Kind = Literal["file", "folder", "link"]


class Member(NamedTuple):
    """An entry. Its `place` is its number in a zip, or its offset in a tar."""

    name: str
    kind: Kind
    place: int
    size: int
    read: Callable[[], bytes]


def members(file: str) -> Iterator[Member]:
    """Every entry of a zip or tar archive, in its order."""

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
                    kind: Kind = "folder" if entry.is_dir() else "file"
                    yield Member(_zip_name(entry), kind, number, entry.file_size, guarded(zipped.read, entry))
            return

        def read_range(member: tarfile.TarInfo) -> bytes:
            stream.seek(member.offset_data)
            return stream.read(member.size)

        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                target = _link_target(tar, member, file) if member.islnk() or member.issym() else member
                kind = "file" if target.isfile() else "folder" if target.isdir() else "link"
                yield Member(member.name, kind, target.offset_data, target.size, guarded(read_range, target))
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
