"""Sending images through a network, as fast as the device allows."""

import contextlib
import itertools
import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.backbones.network import Embedder, Network
from farfield.features.backbones.options import Feature
from farfield.features.precision import computing_in, emulates_bfloat16

Item = TypeVar("Item")
Forward = Callable[[Tensor], tuple[Tensor, ...]]

_CPU_BATCH_PIXELS = 4 * 224 * 224  # activations that stay in cache are faster than large batches
_GPU_BATCH_PIXELS = 256 * 224 * 224

log = logging.getLogger(__name__)


def choose_device(asked: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    if not available.get(asked.partition(":")[0]):
        raise InputError(f"The device {asked!r} was asked for, but torch finds none here. Try --device auto.")
    return torch.device(asked)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA's allocator has an error type of its own. Those of MPS and the CPU raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in phrases
    )


def free_cached_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


class Extractor:
    """One network on one device. `freeze` spends a second or two to make a CPU's convolutions faster."""

    def __init__(
        self,
        network: Network,
        features: Sequence[Feature],
        device: torch.device,
        precision: str = "float32",
        *,
        freeze: bool = False,
    ) -> None:
        self._transform, self.device, self._precision = network.transform, device, precision
        if precision == "bfloat16" and emulates_bfloat16(device):
            log.warning("This GPU only emulates bfloat16, which is slow. `precision: float16` is fast on it.")
        self._embedder = Embedder(network, features).eval().requires_grad_(False).to(device)
        normalised = any(isinstance(module, nn.BatchNorm2d) for module in network.module.modules())
        self._layout = torch.channels_last if normalised and device.type != "mps" else torch.contiguous_format
        if self._layout == torch.channels_last:
            self._embedder.to(memory_format=self._layout)
        self._forward: Forward = self._embedder
        self.freezes = freeze
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._freeze = freeze and normalised and device.type == "cpu" and precision == "float32"
        example = self._transform(Image.new("RGB", (64, 64)))
        pixels = _CPU_BATCH_PIXELS if device.type == "cpu" else _GPU_BATCH_PIXELS
        self.batch_size = int(np.clip(3 * pixels // example.numel(), 1, 1024))

    def embed(self, items: Iterable[Item], open_image: Callable[[Item], Image.Image]) -> list[Array]:
        """One float32 array (N, d) for each feature."""
        outputs = [self.run(batch) for batch in self._batches(items, open_image)]
        return [torch.cat(parts).cpu().numpy() for parts in zip(*outputs, strict=True)]

    def _batches(self, items: Iterable[Item], open_image: Callable[[Item], Image.Image]) -> Iterator[Tensor]:
        """With more than one thread, the next two batches are decoded while this one runs."""

        def prepare(item: Item) -> Tensor:
            return self._transform(open_image(item))

        def stacked(images: list[Tensor]) -> Tensor:
            pinned = torch.empty(
                (len(images), *images[0].shape), dtype=images[0].dtype, pin_memory=self.device.type == "cuda"
            )
            return torch.stack(images, out=pinned)

        remaining = iter(items)
        groups = iter(lambda: list(itertools.islice(remaining, self.batch_size)), [])
        if torch.get_num_threads() == 1 and self.device.type == "cpu":
            yield from (stacked(list(map(prepare, group))) for group in groups)
            return
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            ahead: deque[Iterator[Tensor]] = deque()
            for group in groups:
                ahead.append(pool.map(prepare, group))
                if len(ahead) > 2:
                    yield stacked(list(ahead.popleft()))
            yield from (stacked(list(images)) for images in ahead)

    def run(self, batch: Tensor) -> tuple[Tensor, ...]:
        """Embed preprocessed images. A batch that does not fit in memory is halved, for good, and retried."""
        if len(batch) <= self.batch_size:
            try:
                return self._run_whole(batch)
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = len(batch) // 2
            free_cached_memory(self.device)
        parts = [self.run(part) for part in batch.split(self.batch_size)]
        return tuple(torch.cat(same) for same in zip(*parts, strict=True))

    def _run_whole(self, batch: Tensor) -> tuple[Tensor, ...]:
        batch = batch.to(self.device, non_blocking=self.device.type == "cuda")
        if batch.ndim == 4:
            batch = batch.contiguous(memory_format=self._layout)
        with torch.no_grad(), computing_in(self._precision, self.device):
            if self._freeze and len(batch) > 1:
                self._freeze, self._forward = False, _frozen(self._embedder, batch)
            return self._forward(batch)


def _frozen(embedder: Embedder, batch: Tensor) -> Forward:
    """The network with batch norms folded in and layers fused by oneDNN, if that gives the same answer.

    It is compiled and checked for one shape of batch, so any other takes the plain network.
    """
    shape, fusing = batch.shape, torch.jit.onednn_fusion_enabled()
    with warnings.catch_warnings(), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.callback(torch.jit.enable_onednn_fusion, fusing)
        torch.jit.enable_onednn_fusion(True)
        frozen: Forward = torch.jit.freeze(torch.jit.trace(embedder, batch, check_trace=False))
        for _ in range(2):  # the first call records shapes, and the second compiles
            frozen(batch)
        pairs = zip(frozen(batch), embedder(batch), strict=True)
        if all(a.shape == b.shape and (a - b).abs().max() <= 2e-5 * b.abs().max() for a, b in pairs):
            return lambda images: frozen(images) if images.shape == shape else embedder(images)
    return embedder  # after any failure
