"""Loading any kind of backbone, and recording what was loaded."""

import dataclasses
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.backbones.network import Embedder, Network, weights_digest
from farfield.features.backbones.options import Feature
from farfield.features.backbones.sources import Source


@dataclass(frozen=True)
class Resolved:
    """`network` is all that decides the activations. `head` is a weight (K, d) and a bias (K,)."""

    network: dict[str, Any]
    revision: str | None
    width: int
    head: tuple[Array, Array] | None
    head_classes: list[str] | None


def load_network(source: Source) -> Network:
    network: Network = importlib.import_module(source.loader).load(source)
    return network


def identify(source: Source, network: Network) -> dict[str, Any]:
    return {
        "kind": source.kind,
        "architecture": network.architecture,
        "arguments": dict(source.arguments),
        "weights": weights_digest(network.module),
        "preprocessing": dict(network.preprocessing),
        "precision": source.precision,
    }


def load_expected(source: Source, expected: Mapping[str, Any], revision: str | None) -> Network:
    """The network that was resolved earlier. Any other is refused."""
    network = load_network(dataclasses.replace(source, revision=revision))
    for name, value in identify(source, network).items():
        if value != expected[name]:
            raise InputError(
                f"{source.checkpoint or source.name} now has other {name} than were recorded ({value}, not "
                f"{expected[name]}), so its embeddings would not match. Restore it, or run the study "
                "with the change."
            )
    return network


@torch.inference_mode()
def resolve(source: Source, network: Network, feature: Feature) -> Resolved:
    """Learn a feature's width, and its head if a linear one reproduces the network's logits."""
    noise = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)
    images = network.transform(Image.fromarray(noise))[None]
    (embedding,) = Embedder(network, [feature])(images)
    head = None
    if feature == Feature() and isinstance(network.head, nn.Linear | nn.Conv2d) and network.logits:
        weight = network.head.weight.flatten(1).float()
        bias = torch.zeros(len(weight)) if network.head.bias is None else network.head.bias.float()
        logits = network.logits(images).float()
        fits = weight.shape[1] == embedding.shape[1] and logits.shape == (1, len(weight))
        if fits and torch.allclose(
            embedding @ weight.T + bias, logits, atol=1e-3 * (1 + float(logits.abs().max()))
        ):
            head = weight.detach().numpy().copy(), bias.detach().numpy().copy()
    classes = list(network.head_classes) if head and network.head_classes else None
    return Resolved(identify(source, network), network.revision, embedding.shape[1], head, classes)
