"""Recipes and manifests, and the checksummed JSON that they are stored as."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import google_crc32c

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_json
from farfield.errors import DamagedArtifactError

REPAIR = "Run `farfield store verify --repair` on the store, then `farfield run` to compute it again."


@dataclass(frozen=True)
class Recipe:
    """The step, version, settings and inputs from which an artifact's key is computed.

    `parents` maps each input's role to its key.
    """

    step: str
    version: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    parents: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def key(self) -> str:
        """Hash the recipe into its artifact's key."""
        return digest_json([self.step, self.version, self.settings, self.parents])


@dataclass(frozen=True)
class Manifest:
    """The record whose existence makes an artifact complete.

    `files` maps each name in the folder of `attempt` to its CRC32C. `record` holds the step's plain results,
    and `made` the time and the package versions.
    """

    recipe: Recipe
    attempt: str
    files: Mapping[str, int]
    record: Mapping[str, Any]
    made: Mapping[str, Any]

    def encode(self) -> bytes:
        recipe = {name: getattr(self.recipe, name) for name in ("step", "version", "settings", "parents")}
        return seal({**vars(self), "recipe": recipe})

    @classmethod
    def decode(cls, data: bytes, key: str) -> "Manifest":
        fields = unseal(data, f"The manifest of artifact {key}")
        manifest = cls(**{**fields, "recipe": Recipe(**fields["recipe"])})
        if manifest.recipe.key != key:
            raise DamagedArtifactError(f"The manifest of artifact {key} describes another one. {REPAIR}")
        return manifest


def checksum(data: bytes | Array) -> int:
    return int(google_crc32c.value(data))


def seal(fields: Mapping[str, Any]) -> bytes:
    """Encode fields as a JSON object that includes their checksum."""
    return json.dumps({**fields, "checksum": digest_json(fields)}, allow_nan=False).encode()


def unseal(data: bytes, what: str) -> dict[str, Any]:
    """Decode what `seal` encoded, or raise `DamagedArtifactError`, naming `what`."""
    try:
        fields: dict[str, Any] = json.loads(data)
        if fields.pop("checksum") == digest_json(fields):
            return fields
    except (ValueError, KeyError, AttributeError, TypeError):
        pass
    raise DamagedArtifactError(f"{what} is damaged. {REPAIR}")
