"""Choosing the inner layer of the fused detector."""

from torch import Tensor, nn

from farfield.errors import InputError
from farfield.features.networks.layout import watching
from farfield.features.networks.network import Network

_DEPTH = 0.75


def inner_layer(network: Network, images: Tensor) -> str:
    """The layer at about three quarters of the depth: `layer3` of a ResNet, or the 9th of 12 blocks.

    `images` are sent through the network, since only a layer that runs can be read.
    """
    running: list[str] = []
    with watching(network, lambda name, _inputs, _output: running.append(name)):
        network.run(network.views(images)[0])
    for stages in (_declared_stages(network), _largest_stack(network, running)):
        if len(stages) > 1:
            stage = stages[min(int(_DEPTH * len(stages) + 0.5), len(stages) - 1) - 1]
            # A list of blocks never runs itself, and its output is that of its last block.
            if parts := [name for name in running if f"{name}.".startswith(f"{stage}.")]:
                return parts[-1]
    raise InputError(
        f"{network.architecture} has no stack of stages or blocks to choose from. Name a layer at about "
        "three quarters of its depth, as in `fuse: layer3`."
    )


def _declared_stages(network: Network) -> list[str]:
    """timm's own list of stages, or of blocks. Of five stages or more, the first is the stem."""
    declared = getattr(network.inner or network.module, "feature_info", ())
    stages = [stage for stage in declared if stage["module"]]
    if len({stage["reduction"] for stage in stages}) > 1:
        stages = stages[-4:]
    return [stage["module"] for stage in stages]


def _largest_stack(network: Network, running: list[str]) -> list[str]:
    """The members of the list of layers that has the most weights, among those that run on an image."""
    parents = {name.rsplit(".", depth)[0] for name in running for depth in range(name.count(".") + 1)}
    stacks = {}
    for name, layer in network.layers.items():
        if name in parents and isinstance(layer, nn.ModuleList | nn.Sequential):
            members = [f"{name}.{child}" for child, member in layer.named_children() if _size(member)]
            if len(members) > 1:
                stacks[_size(layer)] = members
    return stacks[max(stacks)] if stacks else []


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())
