"""The map of the embeddings."""

from matplotlib import patheffects
from matplotlib.figure import Figure

from farfield._utils.names import TRAIN, VAL
from farfield.query import Results
from farfield.report.drawing import (
    INK,
    NotebookFigure,
    distinct,
    plain,
    report_figure,
    set_styles,
    with_legend,
)

_MAX_NAMED_CLASSES = 20
_MARKERS = {"-": "^", "--": "s", ":": "D", "-.": "v"}  # sets that share a colour differ in their dashes


@report_figure("Map", "map")
def embedding_map(results: Results, model: str | None = None) -> Figure:
    """Plot a sample of train, val and the OOD sets in two dimensions.

    A sample of each set, placed by t-SNE. Close points are similar images, so OOD points inside one of your
    classes are the hard ones. The sizes of groups, and the gaps between them, mean little.

    Parameters
    ----------
    results
        The run to plot.
    model
        A model's name. The default is the recommended one.
    """
    model = model or results.recommendation().model
    points = results.projection(model)
    figure = NotebookFigure((4.6, 4.0), layout="constrained")
    axes = figure.subplots()
    names = list(points["dataset"].unique())
    for name, label in zip(names, distinct(names, 24), strict=True):
        own = points[points["dataset"] == name]
        colour, dashes = set_styles(results)[name].values()
        marker = "o" if name in (TRAIN, VAL) else _MARKERS[dashes]
        axes.plot(own["x"], own["y"], marker, color=colour, label=label, markersize=2.6, markeredgewidth=0)
    centres = points[points["dataset"] == TRAIN].groupby("label")[["x", "y"]].median()
    if 1 < len(centres) <= _MAX_NAMED_CLASSES:
        outline = [patheffects.withStroke(linewidth=2.5, foreground="white")]
        for label, (x, y) in zip(distinct(centres.index, 18), centres.to_numpy(), strict=True):
            axes.text(x, y, label, color=INK, ha="center", va="center", path_effects=outline)
    axes.set(xticks=[], yticks=[], xlabel=f"embeddings of {plain(model, 60)}", frame_on=False)
    with_legend(figure)
    for handle in figure.legends[0].legend_handles:
        handle.set(markersize=6)  # type: ignore[union-attr]
    return figure
