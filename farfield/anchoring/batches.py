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
from farfield.anchoring.anchored import send

_MAX_CACHED_BYTES = 2 << 30
_DECODE_CHUNK = 4096

OpenImages = Callable[[Array], Sequence[Image.Image]]
"""Gives the RGB images at some row numbers."""


def seed_everything(*entropy: int) -> None:
    """Seed Python's, NumPy's and torch's global generators. timm's augmentations use all three."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def flip_labels(targets: Array, classes: int, share: float, seed: int) -> Array:
    """Return a copy of `targets` (N,) in which exactly the fraction `share` has moved to another class."""
    generator = np.random.default_rng([seed, 1])
    chosen = generator.choice(len(targets), round(share * len(targets)), replace=False)
    flipped = targets.copy()
    flipped[chosen] = (targets[chosen] + generator.integers(1, classes, len(chosen))) % classes
    return flipped


def epoch_rows(count: int, batch_size: int, seed: int, epoch: int) -> Array:
    """Shuffle the row numbers for one epoch, into the shape (steps, batch size).

    A last short batch is dropped, since batch norm and anchors need full ones.
    """
    batch_size = min(batch_size, count)
    order = np.random.default_rng([seed, 2, epoch]).permutation(count)
    return order[: count - count % batch_size].reshape(-1, batch_size)


class Augmented(Dataset[Tensor]):
    """Augmented batches. An item is a whole batch with its own seed, so workers cannot change what it holds.

    Under the `cifar` recipe, a set of up to 2 GiB of pixels is decoded once and kept on `device`, where it is
    augmented too. Random numbers are always drawn on the CPU, so the batches are the same on any device.
    """

    def __init__(
        self,
        open_images: OpenImages,
        count: int,
        recipe: str,
        preprocessing: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self._open = open_images
        self._cached: Tensor | None = None
        self._randaugment = None
        self._mean, self._std = (torch.tensor(preprocessing[name]).view(3, 1, 1) for name in ("mean", "std"))
        if recipe == "imagenet":
            self._randaugment = create_transform(
                **preprocessing, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25
            )
            return
        self._resize = create_transform(**preprocessing, normalize=False)
        if count * int(np.prod(preprocessing["input_size"])) <= _MAX_CACHED_BYTES:
            self._cached = torch.empty(
                (count, *preprocessing["input_size"]), dtype=torch.uint8, device=device
            )
            for span in spans(count, _DECODE_CHUNK):
                self._cached[span] = self._pixels(np.r_[span]).to(device)
            self._mean, self._std = self._mean.to(device), self._std.to(device)

    def __getitem__(self, index: Any) -> Tensor:
        """Build the augmented batch (n, C, H, W) for `index`, a pair of row numbers and seed entropy."""
        rows, entropy = index
        seed_everything(*entropy)
        if self._randaugment:
            return torch.stack([self._randaugment(image) for image in self._open(rows)])
        if self._cached is None:
            pixels = self._pixels(rows)
        else:
            pixels = self._cached[send(torch.from_numpy(rows), self._cached.device)]
        return (_crop_and_flip(pixels) / 255 - self._mean) / self._std

    def _pixels(self, rows: Array) -> Tensor:
        """Decode and resize these rows' images, into uint8 (n, C, H, W)."""
        return torch.stack([torch.as_tensor(self._resize(image)) for image in self._open(rows)])

    def batches(self, rows: Array, entropy: tuple[int, ...], workers: int) -> Iterator[Tensor]:
        """Iterate over one batch for each line of `rows` (steps, batch size)."""
        items = [(line, (*entropy, step)) for step, line in enumerate(rows)]
        if self._cached is not None or not workers:
            return map(self.__getitem__, items)
        return iter(DataLoader(self, batch_size=None, sampler=items, num_workers=workers, pin_memory=True))


def _crop_and_flip(pixels: Tensor) -> Tensor:
    """Pad by 4 black pixels, crop back at a random place, and mirror half of the images."""
    count, _, height, width = pixels.shape
    draws = [
        torch.arange(count),
        torch.randint(9, (count,)),
        torch.randint(9, (count,)),
        torch.rand(count) < 0.5,
    ]
    numbers, tops, lefts, mirrored = send(torch.stack(draws), pixels.device)
    windows = functional.pad(pixels, (4, 4, 4, 4)).unfold(2, height, 1).unfold(3, width, 1)
    cropped = windows[numbers, :, tops, lefts]
    return torch.where(mirrored.bool().view(-1, 1, 1, 1), cropped.flip(3), cropped)
