"""Building the networks to train, and saving each as one safetensors file that describes itself.

The networks for 32-pixel images have the part of timm's interface that farfield uses.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import timm
from torch import Tensor, nn

from farfield.anchoring.anchored import Anchored


class PooledNetwork(nn.Module):
    """A body, a global mean and a linear head."""

    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, classes)

    def forward_features(self, images: Tensor) -> Tensor:
        maps: Tensor = self.body(images)
        return maps

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = maps.mean((2, 3))
        return pooled if pre_logits else self.head(pooled)

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


class _WideBlock(nn.Module):
    """The pre-activation block of "Wide Residual Networks"."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.residual = nn.Sequential(*_unit(inputs, outputs, stride), _convolution(outputs, outputs))
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, maps: Tensor) -> Tensor:
        activated = self.activate(maps)
        total: Tensor = self.residual(activated) + (self.project(activated) if self.project else maps)
        return total


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def _unit(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    """Build a 3 x 3 convolution, a batch norm and a ReLU."""
    return [_convolution(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _small(classes: int) -> nn.Module:
    """Build five convolutions, of 7 million multiplications an image, for training on a CPU."""
    layers = [*_unit(3, 32, 2), *_unit(32, 64, 2), *_unit(64, 64), *_unit(64, 128, 2), *_unit(128, 128)]
    return PooledNetwork(nn.Sequential(*layers), 128, classes)


def _wrn_40_2(classes: int) -> nn.Module:
    layers: list[nn.Module] = [_convolution(3, 16)]
    for inputs, outputs, stride in ((16, 32, 1), (32, 64, 2), (64, 128, 2)):
        layers += [_WideBlock(inputs, outputs, stride), *(_WideBlock(outputs, outputs, 1) for _ in range(5))]
    network = PooledNetwork(nn.Sequential(*layers, nn.BatchNorm2d(128), nn.ReLU()), 128, classes)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network


def _resnet18(classes: int) -> Any:
    """Build a ResNet-18 with a 3 x 3 stem that keeps the resolution."""
    network = timm.create_model("resnet18", num_classes=classes)
    network.conv1, network.maxpool = _convolution(3, 64), nn.Identity()
    return network


SMALL_IMAGE_NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "small": _small,
    "resnet18-cifar": _resnet18,
    "wrn-40-2": _wrn_40_2,
}


@dataclass(frozen=True)
class NetworkCard:
    """The architecture and settings that rebuild a trained network from its weights."""

    architecture: str
    classes: list[str]
    preprocessing: dict[str, Any]
    anchored: bool


def build(card: NetworkCard) -> nn.Module:
    """Build the card's network, untrained and without anchoring."""
    if card.architecture in SMALL_IMAGE_NETWORKS:
        return SMALL_IMAGE_NETWORKS[card.architecture](len(card.classes))
    config = timm.get_pretrained_cfg(card.architecture, allow_unregistered=True)
    size = {"img_size": card.preprocessing["input_size"][1]} if config and config.fixed_input_size else {}
    network: nn.Module = timm.create_model(card.architecture, num_classes=len(card.classes), **size)
    return network


def plain_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make tensors fit for safetensors: detached, contiguous and on the CPU."""
    return {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}


def dump_trained(model: nn.Module, card: NetworkCard) -> bytes:
    """Encode a network's weights and its card as a safetensors file."""
    return safetensors.torch.save(plain_tensors(model.state_dict()), {"farfield": json.dumps(vars(card))})


def load_trained(file: str) -> tuple[nn.Module, NetworkCard]:
    """Rebuild the network in a file of `dump_trained`, in evaluation mode, and return it with its card."""
    with safetensors.safe_open(file, "pt") as opened:
        card = NetworkCard(**json.loads(opened.metadata()["farfield"]))
    model = Anchored(build(card)) if card.anchored else build(card)
    model.load_state_dict(safetensors.torch.load_file(file))
    return model.eval(), card
