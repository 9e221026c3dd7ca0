"""Artifacts that many workers and many attempts fill, block by block.

Embeddings are too expensive to start again after a crash. All attempts therefore share one folder, where each
block is one chunk, created once. `header.json` comes before any chunk. It fixes the layout, and holds
the checksums of the files that do not carry their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farfield._utils.arrays import Array
from farfield.errors import TransientError
from farfield.storage.records import Recipe, checksum, seal, unseal
from farfield.storage.store import GROUP, HEADER, SHARED, Named, Store, attempt_folder, read_checked
from farfield.storage.zarrs import Layout, StoredArray, encode_chunk, encode_group


@dataclass(frozen=True)
class Blocks:
    """The shared folder of one key, finished or not."""

    store: Store
    key: str
    layouts: Mapping[str, Layout]
    files: Mapping[str, int]

    @classmethod
    def begin(
        cls, store: Store, key: str, layouts: Mapping[str, Layout], whole: Mapping[str, Named]
    ) -> "Blocks":
        """Start or resume. `layouts` are the arrays to be filled; the `whole` ones are written now."""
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
        """The first array's layout. All have the same rows in the same blocks."""
        return next(iter(self.layouts.values()))

    @property
    def folder(self) -> str:
        return attempt_folder(self.key, SHARED)

    @property
    def has_digests(self) -> bool:
        """Whether each row has its image's digest. Imported rows have none."""
        return f"{GROUP}/digest/zarr.json" in self.files

    def chunk_names(self, block: int) -> list[str]:
        return [f"{GROUP}/{name}/{layout.chunk_name(block)}" for name, layout in self.layouts.items()]

    def has(self, block: int) -> bool:
        return all(self.store.backend.exists(f"{self.folder}/{name}") for name in self.chunk_names(block))

    def missing(self) -> list[int]:
        present = {item.path.removeprefix(f"{self.folder}/") for item in self.store.backend.list(self.folder)}
        return [
            block for block in range(self.layout.blocks) if not present.issuperset(self.chunk_names(block))
        ]

    def write(self, block: int, values: Mapping[str, Array]) -> None:
        for (name, layout), chunk in zip(self.layouts.items(), self.chunk_names(block), strict=True):
            self.store.backend.create(f"{self.folder}/{chunk}", encode_chunk(layout, block, values[name]))

    def read(self, name: str) -> bytes:
        return read_checked(self.store, f"{self.folder}/{name}", self.files.get(name), f"Artifact {self.key}")

    def array(self, name: str) -> StoredArray:
        return StoredArray(self.read, f"{GROUP}/{name}")

    def finish(self, recipe: Recipe, record: Mapping[str, Any]) -> None:
        if missing := self.missing():
            raise TransientError(f"Artifact {self.key} still lacks {len(missing)} of its blocks.")
        self.store.publish(recipe, SHARED, self.files, record)


def register(blocks: Blocks, extractor: str) -> None:
    """Offer these rows to later embeddings by the same extractor."""
    blocks.store.backend.create(f"extractors/{extractor}/{blocks.key}", b"")


def registered(store: Store, extractor: str) -> list[Blocks]:
    """Every finished or partial embedding by this extractor, the newest first."""
    markers = sorted(store.backend.list(f"extractors/{extractor}"), key=lambda item: -item.modified)
    embeddings = (Blocks.find(store, item.path.rpartition("/")[2]) for item in markers)
    return [blocks for blocks in embeddings if blocks]
