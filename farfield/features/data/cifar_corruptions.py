"""The derived corruptions with the formulas and strengths of CIFAR-10-C, for images of 32 by 32 pixels.

The constants are those of `make_cifar_c.py` in github.com/hendrycks/robustness, which accompanies
"Benchmarking Neural Network Robustness to Common Corruptions and Perturbations". Lengths are in pixels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.data.corruptions import (
    contrast,
    gaussian_noise,
    impulse_noise,
    jpeg,
    shot_noise,
    to_image,
    to_pixels,
)

_SIDE = 32
_LUMA = np.array([0.299, 0.587, 0.114])


def corrupt_as_cifar(image: Image.Image, kind: str, severity: int, seed: bytes) -> Image.Image:
    """Corrupt an RGB image at a severity from 1 to 5. The same `seed` gives the same result."""
    if image.size != (_SIDE, _SIDE):
        raise InputError(
            f"`strengths: cifar-10-c` is defined for images of {_SIDE} by {_SIDE} pixels, and one has "
            f"{image.width} by {image.height}. Remove it, since farfield's own strengths suit any size."
        )
    apply, strengths = _KINDS[kind]
    generator = np.random.default_rng([*seed, *kind.encode(), severity])
    return to_image(_round_down(apply(to_pixels(image), strengths[severity - 1], generator)))


def _round_down(pixels: Array) -> Array:
    """Cut values off at 8 bits, as the published set does."""
    return np.asarray(np.floor(pixels.clip(0, 1) * 255 + 1e-9) / 255)


def _gaussian_blur(pixels: Array, deviation: float, _: Generator) -> Array:
    return np.asarray(ndimage.gaussian_filter(pixels, deviation, mode="nearest", axes=(0, 1)))


def _trail(pixels: Array, radius: int, deviation: float, degrees: float) -> Array:
    """Blur as ImageMagick's motion blur does: by half a Gaussian, over whole pixels along one direction."""
    steps = np.arange(2 * radius + 1)
    weights = np.exp(-(steps**2) / (2 * deviation**2))
    rows, columns = (
        (np.ceil(steps * share - 0.5).astype(int)[:, None] + np.arange(_SIDE)).clip(0, _SIDE - 1)
        for share in (np.sin(np.radians(degrees)), np.cos(np.radians(degrees)))
    )
    return np.asarray(np.average(pixels[rows[:, :, None], columns[:, None, :]], 0, weights))


def _motion_blur(pixels: Array, strength: tuple[int, float], generator: Generator) -> Array:
    return to_pixels(to_image(_trail(pixels, *strength, generator.uniform(-45, 45))))


def _plasma(decay: float, generator: Generator) -> Array:
    """Make a cloud (H, W) from 0 to 1, by the diamond-square algorithm on a torus."""
    cloud, amplitude = np.zeros((_SIDE, _SIDE)), 1.0
    for half in (16, 8, 4, 2, 1):
        diagonal = [(-half, -half), (-half, half), (half, -half), (half, half)]
        straight = [(-half, 0), (half, 0), (0, -half), (0, half)]
        for top, left, moves in ((half, half, diagonal), (0, half, straight), (half, 0, straight)):
            new = np.s_[top :: 2 * half, left :: 2 * half]
            mean = np.mean([np.roll(cloud, move, (0, 1))[new] for move in moves], 0)
            cloud[new] = mean + generator.uniform(-amplitude, amplitude, mean.shape)
        amplitude /= decay**2
    return np.asarray((cloud - cloud.min()) / np.ptp(cloud))


def _fog(pixels: Array, strength: tuple[float, float], generator: Generator) -> Array:
    thickness, decay = strength
    foggy = pixels + thickness * _plasma(decay, generator)[..., None]
    return np.asarray(foggy * pixels.max() / (pixels.max() + thickness))


def _snow(
    pixels: Array, strength: tuple[float, float, float, float, int, float, float], generator: Generator
) -> Array:
    mean, deviation, zoom, threshold, radius, trail, kept = strength
    side = int(np.ceil(_SIDE / zoom))
    flakes = ndimage.zoom(generator.normal(mean, deviation, (side, side)), zoom, order=1)
    margin = (len(flakes) - _SIDE) // 2
    flakes = flakes[margin : margin + _SIDE, margin : margin + _SIDE, None]
    flakes = _round_down(np.where(flakes < threshold, 0, flakes))
    falling = _trail(flakes, radius, trail, generator.uniform(-135, -45))
    whitened = np.maximum(pixels, 1.5 * (pixels @ _LUMA)[..., None] + 0.5)
    return np.asarray(kept * pixels + (1 - kept) * whitened + falling + falling[::-1, ::-1])


def _brightness(pixels: Array, lift: float, _: Generator) -> Array:
    """Raise the value of HSV, which keeps each pixel's hue and saturation."""
    value = pixels.max(2, keepdims=True)
    colour = np.divide(pixels, value, out=np.ones_like(pixels), where=value > 0)
    return np.asarray(colour * np.minimum(value + lift, 1))


def _pixelate(pixels: Array, kept: float, _: Generator) -> Array:
    side, box = int(_SIDE * kept), Image.Resampling.BOX
    return to_pixels(to_image(pixels).resize((side, side), box).resize((_SIDE, _SIDE), box))


_KINDS: dict[str, tuple[Callable[[Array, Any, Generator], Array], Sequence[Any]]] = {
    "gaussian_noise": (gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.1)),
    "shot_noise": (shot_noise, (500, 250, 100, 75, 50)),
    "impulse_noise": (impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "gaussian_blur": (_gaussian_blur, (0.4, 0.6, 0.7, 0.8, 1)),
    "motion_blur": (_motion_blur, ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5))),
    "fog": (_fog, ((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75))),
    "snow": (
        _snow,
        (
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ),
    ),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "contrast": (contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "pixelate": (_pixelate, (0.95, 0.9, 0.85, 0.75, 0.65)),
    "jpeg": (jpeg, (80, 65, 58, 50, 40)),
}
