"""One network on one device: batches of pixels in, embeddings out."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from farfield.errors import FarfieldError, explain
from farfield.features.extraction.chunks import example_image
from farfield.features.extraction.devices import (
    computing_in,
    emulates_bfloat16,
    free_cached_memory,
    is_out_of_memory,
)
from farfield.features.extraction.transforms import split_transform
from farfield.features.networks.network import Embedder, Network
from farfield.features.networks.options import Feature

log = logging.getLogger(__name__)

_CPU_BATCH_PIXELS = 4 * 224 * 224  # for each thread: activations that stay in cache beat large batches
_GPU_BATCH_PIXELS = 256 * 224 * 224


Forward = Callable[[Tensor], tuple[Tensor, ...]]

# As shares of the largest value. In a reduced precision, the order of summation alone changes that much.
_TOLERANCES = {"float32": 2e-5, "tf32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
_MIN_FILL_TO_PAD = 0.75  # pad a batch that is over 75% full, so that it can use the compiled network
_MAX_COMPILED_NETWORKS = 256  # all share one `forward`, of which torch would compile only 8 variants


class Extractor:
    """One network on one device. It takes the pixels of its `view`, and normalises them there.

    Two switches trade time at the start for speed, and may be set later. `freeze` takes a second or two, and
    fuses a convolutional network on a CPU. `compile` runs `torch.compile` instead, on any device.
    """

    def __init__(
        self,
        network: Network,
        features: Sequence[Feature],
        device: torch.device,
        precision: str = "float32",
        decoding: str = "exact",
        *,
        freeze: bool = False,
        compile: bool = False,
    ) -> None:
        self.features, self.device, self.freeze, self.compile = features, device, freeze, compile
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._architecture, self._precision = network.architecture, precision
        self.warnings: list[str] = []
        if precision == "bfloat16" and emulates_bfloat16(device):
            self._warn("This GPU only emulates bfloat16, which is slow. `precision: float16` is fast on it.")

        self.transform = network.transform
        self.view, normalise = split_transform(network.transform, decoding)
        self._normalise = normalise.to(device) if normalise else None
        pixels = _CPU_BATCH_PIXELS * torch.get_num_threads() if device.type == "cpu" else _GPU_BATCH_PIXELS
        self.batch_size = int(np.clip(3 * pixels // self.view.pixels(example_image(), {}).size, 1, 1024))

        self._embedder = Embedder(network, features).eval().requires_grad_(False).to(device)
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in network.module.modules())
        self._layout = torch.contiguous_format
        if has_batch_norm and device.type != "mps":
            self._layout = torch.channels_last
            self._embedder.to(memory_format=self._layout)
        self._can_freeze = has_batch_norm and device.type == "cpu" and precision in ("float32", "tf32")
        self._forward: Forward = self._embedder
        self._tuned_batch_size = 0

    def run(self, batch: Tensor) -> tuple[Tensor, ...]:
        """Embed a batch of the view's pixels, or of the floats that the network's transform gives.

        A batch that does not fit in memory is halved and tried again. Later batches keep that size.
        """
        if len(batch) <= self.batch_size:
            try:
                return self._run_whole(batch)
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = len(batch) // 2
            self._forward, self._tuned_batch_size = self._embedder, 0
            free_cached_memory(self.device)
        parts = [self.run(part) for part in batch.split(self.batch_size)]
        return tuple(torch.cat(same) for same in zip(*parts, strict=True))

    def _run_whole(self, batch: Tensor) -> tuple[Tensor, ...]:
        batch = batch.to(self.device)
        # Either way it is a copy, since a network may write into its input and others share the batch.
        batch = self._normalise(batch) if self._normalise and batch.dtype == torch.uint8 else batch.clone()
        if batch.ndim == 4:
            batch = batch.contiguous(memory_format=self._layout)
        with torch.no_grad(), computing_in(self._precision, self.device):
            if len(batch) > self._tuned_batch_size and (self.compile or (self.freeze and self._can_freeze)):
                self._tune(batch.clone())
            return self._forward(batch)

    def _tune(self, batch: Tensor) -> None:
        """Compile or freeze the network for the largest batch so far."""
        self._forward, self._tuned_batch_size = self._embedder, len(batch)
        if self.compile:
            try:
                self._forward = compiled(self._embedder, batch, self._precision)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.compile = False
                self._warn(f"{self._architecture} runs without --compile. {explain(error).splitlines()[0]}")
        if self.freeze and self._can_freeze and not self.compile:
            self._forward = frozen(self._embedder, batch)
            self._can_freeze = self._forward is not self._embedder

    def _warn(self, message: str) -> None:
        """Log a warning, and keep it for a run whose user does not see this worker's log."""
        log.warning(message)
        self.warnings.append(message)


def frozen(network: nn.Module, batch: Tensor) -> Forward:
    """Fold the batch norms in and fuse the layers with oneDNN. If that fails, return the plain network."""
    with warnings.catch_warnings(), contextlib.suppress(Exception), contextlib.ExitStack() as restore:
        warnings.simplefilter("ignore")
        restore.callback(torch.jit.enable_onednn_fusion, torch.jit.onednn_fusion_enabled())
        torch.jit.enable_onednn_fusion(True)
        fast: Forward = torch.jit.freeze(torch.jit.trace(network, batch, check_trace=False))
        for _ in range(2):  # the first call records shapes, and the second compiles
            fast(batch)
        return _checked(fast, network, batch, "float32")
    return network


def compiled(network: nn.Module, batch: Tensor, precision: str) -> Forward:
    """Compile the network for this shape of batch. Raise if that fails, or if it changes the rows."""
    with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_NETWORKS):
        fast = torch.compile(network, dynamic=False, options={"compile_threads": 1})
        return _checked(fast, network, batch, precision)


def _checked(fast: Forward, plain: Forward, batch: Tensor, precision: str) -> Forward:
    """Check `fast` against `plain`. Return a function that uses it for batches of about this shape."""
    for rows, expected in zip(fast(batch), plain(batch), strict=True):
        allowed = _TOLERANCES[precision] * expected.abs().max()
        if rows.shape != expected.shape or not (rows - expected).abs().max() <= allowed:
            raise FarfieldError("Its embeddings differ from the plain network's.")
    size, image_shape = len(batch), batch.shape[1:]

    def forward(images: Tensor) -> tuple[Tensor, ...]:
        if images.shape[1:] != image_shape or not _MIN_FILL_TO_PAD * size < len(images) <= size:
            return plain(images)
        full = images if len(images) == size else torch.cat([images, images[: size - len(images)]])
        return tuple(rows[: len(images)] for rows in fast(full))

    return forward
