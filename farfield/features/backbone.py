"""`Backbone`: how images become rows, for studies, `embed`, `score`, `monitor` and ONNX alike.

Describing a backbone imports no torch. Loading one does.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farfield._utils.arrays import Array
from farfield._utils.forks import TORCH_LOCK
from farfield._utils.hashing import Json, digest_json
from farfield.errors import InputError
from farfield.features.data.options import Decoding
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import NetworkIdentity, Source
from farfield.features.probes import Probes, measure_probes, probes_agree, probes_of

if TYPE_CHECKING:
    from farfield.features.extraction.chunks import Images
    from farfield.features.extraction.extractor import Extractor
    from farfield.features.networks.network import Network

ReadWeights = Callable[[], bytes]
"""Reads the safetensors file of a network that was trained here, from the store."""


@dataclass(frozen=True)
class EmbeddedImages:
    """One block of images, embedded.

    `layers` has a float32 array (N, d) for each feature. Row i belongs to the block's image `positions[i]`.
    `unreadable` has the error of every other image, by its position.
    """

    positions: Array
    layers: list[Array]
    unreadable: Mapping[int, InputError]


@dataclass(frozen=True)
class Backbone:
    """A resolved network, the features to take from it, and how images are decoded for it."""

    source: Source
    """What to load the network from."""
    identity: NetworkIdentity
    """What the loaded network must be."""
    revision: str | None
    """The hub commit that it is pinned to."""
    features: tuple[Feature, ...]
    """The embedding, and then any other layers that the same forward pass should give."""
    decoding: Decoding
    checked: bool = True
    """False if release 0.1.0 resolved it, which ran no checks."""
    stored_digest: str | None = None
    """The digest under which a store has its rows, if that is not the identity's."""
    read_weights: ReadWeights | None = None
    probes: Probes | None = None
    """What a factory's network must compute. Exports of releases before 0.3.0 have none."""
    packed_modules: tuple[str, ...] = ()
    """The files of a factory's modules that an export holds, by their paths within it."""

    @property
    def digest(self) -> str:
        """Return the digest that identifies this network in the keys of embeddings."""
        return self.stored_digest or self.identity.digest

    def extractor_digest(self, corruption: tuple[str, int] | None = None) -> str:
        """Hash the network, its first feature and the decoding. Embeddings with one hash share their rows."""
        decoding: dict[str, Json] = {"exif_rotation": self.decoding.exif_rotation, "corruption": corruption}
        if self.decoding.pixel_range:
            decoding["pixel_range"] = self.decoding.pixel_range
        return digest_json([self.digest, self.features[0].settings(), decoding])

    def replace(self, **changes: Any) -> "Backbone":
        return dataclasses.replace(self, **changes)

    def load(self) -> "Network":
        """Load the network. Raise `InputError` if it is not the one that was resolved."""
        from farfield.features.networks.loading import load_expected

        with TORCH_LOCK, local_source(self.source, self.read_weights) as source:
            network = load_expected(source, self.identity, self.revision)
        if self.probes and not probes_agree(measure_probes(network), probes_of(self.features, self.probes)):
            raise InputError(
                f"{self.source.name} now computes other outputs than were recorded, so its embeddings would "
                "not match. A module that it imports, or a file that it reads, has changed. Restore that, or "
                "run the study with the change, and export again."
            )
        return network

    def extractor(self, network: "Network", device: str = "auto", *, compile: bool = False) -> "Extractor":
        """Put the loaded network on a device, ready to embed."""
        from farfield.features.extraction.devices import choose_device
        from farfield.features.extraction.extractor import Extractor

        precision, decoding = self.identity.precision, self.identity.decoding
        return Extractor(network, self.features, choose_device(device), precision, decoding, compile=compile)

    def embed(
        self, blocks: Iterable["Images"], extractor: "Extractor | None" = None, *, parallel: bool = True
    ) -> Generator[EmbeddedImages, None, None]:
        """Embed each block of images in turn, while the next ones are being decoded.

        An image that cannot be read is reported in its block. An error of the network is raised. Pass an
        `extractor` to reuse a loaded network. Without `parallel`, this thread decodes, which suits one image.
        """
        from farfield.features.extraction.extractor_group import ExtractorGroup

        extractor = extractor or self.extractor(self.load())
        with ExtractorGroup({self.digest: extractor}, workers=None if parallel else 0) as group:
            for block in group.embed(blocks):
                if block.failures:
                    raise block.failures[self.digest]
                yield EmbeddedImages(block.rows, block.embeddings[self.digest], block.unreadable)

    def to_json(self) -> dict[str, Json]:
        """Convert to the `backbone` entry of an export's card."""
        fields: dict[str, Json] = {
            "source": self.source.to_json(),
            "network": self.identity.to_json(),
            "revision": self.revision,
            "feature": self.features[0].settings(),
            "checked": self.checked,
            "exif_rotation": self.decoding.exif_rotation,
        }
        if self.decoding.pixel_range:
            fields["pixel_range"] = self.decoding.pixel_range
        if len(self.features) > 1:
            fields["inner_feature"] = self.features[1].settings()
        if self.probes:
            fields["probes"] = probes_of(self.features, self.probes)
        if self.packed_modules:
            fields["modules"] = self.packed_modules
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Backbone":
        features = (fields[name] for name in ("feature", "inner_feature") if name in fields)
        return cls(
            Source.from_json(fields["source"]),
            NetworkIdentity(**fields["network"]),
            fields["revision"],
            tuple(map(Feature.from_json, features)),
            stored_decoding(fields["exif_rotation"], fields.get("pixel_range")),
            checked=fields.get("checked", False),
            probes=fields.get("probes"),
            packed_modules=tuple(fields.get("modules", ())),
        )


def stored_decoding(exif_rotation: bool | None, pixel_range: Any) -> Decoding:
    """Make a `Decoding` from the values that a card or a catalog holds."""
    return Decoding(exif_rotation is not False, tuple(pixel_range) if pixel_range else None)


@contextlib.contextmanager
def local_source(source: Source, read_weights: ReadWeights | None) -> Iterator[Source]:
    """Yield a source that can be loaded. Weights from the store are put into a temporary file for it."""
    if read_weights is None:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights.safetensors")
        file.write_bytes(read_weights())
        yield dataclasses.replace(source, checkpoint=str(file))
