"""Making storage calls fail, one after another."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

from farfield.errors import TransientError
from farfield.storage.local import LocalBackend

WRITES = ("create", "replace", "delete")
CALLS = ("read", "exists", "names", "list", *WRITES)


@contextlib.contextmanager
def failing_at(number, *, after, lasting=True, among=CALLS):
    """Call `number` fails, before or `after` it takes effect. If `lasting`, so does every later one, as
    in a crash."""
    calls, fired = itertools.count(), []

    def wrap(name, real):
        def method(self, *arguments):
            now = next(calls) == number
            if (fired and lasting) or (now and not after):
                fired.append(name)
                raise TransientError("injected")
            result = real(self, *arguments)
            if now:
                fired.append(name)
                raise TransientError("injected")
            return result

        return method

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(TransientError):
        for name in among:
            patch.setattr(LocalBackend, name, wrap(name, getattr(LocalBackend, name)))
        yield fired


def files_under(root):
    return {
        f"{folder}/{name}".removeprefix(f"{root}/") for folder, _, names in os.walk(root) for name in names
    }


def each_fault(store, work, check, among=CALLS):
    """Try `work` from the same start with a fault at each call in turn, and return how many there were."""
    start = Path(f"{store.location}-start")
    shutil.rmtree(start, ignore_errors=True)
    shutil.copytree(store.location, start)
    original = files_under(start)
    for number in itertools.count():
        for after in (False, True):
            present = files_under(store.location)
            for path in present - original:
                Path(store.location, path).unlink()
            for path in original - present:
                Path(store.location, path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(start / path, Path(store.location, path))
            with failing_at(number, after=after, lasting=after, among=among) as fired:
                work()
            if not fired:
                return number
            check()
            if fired[0] not in WRITES:  # a crash after a read leaves what one after the last write leaves
                break
    raise AssertionError


@contextlib.contextmanager
def crashing(store, at):
    """A crash at call `at`, if there is one, and then ten minutes in which its leases expire."""
    with failing_at(at, after=bool(at and at % 2)) as fired:
        yield fired
    expire_leases(store)


def expire_leases(store):
    for lease in store.backend.list("leases"):
        store.backend.delete(lease.path)
