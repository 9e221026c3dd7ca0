"""The kinds of backbone that a study can name. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from farfield._utils.hashing import Json, JsonObject, digest_json, keyed_fields
from farfield._utils.plugins import source_digest, source_file
from farfield.features.data.fingerprints import content_digest, file_digest
from farfield.features.networks.options import PreprocessingOptions

_RELEASED_FIELDS = ("name", "checkpoint", "revision", "pretrained", "arguments", "preprocessing", "precision")


@dataclass(frozen=True)
class NetworkIdentity:
    """The weights, architecture and preprocessing that identify a loaded network.

    The field names are stored.
    """

    kind: str
    architecture: str
    arguments: JsonObject
    weights: str
    """The digest of its tensors."""
    preprocessing: JsonObject
    """timm's or transformers' settings, or for a factory the digest of its file as `source`."""
    precision: str
    decoding: str = "exact"

    def to_json(self) -> dict[str, Json]:
        return keyed_fields(self)

    @property
    def digest(self) -> str:
        return digest_json(self.to_json())


@dataclass(frozen=True)
class Source:
    """How to load a network. A field that is added must have a default, which keeps it out of old keys."""

    kind: ClassVar[str]
    """The study's key for this kind, and its name in stores and exports."""
    loader: ClassVar[str]
    """The module whose `load` builds the network. Importing it brings in torch."""
    options: ClassVar[frozenset[str]] = frozenset()
    """The study's keys that this kind accepts, besides those that choose the feature and the precision."""

    name: str
    checkpoint: str | None = None
    revision: str | None = None
    pretrained: bool = True
    arguments: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "float32"
    folder: str | None = None
    """Where a factory's module is looked for first."""
    weights: str | None = None
    """Which entry of the checkpoint, or which prefix of its tensors' names."""
    returns_logits: bool = False
    """Whether a factory's network classifies, so that the embedding is the input of its head."""
    decoding: str = "exact"

    def to_json(self) -> dict[str, Json]:
        return {"kind": self.kind, **keyed_fields(self, always=(*_RELEASED_FIELDS, "folder"))}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Source":
        return SOURCES[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})

    def identity(self) -> JsonObject:
        """Return the settings that key `resolve`: these fields, with digests in place of local files."""
        fields = self.to_json()
        del fields["folder"]
        return fields | {
            "name": self._keyed_name(),
            "checkpoint": self.checkpoint and file_digest(self.checkpoint),
        }

    def files(self) -> list[str]:
        """List the local files that a worker reads to load the network."""
        return [self.checkpoint] if self.checkpoint else []

    def check_name(self) -> None:
        """Raise `InputError` if it is clear, before any download, that there is no such network."""

    def _keyed_name(self) -> Json:
        return self.name


class TimmSource(Source):
    """A timm model by its name."""

    kind = "timm"
    loader = "farfield.features.networks.from_timm"
    options = frozenset(
        {
            "checkpoint",
            "weights",
            "revision",
            "pretrained",
            "arguments",
            "decoding",
            *PreprocessingOptions.model_fields,
        }
    )

    def check_name(self) -> None:
        from farfield.features.networks.timm_names import canonical_name

        canonical_name(self.name, pretrained=self.pretrained and not self.checkpoint)


class TransformersSource(Source):
    """A repository on Hugging Face, or the absolute path of a folder that `save_pretrained` wrote."""

    kind = "hf"
    loader = "farfield.features.networks.from_transformers"
    options = frozenset({"revision", "arguments", "decoding", "input_size", "mean", "std"})

    def files(self) -> list[str]:
        return [self.name] if Path(self.name).is_absolute() else []

    def _keyed_name(self) -> Json:
        return content_digest(self.name) if Path(self.name).is_absolute() else self.name


class FactorySource(Source):
    """A user's function, as `module:function`."""

    kind = "factory"
    loader = "farfield.features.networks.from_factory"
    options = frozenset({"checkpoint", "weights", "arguments"})

    def files(self) -> list[str]:
        return [source_file(self.name, self.folder), *super().files()]

    def _keyed_name(self) -> Json:
        return [self.name.partition(":")[2], source_digest(self.name, self.folder)]


class TrainedSource(Source):
    """A network that farfield trained. `checkpoint` is its safetensors file."""

    kind = "trained"
    loader = "farfield.features.networks.from_timm"


NAMED_SOURCES: dict[str, type[Source]] = {
    source.kind: source for source in (TimmSource, TransformersSource, FactorySource)
}
"""The kinds that a study names by a key of their own."""

SOURCES = NAMED_SOURCES | {TrainedSource.kind: TrainedSource}
