"""Checking a feature by running its network: what it pools, that it is repeatable, and its linear head."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from farfield._utils.arrays import Array
from farfield.errors import InputError, pluralise
from farfield.features.networks.conflicts import unused_adapters
from farfield.features.networks.layout import measure_layout, watching
from farfield.features.networks.network import Embedder, Network, no_class_token
from farfield.features.networks.options import Feature

_REPEAT_TOLERANCE = 1e-4
_BATCH_TOLERANCE = 2e-2  # quantised networks scale by the batch's range, and so differ by about 1e-2
_PASSES_IF_RANDOM = 8
_TRANSFORM_REPEATS = 20  # a random flip then slips through once in a million
_USUAL_SIDES = (32, 28, 64, 96, 128, 224, 256)


@dataclass(frozen=True)
class FeatureChoice:
    """A feature with its measured layout, and in words. `correction` says which default was wrong."""

    feature: Feature
    description: str
    correction: str | None = None
    notes: tuple[str, ...] = ()


def probe_images(network: Network) -> Tensor:
    """Make two preprocessed noise images (2, C, H, W), of a size that the network accepts.

    A transform that does not resize passes on the data's own size, and the network may accept no other.
    """
    images = _noise(network, 64, 80)
    if images.shape[-2:] != (64, 80):
        return images
    candidates = itertools.chain([images], (_noise(network, side, side) for side in _USUAL_SIDES))
    return next((candidate for candidate in candidates if _accepts(network, candidate)), images)


def _accepts(network: Network, images: Tensor) -> bool:
    """Check whether the network runs on these images, and gives a row for each."""
    try:
        return len(network.run(images)[1]) == len(images)
    except (RuntimeError, AssertionError, ValueError):
        return False


def _noise(network: Network, height: int, width: int) -> Tensor:
    """Make two preprocessed images that differ at every pixel, and refuse a random transform."""
    generator = np.random.default_rng(0)
    pictures = [Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)) for _ in range(2)]
    tensors = [network.transform(picture) for picture in pictures]
    if not isinstance(tensors[0], Tensor):
        raise InputError(
            f"The transform of {network.architecture} must return a tensor, not a "
            f"{type(tensors[0]).__name__}."
        )
    repeats = (network.transform(pictures[0]) for _ in range(_TRANSFORM_REPEATS))
    if not all(repeat.shape == tensors[0].shape and repeat.equal(tensors[0]) for repeat in repeats):
        raise InputError(
            f"The transform of {network.architecture} gives another tensor each time for one image. Use the "
            "evaluation transform, without random crops or flips."
        )
    images = torch.stack(tensors)
    if not images.is_floating_point():
        return images
    return images + torch.from_numpy(generator.normal(0, 0.05, images.shape)).to(images.dtype)


def check_feature(
    network: Network, feature: Feature, images: Tensor, *, returns_logits: bool
) -> FeatureChoice:
    """Measure what `feature` reads, and correct it where the network's defaults would read something else."""
    if conflicts := [*network.conflicts(), *unused_adapters(network.notes)]:
        raise InputError(" ".join(conflicts))
    if feature != Feature():
        return _check_pooling(network, feature, images)
    if returns_logits and (head := find_head(network, images)) is not None:
        return FeatureChoice(
            Feature(input_of=head),
            f"the input of its head `{head}`",
            "its embedding should be the input of its head, not its logits",
        )
    if network.has_pooled_output(images):
        return FeatureChoice(feature, network.default_embedding)
    if network.has_separate_class_token:
        token = _check_pooling(network, Feature(pool="token"), images)
        return dataclasses.replace(token, correction="its embedding should be its class token")
    if measure_layout(network, None, images).prefix_tokens:
        return FeatureChoice(feature, "the class token")
    mean = _check_pooling(network, Feature(pool="avg"), images)
    return dataclasses.replace(
        mean, correction="it has no class token, so its embedding should be the mean of its last map"
    )


def _check_pooling(network: Network, feature: Feature, images: Tensor) -> FeatureChoice:
    """Measure the layout of the layer that `feature` pools, and record where it is not the default."""
    layout = measure_layout(network, feature.layer, images)
    place = f"`{feature.layer}`" if feature.layer else "the last map"
    notes = (
        [f"{place} runs {layout.calls} times in a pass, and the last is used."] if layout.calls > 1 else []
    )
    if len(layout.shape) == 1:
        if feature.pool != "avg":
            raise InputError(
                f"`pool: {feature.pool}` has no effect, since {place} gives a vector. Remove it."
            )
        return FeatureChoice(feature, f"the output of {place}", notes=tuple(notes))
    if feature.pool == "token":
        if not layout.prefix_tokens or network.first_token_is_register:
            raise no_class_token(network)
        if not network.prefix_tokens:
            feature = dataclasses.replace(feature, prefix_tokens=layout.prefix_tokens)
        return FeatureChoice(feature, f"the class token of {place}", notes=tuple(notes))

    correction = None
    axis = network.default_channel_axis(len(layout.shape) + 1)
    if layout.channel_axis is None:
        raise InputError(
            f"{place} of {network.architecture} has the shape {layout.shape}, in which farfield cannot tell "
            "the channels from the positions. Name another layer, in `layer:` or `fuse:`."
        )
    if layout.channel_axis != axis:
        axis = layout.channel_axis
        feature = dataclasses.replace(feature, channel_axis=axis)
        correction = f"{place} has its channels on axis {axis}, which should not be pooled"
    extra_tokens = layout.prefix_tokens + layout.suffix_tokens
    if len(layout.shape) == 2 and (layout.prefix_tokens != network.prefix_tokens or layout.suffix_tokens):
        feature = dataclasses.replace(
            feature, prefix_tokens=layout.prefix_tokens, suffix_tokens=layout.suffix_tokens
        )
        correction = correction or (
            f"{place} has {pluralise(extra_tokens, 'token')} besides its patches, not {network.prefix_tokens}"
        )
    positions = int(np.prod(layout.shape)) // layout.shape[axis - 1] - extra_tokens
    description = f"the {'maximum' if feature.pool == 'max' else 'mean'} of {place} over "
    description += pluralise(positions, "position")
    if extra_tokens:
        description += f", leaving out {pluralise(extra_tokens, 'other token')}"
    return FeatureChoice(feature, description, correction, tuple(notes))


def repeatable_embedding(network: Network, feature: Feature, images: Tensor) -> Tensor:
    """Embed `images` as (N, d), and refuse rows that change in a second pass or another batch size."""
    embedder = Embedder(network, [feature])
    random_state = torch.get_rng_state()
    rows: Tensor = embedder(images)[0]
    if not rows.isfinite().all():
        raise InputError(f"{network.architecture} gave NaN or infinity for a test image. Check its weights.")
    draws_numbers = not random_state.equal(torch.get_rng_state())
    for _ in range(_PASSES_IF_RANDOM if draws_numbers else 1):
        if not _agree(embedder(images)[0], rows, _REPEAT_TOLERANCE):
            remedy = "Turn off whatever stays random in evaluation, such as dropout or masking."
            if getattr(getattr(network.module, "config", None), "mask_ratio", 0):
                remedy = "It masks patches at random: turn that off with `arguments: {mask_ratio: 0}`."
            raise InputError(f"Two passes of {network.architecture} over the same images differ. {remedy}")
    if len(rows) != len(images) or not _agree(embedder(images[:1])[0], rows[:1], _BATCH_TOLERANCE):
        raise InputError(
            f"An image's embedding by {network.architecture} depends on the other images in its batch. The "
            "batch must be the first axis, and batch norm must use its running statistics."
        )
    return rows


def _agree(rows: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Check that rows match, within `tolerance` times the largest expected value."""
    return rows.shape == expected.shape and bool(
        (rows - expected).abs().max() <= tolerance * expected.abs().max()
    )


def linear_head(layer: nn.Module | None, embedding: Tensor, output: Tensor) -> tuple[Array, Array] | None:
    """Return the layer's weight (K, d) and bias (K,), if they turn `embedding` (N, d) into `output`.

    The network's `output` (N, K) may be the logits, or their softmax or its logarithm.
    """
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        return None
    weight = layer.weight.detach().flatten(1).float()
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach().float()
    output = output.flatten(1).float()
    if weight.shape[1] != embedding.shape[1] or output.shape != (len(embedding), len(weight)):
        return None
    logits = embedding @ weight.T + bias
    tolerance = 1e-3 * float(output.abs().max())
    forms = (logits, logits.log_softmax(1), logits.softmax(1))
    if any(torch.allclose(form, output, rtol=0, atol=tolerance) for form in forms):
        return weight.numpy().copy(), bias.numpy().copy()
    return None


def find_head(network: Network, images: Tensor) -> str | None:
    """Find the name of the linear layer that gives the network's output, if there is one."""
    layers = network.layers
    inputs: dict[str, Tensor] = {}

    def observe(name: str, arguments: Any, _output: Any) -> None:
        if isinstance(layers[name], nn.Linear | nn.Conv2d) and arguments and arguments[0].ndim > 1:
            inputs[name] = arguments[0].flatten(1).to(torch.float32, copy=True)

    with watching(network, observe):
        _, output = network.run(images)
    return next((name for name in reversed(inputs) if linear_head(layers[name], inputs[name], output)), None)
