"""The local files that an export's network needs: a checkpoint, a model's folder or a factory's module.

An export is handed on, so its card names no path outside the study's own folder. Where the files lay is kept
in the cache of the user who exported, and the digests on the card show whether the right ones were found.
"""

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path

from farfield._utils.caches import cache_folder
from farfield._utils.plugins import source_file
from farfield.errors import InputError
from farfield.features.networks.sources import FactorySource, Source, TransformersSource


def for_card(source: Source, staged: Path, export: Path, project: Path | None) -> Source:
    """Return the source with paths relative to the `export`, which is being written in `staged`.

    Unless the export and a file both lie in the study's folder, `project`, only the file's name is left.
    """
    if not isinstance(source, FactorySource) and (
        found := re.search(r'"(/[^"]+)"', json.dumps(source.arguments))
    ):
        raise InputError(
            f"The model's `arguments` name {found[1]}, which the export would reveal and depend on. Give the "
            "weights as `checkpoint:`, and run the study again."
        )
    paths = {}
    for field, text in _local_paths(source).items():
        path = Path(text).resolve() if Path(text).is_dir() else Path(text).parent.resolve() / Path(text).name
        if path.is_relative_to(staged):
            relative = os.path.relpath(path, staged)
        elif project and path.is_relative_to(project) and export.is_relative_to(project):
            relative = os.path.relpath(path, export)
        else:
            relative = "." if field == "folder" else path.name
        paths[field] = f"./{relative}" if field == "name" else relative
    return dataclasses.replace(source, **paths)  # type: ignore[arg-type]


def remember_paths(source: Source, staged: Path, checksum: str) -> None:
    """Keep the absolute paths of the files that the export with this checksum does not hold."""
    outside = {
        field: path for field, path in _local_paths(source).items() if not Path(path).is_relative_to(staged)
    }
    if outside:
        with contextlib.suppress(OSError):  # without a cache, `locate_source` says what is missing
            _cache_file(checksum).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _cache_file(checksum).write_text(json.dumps(outside))


def locate_source(source: Source, export: Path, checksum: str, checkpoint: str | None) -> Source:
    """Return a card's source with the absolute paths at which its files now lie."""
    paths = _found_paths(source, export, checksum)
    weights = "name" if isinstance(source, TransformersSource) else "checkpoint"
    if checkpoint:
        paths[weights] = checkpoint
    if weights in paths and not Path(paths[weights]).exists():
        raise InputError(
            f"The backbone's checkpoint {paths[weights]} is missing. Say where it is with --checkpoint, or "
            "export with --weights."
        )
    return dataclasses.replace(source, **paths)  # type: ignore[arg-type]


def refuse_code(source: Source, export: Path, checksum: str) -> None:
    """Raise if loading this source would run Python code that the export holds or names, and say which."""
    if not isinstance(source, FactorySource):
        return
    module, _, function = source.name.partition(":")
    try:
        where = f"the file {source_file(source.name, _found_paths(source, export, checksum).get('folder'))}"
    except InputError:
        where = f"the module {module}"
    raise InputError(
        f"Loading {export} would run {where}, with whatever that imports, and call its `{function}`. If you "
        "trust that code, add --trust-code, or in Python `trust_code=True`."
    )


def _found_paths(source: Source, export: Path, checksum: str) -> dict[str, str]:
    """Return each path as it was when exported, if that still exists, or else as the card has it."""
    remembered = {}
    with contextlib.suppress(OSError, ValueError):
        remembered = json.loads(_cache_file(checksum).read_bytes())
    on_card = {
        field: os.path.normpath(export.resolve() / path) for field, path in _local_paths(source).items()
    }
    return on_card | {field: path for field, path in remembered.items() if Path(path).exists()}


def _local_paths(source: Source) -> dict[str, str]:
    """Return the fields of a source that are paths."""
    is_folder = isinstance(source, TransformersSource) and source.name.startswith(("/", "./"))
    fields = {
        "name": source.name if is_folder else None,
        "checkpoint": source.checkpoint,
        "folder": source.folder,
    }
    return {field: path for field, path in fields.items() if path}


def _cache_file(checksum: str) -> Path:
    return cache_folder("exports") / f"{checksum}.json"
