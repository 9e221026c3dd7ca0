"""Splitting a network's transform into a uint8 view, for the loader, and a normalisation, for the device."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from timm.data.transforms import CenterCropOrPad, MaybeToTensor, ResizeKeepRatio
from torch import Tensor
from torchvision import transforms

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.extraction.chunks import CentreCrop, InputView, Resize, example_image
from farfield.features.networks.network import ProcessorTransform

Transform = Callable[[Image.Image], Tensor]

_GEOMETRIC = (transforms.Resize, transforms.CenterCrop, ResizeKeepRatio, CenterCropOrPad)
_USUAL_CROP_SHARE = 0.875
_SMALLEST_DECODED_SIDE = 256
_CONVNEXT_WARPS_FROM = 384  # from this size on, ConvNeXt's processor resizes to a square and does not crop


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
class Preprocessing:
    """The usual transform: a resize, a centred crop and a normalisation."""

    resize: Resize
    crop: CentreCrop
    crop_rounding: Literal["even", "down"]
    """How half of an odd margin is rounded. torchvision rounds to even, and transformers down."""
    normalisation: Normalisation
    is_grey: bool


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


def split_transform(transform: Transform, decoding: str = "exact") -> tuple[InputView, Normalisation | None]:
    """Split a transform into a uint8 view and a normalisation, and check the pair on one image.

    A transform of any other form runs whole in the view, and has no normalisation.
    """
    expected = transform(example_image())
    parts = _parts(transform)
    view, normalise = parts if parts and _reproduces(*parts, expected) else (_whole(transform), None)
    if decoding == "fast":
        view = dataclasses.replace(view, least_side=_least_side(view.resize, expected))
    return view, normalise


def _whole(transform: Transform) -> InputView:
    return InputView(None, _WholeTransform(transform))


def _reproduces(view: InputView, normalise: Normalisation, expected: Tensor) -> bool:
    try:
        pixels = torch.tensor(view.pixels(example_image(), {}))
    except (TypeError, ValueError, RuntimeError):  # some processors cannot leave their pixels as integers
        return False
    if pixels.dtype != torch.uint8 or pixels.permute(2, 0, 1).shape != expected.shape:
        return False
    return torch.allclose(normalise(pixels[None])[0], expected.float(), rtol=0, atol=1e-5)


def _parts(transform: Any) -> tuple[InputView, Normalisation] | None:
    """Split a transform that is known to end in a normalisation. Return None for any other."""
    if isinstance(transform, ProcessorTransform) and not transform.is_grey:
        processor = transform.processor
        pixels = _ProcessorPixels(processor.to_json_string(), processor)
        return InputView(None, pixels), _processor_normalisation(processor)
    if type(transform) is not transforms.Compose or len(transform.transforms) < 3:
        return None
    *geometry, to_tensor, normalize = transform.transforms
    if not (
        all(type(step) in _GEOMETRIC for step in geometry)
        and type(to_tensor) in (transforms.ToTensor, MaybeToTensor)
        and type(normalize) is transforms.Normalize
    ):
        return None
    is_usual = list(map(type, geometry)) == [transforms.Resize, transforms.CenterCrop]
    if is_usual and not geometry[0].max_size and (usual := read_preprocessing(transform)):
        # Pillow alone does this case, so that the loader's processes need not import torch.
        return InputView(usual.resize, usual.crop), usual.normalisation
    return InputView(None, transforms.Compose(geometry)), Normalisation.of(normalize.mean, normalize.std)


def read_preprocessing(transform: Any) -> Preprocessing | None:
    """Read the resize, crop and normalisation from a transform, or return None if it has no fixed size.

    Other steps are ignored, so the caller must check the result against the transform.
    """
    return (
        _read_processor(transform) if isinstance(transform, ProcessorTransform) else _read_compose(transform)
    )


def _read_compose(transform: Any) -> Preprocessing | None:
    steps = {type(step).__name__: step for step in getattr(transform, "transforms", [])}
    if "Resize" not in steps:
        return None
    sides = np.ravel(steps["Resize"].size).tolist()
    crop = steps["CenterCrop"].size if "CenterCrop" in steps else sides
    if len(crop) != 2:
        return None
    resample = Image.Resampling[steps["Resize"].interpolation.name.removesuffix("_EXACT")]
    resize = Resize(sides[0] if len(sides) == 1 else (sides[0], sides[1]), resample)
    scale = steps.get("Normalize")
    normalisation = Normalisation.of(scale.mean, scale.std) if scale else Normalisation.of([0.0], [1.0])
    return Preprocessing(resize, CentreCrop(*crop), "even", normalisation, is_grey="Grayscale" in steps)


def _read_processor(transform: ProcessorTransform) -> Preprocessing | None:
    settings = json.loads(transform.processor.to_json_string())
    size = settings.get("size") or {}
    side, share = size.get("shortest_edge"), settings.get("crop_pct")
    resized: Any = side or (size.get("height"), size.get("width"))
    if settings.get("do_center_crop"):
        crop = settings["crop_size"]["height"], settings["crop_size"]["width"]
    elif side:
        crop = side, side
        resized = int(side / share) if share and side < _CONVNEXT_WARPS_FROM else crop
    else:
        crop = resized
    if None in crop or resized == (None, None) or settings.get("resample") is None:
        return None
    resize = Resize(resized, Image.Resampling(settings["resample"]))
    normalisation = _processor_normalisation(transform.processor)
    return Preprocessing(resize, CentreCrop(*crop), "down", normalisation, transform.is_grey)


def _processor_normalisation(processor: Any) -> Normalisation:
    if getattr(processor, "do_normalize", False):
        return Normalisation.of(processor.image_mean, processor.image_std)
    return Normalisation.of([0.0], [1.0])


def _least_side(resize: Resize | None, example: Tensor) -> int:
    """Choose the side that fast decoding keeps: a power of two, for networks to share, that suits the resize.

    This rule decides stored embeddings, so it must not change.
    """
    needed = np.max(resize.size) if resize else max(example.shape[-2:]) / _USUAL_CROP_SHARE
    return max(_SMALLEST_DECODED_SIDE, 1 << math.ceil(math.log2(needed)))
