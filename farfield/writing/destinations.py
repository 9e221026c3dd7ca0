"""Where an output may go, and what it may replace."""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from farfield._utils.files import read_text
from farfield.errors import InputError, OutputError, abbreviate
from farfield.features.data.files import local_files
from farfield.features.data.names import is_image
from farfield.features.data.reader import LABEL_FILE_NAMES
from farfield.storage.backend import SCRATCH
from farfield.storage.store import FOLDERS, MARKER
from farfield.study import Study, yaml_text
from farfield.writing.atomic import follow_links, replacing
from farfield.writing.kinds import EXPORT, OutputKind, file_start

_SYSTEM_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")
_SHARD_SUFFIXES = (".parquet", ".npy")
# A store guards its own files. A list's `root` is often the whole project, and its images are guarded anyway.
_NOT_INPUTS = ("store", "root")


@dataclass(frozen=True)
class Destination:
    """A path to write one output to. Making one checks it, so make it before any long work.

    `inputs` are the absolute paths and patterns that the command reads, as `input_paths` gives them.
    """

    path: Path
    kind: OutputKind
    inputs: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.check()

    @property
    def target(self) -> Path:
        """Resolve the path to the file or folder that is replaced."""
        return follow_links(self.path.expanduser())

    def check(self) -> None:
        """Raise `InputError` if writing here would destroy or corrupt anything but an earlier output."""
        given = self.path.expanduser()
        with _naming_errors(self.path):
            # A link is judged where it lies, and where it leads.
            for path in dict.fromkeys([Path(os.path.realpath(given.parent), given.name), self.target]):
                if reason := _clash(path, self.kind, self.inputs):
                    raise InputError(f"{self.path} {reason}. Choose another name.")

    def write_bytes(self, content: bytes) -> None:
        """Write a file whose content is at hand."""
        with writing(self) as (staged,):
            staged.write_bytes(content)


@contextlib.contextmanager
def writing(*destinations: Destination) -> Iterator[list[Path]]:
    """Yield a path to write for each destination. They appear together, and only if the block ends well."""
    targets = [destination.target for destination in destinations]
    with _naming_errors(destinations[0].path):
        if any(target.exists() and not os.access(target, os.W_OK) for target in targets):
            raise PermissionError(errno.EACCES, "It is write-protected")
        if targets[0].parent.is_dir() and not os.access(targets[0].parent, os.W_OK):
            raise PermissionError(
                errno.EACCES, "It is replaced whole, which needs write access to its folder"
            )
        with replacing(targets) as staged:
            yield staged
            for destination in destinations:  # again, since the work may have taken hours
                destination.check()


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        cause = error.strerror or error
        if isinstance(error, FileExistsError | NotADirectoryError):
            cause = "Part of that path is a file, not a folder"
        raise OutputError(f"Cannot write {path}: {cause}. Nothing was replaced.") from error


def _clash(path: Path, kind: OutputKind, inputs: Sequence[str]) -> str | None:
    """Return why this path must not be written, or None."""
    for parent in path.parents:
        if path.relative_to(parent).parts[0] in (MARKER, SCRATCH, *FOLDERS) and (parent / MARKER).exists():
            return f"is part of the store {parent}"
        if EXPORT.is_earlier(parent):
            return f"lies in the export {parent}, which holds only its detector"
    for given in inputs:
        if reason := _clash_with_input(path, kind, given):
            return reason
    if not path.exists():
        return None
    return _clash_with_folder(path, kind) if kind.members else _clash_with_file(path, kind)


def _clash_with_input(path: Path, kind: OutputKind, given: str) -> str | None:
    source = Path(os.path.realpath(given))
    if source.is_relative_to(path) and source != path:
        return f"holds the input {given}"
    if _matches(path, given):
        return "is among the inputs"
    if path.name.lower() in LABEL_FILE_NAMES and (
        path.is_relative_to(source) or path.parent == source.parent
    ):
        return f"would be read as the labels of {given}"
    if not path.is_relative_to(source):
        return None
    if path.exists():
        return None if _is_replaceable(path, kind) else f"is part of the input {given}"
    siblings = path.parent.glob(f"*{path.suffix}") if path.suffix in _SHARD_SUFFIXES else ()
    if not all(map(kind.is_earlier, siblings)):
        return f"would be read as a part of {given}"
    return None


def _matches(path: Path, given: str) -> bool:
    """Return whether a path is this input, or a file that its pattern names or would name."""
    if "*" in given and path.match("*".join(map(glob.escape, os.path.realpath(given).split("*")))):
        return True
    with contextlib.suppress(InputError, FileNotFoundError):  # a query needs none of its study's data
        return any(map(path.samefile, local_files(given)))
    return False


def _clash_with_folder(path: Path, kind: OutputKind) -> str | None:
    assert kind.members
    if not path.is_dir() or (any(path.iterdir()) and not kind.is_earlier(path)):
        return f"exists, and is not an earlier {kind.noun}"
    if path.is_mount() or Path.cwd().is_relative_to(path):
        return "is the working folder or a mount point, so it cannot be replaced whole"
    members = re.compile(kind.members(path))
    files = (file for file in path.rglob("*") if not file.is_dir() and file.name not in _SYSTEM_FILES)
    names = (file.relative_to(path).as_posix() for file in files)
    if foreign := sorted(name for name in names if not members.fullmatch(name)):
        return f"holds more than the {kind.noun}. Move out {abbreviate(foreign, 4)}, which would be lost"
    return None


def _clash_with_file(path: Path, kind: OutputKind) -> str | None:
    if path.is_dir():
        return "is a folder"
    if not path.is_file() or _is_standard_stream(path):
        return "is a device or a stream, which cannot be replaced"
    if _is_replaceable(path, kind):
        return None
    if _is_study(path):
        return "is a study file"
    is_source = is_image(path.name) or path.suffix.lower() in (".yaml", ".yml", ".py")
    if is_source or b"\0" in file_start(path) or not kind.named_by_user:
        return f"holds other data, and is not an earlier {kind.noun}"
    if _lists_images(path):
        return "lists images, so it may be a data set or its labels"
    return None


def _is_replaceable(path: Path, kind: OutputKind) -> bool:
    return kind.is_earlier(path) or (path.is_file() and not path.stat().st_size)


def _lists_images(file: Path) -> bool:
    """Return whether most lines of a text file name an image, or any part of a JSON file does."""
    text = file_start(file).decode(errors="replace").strip()
    names = sum(map(is_image, re.findall(r"\.\w+", text)))
    return names >= (1 if text.startswith(("[", "{")) else max(1, len(text.splitlines()) // 2))


def _is_standard_stream(path: Path) -> bool:
    """Return whether this process prints into the file, as under `-o /dev/stdout >> log`."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def _is_study(path: Path) -> bool:
    with contextlib.suppress(InputError):
        text = read_text(path, max_bytes=yaml_text.MAX_BYTES)
        fields = yaml_text.parse(text, str(path))[0] if "models" in text else None
        return isinstance(fields, dict) and "models" in fields
    return False


def input_paths(*given: BaseModel | str | os.PathLike[str] | None) -> list[str]:
    """Return the absolute paths and patterns among these paths, and in these validated options."""
    paths: list[str] = []
    for item in filter(None, given):
        if isinstance(item, BaseModel):
            paths += _absolute_paths(item.model_dump())
            paths += input_paths(item.file) if isinstance(item, Study) else []
        else:
            paths.append(os.path.abspath(item))  # noqa: PTH100 (it also removes `..`)
    return paths


def _absolute_paths(value: object) -> Iterator[str]:
    """Yield the paths among some options. Validation made them absolute, so no list of names is needed."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name not in _NOT_INPUTS or isinstance(inner, Mapping):  # a data set may bear either name
                yield from _absolute_paths(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _absolute_paths(inner)
    elif isinstance(value, str) and value.startswith("/") and value.strip("/"):
        yield value
