"""Tables as CSV, Markdown and LaTeX. Names and paths stay text in each."""

import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from farfield.writing.tables import write_csv

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",  # at the start of a row, it and `[` would belong to the line break
    "-": "-{}",  # only before another, with which it would form a dash
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_SET_BY_PDFLATEX = "ßæÆøØœŒłŁ±×÷°µ²³·–—‘’“”…"  # noqa: RUF001
_ACCENTED = re.compile("[A-Za-z][\u0300-\u030c\u0327]")


def cell(value: Any) -> str:
    """Format one value, with four significant digits for a float and nothing for a missing one."""
    if isinstance(value, float):
        return "" if value != value else f"{value:.4g}"
    return "" if value is None or value is pd.NA else str(value)


def cells(table: pd.DataFrame) -> list[list[str]]:
    """Format the header and the rows as lists of text."""
    return [
        list(map(str, table.columns)),
        *([cell(value) for value in row] for row in table.itertuples(index=False)),
    ]


def as_csv(table: pd.DataFrame) -> str:
    text = io.StringIO()
    write_csv(text, list(table.columns), table.astype(object).where(table.notna(), None).to_numpy())
    return text.getvalue()


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as written, on one line."""
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text).replace("\n", " ")


@dataclass(frozen=True)
class PaperLayout:
    """How to set a table of figures as a paper does, with two decimals."""

    bold: pd.DataFrame
    """A mask of the cells to emphasise."""
    groups: Sequence[str | None]
    """Each column's group, with which its heading starts."""
    intervals: pd.DataFrame | None = None
    """The text to put after each cell, if any."""


def marked_up(
    table: pd.DataFrame,
    layout: PaperLayout | None,
    escape: Callable[[str], str] = str,
    bold: str = "{}",
    small: str = " {}",
) -> list[list[str]]:
    """Escape the header and the rows. `bold` and `small` are templates, for best figures and intervals."""
    if layout is None:
        return [list(map(escape, row)) for row in cells(table)]
    rounded = table.map(
        lambda value: f"{value:.2f}" if isinstance(value, float) else value, na_action="ignore"
    )
    header, *rows = ([escape(text) for text in row] for row in cells(rounded))
    for row, column in np.argwhere(layout.bold.to_numpy()):
        rows[row][column] = bold.format(rows[row][column])
    if layout.intervals is not None:
        for row, column in np.argwhere(layout.intervals.notna().to_numpy()):
            rows[row][column] += small.format(layout.intervals.iat[row, column])
    return [header, *rows]


def as_markdown(table: pd.DataFrame, layout: PaperLayout | None = None) -> str:
    """Format a table as Markdown."""
    header, *rows = marked_up(table, layout, markdown_text, "**{}**")
    rule = ["---:" if pd.api.types.is_numeric_dtype(kind) else "---" for kind in table.dtypes]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _latex_text(text: str) -> str:
    """Escape text so that pdfLaTeX sets it with no package. A character that it lacks becomes its code."""

    def escape(match: re.Match[str]) -> str:
        sign = match[0]
        if sign in _LATEX:
            return _LATEX[sign]
        if sign in _GREEK:
            name = unicodedata.name(sign).split()[-1].lower().replace("lamda", "lambda")
            return rf"\ensuremath{{\{name.title() if sign.isupper() else name}}}"
        accented = sign <= "\u017e" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", sign))
        return sign if accented or sign in _SET_BY_PDFLATEX else f"{{[}}U+{ord(sign):04X}]"

    return re.sub(r"[\\~^<>|\[*&%$#_{}]|-(?=-)|[^\n -~]", escape, unicodedata.normalize("NFC", text))


def as_latex(table: pd.DataFrame, layout: PaperLayout | None = None) -> str:
    """Format a table as a booktabs `tabular`. With a layout, each group of columns has one heading."""
    header, *rows = marked_up(table, layout, _latex_text, r"\textbf{{{}}}", r" {{\scriptsize {}}}")
    top = _grouped_header(list(table.columns), layout.groups) if layout else [_latex_row(header)]
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in table.dtypes)
    lines = [r"\toprule", *top, r"\midrule", *map(_latex_row, rows), r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}", ""])


def _latex_row(texts: Sequence[str]) -> str:
    return " & ".join(texts) + r" \\"


def _grouped_header(headings: Sequence[str], groups: Sequence[str | None]) -> list[str]:
    """Write a line of groups, a rule under each, and a line of the headings without their group's name."""
    above, rules, start = [], [], 1
    for group, members in itertools.groupby(groups):
        count = len(list(members))
        if group is None:
            above += [""] * count
        else:
            above.append(rf"\multicolumn{{{count}}}{{c}}{{{_latex_text(group)}}}")
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
        start += count
    below = [
        _latex_text(heading if group is None else heading.removeprefix(f"{group} "))
        for heading, group in zip(headings, groups, strict=True)
    ]
    return [_latex_row(above), " ".join(rules), _latex_row(below)]


def as_json(table: pd.DataFrame) -> str:
    return f"{table.to_json(orient='records', indent=2, double_precision=15, date_format='iso')}\n"
