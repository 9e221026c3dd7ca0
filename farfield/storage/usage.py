"""Where a store's bytes are, and what gc would free."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farfield.storage.catalog import PublishedRun, current_runs, list_runs, read_catalog
from farfield.storage.gc import Garbage, find_garbage
from farfield.storage.inventory import measure, stored_keys
from farfield.storage.pins import Pin, list_pins
from farfield.storage.store import Store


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
    """Size up a store. What only earlier runs use is not listed: their catalogs say how large it is."""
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
