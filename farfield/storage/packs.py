"""Packs: what is left of a thinned run, as one zip file with its catalog, its manifests and its tables."""

import dataclasses
import io
import zipfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from farfield.errors import NotComputedError
from farfield.storage.records import Manifest, checksum
from farfield.storage.store import Artifact, Store, decode_table, read_checked

if TYPE_CHECKING:
    import pandas as pd

_CATALOG = "catalog.json"
_MANIFESTS = "manifests.txt"  # a line for each: its key, a space and its JSON


def encode_pack(
    catalog: bytes,
    tables: Mapping[str, "pd.DataFrame"],
    artifacts: Iterable[tuple[Manifest, Mapping[str, bytes]]],
) -> bytes:
    """Zip a catalog, the run's own tables, and each artifact's manifest with the files that it keeps."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_CATALOG, catalog)
        for name, table in tables.items():
            archive.writestr(f"{name}.parquet", table.to_parquet(index=False))
        lines = []
        for manifest, files in artifacts:
            key = manifest.recipe.key
            for name, data in files.items():
                archive.writestr(f"{key}/{name}", data)
            checksums = {**manifest.files, **{name: checksum(data) for name, data in files.items()}}
            lines.append(key.encode() + b" " + dataclasses.replace(manifest, files=checksums).encode())
        archive.writestr(_MANIFESTS, b"\n".join(lines))
        archive.comment = bytes(4)  # a zip ends in its comment, so the checksum can go there
    body = buffer.getvalue()[:-4]
    return body + checksum(body).to_bytes(4, "little")


class Pack:
    """A thinned run's zip file, read and checked."""

    def __init__(self, store: Store, path: str, run_id: str) -> None:
        data = read_checked(store, path, None, f"The thinned run {run_id}")
        self.run_id = run_id
        self._store = store
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.catalog = self.files[_CATALOG]
        lines = (line.partition(b" ") for line in self.files[_MANIFESTS].splitlines())
        self._manifests = {key.decode(): manifest for key, _, manifest in lines}

    def table(self, name: str) -> "pd.DataFrame | None":
        """Read one of the run's own tables, or return None if it has none of that name."""
        data = self.files.get(f"{name}.parquet")
        return None if data is None else decode_table(data)

    def has(self, key: str) -> bool:
        return key in self._manifests

    def open(self, key: str) -> "ThinnedArtifact":
        return ThinnedArtifact(self._store, Manifest.decode(self._manifests[key], key), self)


@dataclass(frozen=True)
class ThinnedArtifact(Artifact):
    """An artifact of which the record and the tables are left."""

    pack: Pack

    def read(self, name: str) -> bytes:
        data = self.pack.files.get(f"{self.key}/{name}")
        if data is None:
            self._refuse(name.removesuffix(".parquet"))
        return data

    def array(self, name: str) -> NoReturn:
        self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        raise NotComputedError(
            f"Run {self.pack.run_id} was thinned by `keep_runs`: it keeps its tables, but no longer the "
            f"{name!r} of its step {self.manifest.recipe.step}. Ask one of the latest runs, or raise "
            "`keep_runs` so that more runs stay whole."
        )


def tables_of(artifact: Artifact, without: Collection[str] = ()) -> dict[str, bytes]:
    """Read the Parquet files of an artifact, less the tables named in `without`."""
    names = {name for name in artifact.manifest.files if name.endswith(".parquet")}
    return {name: artifact.read(name) for name in sorted(names - {f"{table}.parquet" for table in without})}
