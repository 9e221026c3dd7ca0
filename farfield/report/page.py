"""The report: one HTML file with nothing to fetch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from farfield._utils.hashing import JsonObject
from farfield._utils.names import FPR_MEANINGS
from farfield._utils.notes import MINOR, SERIOUS
from farfield._utils.progress import tracking
from farfield.errors import NotComputedError
from farfield.query import Results
from farfield.query.formats import cells
from farfield.query.leaderboard import ranked
from farfield.query.recommendation import has_recommendation
from farfield.query.results import output_destination
from farfield.query.summary import cautions, safety_table, selector_table
from farfield.report import detection, geometry, maps, safety  # noqa: F401 (importing them registers their figures)
from farfield.report.drawing import FIGURES, has_classes, rendered
from farfield.report.overview import data_problems, mistakes
from farfield.report.rendering import svg_url, write_page
from farfield.writing.kinds import FIGURE, PAGE


@dataclass(frozen=True)
class _Drawn:
    """A figure as the template shows it. `source` is its data URL."""

    title: str
    section: str | None
    caption: str
    source: str


def write_report(
    results: Results,
    file: str | os.PathLike[str],
    *,
    figures: str | os.PathLike[str] | None = None,
    pictures: bool = True,
) -> None:
    """Write a study's report, as one HTML file. Nothing is returned.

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

    Raises
    ------
    OutputError
        If a file cannot be written.

    Examples
    --------
    >>> write_report(farfield.open_store("study.yaml"), "report.html", figures="figures")  # doctest: +SKIP
    """
    page = output_destination(results, file, PAGE)
    figure_files = {}
    drawn, ranking = {}, results.ranking()
    has_several = {None: True, "models": len(ranking) > 1, "classes": has_classes(results)}
    with tracking("report", len(FIGURES), "figures") as advance:
        for name, entry in FIGURES.items():
            advance(1)
            is_on_page = entry.section is not None and has_several[entry.compares]
            if not (is_on_page or figures):
                continue
            try:
                figure = entry.draw(results)
            except NotComputedError:  # this study has nothing for it
                continue
            svg = rendered(figure, "svg")
            if is_on_page:
                drawn[name] = _Drawn(entry.title, entry.section, entry.caption, svg_url(svg))
            if figures:
                figure_files[Path(figures, f"{name}.svg")] = svg
                figure_files[Path(figures, f"{name}.pdf")] = rendered(figure, "pdf")
    destinations = [output_destination(results, path, FIGURE) for path in figure_files]
    for destination in destinations:
        destination.write_bytes(figure_files[destination.path])

    advised = results.recommendation() if has_recommendation(results.view) else None
    provenance, notes = results.provenance(), cautions(results)
    tables = {
        "leaderboard": ranked(results.leaderboard(), results.metric),
        "selectors": selector_table(results),
        "regression": results.regression(),
        "ranking": ranking if len(ranking) > 1 else ranking[:0],
        "safety": safety_table(results),
        "unfinished": results.unfinished().query("state == 'failed'"),
        "inputs": results.inputs().dropna(axis=1, how="all"),
        "models": _provenance_table(
            provenance["models"],
            "model",
            ["name", "revision", "weights", "embedding", "width", "within_rank", "shrinkage", "devices"],
        ),
        "datasets": _provenance_table(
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
        serious=[note for note in notes if note.startswith(SERIOUS)],
        notes=[note for note in notes if not note.startswith((SERIOUS, MINOR))],
        minor=[note for note in notes if note.startswith(MINOR)],
        figures=drawn,
        tables={name: cells(table) for name, table in tables.items() if len(table)},
        mistakes=mistakes(results, pictures=pictures) if advised else None,
        data=data_problems(results, pictures=pictures) if advised else None,
        provenance=provenance,
    )


def _provenance_table(about: dict[str, JsonObject], kind: str, fields: list[str]) -> pd.DataFrame:
    """Tabulate some fields of each model or data set, with digests shortened and empty columns left out."""

    def brief(field: str, value: Any) -> Any:
        if isinstance(value, list):
            return ", ".join(value)
        return value[:12] if value and field in ("revision", "weights", "digest") else value

    rows = [
        {kind: name, **{field: brief(field, facts.get(field)) for field in fields}}
        for name, facts in about.items()
    ]
    return pd.DataFrame(rows, dtype=object).dropna(axis=1, how="all")
