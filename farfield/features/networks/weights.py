"""Finding a network's tensors in a checkpoint, under whatever entry and prefix, and loading all of them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.networks.checkpoints import Checkpoint

_WRAPPER_PARTS = ("module", "_orig_mod")  # added by DataParallel and torch.compile, at any depth
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")  # of batch norm, and of the profiler thop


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
    """The part of the checkpoint that holds `module`. `choice` is the study's `weights:`.

    The layers named in `head` may be absent. Of several networks, the one in the conventional entry is taken.
    """
    needed = {
        _plain(name) for name in module.state_dict() if not _is_counter(name) and not _within(name, head)
    }
    prefixes = _fitting_prefixes(checkpoint.tensors, needed)
    candidates = prefixes if choice is None else _chosen(checkpoint, prefixes, choice)
    candidates = _distinct(checkpoint, candidates)
    notes = []
    if len(candidates) > 1:
        main = [prefix for prefix in candidates if prefix.startswith(checkpoint.main_entry)]
        if not checkpoint.main_entry:
            main = [prefix for prefix in candidates if not _plain(prefix)]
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
        notes.append(left_out(beside))
    return Weights(
        checkpoint.file, _label(prefix) if _plain(prefix) else None, _under(tensors, prefix), tuple(notes)
    )


def load_weights(module: nn.Module, weights: Weights, head: Collection[str] = ()) -> list[str]:
    """Load every tensor of `module`, and return notes on what was not used.

    Spare tensors within the network's own layers mean another architecture, as a ResNet-34's do in a
    ResNet-18. They are an error, unless they belong to a layer named in `head`.
    """
    state = module.state_dict()
    given = {name: weights.tensors[_plain(name)] for name in state if _plain(name) in weights.tensors}
    known = {_plain(name) for name in (*state, *dict(module.named_buffers()))}
    spare = [name for name in weights.tensors if name not in known and not _is_counter(name)]
    children = {_plain(name).partition(".")[0] for name, _ in module.named_modules()}

    def is_in_a_layer(name: str) -> bool:
        first = name.partition(".")[0]
        return first in children or first.isdigit() or hasattr(module, first)

    faults = {
        "missing": [name for name in state if name not in given and not _is_counter(name)],
        "unexpected": [name for name in spare if is_in_a_layer(name) and not _within(name, head)],
        "misshapen": [
            f"{name} is {tuple(value.shape)}, not {tuple(state[name].shape)}"
            for name, value in given.items()
            if value.shape != state[name].shape and not _is_counter(name)
        ],
    }
    if any(faults.values()):
        if faults["missing"]:
            faults["unexpected"] = spare
        listed = [
            f"{pluralise(len(names), f'{kind} tensor')} ({abbreviate(names, 3)})"
            for kind, names in faults.items()
            if names
        ]
        raise InputError(
            f"The checkpoint {weights.file} does not fit this architecture: {'; '.join(listed)}."
        )
    module.load_state_dict({**state, **given})
    return [*weights.notes, left_out(spare)] if spare else list(weights.notes)


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def _is_counter(name: str) -> bool:
    return name.endswith(_COUNTERS)


def _within(name: str, layers: Collection[str]) -> bool:
    return any(name.startswith(f"{layer}.") for layer in layers)


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {_plain(name[len(prefix) :]): value for name, value in tensors.items() if name.startswith(prefix)}


def _fitting_prefixes(tensors: Mapping[str, Tensor], needed: Collection[str]) -> list[str]:
    """The prefixes under which all needed names stand, or else the one that comes nearest."""
    counts: Counter[str] = Counter()
    for name in tensors:
        parts = name.split(".")
        for start, part in enumerate(parts):
            if part not in _WRAPPER_PARTS and _plain(".".join(parts[start:])) in needed:
                counts["".join(f"{outer}." for outer in parts[:start])] += 1
    complete = [prefix for prefix, count in counts.items() if count >= len(needed)]
    return complete or [max(counts, key=lambda prefix: counts[prefix], default="")]


def _chosen(checkpoint: Checkpoint, prefixes: Sequence[str], choice: str) -> list[str]:
    """The prefixes that `weights:` names, whole or in part."""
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
    """The prefixes, without those that repeat another's values. The conventional entry comes first."""
    kept: dict[str, dict[str, Tensor]] = {}
    for prefix in sorted(prefixes, key=lambda prefix: not prefix.startswith(checkpoint.main_entry)):
        tensors = _under(checkpoint.tensors, prefix)
        if not any(
            tensors.keys() == other.keys() and all(tensors[name].equal(other[name]) for name in tensors)
            for other in kept.values()
        ):
            kept[prefix] = tensors
    return list(kept)


def _label(prefix: str) -> str:
    return _plain(prefix).rstrip(".") or prefix.rstrip(".") or "."


def _listed(prefixes: Sequence[str]) -> str:
    return abbreviate([f"`{_label(prefix)}`" if prefix else "top level" for prefix in prefixes])


def left_out(names: Sequence[str]) -> str:
    """A note on tensors of a checkpoint that are not used."""
    count = pluralise(len(names), "tensor")
    return f"{count} of the checkpoint left out, as no part of the network: {abbreviate(names, 3)}."
