"""An exported detector's network: describing it, packing it, and loading it again."""

import dataclasses
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from PIL import Image

from farfield._utils.arrays import Array
from farfield._utils.plugins import source_file
from farfield.anchoring.saving import plain_tensors
from farfield.deploy.given_images import ImageLike, for_loader
from farfield.deploy.image_sets import decoding_of
from farfield.errors import InputError
from farfield.features.extraction.devices import choose_device
from farfield.features.extraction.extractor import Extractor
from farfield.features.extraction.extractor_group import embed_images
from farfield.features.extraction.pieces import GivenPicture
from farfield.features.networks.loading import load_expected, resolve
from farfield.features.networks.network import Network
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import Source

log = logging.getLogger(__name__)


def load_backbone(backbone: Mapping[str, Any], source: Source) -> Network:
    """Load the network that the detector was fitted on, from where its files lie. Any other is refused."""
    network = load_expected(source, backbone["network"], backbone["revision"])
    if not backbone.get("checked"):
        _warn_of_faults(source, network, Feature.from_json(backbone["feature"]))
    return network


def _warn_of_faults(source: Source, network: Network, feature: Feature) -> None:
    """Check a network that was fitted unchecked. It keeps embedding as it was fitted, whatever is found."""
    try:
        resolved = resolve(source, network, feature)
    except InputError as error:
        fault = str(error)
    else:
        if resolved.correction:
            fault = f"{resolved.correction}."
        elif resolved.may_embed_logits:
            fault = f"{resolved.no_head}."
        else:
            return
    log.warning(
        "This detector was fitted by release 0.1.0, and embeds as it did then. The checks of %s now say: %s "
        "Run the study again, and export again.",
        network.architecture,
        fault,
    )


def pack_weights(backbone: Mapping[str, Any], source: Source, folder: Path) -> Source:
    """Write the weights into `folder`, and return the source that loads them from there."""
    network = load_backbone(backbone, source)
    if network.save:
        network.save(str(folder / "backbone"))
        return dataclasses.replace(source, name=str(folder / "backbone"))
    tensors = {name: tensor.clone() for name, tensor in plain_tensors(network.module.state_dict()).items()}
    (file := folder / "weights.safetensors").write_bytes(safetensors.torch.save(tensors))
    if source.folder and (code := Path(source_file(source.name, source.folder))).parent == Path(
        source.folder
    ):
        shutil.copyfile(code, folder / code.name)
        source = dataclasses.replace(source, folder=str(folder))
    return dataclasses.replace(source, checkpoint=str(file), weights=None)  # the file holds that entry alone


def features_of(backbone: Mapping[str, Any]) -> list[Feature]:
    """The embedding, and for `fused` the inner layer."""
    return [Feature.from_json(backbone[name]) for name in ("feature", "inner_feature") if name in backbone]


class ImageEmbedder:
    """Embeds images just as the detector's study did."""

    def __init__(self, backbone: Mapping[str, Any], network: Network, device: str) -> None:
        self._backbone, self.network, self._device = backbone, network, choose_device(device)
        self._extractor = self.new_extractor()

    def new_extractor(self, *, freeze: bool = False) -> Extractor:
        described = self._backbone["network"]
        return Extractor(
            self.network,
            features_of(self._backbone),
            self._device,
            described["precision"],
            described.get("decoding", "exact"),
            freeze=freeze,
        )

    def __call__(self, images: Iterable[ImageLike]) -> Array:
        return self.layers(images)[0]

    def layers(self, images: Iterable[ImageLike]) -> list[Array]:
        """The embeddings, and for `fused` the rows of the inner layer."""
        return embed_images(self._extractor, list(map(self._picture, images)))

    def open(self, image: ImageLike) -> Image.Image:
        return self._picture(image).open(self._extractor.view.least_side)

    def _picture(self, image: ImageLike) -> GivenPicture:
        return GivenPicture(for_loader(image), decoding_of(self._backbone))
