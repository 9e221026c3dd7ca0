"""The report: one HTML file with nothing to fetch."""

import base64
import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from farfield._utils.hashing import JsonObject
from farfield._utils.names import FPR_MEANINGS
from farfield._utils.progress import tracking
from farfield.errors import NotComputedError
from farfield.query import Results
from farfield.query.cautions import cautions
from farfield.query.formats import cells
from farfield.query.recommendation import has_recommendation
from farfield.query.results import output_destination
from farfield.query.summary import safety_table, selector_table
from farfield.report import detection, geometry, safety  # noqa: F401 (importing them registers their figures)
from farfield.report.drawing import rendered
from farfield.report.figures import FIGURES
from farfield.report.leaderboard import leaderboard
from farfield.report.rendering import write_page
from farfield.report.thumbnails import worst_cases
from farfield.writing.kinds import FIGURE, PAGE


@dataclass(frozen=True)
class _Drawn:
    title: str
    section: str
    reading: str
    source: str


def write_report(
    results: Results,
    file: str | os.PathLike[str],
    *,
    figures: str | os.PathLike[str] | None = None,
    pictures: bool = True,
) -> None:
    """Write a study's report, as one HTML file.

    Parameters
    ----------
    results
        The run to report, from `farfield.open_store`.
    file
        Where to write the page.
    figures
        A folder into which each figure is also written, as SVG and PDF.
    pictures
        False keeps the study's images out of the page. Their names and scores stay.
    """
    page = output_destination(results, file, PAGE)
    figure_files = {}
    drawn = {}
    with tracking("report", len(FIGURES), "figures") as advance:
        for name, entry in FIGURES.items():
            advance(1)
            try:
                figure = entry.draw(results)
            except NotComputedError:  # this study has nothing for it
                continue
            svg = rendered(figure, "svg")
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            caption = " ".join((inspect.getdoc(entry.draw) or "").split())
            drawn[name] = _Drawn(entry.title, entry.section, caption, source)
            if figures:
                figure_files[Path(figures, f"{name}.svg")] = svg
                figure_files[Path(figures, f"{name}.pdf")] = rendered(figure, "pdf")
    destinations = [output_destination(results, path, FIGURE) for path in figure_files]
    for destination in destinations:
        destination.write_bytes(figure_files[destination.path])

    advised = results.recommendation() if has_recommendation(results.view) else None
    ranking, provenance = results.ranking(), results.provenance()
    tables = {
        "leaderboard": leaderboard(results),
        "selectors": selector_table(results),
        "regression": results.regression(),
        "ranking": ranking,
        "safety": safety_table(results),
        "unfinished": results.unfinished().query("state == 'failed'"),
        "inputs": results.inputs().dropna(axis=1, how="all"),
        "models": _described(
            provenance["models"],
            "model",
            ["name", "revision", "weights", "embedding", "width", "within_rank", "shrinkage", "devices"],
        ),
        "datasets": _described(
            provenance["datasets"], "data set", ["role", "group", "rows", "classes", "skipped", "digest"]
        ),
    }
    write_page(
        "report.html",
        page,
        pictures=pictures,
        results=results,
        advised=advised,
        meaning=FPR_MEANINGS[results.metric],
        notes=list(cautions(results)),
        figures=drawn,
        tables={name: cells(table) for name, table in tables.items() if len(table)},
        worst=list(worst_cases(results, detection.focus(results), pictures=pictures)) if advised else [],
        provenance=provenance,
    )


def _described(about: dict[str, JsonObject], kind: str, fields: list[str]) -> pd.DataFrame:
    def brief(field: str, value: Any) -> Any:
        return (
            ", ".join(value)
            if isinstance(value, list)
            else value[:12]
            if value and field in ("revision", "weights", "digest")
            else value
        )

    rows = [
        {kind: name, **{field: brief(field, facts.get(field)) for field in fields}}
        for name, facts in about.items()
    ]
    return pd.DataFrame(rows, dtype=object).dropna(axis=1, how="all")
