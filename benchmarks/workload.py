"""Seeded synthetic embeddings with a realistic spectrum and spread of norms."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farfield._utils.arrays import spans

BETAS = np.arange(-2, 3.01, 0.25)
SETS = {
    "val": 50,
    "ssb-hard": 49,
    "openimage-o": 16,
    "inaturalist": 10,
    "ninco": 6,
    "textures": 5,
}  # ImageNet's, in thousands


@dataclass(frozen=True)
class Workload:
    train: int = 1_281_167
    scored: int = 136_000
    width: int = 768
    classes: int = 1000
    spread: float = 0.27  # the deviation of log-norm: 0.27 for ResNet-18, and 0.03 for DINOv2
    non_negative: bool = False

    def write(self, folder: Path) -> dict:
        """Write one `.npy` file for each set, unless they are there, and return the model's `embeddings`."""
        sizes = {"train": self.train} | {
            name: self.scored * share // sum(SETS.values()) for name, share in SETS.items()
        }
        files = {name: {"path": str(folder / f"{name}.npy")} for name in sizes}
        for name in ("train", "val"):
            files[name]["labels"] = str(folder / f"{name}-labels.npy")
        if not (folder / "complete").exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._generate(sizes, files)
            (folder / "complete").touch()
        return {"train": files.pop("train"), "val": files.pop("val"), "ood": files}

    def _generate(self, sizes: dict, files: dict) -> None:
        """Eigenvalues fall as rank^-1.2 in a random basis, and classes hold half of the variance."""
        generator = np.random.default_rng(0)
        scales = np.arange(1, self.width + 1) ** -0.6
        mixing = (np.linalg.qr(generator.normal(size=(self.width, self.width)))[0] * scales[:, None]).astype(
            np.float32
        )
        offset = (generator.normal(size=self.width) * np.sqrt(np.mean(scales**2))).astype(np.float32)
        centres = generator.standard_normal((self.classes, self.width), np.float32)
        for name, count in sizes.items():
            labels = generator.permutation(count) % self.classes  # shuffled, which is the harder order
            inside = "labels" in files[name]
            if inside:
                np.save(files[name]["labels"], labels)
            with Path(files[name]["path"]).open("wb") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f4", "fortran_order": False, "shape": (count, self.width)}
                )
                for span in spans(count, 8192):
                    noise = generator.standard_normal((span.stop - span.start, self.width), np.float32)
                    rows = (
                        noise + centres[labels[span]] * np.float32(1 if inside else 0.6)
                    ) @ mixing + offset
                    rows = rows.clip(0) if self.non_negative else rows
                    lengths = (
                        25
                        * np.exp(generator.normal(0, self.spread, len(rows)))
                        / np.linalg.norm(rows, axis=1)
                    )
                    file.write(rows * lengths[:, None].astype(np.float32))
