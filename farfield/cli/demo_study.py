"""A small study on real images that scikit-learn ships: handwritten digits, and two photographs."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from farfield.study.template import write_study

_KNOWN_DIGITS = 6
_PATCH, _PATCHES = 48, 100
_MODELS = (
    "{name: resnet18, timm: resnet18.a1_in1k, input_size: 96}",
    "{name: resnet18-layer3, timm: resnet18.a1_in1k, input_size: 96, layer: layer3}",
    "{name: resnet18-small, timm: resnet18.a1_in1k, input_size: 64}",
)


def write_demo(folder: Path) -> Path:
    """Write the images and the study, unless the study is there already, and return the study's path."""
    study, data = folder / "study.yaml", folder / "data"
    if not study.exists():
        write_images(data)
        ood = {name: str(data / name) for name in ("other-digits", "china", "flower")}
        write_study(study, str(data / "train"), str(data / "val"), ood, _MODELS)
    return study


def write_images(data: Path) -> None:
    """Write `train` and `val` of the known digits, and the OOD sets `other-digits`, `china` and `flower`."""

    def save(image: Image.Image, name: str) -> None:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(data / name)

    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        part = "other-digits" if digit >= _KNOWN_DIGITS else "val" if number % 3 == 0 else "train"
        if part != "other-digits" or number % 3 == 0:
            image = Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8))
            save(image.resize((32, 32), Image.Resampling.BICUBIC), f"{part}/{digit}/{number:04d}.png")
    generator = np.random.default_rng(0)
    for name in ("china", "flower"):
        photograph = load_sample_image(f"{name}.jpg")
        for number, (top, left) in enumerate(
            generator.integers(np.subtract(photograph.shape[:2], _PATCH), size=(_PATCHES, 2))
        ):
            save(
                Image.fromarray(photograph[top : top + _PATCH, left : left + _PATCH]),
                f"{name}/{number:03d}.png",
            )
