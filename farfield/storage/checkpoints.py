"""The intermediate states of a long step, from which it resumes."""

from farfield.storage.records import checksum
from farfield.storage.store import SHARED, Store, attempt_folder, read_checked

_KEPT = 2  # one to fall back on, should the newest be damaged and set aside


def _folder(key: str) -> str:
    return f"{attempt_folder(key, SHARED)}/checkpoints"


def list_checkpoints(store: Store, key: str) -> list[str]:
    return sorted(item.path for item in store.backend.list(_folder(key)))


def save_checkpoint(store: Store, key: str, number: int, data: bytes) -> None:
    store.backend.create(f"{_folder(key)}/{number:06d}", data + checksum(data).to_bytes(4, "little"))
    for path in list_checkpoints(store, key)[:-_KEPT]:
        store.backend.delete(path)


def latest_checkpoint(store: Store, key: str) -> bytes | None:
    paths = list_checkpoints(store, key)
    return read_checked(store, paths[-1], None, f"A checkpoint of artifact {key}")[:-4] if paths else None
