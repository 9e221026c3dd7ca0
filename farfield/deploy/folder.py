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
from farfield._utils.names import EXPORT_ARRAYS, EXPORT_CARD, FUSED
from farfield.errors import InputError

FORMAT = 2
"""Format 2 adds `fused`, `confidence` and `pixel_range`. An export with none of them is written as format 1,
which release 0.1.0 reads."""
ONNX = "detector.onnx"


@dataclass(frozen=True)
class Card:
    """All of an exported detector but its arrays.

    `backbone` is None for precomputed embeddings. Otherwise it has the `source` to load from, in which
    relative paths start at the export's folder, the `network` that must result, its `revision`, the
    `feature`, whether that was `checked`, `exif_rotation`, and perhaps a `pixel_range`.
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
    backbone: Mapping[str, Any] | None
    gaussians: Mapping[str, Any]
    whitening: Mapping[str, Any] | None
    origin: Mapping[str, Any]
    inner: Mapping[str, Any] | None = None
    """For `fused`, the scalars of the inner layer's fit. `backbone` then has an `inner_feature`."""
    confidence: float | None = None
    """With what confidence the threshold accepts the share `accept`. None means on average."""

    @property
    def fits_format_1(self) -> bool:
        """Whether release 0.1.0 would give the same verdicts."""
        return self.kind != FUSED and self.confidence is None and "pixel_range" not in (self.backbone or {})


def write_folder(folder: Path, card: Card, arrays: Mapping[str, Array]) -> None:
    safetensors.numpy.save_file(
        {name: np.ascontiguousarray(values) for name, values in arrays.items()}, folder / EXPORT_ARRAYS
    )
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
    fields = {"format": FORMAT, **vars(card), "arrays": digest_file(folder / EXPORT_ARRAYS).hex()}
    if card.fits_format_1:
        fields["format"] = 1
        del fields["inner"], fields["confidence"]
    (folder / EXPORT_CARD).write_text(json.dumps(fields | {"checksum": digest_json(fields)}, indent=2) + "\n")


def read_folder(folder: Path) -> tuple[Card, dict[str, Array]]:
    if not (folder / EXPORT_CARD).is_file():
        raise InputError(
            f"{folder} is not an exported detector, since it has no {EXPORT_CARD}. "
            "`farfield export` writes one."
        )
    try:
        fields = json.loads((folder / EXPORT_CARD).read_bytes())
        newer, claimed = fields["format"] > FORMAT, fields.pop("checksum", None)
        whole = newer or (
            claimed == digest_json(fields) and fields["arrays"] == digest_file(folder / EXPORT_ARRAYS).hex()
        )
    except (OSError, ValueError, KeyError, TypeError):
        newer = whole = False
    if newer:
        raise InputError(
            f"{folder} has format version {fields['format']}, and this farfield reads up to {FORMAT}. "
            "Upgrade farfield."
        )
    if not whole:
        raise InputError(
            f"{folder} is damaged or was edited: its files fail their checksums. Export it again."
        )
    del fields["format"], fields["arrays"]
    return Card(**fields), safetensors.numpy.load_file(folder / EXPORT_ARRAYS)


def checksum_of(folder: Path) -> str:
    """What identifies an export. It covers the card, and through that the arrays and the weights."""
    return str(json.loads((folder / EXPORT_CARD).read_bytes())["checksum"])


def prefixed(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Array]:
    return {f"{prefix}.{name}": values for name, values in arrays.items() if isinstance(values, np.ndarray)}


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {
        name.partition(".")[2]: values for name, values in arrays.items() if name.startswith(f"{prefix}.")
    }
