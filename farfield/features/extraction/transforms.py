"""Splitting a network's transform into a uint8 view, for the loader, and a normalisation, for the device."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data.transforms import CenterCropOrPad, MaybeToTensor, ResizeKeepRatio
from torch import Tensor
from torchvision import transforms

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.extraction.views import CentreCrop, Resize, View, example_image
from farfield.features.networks.network import ProcessorTransform

Transform = Callable[[Image.Image], Tensor]

_GEOMETRIC = (transforms.Resize, transforms.CenterCrop, ResizeKeepRatio, CenterCropOrPad)
_USUAL_CROP_SHARE = 0.875
_SMALLEST_DECODED_SIDE = 256


@dataclass(frozen=True)
class Normalisation:
    """From uint8 (N, H, W, 3) to float32 (N, 3, H, W): `(pixels / 255 - mean) / std`."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> "Normalisation":
        return cls(*(torch.as_tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (mean, std)))

    def to(self, device: torch.device) -> "Normalisation":
        return Normalisation(self.mean.to(device), self.std.to(device))

    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2).float().div_(255).sub_(self.mean).div_(self.std)


@dataclass(frozen=True)
class _ProcessorPixels:
    """A processor's resize and crop alone. Those with equal `settings` give equal pixels."""

    settings: str
    processor: Any = field(compare=False)

    def __call__(self, image: Image.Image) -> Array:
        batch = self.processor(images=image, do_rescale=False, do_normalize=False, return_tensors="pt")
        return np.asarray(batch["pixel_values"][0].permute(1, 2, 0))


@dataclass(frozen=True, eq=False)
class _WholeTransform:
    """A transform that cannot be split. It gets a copy of the image, which other networks see too."""

    transform: Transform

    def __call__(self, image: Image.Image) -> Array:
        tensor = self.transform(image.copy())
        if not isinstance(tensor, Tensor):
            raise InputError(f"A network's transform must return a tensor, not a {type(tensor).__name__}.")
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def split_transform(transform: Transform, decoding: str = "exact") -> tuple[View, Normalisation | None]:
    """The view and the normalisation that together are `transform`, which is checked on one image.

    A transform of any other form runs whole in the view, and has no normalisation.
    """
    expected = transform(example_image())
    parts = _parts(transform)
    view, normalise = parts if parts and _reproduces(*parts, expected) else (_whole(transform), None)
    if decoding == "fast":
        view = dataclasses.replace(view, least_side=_least_side(view.resize, expected))
    return view, normalise


def _whole(transform: Transform) -> View:
    return View(None, _WholeTransform(transform))


def _reproduces(view: View, normalise: Normalisation, expected: Tensor) -> bool:
    try:
        pixels = torch.tensor(view.pixels(example_image(), {}))
    except (TypeError, ValueError, RuntimeError):  # some processors cannot leave their pixels as integers
        return False
    if pixels.dtype != torch.uint8 or pixels.permute(2, 0, 1).shape != expected.shape:
        return False
    return torch.allclose(normalise(pixels[None])[0], expected.float(), rtol=0, atol=1e-5)


def _parts(transform: Any) -> tuple[View, Normalisation] | None:
    if isinstance(transform, ProcessorTransform) and not transform.is_grey:
        processor = transform.processor
        normalises = getattr(processor, "do_normalize", False)
        mean, std = (processor.image_mean, processor.image_std) if normalises else ([0.0], [1.0])
        return View(None, _ProcessorPixels(processor.to_json_string(), processor)), Normalisation.of(
            mean, std
        )
    if type(transform) is not transforms.Compose or len(transform.transforms) < 3:
        return None
    *geometry, to_tensor, normalize = transform.transforms
    if not (
        all(type(step) in _GEOMETRIC for step in geometry)
        and type(to_tensor) in (transforms.ToTensor, MaybeToTensor)
        and type(normalize) is transforms.Normalize
    ):
        return None
    normalise = Normalisation.of(normalize.mean, normalize.std)
    if list(map(type, geometry)) != [transforms.Resize, transforms.CenterCrop] or geometry[0].max_size:
        return View(None, transforms.Compose(geometry)), normalise
    # The usual case is done by Pillow alone, so that the loader's processes need not import torch.
    resize, crop = geometry
    sides = np.ravel(resize.size).tolist()
    resample = Image.Resampling[resize.interpolation.name.removesuffix("_EXACT")]
    size = sides[0] if len(sides) == 1 else (sides[0], sides[1])
    return View(Resize(size, resample), CentreCrop(*crop.size)), normalise


def _least_side(resize: Resize | None, example: Tensor) -> int:
    """The side that fast decoding keeps: enough for the resize, and a power of two so that networks share it.

    This rule decides stored embeddings, so it must not change.
    """
    needed = np.max(resize.size) if resize else max(example.shape[-2:]) / _USUAL_CROP_SHARE
    return max(_SMALLEST_DECODED_SIDE, 1 << math.ceil(math.log2(needed)))
