"""Digests of recipes, bytes and files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

DIGEST_BYTES = 16

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
JsonObject: TypeAlias = Mapping[str, Json]


def canonical_json(value: Any) -> bytes:
    """The one spelling of a JSON value."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_bytes(data: bytes | memoryview) -> bytes:
    """The first 128 bits of SHA-256."""
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def digest_file(path: str | Path) -> bytes:
    """`digest_bytes` of a file's content, read in pieces."""
    with Path(path).open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]


def digest_json(value: Any) -> str:
    """The digest of a JSON value, in hexadecimal."""
    return digest_bytes(canonical_json(value)).hex()
