"""Keeping jobs and collectors apart.

Each side first announces itself and then looks for the other, so they cannot both miss each other. A
collector (gc, thinning or repair) that meets anyone gives up; a job that meets a collector waits for it.

A lease is an empty file whose name says who holds it, so that gc can take one on a full disk.
"""

import contextlib
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import psutil

from farfield._utils.hashing import digest_json
from farfield.errors import FarfieldError, StoreError, pluralise, require_posix
from farfield.storage.store import Store, open_backend

EXPIRY_SECONDS = 600.0
_LEASE = re.compile(r"leases/(job|collector)-[0-9a-f]{32}(-(?P<machine>\w+)-(?P<pid>\d+))?\.json")
log = logging.getLogger(__name__)


class StoreBusyError(StoreError):
    """Upkeep needs the store to itself, and others are using it."""


class Lease:
    """A file that says that its holder is using the store. It expires unless it is renewed.

    A `remote` holder has workers that may outlive it, so its lease does not end with its process.
    """

    def __init__(self, store: Store, kind: Literal["job", "collector"], *, remote: bool = False) -> None:
        require_posix("Writing to a store")
        self._store = store
        self._backend = open_backend(store.location)  # unguarded, so a refused holder upgrades no format
        machine = None if remote else _machine()
        holder = f"-{machine}-{os.getpid()}" if machine else ""
        self.path = f"leases/{kind}-{uuid.uuid4().hex}{holder}.json"
        self._renewed = time.time()
        self._lost = False

    def check(self) -> None:
        """Raise `StoreError` if this lease is gone, or so old that others may take it to have expired."""
        if self._lost or time.time() - self._renewed > 0.9 * EXPIRY_SECONDS:
            self._lost = True
            raise StoreError(
                f"This process lost its lease on {self._store.location}, perhaps while it was suspended or "
                "cut off, so it stops. Run it again: finished work is kept."
            )

    def others(self, kind: str = "") -> list[str]:
        """List the live leases of other holders. Ages go by the storage's clock, which all holders share."""
        listed = self._listed()
        now = listed.pop(self.path)
        return [
            path
            for path, modified in listed.items()
            if path.startswith(f"leases/{kind}") and now - modified < EXPIRY_SECONDS and _may_be_alive(path)
        ]

    def expired(self) -> set[str]:
        """Return the leases whose holders are gone."""
        listed = set(self._listed())
        return listed - {self.path, *self.others()}  # listed second, so a job that has just begun is kept

    def stored_at(self) -> float:
        """Return when this lease was last renewed, in seconds by the storage's clock."""
        return self._listed()[self.path]

    def _listed(self) -> dict[str, float]:
        """Return each lease file's modification time. Raise if this lease's file is gone."""
        files = self._backend.list("leases")
        listed = {file.path: file.modified for file in files if _LEASE.fullmatch(file.path)}
        if self.path not in listed:
            self._lost = True
            self.check()
        return listed

    @contextlib.contextmanager
    def held(self) -> Iterator["Lease"]:
        """Take the lease, renew it in a thread, and release it on exit."""
        self._backend.touch(self.path)
        stop = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(stop,), daemon=True)
        renewer.start()
        try:
            yield self
        finally:
            stop.set()
            renewer.join(timeout=2)
            with contextlib.suppress(FarfieldError):  # it expires anyway
                self._backend.delete(self.path)

    def _renew_until(self, stop: threading.Event) -> None:
        while not stop.wait(EXPIRY_SECONDS / 10) and not self._lost:
            with contextlib.suppress(FarfieldError):  # `check` raises if this goes on for too long
                self._lost = not self._backend.exists(self.path)
                self.check()
                began = time.time()
                self._backend.touch(self.path)
                self._renewed = began


@contextlib.contextmanager
def job_lease(store: Store, *, remote: bool = False) -> Iterator[Lease]:
    """Get ready to write: make the store if need be, announce the job, and wait for any collector."""
    store.initialise()
    with Lease(store, "job", remote=remote).held() as lease:
        if lease.others("collector"):
            log.info("Waiting for upkeep of the store to finish.")
            while lease.others("collector"):
                time.sleep(0.5)
        store.check_writes()
        yield lease


@contextlib.contextmanager
def collector_lock(store: Store) -> Iterator[Lease]:
    """Lock the store for upkeep, or raise `StoreBusyError` if anyone else holds a lease."""
    with Lease(store, "collector").held() as lock:
        if holders := lock.others():
            raise StoreBusyError(
                f"{store.location} is in use by {pluralise(len(holders), 'other job')}, so nothing was "
                "changed. Try again later. A dead job's lease expires within "
                f"{EXPIRY_SECONDS / 60:.0f} minutes."
            )
        store.raise_format()
        yield lock


def _machine() -> str | None:
    """Identify this host, boot and PID namespace, within which process ids are comparable, or return None."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return digest_json([socket.gethostname(), boot, str(Path("/proc/self/ns/pid").readlink())])
    except OSError:
        return None


def _may_be_alive(path: str) -> bool:
    """Return False only for the lease of a process on this machine that has ended."""
    holder = _LEASE.fullmatch(path)
    if holder and holder["machine"] and holder["machine"] == _machine():
        return psutil.pid_exists(int(holder["pid"]))
    return True
