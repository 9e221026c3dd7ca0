"""The short views that notebooks show. All text is escaped."""

import html
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 20


def html_view(
    title: str,
    lines: Sequence[str] = (),
    tables: "Mapping[str, pd.DataFrame] | None" = None,
    ask: Sequence[str] = (),
) -> str:
    """A title, some lines, titled tables, and the calls to try next."""
    parts = [
        f"<p><strong>{html.escape(title)}</strong></p>",
        *(f"<p>{html.escape(line)}</p>" for line in lines),
    ]
    for caption, table in (tables or {}).items():
        if len(table):
            rows = table.to_html(
                index=False, max_rows=_MOST_ROWS, na_rep="", float_format="{:.3g}".format, border=0
            )
            parts += [f"<p><em>{html.escape(caption)}</em></p>", rows]
    if ask:
        parts.append("<p>Next: " + ", ".join(f"<code>{html.escape(call)}</code>" for call in ask) + "</p>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'  # so that $ stays a dollar
