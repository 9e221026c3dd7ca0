"""The registry of figures. The page shows each in its section, and `farfield.report` offers each by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from farfield.query import Results

Section = Literal["beta", "selectors", "errors", "geometry", "safety"]


@dataclass(frozen=True)
class ReportFigure:
    """`draw` raises `NotComputedError` if a study has nothing for it. Its docstring is the caption."""

    title: str
    section: Section
    draw: "Callable[[Results], Figure]"


FIGURES: dict[str, ReportFigure] = {}
"""Filled by the decorator `drawing.report_figure`, in the order in which the figures are defined."""
