"""The report: one HTML file with nothing to fetch."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from farfield._utils.hashing import JsonObject
from farfield._utils.names import FPR_MEANINGS, VAL
from farfield._utils.progress import tracking
from farfield.errors import NotComputedError
from farfield.query import Results
from farfield.query.arrays import labels_and_paths
from farfield.query.formats import cells
from farfield.query.leaderboard import ranked
from farfield.query.recommendation import has_recommendation
from farfield.query.results import output_destination
from farfield.query.summary import cautions, safety_table, selector_table
from farfield.report import detection, geometry, safety  # noqa: F401 (importing them registers their figures)
from farfield.report.drawing import FIGURES, rendered
from farfield.report.rendering import listing_at_hand, svg_url, thumbnails, write_page
from farfield.writing.kinds import FIGURE, PAGE

_WORST_PER_SET = 8
_THUMBNAIL_SIDE = 224  # pixels


@dataclass(frozen=True)
class _Drawn:
    """A figure as the template shows it. `source` is its data URL."""

    title: str
    section: str
    caption: str
    source: str


@dataclass(frozen=True)
class _WorstCase:
    """An image that the detector gets most wrong. `source` is its thumbnail, if the file can be read."""

    name: str
    score: float
    accepted: bool
    source: str | None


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
    drawn = {}
    with tracking("report", len(FIGURES), "figures") as advance:
        for name, entry in FIGURES.items():
            advance(1)
            try:
                figure = entry.draw(results)
            except NotComputedError:  # this study has nothing for it
                continue
            svg = rendered(figure, "svg")
            drawn[name] = _Drawn(entry.title, entry.section, entry.caption, svg_url(svg))
            if figures:
                figure_files[Path(figures, f"{name}.svg")] = svg
                figure_files[Path(figures, f"{name}.pdf")] = rendered(figure, "pdf")
    destinations = [output_destination(results, path, FIGURE) for path in figure_files]
    for destination in destinations:
        destination.write_bytes(figure_files[destination.path])

    advised = results.recommendation() if has_recommendation(results.view) else None
    ranking, provenance = results.ranking(), results.provenance()
    tables = {
        "leaderboard": ranked(results.leaderboard(), results.metric),
        "selectors": selector_table(results),
        "regression": results.regression(),
        "ranking": ranking,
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
        notes=list(cautions(results)),
        figures=drawn,
        tables={name: cells(table) for name, table in tables.items() if len(table)},
        worst=list(_worst_cases(results, pictures=pictures)) if advised else [],
        provenance=provenance,
    )


def _worst_cases(results: Results, *, pictures: bool) -> Iterator[tuple[str, list[_WorstCase]]]:
    """Yield the recommended detector's lowest scores on val, and its highest on each OOD set."""
    shown = detection.shown_scores(results)
    for dataset, scores in {VAL: shown.id_scores, **shown.ood_scores}.items():
        rows = np.argsort(scores if dataset == VAL else -scores, kind="stable")[:_WORST_PER_SET]
        paths = labels_and_paths(results.view, shown.model, dataset)["path"]
        digests = results.view.embedding(shown.model, dataset).digests
        sources: list[str | None] = [None] * len(rows)
        if digests and pictures:
            wanted = [digest.tobytes() for digest in digests.take(rows)]
            sources = thumbnails(listing_at_hand(results, dataset), wanted, _THUMBNAIL_SIDE)
        cases = []
        for row, source in zip(rows, sources, strict=True):
            name = paths[row] if isinstance(paths[row], str) else f"row {row}"
            cases.append(_WorstCase(name, scores[row], scores[row] >= shown.threshold, source))
        yield dataset, cases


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
