"""What a store holds under each key, how large it is, who uses it, and what gc would delete."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farfield.storage.backend import OWN_SCRATCH, SCRATCH, Stored
from farfield.storage.catalog import PublishedRun, current_runs, list_runs, read_catalog
from farfield.storage.pins import Pin, list_pins
from farfield.storage.provenance import STAMP
from farfield.storage.records import Manifest
from farfield.storage.store import HEADER, KEY, SHARED, Store, attempt_folder, list_files

_SET_ASIDE = re.compile(f"set-aside/{STAMP}/")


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
        """Return whether this is an embedding, finished or not."""
        return any(file.path == f"{attempt_folder(self.key, SHARED)}/{HEADER}" for file in self.files)

    @property
    def is_network(self) -> bool:
        """Return whether this is a trained network, finished or not."""
        if self.manifest and self.manifest.record.get("dear"):
            return True
        checkpoints = f"{attempt_folder(self.key, SHARED)}/checkpoints/"
        return any(file.path.startswith(checkpoints) for file in self.files)

    @property
    def expensive(self) -> bool:
        """Return whether this is an embedding or a trained network, or a part of one."""
        return self.is_network or any(attempt_of(file) == SHARED for file in self.files)


def attempt_of(file: Stored) -> str:
    """Return the attempt in the path of an artifact's file."""
    return file.path.split("/")[2]


def stored_keys(store: Store) -> set[str]:
    """List the keys of all artifacts, finished or not."""
    return store.keys() | {name for name in store.backend.names("artifacts") if KEY.fullmatch(name)}


def measure(store: Store, keys: Collection[str]) -> list[StoredArtifact]:
    """Read the manifest, and list the files, under each of these keys."""
    complete = store.keys()
    return [
        StoredArtifact(key, store.open(key).manifest if key in complete else None, files)
        for key, files in sorted(list_files(store, keys).items())
    ]


@dataclass(frozen=True)
class Garbage:
    """The files that gc deletes.

    `spared` holds the unused embeddings and networks that it keeps unless told not to.
    """

    runs: Sequence[PublishedRun]
    artifacts: Sequence[StoredArtifact]
    leftovers: Sequence[Stored]
    spared: Sequence[StoredArtifact]

    @property
    def size(self) -> int:
        sizes = [
            *(run.size for run in self.runs),
            *(stored.size for stored in self.artifacts),
            *(file.size for file in self.leftovers),
        ]
        return sum(sizes)


def find_garbage(
    store: Store,
    inventory: Iterable[StoredArtifact],
    needed: Collection[str],
    dropped: Sequence[PublishedRun] = (),
    embeddings: bool = False,
) -> Garbage:
    """Find the artifacts that are not `needed`, and the files that failed attempts left behind.

    Unneeded embeddings and networks are spared, unless `embeddings` is true.
    """
    artifacts, spared = [], []
    leftovers = [file for file in store.backend.list(SCRATCH) if file.path.startswith(OWN_SCRATCH)]
    if embeddings:
        leftovers += [file for file in store.backend.list("set-aside") if _SET_ASIDE.match(file.path)]
    for stored in inventory:
        if stored.key not in needed:
            if embeddings or not stored.expensive:
                artifacts.append(stored)
                continue
            spared.append(stored)
        kept = {stored.manifest.attempt} if stored.manifest else {SHARED}
        if not embeddings:
            kept.add(SHARED)
        leftovers += [file for file in stored.files if attempt_of(file) not in kept]
    return Garbage(list(dropped), artifacts, leftovers, spared)


class User(NamedTuple):
    """Who uses an artifact. For a pin, `study` is None and the rest is as `embed` was given it."""

    study: str | None
    model: str | None
    dataset: str | None


@dataclass(frozen=True, slots=True)
class ArtifactUsage:
    """One artifact's size. `current` is false if only earlier runs use it, or nothing does."""

    step: str
    size: int
    users: tuple[User, ...]
    current: bool
    is_embedding: bool


@dataclass(frozen=True)
class Usage:
    runs: Sequence[PublishedRun]
    pins: Sequence[Pin]
    artifacts: Mapping[str, ArtifactUsage]
    garbage: Garbage


def take_usage(store: Store) -> Usage:
    """Measure a store. Artifacts that only earlier runs use take their sizes from catalogs, not listings."""
    runs, pins, present = list_runs(store), list_pins(store), stored_keys(store)
    latest = current_runs(runs)
    users: dict[str, set[User]] = defaultdict(set)
    for pin in pins:
        for key in pin.keys:
            users[key].add(User(None, pin.model, pin.data))
    earlier: dict[str, tuple[str, User, int | None]] = {}
    for run in runs:
        if run.thinned:
            continue
        catalog = read_catalog(store, run)
        for entry in catalog.entries:
            if entry.key and run in latest:
                users[entry.key].add(User(run.study, entry.model, entry.dataset))
            elif entry.key and entry.key not in earlier:
                user = User(run.study, entry.model, entry.dataset)
                earlier[entry.key] = entry.step, user, catalog.sizes.get(entry.key)

    sized = {key for key, (_, _, size) in earlier.items() if size is not None and key not in users}
    inventory = measure(store, present - sized)
    artifacts = {}
    for stored in inventory:
        is_current = stored.key in users
        used_by = tuple(users.get(stored.key, ()))
        if not is_current and stored.key in earlier:
            used_by = (earlier[stored.key][1],)
        artifacts[stored.key] = ArtifactUsage(
            stored.step, stored.size, used_by, is_current, stored.has_blocks
        )
    embedding_steps = {stored.step for stored in inventory if stored.has_blocks}
    for key in sized & present:
        step, user, size = earlier[key]
        artifacts[key] = ArtifactUsage(step, size or 0, (user,), False, step in embedding_steps)
    return Usage(runs, pins, artifacts, find_garbage(store, inventory, users.keys() | earlier.keys()))
