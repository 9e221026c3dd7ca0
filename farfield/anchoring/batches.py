"""Each recipe's augmented batches. An epoch's batches depend only on the seed, the epoch and the rank."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from farfield._utils.arrays import Array, spans

_MOST_HELD_BYTES = 2 << 30

OpenImages = Callable[[Array], Sequence[Image.Image]]
"""Gives the RGB images at some row numbers."""


def seed_everything(*entropy: int) -> None:
    """timm's augmentations draw from Python's, NumPy's and torch's global generators."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def flip_labels(targets: Array, classes: int, share: float, seed: int) -> Array:
    """`targets` with exactly that share moved to another class."""
    generator = np.random.default_rng([seed, 1])
    chosen = generator.choice(len(targets), round(share * len(targets)), replace=False)
    flipped = targets.copy()
    flipped[chosen] = (targets[chosen] + generator.integers(1, classes, len(chosen))) % classes
    return flipped


def epoch_rows(count: int, batch_size: int, seed: int, epoch: int) -> Array:
    """Shape (steps, batch). A last short batch is dropped, since batch norm and anchors need full ones."""
    batch_size = min(batch_size, count)
    order = np.random.default_rng([seed, 2, epoch]).permutation(count)
    return order[: count - count % batch_size].reshape(-1, batch_size)


class Augmented(Dataset[Tensor]):
    """An item is one whole batch with its own seed, so that a loader's workers cannot change what it
    holds."""

    def __init__(
        self, open_images: OpenImages, count: int, recipe: str, preprocessing: Mapping[str, Any]
    ) -> None:
        self._open, self._held = open_images, None
        self._mean, self._std = (torch.tensor(preprocessing[name]).view(3, 1, 1) for name in ("mean", "std"))
        if recipe == "imagenet":
            self._heavy = create_transform(
                **preprocessing, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25
            )
            return
        self._heavy = None
        self._resize = create_transform(**preprocessing, normalize=False)
        if count * int(np.prod(preprocessing["input_size"])) <= _MOST_HELD_BYTES:
            self._held = torch.cat([self._pixels(np.arange(count)[span]) for span in spans(count, 4096)])

    def __getitem__(self, index: Any) -> Tensor:
        rows, entropy = index
        seed_everything(*entropy)
        if self._heavy:
            return torch.stack([self._heavy(image) for image in self._open(rows)])
        pixels = self._pixels(rows) if self._held is None else self._held[rows]
        return (_crop_and_flip(pixels) / 255 - self._mean) / self._std

    def _pixels(self, rows: Array) -> Tensor:
        return torch.stack([torch.as_tensor(self._resize(image)) for image in self._open(rows)])

    def batches(self, rows: Array, entropy: tuple[int, ...], workers: int) -> Iterator[Tensor]:
        """One batch for each line of `rows`."""
        items = [(line, (*entropy, step)) for step, line in enumerate(rows)]
        if self._held is not None or not workers:
            return map(self.__getitem__, items)
        return iter(DataLoader(self, batch_size=None, sampler=items, num_workers=workers))


def _crop_and_flip(pixels: Tensor) -> Tensor:
    """Pad by 4 black pixels, crop back at a random place, and mirror half of the images."""
    count, _, height, width = pixels.shape
    windows = functional.pad(pixels, (4, 4, 4, 4)).unfold(2, height, 1).unfold(3, width, 1)
    cropped = windows[torch.arange(count), :, torch.randint(9, (count,)), torch.randint(9, (count,))]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, cropped.flip(3), cropped)
