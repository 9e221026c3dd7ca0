"""Local checkpoints, as people save them. Weights that do not all load are an error."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from farfield.errors import InputError, abbreviate, pluralise

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.", "backbone.")


def read_checkpoint(file: str) -> dict[str, Tensor]:
    try:
        with Path(file).open("rb") as stream:
            is_safetensors = stream.read(9)[8:] == b"{"
        if is_safetensors:
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's own script saves its arguments
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"The checkpoint {file} is damaged, or holds Python objects besides tensors, which farfield does "
            "not unpickle. Save `model.state_dict()` alone."
        ) from None
    except Exception as error:  # each format has errors of its own
        raise InputError(
            f"Cannot read the checkpoint {file}: "
            f"{str(error).splitlines()[0] if str(error) else 'it is empty'}"
        ) from None
    while isinstance(content, Mapping) and (
        key := next((k for k in _WRAPPERS if isinstance(content.get(k), Mapping)), None)
    ):
        content = content[key]
    if (
        not isinstance(content, Mapping)
        or not content
        or not all(isinstance(v, Tensor) for v in content.values())
    ):
        keys = f" Its keys are {abbreviate(list(content))}." if isinstance(content, Mapping) else ""
        raise InputError(
            f"Cannot find the weights in {file}, at the top or under {abbreviate(_WRAPPERS, 3)}.{keys}"
        )
    return dict(content)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], file: str) -> None:
    expected = module.state_dict()
    while not set(weights) & set(expected):
        prefix = next((p for p in _PREFIXES if all(name.startswith(p) for name in weights)), None)
        if prefix is None:
            break
        weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    faults = {
        "missing": [
            name for name in expected if name not in weights and not name.endswith("num_batches_tracked")
        ],
        "unexpected": [name for name in weights if name not in expected],
        "misshapen": [
            name for name in expected if name in weights and weights[name].shape != expected[name].shape
        ],
    }
    if any(faults.values()):
        found = [
            f"{pluralise(len(names), f'{kind} tensor')} ({abbreviate(names, 3)})"
            for kind, names in faults.items()
            if names
        ]
        raise InputError(f"The checkpoint {file} does not fit this architecture: {'; '.join(found)}.")
    module.load_state_dict({**expected, **weights})
