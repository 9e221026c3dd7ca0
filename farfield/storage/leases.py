"""Keeping jobs and collectors apart.

Each side first announces itself and then looks for the other, so they cannot both miss each other. A
collector (gc, thinning or repair) that meets anyone gives up; a job that meets a collector waits for it.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import psutil

from farfield.errors import FarfieldError, StoreError, pluralise, require_posix
from farfield.storage.store import Store

EXPIRY_SECONDS = 600.0
log = logging.getLogger(__name__)


class StoreBusyError(StoreError):
    """Upkeep needs the store to itself, and others are using it."""


class Lease:
    """A file that its holder keeps fresh. `remote` holders have workers that may outlive them."""

    def __init__(self, store: Store, kind: Literal["job", "collector"], *, remote: bool = False) -> None:
        require_posix("Writing to a store")
        self._store = store
        self.path = f"leases/{kind}-{uuid.uuid4().hex}.json"
        self._content = json.dumps({"machine": _machine(), "pid": os.getpid(), "remote": remote}).encode()
        self._renewed = time.time()
        self._lost = False

    def check(self) -> None:
        """Raise if others may by now think that this holder is gone."""
        if self._lost or time.time() - self._renewed > 0.9 * EXPIRY_SECONDS:
            self._lost = True
            raise StoreError(
                f"This process lost its lease on {self._store.location}, perhaps while it was suspended or "
                "cut off, so it stops. Run it again: finished work is kept."
            )

    def others(self, kind: str = "") -> list[str]:
        """The live leases of other holders. Ages go by the storage's clock, which all holders share."""
        listed = {item.path: item.modified for item in self._store.backend.list("leases")}
        now = listed.pop(self.path, None)
        if now is None:
            self._lost = True
            self.check()
        return [
            path
            for path, modified in listed.items()
            if path.startswith(f"leases/{kind}")
            and (now or 0) - modified < EXPIRY_SECONDS
            and _may_be_alive(self._store.backend.read(path))
        ]

    @contextlib.contextmanager
    def held(self) -> Iterator["Lease"]:
        self._store.backend.replace(self.path, self._content)
        stop = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(stop,), daemon=True)
        renewer.start()
        try:
            yield self
        finally:
            stop.set()
            renewer.join(timeout=2)
            with contextlib.suppress(FarfieldError):  # it expires anyway
                self._store.backend.delete(self.path)

    def _renew_until(self, stop: threading.Event) -> None:
        while not stop.wait(EXPIRY_SECONDS / 10) and not self._lost:
            with contextlib.suppress(FarfieldError):  # `check` raises if this goes on for too long
                self._lost = not self._store.backend.exists(self.path)
                self.check()
                began = time.time()
                self._store.backend.replace(self.path, self._content)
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
    with Lease(store, "collector").held() as lock:
        if holders := lock.others():
            raise StoreBusyError(
                f"{store.location} is in use by {pluralise(len(holders), 'other job')}, so nothing was "
                "changed. Try again later. A dead job's lease expires within "
                f"{EXPIRY_SECONDS / 60:.0f} minutes."
            )
        yield lock


def _machine() -> str | None:
    """A name for the space in which process ids mean the same, where the system can give one."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _may_be_alive(content: bytes | None) -> bool:
    if content is None:
        return False
    try:
        holder: dict[str, Any] = json.loads(content)
        if holder["remote"] or holder["machine"] is None or holder["machine"] != _machine():
            return True
        return psutil.pid_exists(holder["pid"])
    except (ValueError, KeyError):
        return True
