"""A network's transform in two parts: a resize and a crop for Pillow, and a normalisation for ONNX."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.extraction.transforms import Normalisation
from farfield.features.extraction.views import Resize
from farfield.features.networks.network import Network, ProcessorTransform

_MOST_MEAN_LEVELS = 0.5  # torch and Pillow round their resizes differently, but only on a few pixels
_PROBE_SHAPES = ((301, 403), (414, 290), (300, 391), (300, 306))  # whose margins round in each way
_CONVNEXT_WARPS_FROM = 384


@dataclass(frozen=True)
class Framing:
    """A resize, and then a centred crop. An odd margin is halved `down`, or to the nearest `even` number."""

    resize: Resize
    height: int
    width: int
    rounding: str

    def __call__(self, image: Image.Image) -> Array:
        image = self.resize(image)
        halve = round if self.rounding == "even" else int
        left, top = halve((image.width - self.width) / 2), halve((image.height - self.height) / 2)
        return np.asarray(image.crop((left, top, left + self.width, top + self.height)))

    def metadata(self) -> dict[str, str]:
        """The settings as JSON values, and in words."""
        size, resample = self.resize.size, self.resize.resample.name.lower()
        resize = f"to {size[0]} x {size[1]}" if isinstance(size, tuple) else f"the shorter side to {size}"
        return {
            "resize": json.dumps(size),
            "resample": json.dumps(resample),
            "crop": json.dumps([self.height, self.width]),
            "crop_rounding": json.dumps(self.rounding),
            "preprocessing": json.dumps(
                f"In RGB, resize {resize} with Pillow's {resample} filter, and crop the central "
                f"{self.height} x {self.width}. Sizes are height x width."
            ),
        }


class Normalise(nn.Module):
    """From uint8 (N, H, W, 3) to what the network takes."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalisation: Normalisation, *, to_grey: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", normalisation.mean)
        self.register_buffer("std", normalisation.std)
        self._to_grey = to_grey

    def forward(self, image: Tensor) -> Tensor:
        values = image.permute(0, 3, 1, 2).float()
        if self._to_grey:
            values = (0.299 * values[:, :1] + 0.587 * values[:, 1:2] + 0.114 * values[:, 2:]).round()
        return (values / 255 - self.mean) / self.std


def split_for_onnx(network: Network) -> tuple[Framing, Normalise]:
    """The two parts, which are checked against the transform on noise of several shapes."""
    transform = network.transform
    parts = _of_processor(transform) if isinstance(transform, ProcessorTransform) else _of_compose(transform)
    if parts is None or not all(_agrees(*parts, transform, shape) for shape in _PROBE_SHAPES):
        raise InputError(
            f"{network.architecture} cannot be converted to ONNX: its preprocessing is not a resize, "
            "a centred "
            "crop to a fixed size and a normalisation, so the file could not describe it."
        )
    return parts


def _agrees(framing: Framing, normalise: Normalise, transform: Any, shape: tuple[int, int]) -> bool:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    expected, actual = transform(noise), normalise(torch.tensor(framing(noise))[None])[0]
    if expected.shape != actual.shape:
        return False
    return bool(((actual - expected) * normalise.std * 255).abs().mean() <= _MOST_MEAN_LEVELS)


def _of_compose(transform: Any) -> tuple[Framing, Normalise] | None:
    """Read torchvision's steps. Any that is unknown here fails the check, unless it does nothing."""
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
    return Framing(resize, crop[0], crop[1], "even"), Normalise(normalisation, to_grey="Grayscale" in steps)


def _of_processor(transform: ProcessorTransform) -> tuple[Framing, Normalise] | None:
    """Read the settings of a transformers image processor."""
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
    normalisation = Normalisation.of([0.0], [1.0])
    if settings.get("do_normalize"):
        normalisation = Normalisation.of(settings["image_mean"], settings["image_std"])
    framing = Framing(Resize(resized, Image.Resampling(settings["resample"])), crop[0], crop[1], "down")
    return framing, Normalise(normalisation, to_grey=transform.is_grey)
