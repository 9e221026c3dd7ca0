"""Figures about the geometry of embeddings. Those of one model show the recommended one by default."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from farfield._utils.names import TRAIN, VARIANTS
from farfield.query import Results
from farfield.report.detection import mean_fpr
from farfield.report.drawing import (
    LineOrder,
    NotebookFigure,
    curves,
    has_classes,
    model_points,
    nonempty,
    panels,
    plain,
    report_figure,
    set_styles,
    with_legend,
)

_BY_DIRECTION = "an OOD set, and rows that `whiten_first` has not whitened"


def _faceted(
    table: pd.DataFrame, facet: str, x: str, y: str, by: str, order: LineOrder, labels: tuple[str, str]
) -> Figure:
    """Plot `y` against `x`, with a panel for each value of `facet` and a line for each value of `by`."""
    titles = table[facet].unique()
    figure, grid = panels(titles, *labels, columns=3, height=2.3)
    for axes, title in zip(grid, titles, strict=True):
        curves(axes, table[table[facet] == title], x, y, by, order)
    return with_legend(figure)


def _distinct_panels(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Leave out what one class makes trivial: Sw is then C, Sb is 0, and `mmd` is `md`."""
    if has_classes(results):
        return table
    return table[table["matrix"] == "C"] if "matrix" in table else table[table["detector"] == "md"]


def _scaled(figure: Figure, **scales: str) -> Figure:
    """Set `xscale` or `yscale` on every panel, with plain numbers on a logarithmic axis."""
    for axes in figure.axes:
        axes.set(**scales)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # labels such as 2 x 10^0 would run into each other
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(LogFormatter())
    return figure


@report_figure("LID times slope", "geometry", compares="models")
def lid_slope(results: Results) -> Figure:
    """Plot each backbone's mean FPR against its `lid_slope`.

    Local intrinsic dimension times the slope of Sw's spectrum, against FPR at beta = 0. The paper found that
    backbones nearer zero detect better, which would show as points rising to the right.
    """
    points = (
        mean_fpr(results)
        .join(results.ranking().set_index("model")["lid_slope"].abs())
        .dropna(subset="lid_slope")
    )
    variants = [name for name in VARIANTS if name in nonempty(points, "more than 25 train rows")]
    figure, grid = panels(
        variants, "|lid_25 x slope of Sw|", f"mean {results.metric}", share_y=True, height=2.5
    )
    for axes, variant in zip(grid, variants, strict=True):
        model_points(axes, points, "lid_slope", variant, results.models)
    return with_legend(figure)


@report_figure("Correlations", "geometry")
def correlation_map(results: Results) -> Figure:
    """Draw a heat map of the correlations between geometry and FPR.

    Spearman's correlation, across models, of each train metric with mean FPR at beta = 0. Red means that a
    larger value goes with worse detection. Bold marks p < 0.05, which a few of so many reach by chance.
    """
    table = nonempty(results.correlations().dropna(subset="spearman"), "3 models that differ, and an OOD set")
    matrices = table["matrix"].unique()
    figure = NotebookFigure((9.6, 3.4), layout="constrained")
    for axes, matrix in zip(figure.subplots(1, len(matrices), squeeze=False).flat, matrices, strict=True):
        rows = table[table["matrix"] == matrix]
        if matrix != "none":  # the three matrices share their rows, so only the first needs labels
            names = table.loc[table["matrix"] != "none", "metric"].unique()
        else:
            names = rows["metric"].unique()
        variants = [name for name in VARIANTS if name in set(table["detector"])]
        rho, p = (
            rows.pivot(index="metric", columns="detector", values=name).reindex(index=names, columns=variants)
            for name in ("spearman", "p")
        )
        axes.imshow(rho.to_numpy(float), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(rho.to_numpy(float)):
            if np.isfinite(value):
                weight = "bold" if p.iat[row, column] < 0.05 else "normal"
                axes.text(
                    column,
                    row,
                    f"{value:.2f}",
                    ha="center",
                    va="center",
                    weight=weight,
                    color="white" if abs(value) > 0.6 else "black",
                )
        labels = [name.replace("lid_slope", "|lid_slope|") for name in names]
        axes.set_yticks(range(len(names)), labels if matrix in (matrices[0], "none") else [""] * len(names))
        axes.set_xticks(range(len(variants)), variants)
        axes.set_title("other metrics" if matrix == "none" else matrix)
        axes.grid(False)
        axes.tick_params(length=0)
    figure.supxlabel(f"n = {table['n'].max()} models")
    return figure


@report_figure("Spectra", "geometry")
def spectra(results: Results) -> Figure:
    """Plot each model's eigenvalues on train.

    The eigenvalues on train of the total (C), within-class (Sw) and between-class (Sb) scatter. A steep Sw
    means that each class varies along few directions.
    """
    table = nonempty(_distinct_panels(results, results.spectra()), "a finished model")
    return _scaled(
        _faceted(
            table[table["dataset"] == TRAIN],
            "matrix",
            "rank",
            "eigenvalue",
            "model",
            results.models,
            ("rank", "eigenvalue"),
        ),
        yscale="log",
    )


@report_figure("Ratios", "geometry", compares="classes")
def ratios(results: Results) -> Figure:
    """Plot the ratios of each model's spectra on train.

    The spectra on train divided rank by rank. A high Sb/Sw means that classes lie far apart for their spread.
    """
    table = nonempty(results.ratios(), "a finished model")
    return _scaled(
        _faceted(
            table[table["dataset"] == TRAIN],
            "ratio",
            "rank",
            "by_rank",
            "model",
            results.models,
            ("rank", "ratio"),
        ),
        xscale="log",
    )


@report_figure("Shifts", "geometry")
def shifts(results: Results, model: str | None = None) -> Figure:
    """Plot one model's relative change in each eigenvalue, from train to the other sets.

    How each eigenvalue changes from train to another set. Above zero the set spreads more along that rank. A
    set with few rows sinks towards -1 at high ranks, whatever it shows.

    Parameters
    ----------
    results
        The run to plot.
    model
        A model's name. The default is the recommended one.
    """
    model = model or results.recommendation().model
    table = nonempty(_distinct_panels(results, results.shifts(model)), "a finished model")
    return _faceted(
        table,
        "matrix",
        "rank",
        "shift",
        "dataset",
        set_styles(results),
        (f"rank, for {plain(model)}", "relative shift from train"),
    )


@report_figure("Separation by direction", "geometry")
def separation(results: Results, model: str | None = None) -> Figure:
    """Plot how much each eigen-direction of one model separates OOD from val.

    What each eigen-direction adds to the distance on an OOD set, less what it adds on val, at beta = 0 and
    smoothed over neighbouring ranks. Where it is high, that direction tells the two apart.

    Parameters
    ----------
    results
        The run to plot.
    model
        A model's name. The default is the recommended one.
    """
    model = model or results.recommendation().model
    table = nonempty(_distinct_panels(results, results.separation(model)), _BY_DIRECTION)
    window = max(1, table["rank"].max() // 50)
    smoothed = table.groupby(["dataset", "detector"])["separation"].transform(
        lambda rows: rows.rolling(window, 1, True).mean()
    )
    labels = (f"rank of the direction, for {plain(model)}", "separation")
    return _faceted(
        table.assign(separation=smoothed),
        "detector",
        "rank",
        "separation",
        "dataset",
        set_styles(results),
        labels,
    )


@report_figure("Ablation", "geometry")
def ablation(results: Results, model: str | None = None) -> Figure:
    """Plot one model's mean FPR against the number of eigen-directions that are used.

    Mean FPR at beta = 0 from only the directions of largest variance (forward), or of smallest (backward). A
    curve that dips below its right end does better without the remaining directions.

    Parameters
    ----------
    results
        The run to plot.
    model
        A model's name. The default is the recommended one.
    """
    model = model or results.recommendation().model
    table, labels = (
        nonempty(_distinct_panels(results, results.ablation(model)), _BY_DIRECTION),
        (f"directions used, for {plain(model)}", f"mean {results.metric}"),
    )
    return _faceted(table, "detector", "directions", results.metric, "order", ["forward", "backward"], labels)
