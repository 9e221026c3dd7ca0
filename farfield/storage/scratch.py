"""Arrays that one worker leaves for another within a step, so that they never pass through the client."""

import io
from collections.abc import Mapping

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import TransientError
from farfield.storage.backend import SCRATCH
from farfield.storage.store import Store


def leave(store: Store, name: str, arrays: Mapping[str, Array]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)  # a zip, so each member has a checksum
    store.backend.replace(f"{SCRATCH}/{name}", buffer.getvalue())


def fetch(store: Store, name: str) -> dict[str, Array]:
    data = store.backend.read(f"{SCRATCH}/{name}")
    if data is None:
        raise TransientError(f"The partial result {name} vanished from the store.")
    return dict(np.load(io.BytesIO(data)))


def discard(store: Store, prefix: str) -> None:
    for item in store.backend.list(SCRATCH):
        if item.path.startswith(f"{SCRATCH}/{prefix}"):
            store.backend.delete(item.path)
