"""Printing tables and text on standard output."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from farfield.display import printable

if TYPE_CHECKING:
    from farfield.query import Results

_WHOLE_NAME = 24


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe gets whole lines
    return console


def say(text: str = "", style: str | None = None, *, prose: bool = False) -> None:
    """Only prose is broken into lines, so that commands and paths can be copied whole."""
    _console().print(printable(text), style=style, soft_wrap=not prose)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """A table whose first row is its header."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in rows[0]:
        table.add_column(Text(printable(heading)), overflow="fold")
    # A narrow terminal folds the other cells before it breaks a name.
    table.columns[0].no_wrap = max(len(row[0]) for row in rows) <= _WHOLE_NAME
    for row in rows[1:]:
        table.add_row(*(Text(printable(text)) for text in row))
    console = _console()
    if console.is_terminal:
        console.print(table)
        return
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_summary(results: "Results") -> None:
    from farfield.query.formats import cells
    from farfield.query.summary import summary_sections

    for index, section in enumerate(summary_sections(results)):
        say("\n" * bool(index) + section.title, "bold")
        if section.table is not None:
            print_rows(cells(section.table))
        for line in section.lines:
            say(line, "dim" if section.table is not None else None, prose=True)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
