"""Reading a checkpoint file, without running any code that it names."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from farfield.errors import InputError, abbreviate

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
_SETTINGS = ("args", "hyper_parameters", "config", "cfg", "pretrained_cfg")
_DEEPEST = 4

# Scripts save metrics and paths beside the weights. They are skipped, and their own code never runs.
_SKIPPED = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *("pathlib.PurePosixPath", "pathlib.PureWindowsPath", "numpy.dtype", "numpy.ndarray"),
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "types.SimpleNamespace"),
    *("builtins.range", "builtins.frozenset", "builtins.slice", "torch.torch_version.TorchVersion"),
)


class _Skipped:
    """Takes the place of an object that is not needed."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


@dataclass(frozen=True)
class Checkpoint:
    """A file's tensors, each named by its whole path, such as `state_dict.module.fc.weight`."""

    file: str
    tensors: Mapping[str, Tensor]
    main_entry: str
    """The prefix of the entry that conventionally holds the weights, such as `state_dict.`. May be empty."""
    settings: Mapping[str, Any]
    """The arguments of the training script, if it saved them."""


def read_checkpoint(file: str) -> Checkpoint:
    content = _read(file)
    tensors = dict(_named_tensors(content, "", _DEEPEST))
    if not tensors:
        keys = (
            f" Its keys are {abbreviate(list(content))}." if isinstance(content, Mapping) and content else ""
        )
        raise InputError(f"Cannot find the weights in {file}: it holds no named tensors.{keys}")
    settings: dict[str, Any] = {}
    for name in _SETTINGS:
        saved = content.get(name)
        saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
        settings.update(saved if isinstance(saved, Mapping) else {})
    main_entry = ""
    while key := next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None):
        main_entry += f"{key}."
        content = content[key]
        if main_entry.count(".") > _DEEPEST:
            break
    return Checkpoint(file, tensors, main_entry, settings)


def refuse_placeholder(file: str | Path) -> None:
    """Raise if a download or a clone left something else in place of the weights."""
    with Path(file).open("rb") as stream:
        start = stream.read(64)
    if not start:
        raise InputError(f"The checkpoint {file} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{file} is a web page, not the weights. Download it again, from its direct link.")


def _read(file: str) -> Any:
    try:
        refuse_placeholder(file)
        with Path(file).open("rb") as stream:
            start = stream.read(9)
        if start[8:] == b"{":
            return safetensors.torch.load_file(file)
        if start.startswith(b"PK"):
            _refuse_other_archives(file)
        allowed: list[Any] = [argparse.Namespace, *((_Skipped, name) for name in _SKIPPED)]
        with torch.serialization.safe_globals(allowed):
            return torch.load(file, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"The checkpoint {file} holds Python objects besides tensors ({needed[1]}), which farfield "
                "does not unpickle. Save `model.state_dict()` alone."
            ) from None
        raise InputError(
            f"The checkpoint {file} is damaged, or is neither safetensors nor a file that `torch.save` wrote "
            "with its default protocol."
        ) from None
    except Exception as error:  # each format has errors of its own
        reason = str(error).splitlines()[0] if str(error) else "it is cut short"
        raise InputError(f"Cannot read the checkpoint {file}: {reason}") from None


def _refuse_other_archives(file: str) -> None:
    if not zipfile.is_zipfile(file):
        raise InputError(f"The checkpoint {file} is cut short or damaged. Copy or download it again.")
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
    if any(name.endswith("/constants.pkl") for name in names):
        raise InputError(
            f"{file} is a TorchScript program, which farfield does not run. If you trust it, save its "
            "weights "
            "with `torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt')`, or load it in a `factory:`."
        )
    if not any(name.endswith("/data.pkl") for name in names):
        raise InputError(f"{file} is an archive of {abbreviate(names, 3)}, and not a torch checkpoint.")


def _named_tensors(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Mapping) and depth >= 0:
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            else:
                yield from _named_tensors(value, f"{prefix}{key}.", depth - 1)
