"""Printing tables and text on standard output."""

import json
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from farfield._utils.display import printable

if TYPE_CHECKING:
    from farfield.query import Results


def _console(file: IO[str] | None = None) -> Console:
    console = Console(file=file, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe gets whole lines
    return console


def say(
    text: str = "", style: str | None = None, *, prose: bool = False, file: IO[str] | None = None
) -> None:
    """Print a line. Only `prose` is wrapped, so that commands and paths can be copied whole."""
    _console(file).print(printable(text), style=style, soft_wrap=not prose)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Sequence[Sequence[str]], file: IO[str] | None = None) -> None:
    """Print a table whose first row is its header."""
    console, texts = _console(file), [list(map(printable, row)) for row in rows]
    widths = _narrowed_widths(texts, console.width)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, int(not widths), 0, 0))
    for index, heading in enumerate(texts[0]):
        table.add_column(Text(heading), overflow="fold", width=widths[index] if widths else None)
    for row in texts[1:]:
        table.add_row(*map(Text, row))
    if console.is_terminal:
        console.print(table)
        return
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=file)


def _narrowed_widths(rows: Sequence[Sequence[str]], room: int) -> list[int] | None:
    """Fit the columns into `room` without breaking a word. Return None if that is needless or impossible.

    rich would narrow the widest columns, and so break names and numbers.
    """
    columns = list(zip(*rows, strict=True))
    whole = [max(map(cell_len, column)) for column in columns]
    widths = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    unused = room - sum(widths) - (len(columns) - 1)
    if sum(whole) + 2 * (len(columns) - 1) <= room or unused < 0:
        return None
    while unused and (wrapped := [index for index, width in enumerate(widths) if width < whole[index]]):
        widths[max(wrapped, key=lambda index: whole[index] - widths[index])] += 1
        unused -= 1
    return widths


def print_summary(results: "Results", *, brief: bool = False, file: IO[str] | None = None) -> None:
    from farfield.query.formats import cells
    from farfield.query.summary import summary_sections

    for index, section in enumerate(summary_sections(results, brief=brief)):
        say(f"\n{section.title}" if index else section.title, "bold", file=file)
        if section.table is not None:
            print_rows(cells(section.table), file)
        for line in section.lines:
            say(line, "dim" if section.table is not None else None, prose=True, file=file)
        for command in section.commands:
            say(command, file=file)


def size(count: float) -> str:
    """Format a number of bytes, as in `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
