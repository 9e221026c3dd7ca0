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
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING

from farfield.errors import require_posix

if TYPE_CHECKING:  # `plan` imports this module and starts no child, so these load when they are used
    from multiprocessing.connection import Connection

    import psutil

# glibc otherwise returns each large array to the system, and faults its pages in again for the next.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def usable_cores() -> int:
    """Count the cores that this process may use, within a container's limit too."""
    from joblib import cpu_count

    return int(cpu_count())


def spawn(
    module: str,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Run one of our modules, which must call `end_with_parent`. It prints to `output`, or standard error."""
    require_posix("Starting workers")
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=output or 2,
        stderr=output,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **(env or {})},
        pass_fds=pass_fds,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops its children in order
    )


@contextlib.contextmanager
def connected(
    module: str, env: Mapping[str, str] | None = None
) -> Iterator[tuple["subprocess.Popen[bytes]", "Connection"]]:
    """Run a module that calls `parent_connection`, and yield the child with our end of that connection."""
    from multiprocessing.connection import Pipe

    ours, theirs = Pipe()
    with theirs:
        child = spawn(module, str(theirs.fileno()), env=env, pass_fds=[theirs.fileno()])
    try:
        yield child, ours
    finally:
        stop(child)
        ours.close()


def parent_connection() -> "Connection":
    """Open the child's end of `connected`, and make the child end with its parent."""
    from multiprocessing.connection import Connection

    end_with_parent()
    return Connection(int(sys.argv[1]))


def stop(child: "subprocess.Popen[bytes]", grace_seconds: float = 0) -> None:
    """Kill a child and its descendants. With `grace_seconds`, send SIGTERM first and wait that long."""
    if child.poll() is None:
        family = _descendants(child.pid)
        if grace_seconds:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace_seconds)
        child.kill()
        _kill(family)
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def end_with_parent() -> None:
    """Make this process, and all that it starts, end when its parent does. Call it first in a child."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        _kill(_descendants(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _descendants(pid: int) -> list["psutil.Process"]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _kill(processes: list["psutil.Process"]) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
