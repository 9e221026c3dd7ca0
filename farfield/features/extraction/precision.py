"""The arithmetic that a network runs in, whatever the rest of the process has asked of torch."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_FLAGS_LOCK = threading.RLock()  # torch's flags belong to the whole process


@contextlib.contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Run torch in a study's `precision`, one thread at a time, and then restore the user's settings.

    By default cuDNN rounds float32 to TF32, and `set_float32_matmul_precision` does the like to matrix
    products, even on a CPU. Either moves embeddings by about 1e-3, so only `tf32` allows it.
    """
    backends: Any = torch.backends
    on_gpu = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    on_cpu = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    autocast = torch.autocast(device.type, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)
    with _FLAGS_LOCK, autocast, contextlib.ExitStack() as restore:
        for operation in (*on_gpu, *on_cpu):
            restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "tf32" if precision == "tf32" and operation in on_gpu else "ieee"
        yield


def emulates_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU without bfloat16 units, such as a V100 or a T4, where that type is slow."""
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
