"""A small study on real images that scikit-learn ships: handwritten digits, and two photographs."""

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from farfield.errors import InputError
from farfield.features.data.names import is_clutter
from farfield.study.template import study_text
from farfield.writing import Destination, writing
from farfield.writing.kinds import STUDY, OutputKind
from farfield.writing.tables import write_csv

if TYPE_CHECKING:
    import pandas as pd

_IMAGES = OutputKind("demo", members=lambda _: "")
_REVIEWS = OutputKind("reviews", lambda file: file.read_bytes().startswith(b"path,verdict"))
_OOD_SETS = ("other-digits", "china", "flower")
_KNOWN_DIGITS = 6
_PATCH, _PATCHES = 48, 100
_MODELS = (
    "{name: resnet18, timm: resnet18.a1_in1k, input_size: 96, fuse: true}",
    "{name: resnet18-small, timm: resnet18.a1_in1k, input_size: 64, fuse: true}",
)
# The digits are dealt to these folders in turn, so that no image is in two. None leaves one out.
_DAYS = ("incoming/1-monday", "incoming/2-tuesday", "incoming/3-wednesday")
_KNOWN_PARTS = ("val", "train", "train", "val", "train", _DAYS[0], "val", "train", _DAYS[1], _DAYS[2])
_OTHER_PARTS = ("other-digits", None, None)
_NEW_PARTS = (*_DAYS[1:], None)
NEW_DIGIT = 9
_MISLABELLED, _BLACK_FRAMES, _REVIEWED = 6, 3, 10


def write_demo(folder: Path) -> Path:
    """Write the images and the study, where they are not there already, and return the study's path."""
    study, data = folder / "study.yaml", folder / "data"
    if not all((data / name).is_dir() for name in (*_OOD_SETS, *_DAYS)):
        if folder.is_dir() and any(not is_clutter(item.name) for item in folder.iterdir()):
            raise InputError(
                f"{folder} holds other files, and is not a demo of this release. Choose another folder."
            )
        with writing(Destination(data, _IMAGES)) as (staged,):
            write_images(staged)
    if not study.exists():
        ood = {name: str(data / name) for name in _OOD_SETS}
        text = study_text(study, str(data / "train"), str(data / "val"), ood, _MODELS)
        Destination(study, STUDY).write_bytes(text.encode())
    return study


def write_reviews(study: Path, groups: "pd.DataFrame") -> tuple[Path, int]:
    """Review an explanation's first images, and write a study that names the file. Count the verdicts."""
    images = groups.head(_REVIEWED)
    rows = []
    for batch, path in zip(images["batch"], images["path"], strict=True):
        digit = Path(path).parent.name
        rows.append(
            [f"data/incoming/{batch}/{path}", *(["out", ""] if digit == str(NEW_DIGIT) else ["in", digit])]
        )
    write_csv(table := io.StringIO(), ["path", "verdict", "label"], rows)
    Destination(study.parent / "demo-reviews.csv", _REVIEWS).write_bytes(table.getvalue().encode())
    reviewed = study.with_name("reviewed.yaml")
    if not reviewed.exists():
        text = re.sub(r"(?m)^name:.*\n", "", study.read_text()) + "reviews: demo-reviews.csv\n"
        Destination(reviewed, STUDY).write_bytes(text.encode())
    return reviewed, len(rows)


def write_images(data: Path) -> None:
    """Write `train` and `val`, the OOD sets `other-digits`, `china` and `flower`, and `incoming` batches."""

    def save(image: Image.Image, name: str) -> None:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(data / name)

    digits, mislabelled = load_digits(), 0
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        parts = _KNOWN_PARTS if digit < _KNOWN_DIGITS else _NEW_PARTS if digit == NEW_DIGIT else _OTHER_PARTS
        if part := parts[(number + number // 10) % len(parts)]:
            if part == "train" and mislabelled < _MISLABELLED:
                digit, mislabelled = (digit + 3) % _KNOWN_DIGITS, mislabelled + 1
            image = Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8))
            save(image.resize((32, 32), Image.Resampling.BICUBIC), f"{part}/{digit}/{number:04d}.png")
    for number in range(_BLACK_FRAMES):
        save(Image.new("L", (32, 32), number), f"train/{number}/black.png")
    generator = np.random.default_rng(0)
    for name in ("china", "flower"):
        photograph = load_sample_image(f"{name}.jpg")
        corners = generator.integers(np.subtract(photograph.shape[:2], _PATCH), size=(_PATCHES, 2))
        for number, (top, left) in enumerate(corners):
            patch = photograph[top : top + _PATCH, left : left + _PATCH]
            save(Image.fromarray(patch), f"{name}/{number:03d}.png")
