"""What all figures share: their registry, style, panels, colours and labels."""

import inspect
import io
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from farfield._utils.names import TRAIN, VAL
from farfield.errors import NotComputedError
from farfield.query import Results

Compared = Literal["models", "classes"]
ReportSection = Literal["map", "scores", "beta", "selectors", "geometry", "safety"]

LineOrder = Sequence[str] | Mapping[str, Mapping[str, Any]]
"""The names of some lines in order, which gives them their styles, or else each one's own style."""

Draw = TypeVar("Draw", bound=Callable[..., Figure])

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c8c00")
INK, GREY = "#333333", "#bbbbbb"
_DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "figure.labelsize": 9,
}
_WIDTH, _LEGEND_ROW = 9.6, 0.18  # inches


@dataclass(frozen=True)
class ReportFigure:
    """A figure of the report. `draw` raises `NotComputedError` if a study has no data for it."""

    title: str
    section: ReportSection | None
    """None if the page gives the same figures in another form."""
    draw: Callable[[Results], Figure]
    compares: Compared | None = None
    """A page leaves it out if the study has only one of these."""

    @property
    def caption(self) -> str:
        """Return the second paragraph of the function's docstring, which says how to read the figure."""
        paragraphs = (inspect.getdoc(self.draw) or "").split("\n\n")
        return " ".join("".join(paragraphs[1:2]).split())


FIGURES: dict[str, ReportFigure] = {}
"""Filled by the decorator `report_figure`, in the order in which the figures are defined."""


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_svg_(self) -> str:
        return rendered(self, "svg").decode()


def styled(draw: Draw) -> Draw:
    """Make a function draw in the report's style."""
    return mpl.rc_context(_STYLE)(draw)


def report_figure(
    title: str, section: ReportSection | None, *, compares: Compared | None = None
) -> Callable[[Draw], Draw]:
    """Register a function as a figure of the report, and make it draw in the report's style."""

    def register(draw: Draw) -> Draw:
        in_style = styled(draw)
        FIGURES[draw.__name__] = ReportFigure(title, section, in_style, compares)
        return in_style

    return register


def rendered(figure: Figure, kind: str) -> bytes:
    """Render a figure as `svg` or `pdf`."""
    buffer = io.BytesIO()
    text: Any = {"svg.hashsalt": "farfield", "pdf.fonttype": 42}
    with mpl.rc_context(_STYLE | text), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(buffer, format=kind, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def plain(name: object, max_length: int = 32) -> str:
    """Turn a name into a label: shorten it in the middle, and escape what matplotlib would interpret."""
    text = str(name)
    text = text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-max_length // 2 + 1 :]}"
    if text.startswith("_"):  # matplotlib leaves such labels out of legends
        text = f" {text}"
    return text.replace("$", r"\$")


def distinct(names: Iterable[object], max_length: int = 32) -> list[str]:
    """Turn names into labels, shortened only so far that they still differ from each other."""
    texts = list(map(str, names))
    while len({plain(text, max_length) for text in texts}) < len(set(texts)) and max_length < max(
        map(len, texts)
    ):
        max_length += 8
    return [plain(text, max_length) for text in texts]


def has_classes(results: Results) -> bool:
    """Check that some model's train set has several classes."""
    counts = [reading.classes for reading in results.view.summary.readings if reading.dataset == TRAIN]
    return max(counts, default=2) > 1  # the oldest runs recorded none


def nonempty(table: pd.DataFrame, need: str) -> pd.DataFrame:
    """Return `table`, or raise `NotComputedError` if it is empty. `need` says what the study lacks."""
    if not len(table):
        raise NotComputedError(f"This figure needs {need}.")
    return table


def line_style(index: int) -> dict[str, Any]:
    """Choose the colour and dashes of line number `index`. The first 32 all differ."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)],
    }


def set_styles(results: Results) -> dict[str, dict[str, Any]]:
    """Give each data set its colour and dashes for every figure. Only train is grey, and only val blue."""
    styles = {TRAIN: {"color": GREY, "linestyle": "-"}, VAL: line_style(0)}
    names = dict.fromkeys([*results.view.summary.datasets_with_role("ood"), *results.datasets])
    for index, name in enumerate(name for name in names if name not in (TRAIN, VAL)):
        turn, colour = divmod(index, len(COLOURS) - 1)
        styles[name] = line_style(turn * len(COLOURS) + colour + 1)
    return styles


def set_colour(results: Results, dataset: str) -> str:
    return str(set_styles(results)[dataset]["color"])


def panels(
    titles: Sequence[object], x: str, y: str, *, columns: int = 4, height: float = 2.1, share_y: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a panel for each title, in rows of about equal length. `x` and `y` label it."""
    rows = math.ceil(len(titles) / columns)
    across = math.ceil(len(titles) / rows)
    figure = NotebookFigure(
        (min(_WIDTH, 4.8 * across + 1), height * rows + (1.5 if across < 3 else 0.9)), layout="constrained"
    )
    grid = list(figure.subplots(rows, across, squeeze=False, sharey=share_y).flat)
    for axes, title in zip(grid, distinct(titles, 34 if across > 2 else 60), strict=False):
        axes.set_title(title)
    for unused in grid[len(titles) :]:
        unused.remove()
    figure.supxlabel(x)
    figure.supylabel(y)
    return figure, grid[: len(titles)]


def with_legend(figure: Figure) -> Figure:
    """Add one legend above all the panels, and enlarge the figure to hold it."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        columns = max(1, int(figure.get_figwidth() / (0.55 + 0.08 * max(map(len, entries)))))
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW * (math.ceil(len(entries) / columns) - 1))
        figure.legend(
            entries.values(), entries.keys(), loc="outside upper center", ncols=min(columns, len(entries))
        )
    return figure


def curves(axes: Axes, table: pd.DataFrame, x: str, y: str, by: str, order: LineOrder) -> None:
    """Plot the mean `y` against `x`, with a line for each value of `by`."""
    for index, (name, label) in enumerate(zip(order, distinct(order), strict=True)):
        if len(means := table[table[by] == name].groupby(x)[y].mean()):
            marker = "o" if len(means) < 8 else None
            axes.plot(
                means.index,
                means.to_numpy(),
                label=label,
                marker=marker,
                markersize=3,
                zorder=1.9 - index / 100,
                **(order[name] if isinstance(order, Mapping) else line_style(index)),
            )


def model_points(axes: Axes, points: pd.DataFrame, x: str, y: str, models: Sequence[str]) -> None:
    """Plot a marker for each model in the index of `points`. Colour and shape tell up to 32 apart."""
    axes.locator_params(axis="x", nbins=4)
    for index, (name, label) in enumerate(zip(models, distinct(models), strict=True)):
        if name in points.index:
            marker = "os^D"[index // len(COLOURS) % 4]
            axes.plot(
                *points.loc[name, [x, y]],
                marker,
                color=line_style(index)["color"],
                label=label,
                markersize=6,
            )
