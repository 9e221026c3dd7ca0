"""The record of which study file owns a study's name in a store."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.hashing import digest_json
from farfield.errors import DamagedArtifactError
from farfield.storage.records import seal, unseal
from farfield.storage.store import OWNERS, Store


@dataclass(frozen=True)
class OwnerRecord:
    """Where the `file` and the `store` were, and for a local store the path that led from it to the file."""

    file: str
    store: str
    relative: str | None

    def places(self, store: Store) -> list[Path]:
        """Return where the file may be now, the likeliest first. It may have moved with the store."""
        if self.relative is None or "://" in store.location or store.real_location == self.store:
            return [Path(self.file)]
        return [Path(os.path.normpath(Path(store.location, self.relative))), Path(self.file)]


def read_owner(store: Store, study: str) -> OwnerRecord | None:
    """Return the record of a name. A damaged one counts as none, and the next run replaces it."""
    if (data := store.backend.read(_path(study))) is not None:
        with contextlib.suppress(DamagedArtifactError):
            return OwnerRecord(**unseal(data, f"The owner of {study}"))
    return None


def write_owner(store: Store, study: str, file: Path, *, replace: bool) -> bool:
    """Record the owner of a name. Without `replace`, return False if another is recorded already."""
    relative = None if "://" in store.location else os.path.relpath(file, store.location)
    data = seal(vars(OwnerRecord(str(file), store.real_location, relative)))
    if not replace:
        return store.backend.create(_path(study), data)
    store.backend.replace(_path(study), data)
    return True


def _path(study: str) -> str:
    return f"{OWNERS}/{digest_json(study)}.json"
