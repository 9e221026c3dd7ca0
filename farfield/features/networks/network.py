"""The interface that every kind of backbone is adapted to, and reading embeddings through it."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from farfield._utils.hashing import DIGEST_BYTES
from farfield.errors import InputError, suggestion
from farfield.features.networks.options import Feature


@dataclass(frozen=True)
class Network:
    """A loaded network."""

    module: nn.Module
    run: Callable[[Tensor], tuple[Tensor | None, Tensor]]
    """Maps images (N, C, H, W) to the last feature map, or None, and the default embedding (N, d)."""
    transform: Callable[[Image.Image], Tensor]
    architecture: str
    preprocessing: Mapping[str, Any]
    head: nn.Module | None = None
    logits: Callable[[Tensor], Tensor] | None = None
    """The network's own classification, which `head` should reproduce from the default embedding."""
    head_classes: Sequence[str] | None = None
    revision: str | None = None
    prefix_tokens: int = 0
    maps_are_channels_last: bool = False
    """With `prefix_tokens`, the layout that pooling assumes where a `Feature` does not state one."""
    views: Callable[[Tensor], list[Tensor]] = lambda images: [images]
    """An anchored network has several views of an image, and its embedding is their mean."""
    inner: nn.Module | None = None
    """The module that layer names are relative to, if that is not `module`."""
    save: Callable[[str], object] | None = None
    """Writes a folder, for a network that cannot be rebuilt from its weights alone."""
    saved_tensors: Callable[[], Mapping[str, Tensor]] | None = None
    """The weights as its checkpoint names them, for a library that renames them on loading."""
    has_pooled_output: Callable[[Tensor], bool] = lambda images: True
    """Without one, the default embedding is the first token of the last map."""
    first_token_is_register: bool = False
    has_separate_class_token: bool = False
    """Whether the library returns the class token apart from the last map, to which `run` joins it."""
    default_embedding: str = "the classifier's input"
    no_head: str = "the network has no classifier"
    """Why `head` is None."""
    entry: str | None = None
    """Which part of its checkpoint was loaded."""
    notes: Sequence[str] = ()
    """What loading assumed or left out."""
    conflicts: Callable[[], Sequence[str]] = tuple
    """Lists how the study contradicts the network's files. An export that was fitted so still loads."""
    code_files: Callable[[], list[str]] = list
    """Lists the files of a factory's own modules."""

    @property
    def layers(self) -> dict[str, nn.Module]:
        """Map each submodule's dotted name to the submodule."""
        return dict((self.inner or self.module).named_modules())

    def layer(self, name: str) -> nn.Module:
        """Look up a submodule by name, or raise `InputError` with a suggestion."""
        layers = self.layers
        if name not in layers:
            choices = [choice for choice in layers if choice and choice.count(".") <= name.count(".")]
            raise InputError(f"{self.architecture} has no layer {name!r}. {suggestion(name, choices)}")
        if isinstance(layers[name], torch.jit.ScriptModule):
            raise InputError(f"{self.architecture} is TorchScript, so its layers cannot be read.")
        return layers[name]

    def default_channel_axis(self, dimensions: int) -> int:
        """Return the channel axis to assume for an output with this many dimensions."""
        return 1 if dimensions == 4 and not self.maps_are_channels_last else dimensions - 1


@dataclass(frozen=True)
class ProcessorTransform:
    """A transformers image processor as a transform."""

    processor: Any
    is_grey: bool = False

    def __call__(self, image: Image.Image) -> Tensor:
        options = {"do_convert_rgb": False} if self.is_grey else {}
        image = image.convert("L") if self.is_grey else image
        inputs = self.processor(images=image, return_tensors="pt", **options)
        pixels: Tensor = inputs["pixel_values"][0]
        if pixels.ndim < 3:
            raise InputError(
                f"{type(self.processor).__name__} cuts each image into patches, and its network needs "
                f"{', '.join(inputs)}. farfield passes it one image tensor. Use a variant of fixed "
                "resolution, or a `factory:` that makes those inputs."
            )
        return pixels


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Compute a digest of the names and values of a network's tensors, whatever file they came from."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked"):
            hasher.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
            hasher.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.digest()[:DIGEST_BYTES].hex()


def first_tensor(output: Any, layer: str) -> Tensor:
    """Return a layer's output, or the first tensor if it gives several."""
    while not isinstance(output, Tensor):
        parts = list(output.values()) if isinstance(output, Mapping) else output
        if not isinstance(parts, list | tuple) or not parts:
            raise InputError(f"The layer {layer!r} gives no tensor. Name another `layer:`.")
        output = parts[0]
    return output


class Embedder(nn.Module):
    """A module that reads several features of a network in one forward pass."""

    def __init__(self, network: Network, features: Sequence[Feature]) -> None:
        super().__init__()
        self.module = network.module
        self._network = network
        self._features = features
        self._layers = {
            feature: network.layer(name)
            for feature in features
            if (name := feature.layer or feature.input_of) is not None
        }

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Embed preprocessed images (N, C, H, W), as one float32 tensor (N, d) for each feature."""
        views = [self._embed(view) for view in self._network.views(images)]
        if len(views) == 1:
            return views[0]
        return tuple(torch.stack(same).mean(0) for same in zip(*views, strict=True))

    def _embed(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the network on one view of the images, and collect each feature through hooks."""
        rows: dict[Feature, Tensor] = {}

        def make_hook(feature: Feature) -> Callable[..., None]:
            def hook(_module: nn.Module, arguments: Any, output: Any) -> None:
                # Pooled or copied at once, since a later layer may overwrite it in place.
                if feature.layer:
                    rows[feature] = self._pool(first_tensor(output, feature.layer), feature)
                else:
                    rows[feature] = arguments[0].flatten(1).clone()

            return hook

        with contextlib.ExitStack() as hooks:
            for feature, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(make_hook(feature)))
            last_map, default = self._network.run(inputs)
        for feature in self._features:
            if feature == Feature():
                rows[feature] = default.flatten(1)
            elif feature not in self._layers and last_map is not None:
                rows[feature] = self._pool(last_map, feature)
            elif feature not in rows:
                raise InputError(
                    f"Name a `layer:` that {self._network.architecture} runs, to pool its output."
                )
        # Copied, since a view such as a class token would keep all of the network's output in memory.
        return tuple(rows[feature].to(torch.float32, copy=True) for feature in self._features)

    def _pool(self, activations: Tensor, feature: Feature) -> Tensor:
        """Reduce a feature map or a token sequence to (N, d), as `feature` says."""
        if activations.ndim == 2:
            return activations.clone()
        prefix = feature.prefix_tokens
        if prefix is None:
            prefix = self._network.prefix_tokens if activations.ndim == 3 else 0
        if feature.pool == "token":
            if not prefix:
                raise no_class_token(self._network)
            return activations[:, 0].clone()
        axis = feature.channel_axis or self._network.default_channel_axis(activations.ndim)
        positions = activations.movedim(axis, -1).flatten(1, -2)[:, prefix : -feature.suffix_tokens or None]
        return positions.amax(1) if feature.pool == "max" else positions.mean(1)


def no_class_token(network: Network) -> InputError:
    """Build the error for `pool: token` on a network that has no class token."""
    return InputError(f"`pool: token` needs a class token, and {network.architecture} has none here.")
