"""Networks for 32-pixel images, with the part of timm's interface that farfield uses."""

from collections.abc import Callable
from typing import Any

import timm
from torch import Tensor, nn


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
    return [_convolution(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _small(classes: int) -> nn.Module:
    """Five convolutions and 7 million multiplications an image, for training on a CPU."""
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
    """ResNet-18 with a 3 x 3 stem that keeps the resolution."""
    network = timm.create_model("resnet18", num_classes=classes)
    network.conv1, network.maxpool = _convolution(3, 64), nn.Identity()
    return network


SMALL_IMAGE_NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "small": _small,
    "resnet18-cifar": _resnet18,
    "wrn-40-2": _wrn_40_2,
}
