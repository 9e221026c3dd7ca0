"""Each recipe's augmented batches. An epoch's batches depend only on the seed, the epoch and the rank."""

import copy
import itertools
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
from farfield.errors import InputError

_MAX_CACHED_BYTES = 2 << 30
_DECODE_CHUNK = 4096

OpenImages = Callable[[Array], Sequence[Image.Image]]
"""Gives the RGB images at some row numbers."""


def seed_everything(*entropy: int) -> None:
    """Seed Python's, NumPy's and torch's global generators. timm's augmentations use all three."""
    seed = _seed(entropy)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def seeded_generator(*entropy: int) -> torch.Generator:
    """Make a generator on the CPU that draws what torch's global one would after `seed_everything`."""
    return torch.Generator().manual_seed(_seed(entropy))


def _seed(entropy: Sequence[int]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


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


class Augmented(Dataset[Tensor | InputError]):
    """Augmented batches. An item is a whole batch with its own seed, so workers cannot change what it holds.

    Under the `cifar` recipe, a set of up to 2 GiB of pixels is decoded once and kept on `device`, where it is
    augmented too. Random numbers are always drawn on the CPU, so the batches are the same on any device.
    An epoch's numbers reach the device in one copy.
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
        self._loader: DataLoader[Tensor | InputError] | None = None
        self._items: list[tuple[Array, tuple[int, ...]]] = []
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

    def __getitem__(self, index: Any) -> Tensor | InputError:
        """Build a batch on a worker. It returns an error, which the loader would bury in a traceback."""
        try:
            return self._batch(*index)
        except InputError as error:
            return error

    def _batch(self, rows: Array, entropy: tuple[int, ...]) -> Tensor:
        """Build the augmented batch (n, C, H, W) of these rows, seeded by `entropy`."""
        if self._randaugment:
            seed_everything(*entropy)
            return torch.stack([self._randaugment(image) for image in self._open(rows)])
        return self._augment(self._pixels(rows), _draw_crops(len(rows), entropy))

    def _augment(self, pixels: Tensor, crops: Tensor) -> Tensor:
        return (_crop_and_flip(pixels, crops) / 255 - self._mean) / self._std

    def _pixels(self, rows: Array) -> Tensor:
        """Decode and resize these rows' images, into uint8 (n, C, H, W)."""
        return torch.stack([torch.as_tensor(self._resize(image)) for image in self._open(rows)])

    def batches(self, rows: Array, entropy: tuple[int, ...], workers: int) -> Iterator[Tensor]:
        """Iterate over one batch for each line of `rows` (steps, batch size)."""
        items = [(line, (*entropy, step)) for step, line in enumerate(rows)]
        if (cached := self._cached) is not None:
            crops = torch.stack([_draw_crops(len(line), seed) for line, seed in items]).to(cached.device)
            lines = torch.tensor(rows).to(cached.device)
            return (self._augment(cached[line], crop) for line, crop in zip(lines, crops, strict=True))
        if not workers:
            return itertools.starmap(self._batch, items)
        self._items[:] = items
        if self._loader is None:
            # A forked worker would hang on S3, since obstore's threads do not survive a fork. A spawned one
            # takes seconds to start, so it serves every epoch.
            self._loader = DataLoader(
                copy.copy(self),  # which does not refer to the loader, so the workers end with this object
                batch_size=None,
                sampler=self._items,
                num_workers=workers,
                pin_memory=torch.cuda.is_available(),
                multiprocessing_context="spawn",
                persistent_workers=True,
            )
        return map(_unless_error, self._loader)


def _unless_error(batch: Tensor | InputError) -> Tensor:
    if isinstance(batch, InputError):
        raise batch
    return batch


def _draw_crops(count: int, entropy: Sequence[int]) -> Tensor:
    """Draw (4, n) on the CPU: each image's position, its crop's top and left, and whether it is mirrored."""
    generator = seeded_generator(*entropy)
    tops, lefts = (torch.randint(9, (count,), generator=generator) for _ in range(2))
    return torch.stack([torch.arange(count), tops, lefts, torch.rand(count, generator=generator) < 0.5])


def _crop_and_flip(pixels: Tensor, crops: Tensor) -> Tensor:
    """Pad by 4 black pixels, and then crop back and mirror as `_draw_crops` drew."""
    height, width = pixels.shape[2:]
    numbers, tops, lefts, mirrored = crops
    windows = functional.pad(pixels, (4, 4, 4, 4)).unfold(2, height, 1).unfold(3, width, 1)
    cropped = windows[numbers, :, tops, lefts]
    return torch.where(mirrored.bool().view(-1, 1, 1, 1), cropped.flip(3), cropped)
