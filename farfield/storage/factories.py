"""What each factory's network has computed on the probe images, and which embeddings are known to be its.

Networks with one identity, which covers the weights and the factory's own file, may still differ. Each has a
digest that keys its rows: the identity's for the first, and one of its own for any other.
"""

import contextlib
from collections.abc import Mapping

from farfield.errors import DamagedArtifactError
from farfield.storage.records import seal, unseal
from farfield.storage.store import FACTORIES, Store


def known_probes(store: Store, identity: str) -> dict[str, Mapping[str, str] | None]:
    """Read the probes of each network with this identity, by its digest. Damaged ones are None."""
    known: dict[str, Mapping[str, str] | None] = {}
    for path in sorted(item.path for item in store.backend.list(f"{FACTORIES}/{identity}/probes")):
        digest = path.rpartition("/")[2].removesuffix(".json")
        known[digest] = None
        with contextlib.suppress(DamagedArtifactError):
            known[digest] = unseal(store.backend.read(path) or b"", path)["probes"]
    return known


def record_probes(store: Store, identity: str, digest: str, probes: Mapping[str, str]) -> bool:
    """Record a network's probes under a digest. Return False if another run has just taken that."""
    return store.backend.create(f"{FACTORIES}/{identity}/probes/{digest}.json", seal({"probes": probes}))


def checked_embeddings(store: Store, identity: str) -> set[str]:
    """List the embeddings under the identity's own digest that are known to be its first network's."""
    return set(store.backend.names(f"{FACTORIES}/{identity}/checked"))


def mark_checked(store: Store, identity: str, key: str) -> None:
    store.backend.create(f"{FACTORIES}/{identity}/checked/{key}", b"")
