"""What a store holds, how large it is, and which runs use it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from farfield.storage.backend import Stored
from farfield.storage.catalog import Entry, PublishedRun, read_catalog
from farfield.storage.records import Manifest
from farfield.storage.store import SHARED, Store


@dataclass(frozen=True)
class StoredArtifact:
    """The files under one key. Without a manifest they are the remains, or the start, of an attempt."""

    key: str
    manifest: Manifest | None
    files: Sequence[Stored]
    uses: Sequence[tuple[PublishedRun, Entry]]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def expensive(self) -> bool:
        """Whether this is an embedding or a trained network, finished or not."""
        if self.manifest and self.manifest.record.get("dear"):
            return True
        return any(attempt_of(file) == SHARED for file in self.files)


def attempt_of(file: Stored) -> str:
    return file.path.split("/")[2]


def take_inventory(store: Store, runs: Sequence[PublishedRun]) -> list[StoredArtifact]:
    """Everything in the store, with its uses by the given runs."""
    files, uses = defaultdict(list), defaultdict(list)
    for item in store.backend.list("artifacts"):
        if item.path.count("/") >= 3:
            files[item.path.split("/")[1]].append(item)
    for run in runs:
        for entry in read_catalog(store, run).entries:
            uses[entry.key].append((run, entry))
    complete = store.keys()
    return [
        StoredArtifact(key, store.open(key).manifest if key in complete else None, files[key], uses[key])
        for key in sorted(complete | set(files))
    ]
