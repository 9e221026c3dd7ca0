"""Running a step's work in a child process, so that a crash or a hang there cannot harm the run."""

import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from farfield._utils import children
from farfield.errors import FarfieldError, InputError, explain
from farfield.steps.core.base import RunContext

Work = TypeVar("Work")

Send = Callable[[object], None]
"""Passes one message from the child to its parent."""

_POLL_SECONDS = 0.2


def run_in_child(
    function: Callable[[Work, RunContext, Send], None],
    work: Work,
    ctx: RunContext,
    *,
    name: str,
    on_message: Send = lambda _: None,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
) -> int | None:
    """Call `function(work, ctx, send)` in a new process, wait for it, and raise whatever it raised.

    `function` and `work` are pickled. Each message that the function sends goes to `on_message`. If the run
    is interrupted or `timeout` seconds pass, the child is killed, and the error calls it `name`.

    Returns None if the function returned, or the exit status if the process died first.
    """
    deadline = time.monotonic() + (timeout or math.inf)
    with children.connected(__name__, env=env) as (child, connection):
        connection.send((function, work, ctx))
        while not ctx.stop.is_set():
            if time.monotonic() > deadline:
                raise InputError(f"{name} was stopped after its `timeout` of {timeout:g} seconds.")
            if not connection.poll(_POLL_SECONDS):
                continue
            try:
                kind, content = connection.recv()
            except (EOFError, ConnectionError):
                return child.wait()
            if kind == "returned":
                return None
            if kind == "raised":
                raise content
            on_message(content)
    raise FarfieldError(f"{name} was interrupted.")


def _main() -> None:
    """Run the function that the parent process sends, and send back its result or error."""
    parent = children.parent_connection()
    function, work, ctx = parent.recv()
    try:
        function(work, ctx, lambda message: parent.send(("message", message)))
        parent.send(("returned", None))
    except Exception as error:
        parent.send(("raised", error if isinstance(error, FarfieldError) else FarfieldError(explain(error))))


if __name__ == "__main__":
    _main()
