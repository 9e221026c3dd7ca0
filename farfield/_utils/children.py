"""Child processes that cannot outlive their parent, even after kill -9.

A child's standard input is a pipe from the parent. When the parent ends, for whatever reason, the system
closes the pipe, and the child ends itself and everything that it started.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import IO

import psutil

# glibc otherwise returns each large array to the system, and faults its pages in again for the next.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spawn(
    module: str, *arguments: str, env: Mapping[str, str] | None = None, output: int | IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """Run one of our modules, which must call `end_with_parent`. Its output goes to standard error by
    default."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=2 if output is None else output,
        stderr=output if output != subprocess.PIPE else None,
        env={**os.environ, **(env or {})},
        start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops its children in order
    )


def stop(child: "subprocess.Popen[bytes]", patience: float = 0) -> None:
    """End a child and its descendants, after asking it to if there is `patience`."""
    if child.poll() is None:
        family = _descendants(child.pid)
        if patience:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(patience)
        child.kill()
        _kill(family)
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def end_with_parent() -> None:
    """Call this first in a child, once it has read whatever the parent sends it."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        _kill(_descendants(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
