"""What a store holds under each key, and how large it is."""

import itertools
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from farfield.storage.backend import Stored
from farfield.storage.records import Manifest
from farfield.storage.store import ARTIFACT_FILE, HEADER, KEY, SHARED, Store, attempt_folder

_LISTERS = 8


@dataclass(frozen=True)
class StoredArtifact:
    """The files under one key. Without a manifest they are the remains, or the start, of an attempt."""

    key: str
    manifest: Manifest | None
    files: Sequence[Stored]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def step(self) -> str:
        return self.manifest.recipe.step if self.manifest else "unfinished"

    @property
    def has_blocks(self) -> bool:
        """Whether this is an embedding, finished or not."""
        return any(file.path == f"{attempt_folder(self.key, SHARED)}/{HEADER}" for file in self.files)

    @property
    def is_network(self) -> bool:
        """Whether this is a trained network, finished or not."""
        if self.manifest and self.manifest.record.get("dear"):
            return True
        checkpoints = f"{attempt_folder(self.key, SHARED)}/checkpoints/"
        return any(file.path.startswith(checkpoints) for file in self.files)

    @property
    def expensive(self) -> bool:
        """Whether this is an embedding or a trained network, or a part of one."""
        return self.is_network or any(attempt_of(file) == SHARED for file in self.files)


def attempt_of(file: Stored) -> str:
    return file.path.split("/")[2]


def stored_keys(store: Store) -> set[str]:
    """The keys of all artifacts, finished or not."""
    return store.keys() | {name for name in store.backend.names("artifacts") if KEY.fullmatch(name)}


def list_files(store: Store, keys: Collection[str]) -> dict[str, list[Stored]]:
    """The files under each of these keys."""
    if 2 * len(keys) > len(store.backend.names("artifacts")):  # then one listing of everything is quicker
        listings = [store.backend.list("artifacts")]
    else:
        with ThreadPoolExecutor(_LISTERS) as pool:
            listings = list(pool.map(store.backend.list, [f"artifacts/{key}" for key in keys]))
    files: dict[str, list[Stored]] = {key: [] for key in keys}
    for file in itertools.chain(*listings):
        if (match := ARTIFACT_FILE.fullmatch(file.path)) and match[1] in files:
            files[match[1]].append(file)
    return files


def measure(store: Store, keys: Collection[str]) -> list[StoredArtifact]:
    """What the store holds under these keys."""
    complete = store.keys()
    return [
        StoredArtifact(key, store.open(key).manifest if key in complete else None, files)
        for key, files in sorted(list_files(store, keys).items())
    ]
