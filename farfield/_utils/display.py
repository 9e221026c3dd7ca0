"""What the user sees: progress and log lines on standard error, and short HTML views in notebooks."""

import contextlib
import html
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from farfield._utils.notes import MINOR, SERIOUS
from farfield._utils.progress import Advance, Pace, listening

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

_MAX_HTML_ROWS = 20

_PLAIN_SECONDS = 10  # between progress lines, where there are no live bars
_NOTABLE_SECONDS = 2  # work that takes this long gets a line when it ends


def printable(text: object) -> str:
    """Escape the control characters in a text, with which a file name could drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: "Console") -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable(self.format(record))
        if warning and not text.startswith((SERIOUS, MINOR)):
            text = f"Warning: {text}"
        self._console.print(text, style="yellow" if warning else None, soft_wrap=True)


@contextlib.contextmanager
def showing_progress(*, verbose: bool = False) -> Iterator[None]:
    """Show farfield's log and progress: live bars on a terminal, and plain lines elsewhere.

    A nested call changes nothing.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    log = logging.getLogger("farfield")
    if any(isinstance(handler, _ConsoleHandler) for handler in log.handlers):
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

    handler, before = _ConsoleHandler(console), (log.level, log.propagate)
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


def html_view(
    title: str,
    lines: Sequence[str] = (),
    tables: "Mapping[str, pd.DataFrame] | None" = None,
    ask: Sequence[str] = (),
) -> str:
    """Build a notebook's view from a title, lines, titled tables, and calls to try next. Text is escaped."""
    parts = [
        f"<p><strong>{html.escape(title)}</strong></p>",
        *(f"<p>{html.escape(line)}</p>" for line in lines),
    ]
    for caption, table in (tables or {}).items():
        if len(table):
            rows = table.to_html(
                index=False, max_rows=_MAX_HTML_ROWS, na_rep="", float_format="{:.3g}".format, border=0
            )
            parts += [f"<p><em>{html.escape(caption)}</em></p>", rows]
    if ask:
        parts.append("<p>Next: " + ", ".join(f"<code>{html.escape(call)}</code>" for call in ask) + "</p>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'  # so that $ stays a dollar
