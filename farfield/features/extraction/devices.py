"""The device that networks run on: choosing it, its memory, and the cores that feed it."""

import contextlib
from pathlib import Path

import psutil
import torch

from farfield._utils.children import usable_cores
from farfield.errors import InputError

_MOST_DECODERS = 32
_DEFAULT_GPU_DECODERS = 8


def choose_device(asked: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    if not available.get(asked.partition(":")[0]):
        raise InputError(f"The device {asked!r} was asked for, but torch finds none here. Try --device auto.")
    return torch.device(asked)


def decoding_workers(device: torch.device) -> int:
    """How many workers decode for this process: its share of the cores, which is torch's thread count.

    A CPU worker with one core decodes by itself. A GPU is never left with one, though Dask's and torchrun's
    launchers set that count to 1.
    """
    threads = torch.get_num_threads()
    if threads == 1:
        return 0 if device.type == "cpu" else min(usable_cores(), _DEFAULT_GPU_DECODERS)
    return min(threads, usable_cores(), _MOST_DECODERS)


def room_for_weights(device: torch.device) -> int:
    """The bytes of weights that this process may hold on the device, with room left for their activations."""
    if device.type == "cuda":
        return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 3
    # Each worker of this machine has its own copies, and a frozen network has three.
    workers = max(1, usable_cores() // torch.get_num_threads())
    return _memory_limit() // (6 * workers)


def _memory_limit() -> int:
    """The machine's memory, or the container's."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA's allocator has an error type of its own. Those of MPS and the CPU raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in phrases
    )


def free_cached_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
