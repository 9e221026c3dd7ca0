"""Digests of bytes, files and JSON, and the settings that enter a key."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

DIGEST_BYTES = 16

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
JsonObject: TypeAlias = Mapping[str, Json]


def canonical_json(value: Any) -> bytes:
    """Serialise a value with sorted keys and no spaces, so that equal values give equal bytes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_bytes(data: bytes | memoryview) -> bytes:
    """Compute the first 128 bits of SHA-256."""
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def digest_file(path: str | Path) -> bytes:
    """Compute `digest_bytes` of a file's content, without holding it all in memory."""
    with Path(path).open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]


def digest_json(value: Any) -> str:
    """Compute the digest of a JSON value, in hexadecimal."""
    return digest_bytes(canonical_json(value)).hex()


def keyed_fields(item: "DataclassInstance", always: Collection[str] = ()) -> dict[str, Json]:
    """Select the fields of a dataclass for a key: those in `always`, and any not at its default.

    So a field can be added, with a default, without changing any stored key.
    """
    return {
        field.name: getattr(item, field.name)
        for field in dataclasses.fields(item)
        if field.name in always or getattr(item, field.name) != field.default
    }
