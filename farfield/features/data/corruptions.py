"""Derived corruptions, for those without ImageNet-C or CIFAR-C.

These are farfield's own. They resemble the kinds in "Benchmarking Neural Network Robustness to Common
Corruptions and Perturbations", but their strengths differ, so figures are not comparable with published ones.
Lengths are shares of the image's shorter side, so a severity means much the same at any size.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from farfield._utils.arrays import Array


def corrupt(image: Image.Image, kind: str, severity: int, seed: bytes) -> Image.Image:
    """Corrupt an RGB image at a severity from 1 to 5. The same `seed` gives the same result."""
    apply, strengths = _KINDS[kind]
    generator = np.random.default_rng([*seed, *kind.encode(), severity])
    return to_image(apply(to_pixels(image), strengths[severity - 1], generator))


def to_pixels(image: Image.Image) -> Array:
    return np.asarray(image, np.float64) / 255


def to_image(pixels: Array) -> Image.Image:
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


def _side(pixels: Array) -> int:
    return int(min(pixels.shape[:2]))


def gaussian_noise(pixels: Array, deviation: float, generator: Generator) -> Array:
    return pixels + generator.normal(0, deviation, pixels.shape)


def shot_noise(pixels: Array, photons: float, generator: Generator) -> Array:
    return generator.poisson(pixels * photons) / photons


def impulse_noise(pixels: Array, share: float, generator: Generator) -> Array:
    return np.where(generator.random(pixels.shape) < share, generator.integers(0, 2, pixels.shape), pixels)


def _gaussian_blur(pixels: Array, radius: float, _: Generator) -> Array:
    return np.asarray(ndimage.gaussian_filter(pixels, radius * _side(pixels), axes=(0, 1)))


def _streaked(pixels: Array, length: float, angle: float) -> Array:
    """Blur pixels (H, W, C) along a line of this length and angle."""
    steps = np.linspace(-length / 2, length / 2, 9)
    moves = [(step * np.sin(angle), step * np.cos(angle), 0) for step in steps]
    return np.asarray(np.mean([ndimage.shift(pixels, move, order=1, mode="nearest") for move in moves], 0))


def _motion_blur(pixels: Array, length: float, generator: Generator) -> Array:
    return _streaked(pixels, length * _side(pixels), generator.uniform(0, np.pi))


def _fog(pixels: Array, thickness: float, generator: Generator) -> Array:
    cloud = ndimage.gaussian_filter(generator.normal(size=pixels.shape[:2]), _side(pixels) / 8)
    cover = thickness * (0.6 + 0.4 * (cloud - cloud.min()) / max(np.ptp(cloud), 1e-12))[..., None]
    return np.asarray((1 - cover) * pixels + cover * 0.85)


def _snow(pixels: Array, share: float, generator: Generator) -> Array:
    seeds = Image.fromarray((generator.random((48, 48)) < share).astype(np.float32))
    flakes = np.asarray(seeds.resize((pixels.shape[1], pixels.shape[0]), Image.Resampling.BILINEAR))[
        ..., None
    ]
    falling = _streaked(flakes, 0.08 * _side(pixels), generator.uniform(np.pi / 3, 2 * np.pi / 3))
    return np.asarray(pixels + (1 - pixels) * (2 * share + 2 * falling).clip(0, 1))


def _brightness(pixels: Array, lift: float, _: Generator) -> Array:
    return pixels + lift


def contrast(pixels: Array, kept: float, _: Generator) -> Array:
    return np.asarray(kept * pixels + (1 - kept) * pixels.mean((0, 1)))


def _pixelate(pixels: Array, kept: float, _: Generator) -> Array:
    image = to_image(pixels)
    small = image.resize(
        (max(1, round(image.width * kept)), max(1, round(image.height * kept))), Image.Resampling.BOX
    )
    return to_pixels(small.resize(image.size, Image.Resampling.NEAREST))


def jpeg(pixels: Array, quality: float, _: Generator) -> Array:
    buffer = io.BytesIO()
    to_image(pixels).save(buffer, "JPEG", quality=int(quality))
    return to_pixels(Image.open(buffer))


_KINDS: dict[str, tuple[Callable[[Array, float, Generator], Array], tuple[float, ...]]] = {
    "gaussian_noise": (gaussian_noise, (0.03, 0.05, 0.07, 0.09, 0.12)),
    "shot_noise": (shot_noise, (400, 180, 90, 55, 32)),
    "impulse_noise": (impulse_noise, (0.01, 0.02, 0.035, 0.05, 0.08)),
    "gaussian_blur": (_gaussian_blur, (0.012, 0.017, 0.022, 0.028, 0.036)),
    "motion_blur": (_motion_blur, (0.05, 0.08, 0.11, 0.15, 0.2)),
    "fog": (_fog, (0.25, 0.4, 0.52, 0.64, 0.76)),
    "snow": (_snow, (0.01, 0.025, 0.045, 0.07, 0.1)),
    "brightness": (_brightness, (0.07, 0.14, 0.21, 0.29, 0.38)),
    "contrast": (contrast, (0.7, 0.52, 0.38, 0.27, 0.17)),
    "pixelate": (_pixelate, (0.85, 0.72, 0.6, 0.48, 0.36)),
    "jpeg": (jpeg, (60, 42, 28, 17, 9)),
}
