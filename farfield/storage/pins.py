"""Pins: what `embed` and `monitor` stored, which gc and thinning keep until it is forgotten."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from farfield._utils.hashing import digest_json
from farfield.storage.records import seal, unseal
from farfield.storage.store import KEY, PINNED, Store

MONITOR = "monitor:"
"""The pins of a monitor's history have this prefix and a detector's digest as their `model`."""

_PIN = re.compile(rf"{PINNED}/{KEY.pattern}/{KEY.pattern}\.json")


@dataclass(frozen=True)
class Pin:
    """The `keys` of one version of a data set under one model. `embedding` is one of them.

    `data` and `model` are as the user would give them again. A monitor pins each batch, with the key of
    its verdicts as `embedding`.
    """

    data: str
    model: str
    embedding: str
    keys: Sequence[str]
    selection: str = ""
    """A digest of the set's options. Only pins that share it are versions of one set."""
    replaced: Sequence[str] = ()
    """The embeddings of earlier versions, which only gc may delete until the set changes again."""

    @property
    def path(self) -> str:
        version = [*sorted(self.keys), self.selection] if self.selection else sorted(self.keys)
        return f"{_folder(self.data, self.model)}/{digest_json(version)}.json"


def _folder(data: str, model: str) -> str:
    return f"{PINNED}/{digest_json([data, model])}"


def write_pin(store: Store, pin: Pin) -> None:
    store.backend.create(pin.path, seal(vars(pin)))


def pin_paths(store: Store, data: str | None = None, model: str | None = None) -> list[str]:
    """List the paths of all pins, or of those of one data set and model."""
    folder = PINNED if data is None or model is None else _folder(data, model)
    return sorted(item.path for item in store.backend.list(folder) if _PIN.fullmatch(item.path))


def read_pin(store: Store, path: str) -> Pin | None:
    """Read a pin, or return None if it has been deleted since it was listed."""
    data = store.backend.read(path)
    return None if data is None else Pin(**unseal(data, f"The pin {path}"))


def list_pins(store: Store, data: str | None = None, model: str | None = None) -> list[Pin]:
    """Read all pins, or those of one data set and model."""
    pins = (read_pin(store, path) for path in pin_paths(store, data, model))
    return [pin for pin in pins if pin]
