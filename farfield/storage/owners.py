"""The record of which study file owns a study's name in a store."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.hashing import digest_json
from farfield.errors import DamagedArtifactError
from farfield.storage.records import seal, unseal
from farfield.storage.store import KEY, OWNERS, Store

_RECORD = re.compile(rf"{OWNERS}/{KEY.pattern}\.json")


@dataclass(frozen=True)
class OwnerRecord:
    """The paths of a study `file` and its `store`, and of the file `relative` to a local store."""

    file: str
    store: str
    relative: str | None

    def places(self, store: Store) -> list[Path]:
        """Return where the file may be now, the likeliest first. It may have moved with the store."""
        if self.relative is None or "://" in store.location or store.real_location == self.store:
            return [Path(self.file)]
        return [Path(os.path.normpath(Path(store.location, self.relative))), Path(self.file)]


def read_owner(store: Store, study: str) -> OwnerRecord | None:
    """Read who owns a study's name. A damaged record counts as none, and the next run replaces it."""
    with contextlib.suppress(DamagedArtifactError):
        return read_owner_at(store, _path(study))
    return None


def read_owner_at(store: Store, path: str) -> OwnerRecord | None:
    """Return the record at a path, if there is one. Raise if it is damaged."""
    data = store.backend.read(path)
    return None if data is None else OwnerRecord(**unseal(data, f"The record {path}"))


def owner_paths(store: Store) -> list[str]:
    """Return the paths of all records."""
    return sorted(item.path for item in store.backend.list(OWNERS) if _RECORD.fullmatch(item.path))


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
