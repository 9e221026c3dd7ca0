"""Reading and writing whole artifacts."""

import functools
import io
import itertools
import json
import os
import re
import uuid
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from farfield._utils.arrays import Array
from farfield.errors import DamagedArtifactError, InputError, NotComputedError, StoreError
from farfield.storage import provenance
from farfield.storage.backend import Backend, GuardedBackend, Stored, scratch_path
from farfield.storage.local import LocalBackend
from farfield.storage.records import REPAIR, Manifest, Recipe, checksum

if TYPE_CHECKING:
    import pandas as pd

    from farfield.storage.zarrs import StoredArray

FORMAT = 2
GROUP = "arrays.zarr"
SHARED = "shared"  # the attempt that all writers of a resumable artifact have in common
HEADER = "header.json"  # fixes the layout of an embedding in that attempt
THINNED = "thinned"
PINNED = "pinned"
OWNERS = "study-owners"
MARKER = "farfield-store.json"
_IO_THREADS = 8
FACTORIES = "factory-networks"
FOLDERS = (
    *("artifacts", "manifests", "runs", "extractors", "leases", "set-aside"),
    *(THINNED, PINNED, OWNERS, FACTORIES),
)

# A store may share its folders with a user's files, so upkeep touches only names of these forms.
KEY = re.compile("[0-9a-f]{32}")
ARTIFACT_FILE = re.compile(f"artifacts/({KEY.pattern})/({SHARED}|[0-9a-f]{{12}})/.+")
_MANIFEST = re.compile(rf"{KEY.pattern}\.json")

Named = tuple[tuple[str, ...], Array]
"""An array with the names of its dimensions."""


def open_backend(location: str) -> Backend:
    """Open the backend for a folder or an `s3://` address. It is reused until an AWS_* variable changes."""
    names = [name for name in os.environ if name.startswith("AWS_")] if location.startswith("s3://") else []
    return _open_backend(location, frozenset((name, os.environ[name]) for name in names))


@functools.cache
def _open_backend(location: str, _settings: frozenset[tuple[str, str]]) -> Backend:
    if location.startswith("s3://"):
        from farfield.storage.s3 import S3Backend

        return S3Backend(location)
    if "://" in location:
        raise InputError(f"A store is a folder or an s3:// address, not {location.split('://')[0]}://.")
    return LocalBackend(location)


def manifest_path(key: str) -> str:
    return f"manifests/{key}.json"


def attempt_folder(key: str, attempt: str) -> str:
    return f"artifacts/{key}/{attempt}"


@dataclass(frozen=True)
class Store:
    """A store, by its absolute path or `s3://` address. It holds no connection, so it travels to workers."""

    location: str

    @property
    def backend(self) -> Backend:
        """Return the backend, guarded so that the first write upgrades the store's format marker."""
        return GuardedBackend(open_backend(self.location), self.raise_format)

    @property
    def real_location(self) -> str:
        """Return the canonical location, with links resolved."""
        return self.location.rstrip("/") if "://" in self.location else os.path.realpath(self.location)

    def exists(self) -> bool:
        """Check whether there is a store here. One of a newer format is refused."""
        return self.format() is not None

    def format(self) -> int | None:
        """Return the store's format version, or None if there is no store. A newer one is refused."""
        marker = self.backend.read(MARKER)
        if marker is None:
            return None
        try:
            version = int(json.loads(marker)["format"])
        except (ValueError, KeyError, TypeError):
            raise StoreError(
                f'{self.location}/{MARKER} is damaged. It should hold {{"format": {FORMAT}}}.'
            ) from None
        if version > FORMAT:
            raise InputError(
                f"The store {self.location} has format version {version}, and this farfield reads up to "
                f"version {FORMAT}. Upgrade farfield."
            )
        return version

    def initialise(self) -> None:
        """Create the store if there is none. A folder whose own files upkeep would delete is refused."""
        backend = open_backend(self.location)
        if not self.exists():
            taken = [folder for folder in FOLDERS if backend.list(folder)]
            if taken and not self.exists():  # asked again, since another run may have just made it
                raise InputError(
                    f"{self.location} is not a farfield store, yet has a folder {taken[0]!r}, which upkeep "
                    "would delete from. Choose another `store:`."
                )
            backend.create(MARKER, json.dumps({"format": FORMAT}).encode())

    def raise_format(self) -> None:
        """Mark the store with this release's format, so that older releases refuse it. No data moves."""
        _ = self._raised_format

    @functools.cached_property
    def _raised_format(self) -> int:
        """Upgrade the format marker, once for each `Store` object."""
        if self.format() != FORMAT:
            self.initialise()
            # Only the digit changes, which takes no free space. Racing writers all write the same bytes.
            backend = open_backend(self.location)
            marker = backend.read(MARKER) or b""
            if self.format() != FORMAT:
                backend.replace(MARKER, re.sub(rb"\d+", b"%d" % FORMAT, marker, count=1))
        return FORMAT

    def check_writes(self) -> None:
        """Check that the store honours create-if-absent. Hold a lease, or gc may take the probe midway."""
        backend = self.backend
        probe = scratch_path()
        backend.create(probe, b"first")
        backend.create(probe, b"second")
        kept = backend.read(probe)
        backend.delete(probe)
        if kept == b"second":
            raise StoreError(
                f"The service behind {self.location} ignores conditional writes (If-None-Match), so racing "
                "runs could overwrite each other. Use a service or a version that honours them."
            )

    def keys(self) -> set[str]:
        """List the keys of all complete artifacts."""
        names = self.backend.names("manifests")
        return {name.removesuffix(".json") for name in names if _MANIFEST.fullmatch(name)}

    def has(self, key: str) -> bool:
        return self.backend.exists(manifest_path(key))

    def open(self, key: str) -> "Artifact":
        """Open a complete artifact, or raise `NotComputedError`."""
        data = self.backend.read(manifest_path(key))
        if data is None:
            raise NotComputedError(f"Artifact {key} is not in {self.location}. `farfield run` computes it.")
        return Artifact(self, Manifest.decode(data, key))

    def save(
        self,
        recipe: Recipe,
        *,
        record: Mapping[str, Any] | None = None,
        arrays: Mapping[str, Named] | None = None,
        tables: Mapping[str, "pd.DataFrame"] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Write an artifact under an attempt of its own, and then its manifest."""
        contents = dict(files or {})
        for name, table in (tables or {}).items():
            contents[f"{name}.parquet"] = table.to_parquet(index=False)
        if arrays:
            from farfield.storage.zarrs import encode_group

            contents |= {f"{GROUP}/{name}": data for name, data in encode_group(arrays).items()}
        attempt = uuid.uuid4().hex[:12]
        paths = [f"{attempt_folder(recipe.key, attempt)}/{name}" for name in contents]
        with ThreadPoolExecutor(
            _IO_THREADS
        ) as pool:  # a small file's cost is the wait for a disk or a server
            list(pool.map(self.backend.create, paths, contents.values()))
        self.publish(recipe, attempt, {name: checksum(data) for name, data in contents.items()}, record or {})

    def publish(
        self, recipe: Recipe, attempt: str, files: Mapping[str, int], record: Mapping[str, Any]
    ) -> None:
        """Write the manifest, which completes the artifact. If another attempt was first, that one stands."""
        made = {"time": provenance.now(), "versions": provenance.versions()}
        self.backend.create(
            manifest_path(recipe.key), Manifest(recipe, attempt, files, record, made).encode()
        )


@dataclass(frozen=True)
class Artifact:
    """A complete artifact. Every read is checked."""

    store: Store
    manifest: Manifest

    @property
    def key(self) -> str:
        return self.manifest.recipe.key

    @property
    def record(self) -> Mapping[str, Any]:
        return self.manifest.record

    @property
    def folder(self) -> str:
        return attempt_folder(self.key, self.manifest.attempt)

    def read(self, name: str) -> bytes:
        """Read and check a file. Those not in the manifest are chunks, which end in their checksum."""
        what = f"Artifact {self.key} ({self.manifest.recipe.step})"
        try:
            return read_checked(self.store, f"{self.folder}/{name}", self.manifest.files.get(name), what)
        except DamagedArtifactError:
            if self.store.has(self.key):
                raise
        raise NotComputedError(
            f"{what} has been removed from {self.store.location} since it was opened: its run was thinned "
            "by `keep_runs`, its set has changed, or gc or a repair took it. Open the results again, or call "
            "`embed` again."
        )

    def table(self, name: str, columns: list[str] | None = None) -> "pd.DataFrame":
        return decode_table(self.read(f"{name}.parquet"), columns)

    def has_array(self, name: str) -> bool:
        return f"{GROUP}/{name}/zarr.json" in self.manifest.files

    def array(self, name: str) -> "StoredArray":
        """Open an array, which reads its chunks when it is indexed."""
        from farfield.storage.zarrs import StoredArray

        return StoredArray(self.read, f"{GROUP}/{name}")


def decode_table(data: bytes, columns: list[str] | None = None) -> "pd.DataFrame":
    import pyarrow.parquet as pq

    table: pd.DataFrame = pq.ParquetFile(io.BytesIO(data)).read(columns, use_threads=False).to_pandas()
    return table


def read_checked(store: Store, path: str, expected: int | None, what: str) -> bytes:
    """Read an object, and raise `DamagedArtifactError`, naming `what`, if it is missing or damaged.

    Its CRC32C must be `expected`, or with None the one in its own last four bytes.
    """
    data = store.backend.read(path)
    if data is None:
        raise DamagedArtifactError(f"{what} is damaged: {path} is missing from {store.location}. {REPAIR}")
    # Any message followed by its own CRC32C has this CRC32C, so the check needs no copy of the data.
    if checksum(data) != (0x48674BC7 if expected is None else expected):
        raise DamagedArtifactError(
            f"{what} is damaged: {path} in {store.location} fails its checksum. {REPAIR}"
        )
    return data


def register(store: Store, group: str, key: str) -> None:
    """Offer an artifact to later steps of the same `group`, such as the embeddings of one extractor."""
    store.backend.create(f"extractors/{group}/{key}", b"")


def registered_keys(store: Store, group: str) -> list[str]:
    """List the keys that are registered in a group, the newest first."""
    markers = sorted(store.backend.list(f"extractors/{group}"), key=lambda item: -item.modified)
    return [item.path.rpartition("/")[2] for item in markers]


def list_files(store: Store, keys: Collection[str]) -> dict[str, list[Stored]]:
    """List the files under each of these keys."""
    if 2 * len(keys) > len(store.backend.names("artifacts")):  # then one listing of everything is quicker
        listings = [store.backend.list("artifacts")]
    else:
        with ThreadPoolExecutor(_IO_THREADS) as pool:
            listings = list(pool.map(store.backend.list, [f"artifacts/{key}" for key in keys]))
    files: dict[str, list[Stored]] = {key: [] for key in keys}
    for file in itertools.chain(*listings):
        if (match := ARTIFACT_FILE.fullmatch(file.path)) and match[1] in files:
            files[match[1]].append(file)
    return files
