"""Measuring a network's layers: their channel axes and extra tokens, and which is the inner layer."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from farfield.errors import InputError
from farfield.features.networks.network import Network, first_tensor

_INNER_DEPTH = 0.75  # of the fused detector's inner layer, as a share of the stages


@dataclass(frozen=True)
class LayerLayout:
    """A layer's output for one image. `channel_axis` counts the batch axis, and is None if unknown."""

    shape: tuple[int, ...]
    channel_axis: int | None
    prefix_tokens: int = 0
    suffix_tokens: int = 0
    calls: int = 1
    """How often the layer runs in one pass."""


@contextlib.contextmanager
def watching(network: Network, observe: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Call `observe(name, inputs, output)` whenever a layer has run."""
    with contextlib.ExitStack() as hooks:
        for name, layer in network.layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):

                def hook(_layer: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
                    observe(name, inputs, output)

                hooks.enter_context(layer.register_forward_hook(hook))
        yield


def measure_layout(network: Network, layer: str | None, images: Tensor) -> LayerLayout:
    """Measure the layout of a layer's output, or of the last feature map if `layer` is None.

    `images` (2, C, H, W) must differ at every pixel.
    """
    grids: set[int] = set()
    extra_tokens: dict[int, tuple[int, int]] = {}

    def observe(_name: str, inputs: Any, output: Any) -> None:
        for tensor in (*inputs, output):
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (2,):
                continue
            if tensor.ndim == 4:
                grids.add(tensor.shape[2] * tensor.shape[3])
            elif tensor.ndim == 3 and tensor.shape[1] not in extra_tokens:
                extra_tokens.update(_learned_tokens(tensor))

    with watching(network, observe):
        shapes = list(_output_shapes(network, layer, images))
    where = f"The layer {layer!r}" if layer else "The last map"
    if not shapes:
        raise InputError(f"Name a `layer:` that {network.architecture} runs, to pool its output.")
    shape = shapes[-1]
    if len(shape) < 2 or shape[0] != len(images):
        raise InputError(
            f"{where} of {network.architecture} gives the shape {shape} for {len(images)} images, so its "
            "first axis is not the batch. Name a `layer:` that holds it, such as a whole block."
        )
    axis = _channel_axis(network, layer, images, shape, grids, extra_tokens)
    if len(shape) != 3 or axis == 1:
        return LayerLayout(shape[1:], axis, calls=len(shapes))
    prefix, suffix = _extra_tokens(shape[1], extra_tokens, network.prefix_tokens)
    return LayerLayout(shape[1:], axis, prefix, suffix, len(shapes))


def _output_shapes(network: Network, layer: str | None, images: Tensor) -> Iterator[tuple[int, ...]]:
    """Yield the shape of the layer's output for each time that it runs, even if a later layer then raises."""
    inputs = network.views(images)[0]
    if layer is None:
        last_map, _ = network.run(inputs)
        yield from [tuple(last_map.shape)] if isinstance(last_map, Tensor) else []
        return
    shapes = []

    def hook(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        shapes.append(tuple(first_tensor(output, layer).shape))

    try:
        with network.layer(layer).register_forward_hook(hook):
            network.run(inputs)
    finally:
        yield from shapes


def _learned_tokens(sequences: Tensor) -> dict[int, tuple[int, int]]:
    """Count the tokens at each end of (2, L, d) that are equal for both images, as {L: (start, end)}.

    Class and register tokens are parameters, so they do not depend on the image until attention mixes them.
    """
    differs = (sequences[0] != sequences[1]).any(1).tolist()
    if not any(differs):
        return {}  # a position embedding
    return {len(differs): (differs.index(True), differs[::-1].index(True))}


def _extra_tokens(length: int, measured: dict[int, tuple[int, int]], declared: int) -> tuple[int, int]:
    """Count the tokens before and after the patches, in a sequence of this length."""
    prefix, suffix = measured.get(length, (0, 0))
    if prefix or suffix or _is_square(length):
        return prefix, suffix
    # A network that pools its patches between stages carries its class token along, already mixed.
    earlier = [count for count, _ in measured.values()] + [declared]
    return next((count for count in earlier if 0 < count < length and _is_square(length - count)), 0), 0


def _is_square(number: int) -> bool:
    return math.isqrt(number) ** 2 == number


def _channel_axis(
    network: Network,
    layer: str | None,
    images: Tensor,
    shape: tuple[int, ...],
    grids: set[int],
    extra_tokens: dict[int, tuple[int, int]],
) -> int | None:
    """Find the axis that does not grow with the image. If the size is fixed, infer it from the shape.

    `grids` holds the numbers of positions in the network's feature maps.
    """
    if len(shape) == 2:
        return 1
    if len(shape) == 4 and images.ndim == 4 and images.shape[2] == images.shape[3]:
        first_could_be, last_could_be = shape[2] == shape[3], shape[1] == shape[2]
        if first_could_be != last_could_be:
            return 1 if first_could_be else 3
    if larger := _shape_at_twice_the_size(network, layer, images):
        fixed = [axis for axis in range(1, len(shape)) if larger[axis : axis + 1] == shape[axis : axis + 1]]
        if len(fixed) == 1:
            return fixed[0]
    if len(shape) == 3:
        if any(extra_tokens.get(shape[1], ())):
            return 2
        patch_counts = {grid // 4**merges for grid in grids for merges in range(4)}
        return 1 if shape[2] in grids and shape[1] not in patch_counts else 2
    long_axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    return long_axes[0] if len(long_axes) == 1 else None


def _shape_at_twice_the_size(network: Network, layer: str | None, images: Tensor) -> tuple[int, ...] | None:
    shapes: list[tuple[int, ...]] = []
    with contextlib.suppress(Exception):  # each network refuses another size in a way of its own
        larger = images[:1].repeat_interleave(2, -1).repeat_interleave(2, -2)
        shapes.extend(_output_shapes(network, layer, larger))
    return shapes[-1] if shapes else None


def inner_layer(network: Network, images: Tensor) -> str:
    """Choose the layer at about three quarters of the depth: a ResNet's `layer3`, or block 9 of 12.

    `images` are sent through the network, since only a layer that runs can be read.
    """
    running: list[str] = []
    with watching(network, lambda name, _inputs, _output: running.append(name)):
        network.run(network.views(images)[0])
    for stages in (_declared_stages(network), _largest_stack(network, running)):
        if len(stages) > 1:
            stage = stages[min(int(_INNER_DEPTH * len(stages) + 0.5), len(stages) - 1) - 1]
            # A list of blocks never runs itself, and its output is that of its last block.
            if parts := [name for name in running if f"{name}.".startswith(f"{stage}.")]:
                return parts[-1]
    raise InputError(
        f"{network.architecture} has no stack of stages or blocks to choose from. Name a layer at about "
        "three quarters of its depth, as in `fuse: layer3`."
    )


def _declared_stages(network: Network) -> list[str]:
    """List the stages or blocks that timm declares. Of five stages or more, the stem is left out."""
    declared = getattr(network.inner or network.module, "feature_info", ())
    stages = [stage for stage in declared if stage["module"]]
    if len({stage["reduction"] for stage in stages}) > 1:
        stages = stages[-4:]
    return [stage["module"] for stage in stages]


def _largest_stack(network: Network, running: list[str]) -> list[str]:
    """List the members of the `Sequential` or `ModuleList` with the most parameters that runs."""
    parents = {name.rsplit(".", depth)[0] for name in running for depth in range(name.count(".") + 1)}
    stacks = {}
    for name, layer in network.layers.items():
        if name in parents and isinstance(layer, nn.ModuleList | nn.Sequential):
            members = [
                f"{name}.{child}" for child, member in layer.named_children() if _parameter_count(member)
            ]
            if len(members) > 1:
                stacks[_parameter_count(layer)] = members
    return stacks[max(stacks)] if stacks else []


def _parameter_count(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())
