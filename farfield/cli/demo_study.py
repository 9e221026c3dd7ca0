"""A small study on real images that scikit-learn ships: handwritten digits, and two photographs."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from farfield.errors import InputError
from farfield.features.data.names import is_clutter
from farfield.study.template import study_text
from farfield.writing import Destination, writing
from farfield.writing.kinds import STUDY, OutputKind

_IMAGES = OutputKind("demo", members=lambda _: "")
_OOD_SETS = ("other-digits", "china", "flower")
_KNOWN_DIGITS = 6
_PATCH, _PATCHES = 48, 100
_MODELS = (
    "{name: resnet18, timm: resnet18.a1_in1k, input_size: 96, fuse: true}",
    "{name: resnet18-small, timm: resnet18.a1_in1k, input_size: 64, fuse: true}",
)
# The digits are dealt to these folders in turn, so that no image is in two. None leaves one out.
_KNOWN_PARTS = (
    "val",
    "train",
    "train",
    "val",
    "train",
    "incoming/monday",
    "val",
    "train",
    "incoming/tuesday",
)
_OTHER_PARTS = ("other-digits", None, None) * 3 + ("other-digits", "incoming/tuesday", None)


def write_demo(folder: Path) -> Path:
    """Write the images and the study, where they are not there already, and return the study's path."""
    study, data = folder / "study.yaml", folder / "data"
    if not all((data / name).is_dir() for name in _OOD_SETS):
        if folder.is_dir() and any(not is_clutter(item.name) for item in folder.iterdir()):
            raise InputError(
                f"{folder} holds other files, and is not an earlier demo. Choose another folder."
            )
        with writing(Destination(data, _IMAGES)) as (staged,):
            write_images(staged)
    if not study.exists():
        ood = {name: str(data / name) for name in _OOD_SETS}
        text = study_text(study, str(data / "train"), str(data / "val"), ood, _MODELS)
        Destination(study, STUDY).write_bytes(text.encode())
    return study


def write_images(data: Path) -> None:
    """Write `train` and `val`, the OOD sets `other-digits`, `china` and `flower`, and `incoming` batches."""

    def save(image: Image.Image, name: str) -> None:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(data / name)

    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        parts = _KNOWN_PARTS if digit < _KNOWN_DIGITS else _OTHER_PARTS
        if part := parts[number % len(parts)]:
            image = Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8))
            save(image.resize((32, 32), Image.Resampling.BICUBIC), f"{part}/{digit}/{number:04d}.png")
    generator = np.random.default_rng(0)
    for name in ("china", "flower"):
        photograph = load_sample_image(f"{name}.jpg")
        corners = generator.integers(np.subtract(photograph.shape[:2], _PATCH), size=(_PATCHES, 2))
        for number, (top, left) in enumerate(corners):
            patch = photograph[top : top + _PATCH, left : left + _PATCH]
            save(Image.fromarray(patch), f"{name}/{number:03d}.png")
