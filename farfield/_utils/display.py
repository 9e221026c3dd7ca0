"""Showing progress and log lines on standard error: live bars on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from farfield._utils.progress import Advance, Pace, listening

_PLAIN_SECONDS = 10
_NOTABLE_SECONDS = 2


def printable(text: object) -> str:
    """Text without the control characters that a file name could use to drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


class _Lines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable(("Warning: " if warning else "") + self.format(record))
        self._console.print(text, style="yellow" if warning else None, soft_wrap=True)


@contextlib.contextmanager
def showing_progress(*, verbose: bool = False) -> Iterator[None]:
    log = logging.getLogger("farfield")
    if any(isinstance(handler, _Lines) for handler in log.handlers):
        yield
        return
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[pace]}")
    live = console.is_terminal and not console.is_dumb_terminal
    bars = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not live,
        redirect_stdout=False,
        refresh_per_second=4,
    )

    @contextlib.contextmanager
    def follow(label: str, total: int, unit: str) -> Iterator[Advance]:
        pace, began = Pace(total, unit), time.monotonic()
        bar = bars.add_task(printable(label), total=total, pace=pace)
        if live:
            bars.start()

        def advance(amount: int) -> None:
            pace.done += amount
            bars.update(bar, completed=pace.done)
            if not live and pace.done < total and pace.due(_PLAIN_SECONDS):
                log.info("%s: %s", label, pace)

        try:
            yield advance
        finally:
            bars.remove_task(bar)
            if not bars.tasks and live:
                bars.stop()
        if (seconds := time.monotonic() - began) >= _NOTABLE_SECONDS:
            log.info("%s: %s %s in %.0f s", label, f"{total:,}", unit, seconds)

    handler, before = _Lines(console), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    log.propagate = False
    try:
        with listening(follow):
            yield
    finally:
        if live:
            bars.stop()
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]
