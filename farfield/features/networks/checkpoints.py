"""Getting a network's weights: reading a checkpoint, finding its tensors there, and pinning a hub commit."""

import argparse
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub import errors as hub_errors
from torch import Tensor, nn

from farfield.errors import InputError, abbreviate, explain, pluralise
from farfield.features.networks.conflicts import ADAPTER_TENSOR

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
_SETTINGS = ("args", "hyper_parameters", "config", "cfg", "pretrained_cfg")
_MAX_NESTING = 4

# Scripts save metrics and paths beside the weights. They are skipped, and their own code never runs.
_SKIPPED = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *("pathlib.PurePosixPath", "pathlib.PureWindowsPath", "numpy.dtype", "numpy.ndarray"),
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "types.SimpleNamespace"),
    *("builtins.range", "builtins.frozenset", "builtins.slice", "torch.torch_version.TorchVersion"),
)

_WRAPPER_PARTS = ("module", "_orig_mod")  # added by DataParallel and torch.compile, at any depth
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")  # of batch norm, and of the profiler thop


class _Skipped:
    """A stand-in for a pickled object that is not needed."""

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
    """Read a safetensors or `torch.save` file, without running any code that it names."""
    content = _read(file)
    tensors = dict(_named_tensors(content, "", _MAX_NESTING))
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
        if main_entry.count(".") > _MAX_NESTING:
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
    """Load a checkpoint's content, and turn each way of failing into an `InputError` with its cause."""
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
    """Raise if a zip file is damaged, a TorchScript program, or not a torch checkpoint."""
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
    """Yield the tensors in nested mappings, each with its dotted path."""
    if isinstance(content, Mapping) and depth >= 0:
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            else:
                yield from _named_tensors(value, f"{prefix}{key}.", depth - 1)


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a checkpoint, by their names without it."""

    file: str
    entry: str | None
    tensors: Mapping[str, Tensor]
    notes: tuple[str, ...]


def select_weights(
    checkpoint: Checkpoint, module: nn.Module, choice: str | None, head: Collection[str] = ()
) -> Weights:
    """Select the part of the checkpoint that holds `module`. `choice` is the study's `weights:`.

    The layers named in `head` may be absent. Of several networks, the one in the conventional entry is taken.
    """
    needed = {
        _unwrapped(name) for name in module.state_dict() if not _is_counter(name) and not _within(name, head)
    }
    prefixes = _fitting_prefixes(checkpoint.tensors, needed)
    candidates = prefixes if choice is None else _chosen(checkpoint, prefixes, choice)
    candidates = _distinct(checkpoint, candidates)
    notes = []
    if len(candidates) > 1:
        main = [prefix for prefix in candidates if prefix.startswith(checkpoint.main_entry)]
        if not checkpoint.main_entry:
            main = [prefix for prefix in candidates if not _unwrapped(prefix)]
        if len(main) != 1:
            raise InputError(
                f"The checkpoint {checkpoint.file} holds {len(candidates)} networks of this architecture: "
                f"{_listed(candidates)}. Choose one, as in `weights: {_label(candidates[0])}`."
            )
        others = [prefix for prefix in candidates if prefix != main[0]]
        notes.append(
            f"the checkpoint's {_listed(main)} is used. It also holds {_listed(others)}, which "
            f"`weights: {_label(others[0])}` would choose."
        )
        candidates = main
    prefix = candidates[0]
    other_networks = tuple(other for other in prefixes if not prefix.startswith(other))
    tensors = {
        name: value for name, value in checkpoint.tensors.items() if not name.startswith(other_networks)
    }
    entry = checkpoint.main_entry if prefix.startswith(checkpoint.main_entry) else prefix
    beside = [
        name.removeprefix(entry) for name in tensors if name.startswith(entry) and not name.startswith(prefix)
    ]
    if beside := [name for name in beside if not name.startswith(("optimizer", "optim.", "opt."))]:
        notes.append(unused_note(beside))
    return Weights(
        checkpoint.file,
        _label(prefix) if _unwrapped(prefix) else None,
        _with_prefix(tensors, prefix),
        tuple(notes),
    )


def load_weights(module: nn.Module, weights: Weights, head: Collection[str] = ()) -> list[str]:
    """Load every tensor of `module`, and return notes on what was not used.

    Unused tensors within the network's own layers mean another architecture, as a ResNet-34's do in a
    ResNet-18. They are an error, unless they belong to a layer named in `head`.
    """
    state = module.state_dict()
    given = {name: weights.tensors[_unwrapped(name)] for name in state if _unwrapped(name) in weights.tensors}
    known = {_unwrapped(name) for name in (*state, *dict(module.named_buffers()))}
    unused = [name for name in weights.tensors if name not in known and not _is_counter(name)]
    children = {_unwrapped(name).partition(".")[0] for name, _ in module.named_modules()}

    def is_in_a_layer(name: str) -> bool:
        first = name.partition(".")[0]
        return first in children or first.isdigit() or hasattr(module, first)

    mismatches = {
        "missing": [name for name in state if name not in given and not _is_counter(name)],
        "unexpected": [name for name in unused if is_in_a_layer(name) and not _within(name, head)],
        "misshapen": [
            f"{name} is {tuple(value.shape)}, not {tuple(state[name].shape)}"
            for name, value in given.items()
            if value.shape != state[name].shape and not _is_counter(name)
        ],
    }
    if any(mismatches.values()):
        if mismatches["missing"]:
            mismatches["unexpected"] = unused
        listed = [
            f"{pluralise(len(names), f'{kind} tensor')} ({abbreviate(names, 3)})"
            for kind, names in mismatches.items()
            if names
        ]
        raise InputError(
            f"The checkpoint {weights.file} does not fit this architecture: {'; '.join(listed)}."
        )
    module.load_state_dict({**state, **given})
    return [*weights.notes, unused_note(unused)] if unused else list(weights.notes)


def _unwrapped(name: str) -> str:
    """Remove from a tensor's name the parts that DataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def _is_counter(name: str) -> bool:
    return name.endswith(_COUNTERS)


def _within(name: str, layers: Collection[str]) -> bool:
    """Check whether a tensor belongs to one of these layers."""
    return any(name.startswith(f"{layer}.") for layer in layers)


def _with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Select the tensors whose names start with `prefix`, and strip it."""
    return {
        _unwrapped(name[len(prefix) :]): value for name, value in tensors.items() if name.startswith(prefix)
    }


def _fitting_prefixes(tensors: Mapping[str, Tensor], needed: Collection[str]) -> list[str]:
    """Find the prefixes that have all the needed names, or else the one that has the most."""
    counts: Counter[str] = Counter()
    for name in tensors:
        parts = name.split(".")
        for start, part in enumerate(parts):
            if part not in _WRAPPER_PARTS and _unwrapped(".".join(parts[start:])) in needed:
                counts["".join(f"{outer}." for outer in parts[:start])] += 1
    complete = [prefix for prefix, count in counts.items() if count >= len(needed)]
    return complete or [max(counts, key=lambda prefix: counts[prefix], default="")]


def _chosen(checkpoint: Checkpoint, prefixes: Sequence[str], choice: str) -> list[str]:
    """Select the prefixes that the study's `weights:` names, in whole or in part."""
    wanted = choice.strip(".")
    exact = [prefix for prefix in prefixes if wanted in (prefix.rstrip("."), _label(prefix))]
    if matching := exact or [prefix for prefix in prefixes if f".{wanted}." in f".{prefix}"]:
        return matching
    if any(name.startswith(f"{wanted}.") for name in checkpoint.tensors):
        return [f"{wanted}."]  # loading it says what does not fit
    raise InputError(
        f"The checkpoint {checkpoint.file} has no weights under {choice!r}. They are in {_listed(prefixes)}."
    )


def _distinct(checkpoint: Checkpoint, prefixes: Sequence[str]) -> list[str]:
    """Drop each prefix whose tensors equal another's. The conventional entry comes first."""
    kept: dict[str, dict[str, Tensor]] = {}
    for prefix in sorted(prefixes, key=lambda prefix: not prefix.startswith(checkpoint.main_entry)):
        tensors = _with_prefix(checkpoint.tensors, prefix)
        if not any(
            tensors.keys() == other.keys() and all(tensors[name].equal(other[name]) for name in tensors)
            for other in kept.values()
        ):
            kept[prefix] = tensors
    return list(kept)


def _label(prefix: str) -> str:
    """Format a prefix as the user would give it to `weights:`."""
    return _unwrapped(prefix).rstrip(".") or prefix.rstrip(".") or "."


def _listed(prefixes: Sequence[str]) -> str:
    return abbreviate([f"`{_label(prefix)}`" if prefix else "top level" for prefix in prefixes])


def unused_note(names: Sequence[str]) -> str:
    """Write a note on the tensors of a checkpoint that are not used. An adapter's come first."""
    count = pluralise(len(names), "tensor")
    listed = abbreviate(sorted(names, key=lambda name: not ADAPTER_TENSOR.search(name)), 3)
    return f"{count} of the checkpoint left out, as no part of the network: {listed}."


def pin_commit(repository: str, revision: str | None, filenames: Sequence[str]) -> str:
    """Resolve a Hugging Face `revision` to its commit, by fetching the first of `filenames` it has.

    A copy in the local cache wins, so that what `farfield fetch` downloaded works offline.
    """
    for name in filenames:
        if isinstance(
            cached := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str
        ):
            return _commit(cached)
    for name in filenames:
        try:
            return _commit(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except hub_errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client passes on whatever its HTTP library raises
            at = f" at revision {revision}" if revision else ""
            raise InputError(
                f"Cannot download {repository}{at} from Hugging Face: "
                f"{explain(error).splitlines()[0]}\nCheck the name and the network, run `farfield "
                "fetch` where there is one, or give a `checkpoint:` file."
            ) from None
    raise InputError(f"Cannot download {repository} from Hugging Face: it has no {filenames[0]}.")


def _commit(cached_file: str) -> str:
    """Read the commit from the path of a file in the hub's cache."""
    parts = Path(cached_file).parts
    return parts[len(parts) - parts[::-1].index("snapshots")]
