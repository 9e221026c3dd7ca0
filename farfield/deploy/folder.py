"""The files of an exported detector: its card, its arrays, and the local files that its network needs.

An export is handed on, so its card names no path outside the study's own folder. Where a checkpoint or a
factory lay is kept in the cache of the user who exported. The card's digests guard against a wrong one.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from farfield._utils.arrays import Array
from farfield._utils.files import cache_folder
from farfield._utils.hashing import digest_file, digest_json
from farfield._utils.names import EXPORT_ARRAYS, EXPORT_CARD
from farfield._utils.plugins import source_file
from farfield.errors import InputError
from farfield.features.backbone import Backbone
from farfield.features.networks.sources import FactorySource, Source, TransformersSource

FORMAT = 3
"""Format 2 added `fused`, `confidence` and `pixel_range`, and 3 reference rows. Older ones need no change."""
ONNX = "detector.onnx"


@dataclass(frozen=True)
class Card:
    """All of an exported detector but its arrays.

    `backbone` is None for precomputed embeddings, and its relative paths start at the export's folder.
    `gaussians` and `whitening` hold the scalars of those fits.
    """

    model: str
    detector: str
    kind: str
    arguments: Mapping[str, Any]
    beta: float | None
    classes: Sequence[str]
    width: int
    accept: float
    threshold: float
    calibrated_on: str
    backbone: Backbone | None
    gaussians: Mapping[str, Any]
    whitening: Mapping[str, Any] | None
    origin: Mapping[str, Any]
    inner: Mapping[str, Any] | None = None
    """For `fused`, the scalars of the inner layer's fit. `backbone` then has a second feature."""
    confidence: float | None = None
    """With what confidence the threshold accepts the share `accept`. None means on average."""


def write_folder(folder: Path, card: Card, arrays: Mapping[str, Array]) -> None:
    """Write the arrays, and then the card with their digest and its own checksum."""
    safetensors.numpy.save_file(
        {name: np.ascontiguousarray(values) for name, values in arrays.items()}, folder / EXPORT_ARRAYS
    )
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
    fields = {
        "format": FORMAT,
        **vars(card),
        "backbone": card.backbone and card.backbone.to_json(),
        "arrays": digest_file(folder / EXPORT_ARRAYS).hex(),
    }
    (folder / EXPORT_CARD).write_text(json.dumps(fields | {"checksum": digest_json(fields)}, indent=2) + "\n")


def read_folder(folder: Path) -> tuple[Card, dict[str, Array]]:
    """Read an export's card and arrays. Raise `InputError` if it is damaged, or of a newer format."""
    if not (folder / EXPORT_CARD).is_file():
        raise InputError(
            f"{folder} is not an exported detector, since it has no {EXPORT_CARD}. "
            "`farfield export` writes one."
        )
    try:
        fields = json.loads((folder / EXPORT_CARD).read_bytes())
        newer, claimed = fields["format"] > FORMAT, fields.pop("checksum", None)
        intact = newer or (
            claimed == digest_json(fields) and fields["arrays"] == digest_file(folder / EXPORT_ARRAYS).hex()
        )
    except (OSError, ValueError, KeyError, TypeError):
        newer = intact = False
    if newer:
        raise InputError(
            f"{folder} has format version {fields['format']}, and this farfield reads up to {FORMAT}. "
            "Upgrade farfield."
        )
    if not intact:
        raise InputError(
            f"{folder} is damaged or was edited: its files fail their checksums. Export it again."
        )
    del fields["format"], fields["arrays"]
    fields["backbone"] = fields["backbone"] and Backbone.from_json(fields["backbone"])
    return Card(**fields), safetensors.numpy.load_file(folder / EXPORT_ARRAYS)


def checksum_of(folder: Path) -> str:
    """Read an export's checksum. It covers the card, and through that the arrays and the weights."""
    return str(json.loads((folder / EXPORT_CARD).read_bytes())["checksum"])


def add_prefix(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Name each of these arrays `PREFIX.NAME`, to store several groups in one file."""
    return {f"{prefix}.{name}": values for name, values in arrays.items() if isinstance(values, np.ndarray)}


def with_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Select the arrays that are named `PREFIX.NAME`, by their own names."""
    return {
        name.partition(".")[2]: values for name, values in arrays.items() if name.startswith(f"{prefix}.")
    }


def for_card(source: Source, staged: Path, export: Path, project: Path | None) -> Source:
    """Rewrite a network's file paths for the export's card, so that none is absolute.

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
    """Record in the user's cache where the network's files lie, since the export holds no absolute path."""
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
    """Locate the network's files: where they were at export if they still exist, or else as the card says."""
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
