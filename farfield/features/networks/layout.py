"""Measuring which axis of a layer's output holds the channels, and which tokens are not patches."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from farfield.errors import InputError
from farfield.features.networks.network import Network, first_tensor


@dataclass(frozen=True)
class Layout:
    """A layer's output for one image. `channel_axis` counts the batch, and is None if nothing tells."""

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


def measure_layout(network: Network, layer: str | None, images: Tensor) -> Layout:
    """The layout of a layer's output, or of the last map. `images` are two that differ at every pixel."""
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
        shapes = _output_shapes(network, layer, images)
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
        return Layout(shape[1:], axis, calls=len(shapes))
    prefix, suffix = _extra_tokens(shape[1], extra_tokens, network.prefix_tokens)
    return Layout(shape[1:], axis, prefix, suffix, len(shapes))


def _output_shapes(network: Network, layer: str | None, images: Tensor) -> list[tuple[int, ...]]:
    """The shape of the layer's output, each time that it runs."""
    inputs = network.views(images)[0]
    if layer is None:
        last_map, _ = network.run(inputs)
        return [tuple(last_map.shape)] if isinstance(last_map, Tensor) else []
    shapes = []

    def hook(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        shapes.append(tuple(first_tensor(output, layer).shape))

    with network.layer(layer).register_forward_hook(hook):
        network.run(inputs)
    return shapes


def _learned_tokens(sequences: Tensor) -> dict[int, tuple[int, int]]:
    """How many tokens at each end are the same for two images, by the length of the sequence.

    Class and register tokens are parameters, so they do not depend on the image until attention mixes them.
    """
    differs = (sequences[0] != sequences[1]).any(1).tolist()
    if not any(differs):
        return {}  # a position embedding
    return {len(differs): (differs.index(True), differs[::-1].index(True))}


def _extra_tokens(length: int, measured: dict[int, tuple[int, int]], declared: int) -> tuple[int, int]:
    """The tokens before and after the patches, in a sequence of this length."""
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
    """The axis that does not grow with the image. If a network takes one size only, the shape must tell."""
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
    try:
        larger = images[:1].repeat_interleave(2, -1).repeat_interleave(2, -2)
        return _output_shapes(network, layer, larger)[-1]
    except Exception:  # each network refuses another size in a way of its own
        return None
