"""Networks that farfield trained. `Source.checkpoint` is their safetensors file."""

import dataclasses

from farfield.anchoring.anchored import Anchored
from farfield.anchoring.architectures import load_trained
from farfield.features.networks.from_timm import adapt
from farfield.features.networks.network import Network
from farfield.features.networks.sources import Source


def load(source: Source) -> Network:
    assert source.checkpoint
    model, card = load_trained(source.checkpoint)
    inner = model.network if isinstance(model, Anchored) else model
    network = adapt(inner, card.architecture, card.preprocessing, head_classes=card.classes)
    if not isinstance(model, Anchored):
        return network
    return dataclasses.replace(network, module=model.eval(), logits=model, views=model.views, inner=inner)
