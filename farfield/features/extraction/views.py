"""The pixels that a network takes from a decoded image. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from farfield._utils.arrays import Array


@dataclass(frozen=True)
class Resize:
    """torchvision's `Resize`. `size` is the shorter side, or else the height and the width."""

    size: int | tuple[int, int]
    resample: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        if isinstance(self.size, tuple):
            height, width = self.size
        elif image.width <= image.height:
            height, width = int(self.size * image.height / image.width), self.size
        else:
            height, width = self.size, int(self.size * image.width / image.height)
        return image if image.size == (width, height) else image.resize((width, height), self.resample)


@dataclass(frozen=True)
class CentreCrop:
    """torchvision's `CenterCrop`, which pads a smaller image with black. It gives uint8 (H, W, 3)."""

    height: int
    width: int

    def __call__(self, image: Image.Image) -> Array:
        left, top = _margin(image.width, self.width), _margin(image.height, self.height)
        return np.asarray(image.crop((left, top, left + self.width, top + self.height)))


def _margin(length: int, kept: int) -> int:
    return round((length - kept) / 2) if length >= kept else -((kept - length) // 2)


@dataclass(frozen=True)
class View:
    """How to get from an image file to one network's input, short of normalisation.

    Networks with equal views share the pixels, and those with an equal `resize` share that much. With a
    `least_side`, a JPEG is decoded at the smallest of its scales whose sides are both that long.
    """

    resize: Resize | None
    finish: Callable[[Image.Image], Any]
    least_side: int | None = None

    def pixels(self, image: Image.Image, resized: dict[Resize, Image.Image]) -> Array:
        """This view of an image. `resized` holds the resizes of it that were made so far."""
        if self.resize is None:
            return np.asarray(self.finish(image))
        if self.resize not in resized:
            resized[self.resize] = self.resize(image)
        return np.asarray(self.finish(resized[self.resize]))


def example_image() -> Image.Image:
    """Seeded noise, on which two ways to make a view are compared."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8))
