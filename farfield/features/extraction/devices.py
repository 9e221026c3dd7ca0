"""The device that networks run on: choosing it, its memory, its arithmetic, and the cores that feed it."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from farfield._utils.children import usable_cores
from farfield._utils.forks import TORCH_LOCK
from farfield.errors import InputError

_MAX_DECODERS = 32
_DEFAULT_GPU_DECODERS = 8
_HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(asked: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    if not available.get(asked.partition(":")[0]):
        raise InputError(f"The device {asked!r} was asked for, but torch finds none here. Try --device auto.")
    return torch.device(asked)


def decoding_workers(device: torch.device) -> int:
    """Count the workers that should decode for this process: as many as torch has threads.

    A CPU process with one thread decodes by itself, so it gets 0. A GPU always gets several, although Dask
    and torchrun set the thread count to 1.
    """
    threads = torch.get_num_threads()
    if threads == 1:
        return 0 if device.type == "cpu" else min(usable_cores(), _DEFAULT_GPU_DECODERS)
    return min(threads, usable_cores(), _MAX_DECODERS)


def room_for_weights(device: torch.device) -> int:
    """Return how many bytes of weights this process may put on the device, leaving room for activations."""
    if device.type == "cuda":
        return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 3
    # Each worker of this machine has its own copies, and a frozen network has three.
    workers = max(1, usable_cores() // torch.get_num_threads())
    return _memory_limit() // (6 * workers)


def _memory_limit() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a failed allocation. Only CUDA has an error type for it, so the text is checked too."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in phrases
    )


def free_cached_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextlib.contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Run torch in a study's `precision`, one thread at a time, and then restore the user's settings.

    By default cuDNN rounds float32 to TF32, and `set_float32_matmul_precision` does the like to matrix
    products, even on a CPU. Either moves embeddings by about 1e-3, so only `tf32` allows it.
    """
    with TORCH_LOCK, autocast_in(precision, device), _allowing_tf32(precision == "tf32"):
        yield


def autocast_in(precision: str, device: torch.device) -> torch.autocast:
    """Make the autocast of a study's `precision`, which is off unless that is a 16-bit type."""
    kind = "cpu" if device.type == "meta" else device.type  # which holds shapes alone, and has no autocast
    return torch.autocast(kind, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)


@contextlib.contextmanager
def _allowing_tf32(allowed: bool) -> Iterator[None]:
    """Set both of torch's sets of precision flags. Reading an older flag raises while the two disagree."""
    backends: Any = torch.backends
    on_gpu = (backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    operations = (*on_gpu, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)

    def set_newer(values: Sequence[str]) -> None:
        for operation, value in zip(operations, values, strict=True):
            operation.fp32_precision = value

    def set_all(matmul: str, cudnn: bool, newer: Sequence[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        set_newer(newer)  # last, since the older flags overwrite these

    users_newer = [operation.fp32_precision for operation in operations]
    set_newer(["ieee"] * len(operations))  # so that the older flags can be told, whatever the user mixed
    users_matmul = torch.get_float32_matmul_precision()
    try:
        users_cudnn = backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        users_cudnn = True
    try:
        newer = ["tf32" if allowed and operation in on_gpu else "ieee" for operation in operations]
        set_all("high" if allowed else "highest", allowed, newer)
        yield
    finally:
        set_all(users_matmul, users_cudnn, users_newer)


def emulates_bfloat16(device: torch.device) -> bool:
    """Return whether this is a GPU without bfloat16 units, such as a V100 or a T4."""
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
