"""From a study file, or a mapping with the same keys, to a `Study`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from farfield._utils.files import read_text
from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate
from farfield.study import yaml_text
from farfield.study.schema import Study

NOT_RESULTS = ("name", "store", "keep_runs")
"""The keys of a study that change no result."""
_ARRAY_OPTIONS = ("group", "role", "labels_from", "labelled")

Validated = TypeVar("Validated", bound=BaseModel)
StudyLike = str | os.PathLike[str] | Mapping[str, Any]


def load_study(study: StudyLike, spool: Path | None = None) -> Study:
    """Read and check a study. It touches no data. Arrays in a mapping are written into `spool`, if given."""
    if isinstance(study, Mapping):
        return validate(Study, _with_files(study, spool), "The study")
    file = Path(study)
    if file.is_dir():
        raise InputError(f"{file} is a folder, not a study file. `farfield init` writes one.")
    fields, lines = yaml_text.parse(read_text(file, max_bytes=yaml_text.MAX_BYTES), str(file))
    if not isinstance(fields, dict):
        raise InputError(
            f"{file} must hold keys such as `models:` and `train:`. `farfield init` writes an example."
        )
    definition = {key: digest_json(value)[:12] for key, value in fields.items() if key not in NOT_RESULTS}
    context = {"folder": file.absolute().parent, "file": str(file), "definition": definition}
    return validate(Study, {"name": file.stem, **fields}, str(file), lines, context)


def validate(
    kind: type[Validated],
    fields: object,
    source: str,
    lines: Mapping[yaml_text.Place, int] | None = None,
    context: Mapping[str, object] | None = None,
) -> Validated:
    """Check fields against a schema. Each error is named with its `source`, and its line if known."""
    try:
        return kind.model_validate(fields, context=context)
    except ValidationError as error:
        messages = list(dict.fromkeys(_message(detail, lines or {}, source) for detail in error.errors()))
        raise InputError(abbreviate(messages, 10, "\n")) from None


def _message(detail: ErrorDetails, lines: Mapping[yaml_text.Place, int], source: str) -> str:
    """Reword a pydantic error, and prefix it with the file, line and key."""
    place = tuple(part for part in detail["loc"] if "[" not in str(part))  # less the names of union members
    text = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if detail["type"] == "missing":
        place, text = place[:-1], f"`{place[-1]}:` is missing"
    elif detail["type"] == "model_type":
        text = f"expected a path, a name or a mapping, not {detail['input']!r:.60}"
    elif detail["type"] not in ("value_error", "unknown_key"):
        text = f"{text[0].lower()}{text[1:]}".replace("input should", "this should")
        text += f", not {detail['input']!r:.60}" if isinstance(detail["input"], str) else ""
    exact = (*place, detail["ctx"]["key"]) if detail["type"] == "unknown_key" else place
    line = next((lines[exact[:size]] for size in range(len(exact), 0, -1) if exact[:size] in lines), None)
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    prefix = source + (f", line {line}" if line else "") + (f", {where}" if where else "")
    return f"{prefix}: {text}{'' if text.endswith('?') else '.'}"


def _with_files(study: Mapping[str, Any], spool: Path | None) -> dict[str, Any]:
    """Replace the arrays under each model's `embeddings` by files."""
    fields = dict(study)
    if isinstance(fields.get("models"), list):
        fields["models"] = [
            {**model, "embeddings": arrays_as_files(model["embeddings"], spool)}
            if isinstance(model, Mapping) and "embeddings" in model
            else model
            for model in fields["models"]
        ]
    return fields


def arrays_as_files(value: Any, spool: Path | None) -> Any:
    """Replace arrays by files in `spool`, or by a placeholder if that is None."""
    if isinstance(value, tuple):
        value = dict(zip(("embedding", "label", "logits"), value, strict=False))
    elif hasattr(value, "__array__"):
        value = {"embedding": value}
    if not isinstance(value, Mapping):
        return value
    if not hasattr(value.get("embedding"), "__array__"):
        return {name: arrays_as_files(inner, spool) for name, inner in value.items()}
    if spool is None:
        return "arrays.npz"
    arrays = {
        name: np.asarray(inner)
        for name, inner in value.items()
        if name not in _ARRAY_OPTIONS and inner is not None
    }
    file = spool / f"arrays-{len(list(spool.iterdir()))}.npz"
    np.savez(
        file,
        allow_pickle=False,
        **{n: a.astype(str) if a.dtype.hasobject else a for n, a in arrays.items()},
    )
    return {"path": str(file)} | {name: value[name] for name in _ARRAY_OPTIONS if name in value}
