"""A trained network as one safetensors file that describes itself."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import timm
from torch import Tensor, nn

from farfield.anchoring.anchored import Anchored
from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS


@dataclass(frozen=True)
class NetworkCard:
    """What is needed to rebuild a network around its weights."""

    architecture: str
    classes: list[str]
    preprocessing: dict[str, Any]
    anchored: bool


def build(card: NetworkCard) -> nn.Module:
    """The untrained, unanchored network."""
    if card.architecture in SMALL_IMAGE_NETWORKS:
        return SMALL_IMAGE_NETWORKS[card.architecture](len(card.classes))
    config = timm.get_pretrained_cfg(card.architecture, allow_unregistered=True)
    size = {"img_size": card.preprocessing["input_size"][1]} if config and config.fixed_input_size else {}
    network: nn.Module = timm.create_model(card.architecture, num_classes=len(card.classes), **size)
    return network


def plain_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}


def dump_trained(model: nn.Module, card: NetworkCard) -> bytes:
    return safetensors.torch.save(plain_tensors(model.state_dict()), {"farfield": json.dumps(vars(card))})


def load_trained(file: str) -> tuple[nn.Module, NetworkCard]:
    with safetensors.safe_open(file, "pt") as opened:
        card = NetworkCard(**json.loads(opened.metadata()["farfield"]))
    model = Anchored(build(card)) if card.anchored else build(card)
    model.load_state_dict(safetensors.torch.load_file(file))
    return model.eval(), card
