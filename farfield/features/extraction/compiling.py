"""Faster forms of a network. Each is made for one shape of batch, and kept only if it gives the same rows."""

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from farfield.errors import FarfieldError

Forward = Callable[[Tensor], tuple[Tensor, ...]]

# Shares of the largest value. Reduced precisions move that much with the order of their sums alone.
_TOLERANCES = {"float32": 2e-5, "tf32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
_WORTH_FILLING = 0.75  # a batch this full, as an unreadable image leaves it, is filled up with copies
_MOST_COMPILED_NETWORKS = 256  # all share one `forward`, of which torch would compile only 8 variants


def frozen(network: nn.Module, batch: Tensor) -> Forward:
    """The network with its batch norms folded in and its layers fused by oneDNN, or else the plain one."""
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
    """The network under `torch.compile`. It raises if that fails, or changes the rows."""
    with torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_NETWORKS):
        fast = torch.compile(network, dynamic=False, options={"compile_threads": 1})
        return _checked(fast, network, batch, precision)


def _checked(fast: Forward, plain: Forward, batch: Tensor, precision: str) -> Forward:
    """A function that runs `fast` on batches of this shape or nearly, and `plain` on any other."""
    for rows, expected in zip(fast(batch), plain(batch), strict=True):
        allowed = _TOLERANCES[precision] * expected.abs().max()
        if rows.shape != expected.shape or not (rows - expected).abs().max() <= allowed:
            raise FarfieldError("Its embeddings differ from the plain network's.")
    size, image_shape = len(batch), batch.shape[1:]

    def forward(images: Tensor) -> tuple[Tensor, ...]:
        if images.shape[1:] != image_shape or not _WORTH_FILLING * size < len(images) <= size:
            return plain(images)
        full = images if len(images) == size else torch.cat([images, images[: size - len(images)]])
        return tuple(rows[: len(images)] for rows in fast(full))

    return forward
