"""The one shape that every kind of backbone is given."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from farfield._utils.hashing import DIGEST_BYTES
from farfield.errors import InputError, suggestion
from farfield.features.backbones.options import Feature


@dataclass(frozen=True)
class Network:
    """A loaded network.

    `run` gives the last feature map (None if it has none) and the default embedding. `logits` is the
    network's own classification, which `head` should reproduce from that embedding. An anchored network
    has several `views` of an image, its embedding is their mean, and its layers go by their names in
    `inner`. `save` writes a folder, for a network that cannot be rebuilt from its weights alone.
    """

    module: nn.Module
    run: Callable[[Tensor], tuple[Tensor | None, Tensor]]
    transform: Callable[[Image.Image], Tensor]
    architecture: str
    preprocessing: Mapping[str, Any]
    head: nn.Module | None = None
    logits: Callable[[Tensor], Tensor] | None = None
    head_classes: Sequence[str] | None = None
    revision: str | None = None
    prefix_tokens: int = 0
    maps_are_channels_last: bool = False
    views: Callable[[Tensor], list[Tensor]] = lambda images: [images]
    inner: nn.Module | None = None
    save: Callable[[str], object] | None = None


def weights_digest(module: nn.Module) -> str:
    """A digest of the values themselves, whatever file they came from."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked"):
            hasher.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
            hasher.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.digest()[:DIGEST_BYTES].hex()


class Embedder(nn.Module):
    """Preprocessed images in, one (N, d) tensor for each feature out, all from one forward pass."""

    def __init__(self, network: Network, features: Sequence[Feature]) -> None:
        super().__init__()
        self.module, self._network, self._features = network.module, network, features
        self._layers = layers = dict((network.inner or network.module).named_modules())
        for feature in features:
            if feature.layer and feature.layer not in layers:
                choices = [name for name in layers if name and name.count(".") <= feature.layer.count(".")]
                raise InputError(
                    f"{network.architecture} has no layer {feature.layer!r}. "
                    f"{suggestion(feature.layer, choices)}"
                )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        views = [self._embed(view) for view in self._network.views(images)]
        return (
            views[0]
            if len(views) == 1
            else tuple(torch.stack(same).mean(0) for same in zip(*views, strict=True))
        )

    def _embed(self, inputs: Tensor) -> tuple[Tensor, ...]:
        found: dict[Feature, Tensor] = {}

        def tap(feature: Feature) -> Callable[..., None]:
            def hook(_module: nn.Module, _inputs: Any, output: Any) -> None:
                # Pooled at once, since a later layer may overwrite it in place.
                found[feature] = self._pool(output if isinstance(output, Tensor) else output[0], feature)

            return hook

        hooks = [self._layers[f.layer].register_forward_hook(tap(f)) for f in self._features if f.layer]
        try:
            last_map, default = self._network.run(inputs)
        finally:
            for handle in hooks:
                handle.remove()
        for feature in self._features:
            if feature.layer is None and feature.pool is None:
                found[feature] = default.flatten(1)
            elif feature.layer is None and last_map is not None:
                found[feature] = self._pool(last_map, feature)
            elif feature not in found:
                raise InputError(
                    f"Name a `layer:` that {self._network.architecture} runs, to pool its output."
                )
        return tuple(found[feature].float() for feature in self._features)

    def _pool(self, activations: Tensor, feature: Feature) -> Tensor:
        if activations.ndim == 2:
            return activations.clone()
        prefix = self._network.prefix_tokens if activations.ndim == 3 else 0
        if feature.pool == "token":
            if not prefix:
                raise InputError(
                    f"`pool: token` needs a class token, and {self._network.architecture} has none here."
                )
            return activations[:, 0].clone()
        if activations.ndim == 4 and not self._network.maps_are_channels_last:
            activations = activations.permute(0, 2, 3, 1)
        positions = activations.flatten(1, -2)[:, prefix:]
        return positions.amax(1) if feature.pool == "max" else positions.mean(1)
