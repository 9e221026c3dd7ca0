"""Artifacts that survive a crash midway: embeddings, filled block by block, and training checkpoints.

Embeddings are too expensive to start again. All workers and attempts therefore share one folder, where each
block is one zarr chunk, created once. `header.json` comes before any chunk. It fixes the layout, and holds
the checksums of the files that do not carry their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farfield._utils.arrays import Array
from farfield.errors import TransientError
from farfield.storage.records import Recipe, checksum, seal, unseal
from farfield.storage.store import (
    GROUP,
    HEADER,
    SHARED,
    Named,
    Store,
    attempt_folder,
    read_checked,
    registered_keys,
)
from farfield.storage.zarrs import Layout, StoredArray, encode_chunk, encode_group

_KEPT_CHECKPOINTS = 2  # one to fall back on, should the newest be damaged and set aside


@dataclass(frozen=True)
class Blocks:
    """An embedding in the shared folder of its key, finished or not. `files` maps names to checksums."""

    store: Store
    key: str
    layouts: Mapping[str, Layout]
    files: Mapping[str, int]

    @classmethod
    def begin(
        cls, store: Store, key: str, layouts: Mapping[str, Layout], whole: Mapping[str, Named]
    ) -> "Blocks":
        """Start an embedding, or resume one with the layouts that it has.

        `layouts` describes the arrays to be filled by `write`. The arrays in `whole` are written now.
        """
        if earlier := cls.find(store, key):
            layouts = earlier.layouts
        folder, files = attempt_folder(key, SHARED), {}
        for name, data in encode_group(whole, layouts).items():
            path = f"{folder}/{GROUP}/{name}"
            created = store.backend.create(path, data)
            files[f"{GROUP}/{name}"] = checksum(data if created else store.backend.read(path) or b"")
        header = {"layouts": {name: vars(layout) for name, layout in layouts.items()}, "files": files}
        store.backend.create(f"{folder}/{HEADER}", seal(header))
        begun = cls.find(store, key)
        if begun is None:
            raise TransientError(f"The header of artifact {key} vanished while it was being written.")
        return begun

    @classmethod
    def find(cls, store: Store, key: str) -> "Blocks | None":
        """Open the embedding under this key, or return None if it has not been begun."""
        data = store.backend.read(f"{attempt_folder(key, SHARED)}/{HEADER}")
        if data is None:
            return None
        header = unseal(data, f"The header of artifact {key}")
        layouts = {
            name: Layout(
                tuple(fields["dimensions"]), tuple(fields["shape"]), fields["dtype"], fields["chunk_rows"]
            )
            for name, fields in header["layouts"].items()
        }
        return cls(store, key, layouts, header["files"])

    @property
    def layout(self) -> Layout:
        """Return the first array's layout. All arrays have the same rows in the same blocks."""
        return next(iter(self.layouts.values()))

    @property
    def folder(self) -> str:
        return attempt_folder(self.key, SHARED)

    @property
    def has_digests(self) -> bool:
        """Return whether each row has its image's digest. Imported rows have none."""
        return f"{GROUP}/digest/zarr.json" in self.files

    def chunk_names(self, block: int) -> list[str]:
        """Return the file name of this block in each array."""
        return [f"{GROUP}/{name}/{layout.chunk_name(block)}" for name, layout in self.layouts.items()]

    def has(self, block: int) -> bool:
        """Check whether this block is written in every array."""
        return all(self.store.backend.exists(f"{self.folder}/{name}") for name in self.chunk_names(block))

    def missing(self) -> list[int]:
        """List the blocks that are still to be written."""
        present = {item.path.removeprefix(f"{self.folder}/") for item in self.store.backend.list(self.folder)}
        return [
            block for block in range(self.layout.blocks) if not present.issuperset(self.chunk_names(block))
        ]

    def write(self, block: int, values: Mapping[str, Array]) -> None:
        """Write one block of each array, from `values` by name. A chunk that exists is left alone."""
        for (name, layout), chunk in zip(self.layouts.items(), self.chunk_names(block), strict=True):
            self.store.backend.create(f"{self.folder}/{chunk}", encode_chunk(layout, block, values[name]))

    def read(self, name: str) -> bytes:
        """Read one of the folder's files, and check its checksum."""
        return read_checked(self.store, f"{self.folder}/{name}", self.files.get(name), f"Artifact {self.key}")

    def array(self, name: str) -> StoredArray:
        return StoredArray(self.read, f"{GROUP}/{name}")

    def finish(self, recipe: Recipe, record: Mapping[str, Any]) -> None:
        """Publish the manifest, or raise if any block is missing."""
        if missing := self.missing():
            raise TransientError(f"Artifact {self.key} still lacks {len(missing)} of its blocks.")
        self.store.publish(recipe, SHARED, self.files, record)


def registered(store: Store, extractor: str) -> list[Blocks]:
    """List every finished or partial embedding by this extractor, the newest first."""
    embeddings = (Blocks.find(store, key) for key in registered_keys(store, extractor))
    return [blocks for blocks in embeddings if blocks]


def _checkpoint_folder(key: str) -> str:
    return f"{attempt_folder(key, SHARED)}/checkpoints"


def list_checkpoints(store: Store, key: str) -> list[str]:
    """List the paths of an artifact's checkpoints, the oldest first."""
    return sorted(item.path for item in store.backend.list(_checkpoint_folder(key)))


def save_checkpoint(store: Store, key: str, number: int, data: bytes) -> None:
    """Write checkpoint `number` with its checksum, and delete all but the newest two."""
    store.backend.create(
        f"{_checkpoint_folder(key)}/{number:06d}", data + checksum(data).to_bytes(4, "little")
    )
    for path in list_checkpoints(store, key)[:-_KEPT_CHECKPOINTS]:
        store.backend.delete(path)


def latest_checkpoint(store: Store, key: str) -> bytes | None:
    """Read and check the newest checkpoint, or return None if there is none."""
    paths = list_checkpoints(store, key)
    return read_checked(store, paths[-1], None, f"A checkpoint of artifact {key}")[:-4] if paths else None
