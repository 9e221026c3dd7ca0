"""Finding this machine's GPUs. torch alone knows which it can use, so a child process asks it."""

import logging
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from farfield._utils import children

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchDevices:
    """The GPUs that torch can use.

    `platform` is `cuda`, `rocm` or `mps`, or None for a build that has no GPU support.
    """

    platform: str | None
    count: int


def find_gpus() -> list[dict[str, str]]:
    """Return, for each GPU that torch can use, the environment that shows a worker that one alone."""
    devices = _ask_torch()
    if devices.platform == "mps":
        return [{}] * devices.count
    if not devices.count:
        _warn_of_unused_gpu(devices)
        return []
    variables = (
        ["CUDA_VISIBLE_DEVICES"]
        if devices.platform == "cuda"
        else ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
    )
    allowed = next(filter(None, map(os.environ.get, variables)), "")
    ids = (
        [name.strip() for name in allowed.split(",")]
        if allowed
        else re.findall(r"MIG-[\w/-]+", _nvidia_listing())
    )
    if not ids or not ids[0].startswith("MIG-"):  # a process sees one MIG instance, however many there are
        ids = ids[: devices.count] or [str(number) for number in range(devices.count)]
    return [dict.fromkeys(variables, name) for name in ids]


NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
"""The environment of a worker that leaves the GPUs to others."""


def _warn_of_unused_gpu(devices: TorchDevices) -> None:
    hidden = "" in (os.environ.get(name, "unset").replace("-1", "") for name in NO_GPU)
    if not hidden and (_nvidia_listing().startswith("GPU") or Path("/dev/kfd").exists()):
        why = (
            "Check its driver"
            if devices.platform
            else "This build of torch is for the CPU: install one for the GPU"
        )
        log.warning("This machine has a GPU that torch cannot use, so all runs on the CPU. %s.", why)


def _nvidia_listing() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout


def _ask_torch() -> TorchDevices:
    with children.connected(__name__) as (_, connection):
        try:
            return TorchDevices(*connection.recv())
        except EOFError:
            log.warning("torch failed while it looked for GPUs, so all runs on the CPU.")
            return TorchDevices("cuda", 0)


if __name__ == "__main__":
    parent = children.parent_connection()

    import torch

    if torch.backends.mps.is_available():
        parent.send(("mps", 1))
    else:
        built_for = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else None
        parent.send((built_for, torch.cuda.device_count() if torch.cuda.is_available() else 0))
