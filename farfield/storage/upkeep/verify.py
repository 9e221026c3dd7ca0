"""Checking every stored byte, and setting aside what fails."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from farfield._utils.progress import tracking
from farfield.errors import DamagedArtifactError, NotComputedError, pluralise
from farfield.storage import provenance
from farfield.storage.blocks import Blocks, list_checkpoints
from farfield.storage.catalog import list_runs, read_catalog
from farfield.storage.leases import collector_lock
from farfield.storage.owners import owner_paths, read_owner_at
from farfield.storage.pins import pin_paths, read_pin
from farfield.storage.store import (
    ARTIFACT_FILE,
    HEADER,
    SHARED,
    Store,
    attempt_folder,
    manifest_path,
    read_checked,
)


@dataclass(frozen=True)
class Damage:
    """A file that is missing or fails its checksum. `key` is None for one that is no part of an artifact."""

    key: str | None
    path: str


@dataclass(frozen=True)
class Verification:
    artifacts: int
    damage: list[Damage]

    @property
    def summary(self) -> str:
        return (
            f"{pluralise(self.artifacts, 'artifact')} checked, {pluralise(len(self.damage), 'file')} damaged."
        )


def verify(store: Store, *, repair: bool = False) -> Verification:
    """Read every catalog and every artifact, finished or partial.

    A repair moves each damaged artifact's manifest, and then its damaged files, to `set-aside/`. The next
    run then computes that artifact again; for an embedding, only the blocks that were set aside.
    """
    with collector_lock(store) if repair else contextlib.nullcontext() as lock:
        paths = (ARTIFACT_FILE.fullmatch(item.path) for item in store.backend.list("artifacts"))
        keys = sorted(store.keys() | {match[1] for match in paths if match and match[2] == SHARED})
        damage = [
            Damage(None, run.path) for run in list_runs(store) if not _is_intact(read_catalog, store, run)
        ]
        damage += [Damage(None, path) for path in pin_paths(store) if not _is_intact(read_pin, store, path)]
        damage += [
            Damage(None, path) for path in owner_paths(store) if not _is_intact(read_owner_at, store, path)
        ]
        with ThreadPoolExecutor(4) as pool, tracking("verify", len(keys), "artifacts") as advance:
            for done, damaged in enumerate(pool.map(lambda key: set(_damaged_paths(store, key)), keys)):
                damage += [Damage(keys[done], path) for path in sorted(damaged)]
                advance(1)
        if lock:
            set_aside = f"set-aside/{provenance.now()}"
            manifests = [manifest_path(item.key) for item in damage if item.key]
            for path in dict.fromkeys([*manifests, *(item.path for item in damage)]):
                lock.check()
                if (data := store.backend.read(path)) is not None:
                    store.backend.create(f"{set_aside}/{path}", data)
                    store.backend.delete(path)
    return Verification(len(keys), damage)


def _is_intact(read: Callable[..., object], *arguments: object) -> bool:
    """Return False if `read(*arguments)` finds damage."""
    try:
        read(*arguments)
    except DamagedArtifactError:
        return False
    except NotComputedError:  # collected since it was listed
        pass
    return True


def _damaged_paths(store: Store, key: str) -> Iterator[str]:
    """Yield the missing or damaged files of one artifact."""
    artifact = None
    if not _is_intact(store.open, key):
        yield manifest_path(key)
    elif store.has(key):
        artifact = store.open(key)
    if artifact is None or artifact.record.get("dear"):
        checkpoints = list_checkpoints(store, key)
        yield from (path for path in checkpoints if not _is_intact(read_checked, store, path, None, key))
    if artifact and artifact.manifest.attempt != SHARED:
        names = artifact.manifest.files
        yield from (f"{artifact.folder}/{name}" for name in names if not _is_intact(artifact.read, name))
    else:
        yield from _damaged_blocks(store, key, complete=artifact is not None)


def _damaged_blocks(store: Store, key: str, *, complete: bool) -> Iterator[str]:
    """Yield the damaged files of an embedding. A missing block is damage only if it is `complete`."""
    header = f"{attempt_folder(key, SHARED)}/{HEADER}"
    blocks = Blocks.find(store, key) if _is_intact(Blocks.find, store, key) else None
    if blocks is None:
        if complete or store.backend.exists(header):
            yield header
            # Without a header the chunks still carry their own checksums; the rest is written anew.
            for item in store.backend.list(attempt_folder(key, SHARED)):
                if not _is_intact(read_checked, store, item.path, None, key):
                    yield item.path
        return
    expected = set(range(blocks.layout.blocks)) - set(() if complete else blocks.missing())
    yield from (
        f"{blocks.folder}/{name}"
        for block in expected
        for name in blocks.chunk_names(block)
        if not _is_intact(blocks.read, name)
    )
    if broken := [f"{blocks.folder}/{name}" for name in blocks.files if not _is_intact(blocks.read, name)]:
        yield from (*broken, header)  # the header goes too, since it holds their checksums
