"""Tables as CSV, Markdown and LaTeX. Names and paths stay text in each."""

import io
import re
import unicodedata
from collections.abc import Callable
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


def _marked_up(
    table: pd.DataFrame, escape: Callable[[str], str], bold: pd.DataFrame | None, bold_template: str
) -> list[list[str]]:
    """Escape the header and the rows. With a `bold` mask, figures get two decimals, as in a paper."""
    if bold is None:
        return [list(map(escape, row)) for row in cells(table)]
    header, *rows = ([escape(text) for text in row] for row in cells(with_two_decimals(table)))
    for row, column in np.argwhere(bold.to_numpy()):
        rows[row][column] = bold_template.format(rows[row][column])
    return [header, *rows]


def with_two_decimals(table: pd.DataFrame) -> pd.DataFrame:
    return table.map(lambda value: f"{value:.2f}" if isinstance(value, float) else value, na_action="ignore")


def as_markdown(table: pd.DataFrame, bold: pd.DataFrame | None = None) -> str:
    """Format a table as Markdown. `bold` is a mask of the cells to emphasise."""
    header, *rows = _marked_up(table, markdown_text, bold, "**{}**")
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


def as_latex(table: pd.DataFrame, bold: pd.DataFrame | None = None) -> str:
    """Format a table as a booktabs `tabular`. `bold` is a mask of the cells to emphasise."""
    header, *rows = (
        " & ".join(row) + r" \\" for row in _marked_up(table, _latex_text, bold, r"\textbf{{{}}}")
    )
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in table.dtypes)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def as_json(table: pd.DataFrame) -> str:
    return f"{table.to_json(orient='records', indent=2, double_precision=15, date_format='iso')}\n"
