"""The report: one HTML file with no script and nothing to fetch."""

import base64
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from farfield._utils.names import FPR_MEANINGS
from farfield._utils.progress import tracking
from farfield.errors import NotComputedError
from farfield.query import Results
from farfield.query.cautions import cautions
from farfield.query.formats import cells
from farfield.query.summary import safety_table, selector_table
from farfield.report import detection, geometry, safety
from farfield.report.drawing import rendered
from farfield.report.leaderboard import leaderboard
from farfield.report.thumbnails import worst_cases

_FIGURES: dict[Callable[[Results], Figure], str] = {
    detection.fpr_against_beta: "FPR against beta",
    detection.best_betas: "Best betas",
    detection.predicted_against_best: "Predicted against best",
    detection.score_histograms: "Scores",
    detection.roc_curves: "ROC curves",
    detection.fpr_by_class: "FPR by OOD class",
    detection.accuracy_against_fpr: "Accuracy against FPR",
    geometry.lid_slope: "LID times slope",
    geometry.correlation_map: "Correlations",
    geometry.spectra: "Spectra",
    geometry.ratios: "Ratios",
    geometry.shifts: "Shifts",
    geometry.separation: "Separation by direction",
    geometry.ablation: "Ablation",
    safety.accuracy_by_severity: "Accuracy by severity",
    safety.reliability: "Reliability",
    safety.sensitivity: "Sensitivity",
    safety.learning_curves: "Learning curves",
}


@dataclass(frozen=True)
class _Drawn:
    title: str
    reading: str
    source: str


def write_report(
    results: Results, file: str | os.PathLike[str], *, figures: str | os.PathLike[str] | None = None
) -> None:
    """Write the page. With `figures`, each figure is also written into that folder as SVG and PDF."""
    drawn = {}
    with tracking("report", len(_FIGURES), "figures") as advance:
        for draw, title in _FIGURES.items():
            advance(1)
            try:
                figure = draw(results)
            except NotComputedError:  # this study has nothing for it
                continue
            svg = rendered(figure, "svg")
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            drawn[draw.__name__] = _Drawn(title, " ".join((inspect.getdoc(draw) or "").split()), source)
            if figures:
                Path(figures).mkdir(parents=True, exist_ok=True)
                Path(figures, f"{draw.__name__}.svg").write_bytes(svg)
                Path(figures, f"{draw.__name__}.pdf").write_bytes(rendered(figure, "pdf"))

    advised = results.recommendation() if results._view.find("selection") else None
    ranking, provenance = results.ranking(), results.provenance()
    tables = {
        "leaderboard": leaderboard(results) if len(results.metrics()) else pd.DataFrame(),
        "selectors": selector_table(results),
        "regression": results.regression(),
        "ranking": ranking,
        "safety": safety_table(results),
        "unfinished": results.unfinished().query("state == 'failed'"),
        "models": _described(
            provenance["models"],
            "model",
            ["name", "revision", "weights", "width", "within_rank", "shrinkage", "devices"],
        ),
        "datasets": _described(
            provenance["datasets"], "data set", ["role", "group", "rows", "classes", "skipped", "digest"]
        ),
    }
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = pages.get_template("report.html").render(
        results=results,
        advised=advised,
        meaning=FPR_MEANINGS[results.metric],
        notes=list(cautions(results)),
        figures=drawn,
        tables={name: cells(table) for name, table in tables.items() if len(table)},
        worst=list(worst_cases(results, detection.focus(results))) if advised else [],
        provenance=provenance,
    )
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(page, encoding="utf-8")


def _described(about: dict[str, dict[str, Any]], kind: str, fields: list[str]) -> pd.DataFrame:
    def brief(field: str, value: Any) -> Any:
        return (
            ", ".join(value)
            if isinstance(value, list)
            else value[:12]
            if value and field in ("revision", "weights", "digest")
            else value
        )

    rows = [
        {kind: name, **{field: brief(field, own.get(field)) for field in fields}}
        for name, own in about.items()
    ]
    return pd.DataFrame(rows, dtype=object).dropna(axis=1, how="all")
