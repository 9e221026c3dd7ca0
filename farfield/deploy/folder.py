"""The files of an exported detector: `detector.json`, `arrays.safetensors`, and perhaps the backbone."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_file, digest_json
from farfield._utils.names import EXPORT_ARRAYS, EXPORT_CARD
from farfield.errors import InputError
from farfield.features.backbone import Backbone

FORMAT = 2
"""Format 2 added `fused`, `confidence` and `pixel_range`, so format 1 reads as it is."""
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
