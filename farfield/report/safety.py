"""Figures about safety. Models that differ only by their seed share a line."""

import pandas as pd
from matplotlib.figure import Figure

from farfield._utils.names import VAL
from farfield.query import Results
from farfield.query.safety import configurations
from farfield.report.drawing import INK, curves, nonempty, panels, styled, with_legend


def _by_configuration(results: Results, table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    names = configurations(results._view)
    return table.assign(configuration=table["model"].map(names)), list(dict.fromkeys(names.values()))


def _pair(results: Results, table: pd.DataFrame, x: str, x_label: str, titles: dict[str, str]) -> Figure:
    table, order = _by_configuration(results, table)
    figure, grid = panels(list(titles.values()), x_label, "")
    for axes, column in zip(grid, titles, strict=True):
        curves(axes, table, x, column, "configuration", order)
    return with_legend(figure)


@styled
def accuracy_by_severity(results: Results) -> Figure:
    """Accuracy as the corruptions grow stronger, averaged over their kinds. Severity 0 is val. A flatter line
    is more robust."""
    about, (table, order) = results._view.outline["datasets"], _by_configuration(results, results.accuracy())
    table = table.assign(
        **{
            name: [about[dataset].get(name) for dataset in table["dataset"]]
            for name in ("family", "severity", "derived")
        }
    )
    families = nonempty(table.dropna(subset="severity"), "shifted sets with severities").groupby(
        "family", sort=False
    )
    titles = [name + " (farfield's own corruptions)" * bool(own["derived"].any()) for name, own in families]
    figure, grid = panels(titles, "severity", "accuracy", share_y=True, columns=2)
    for axes, (_, own) in zip(grid, families, strict=True):
        curves(
            axes,
            pd.concat([table[table["dataset"] == VAL].assign(severity=0), own]),
            "severity",
            "accuracy",
            "configuration",
            order,
        )
    return with_legend(figure)


@styled
def reliability(results: Results) -> Figure:
    """Smoothed accuracy against confidence. A line below the diagonal is overconfident."""
    table, order = _by_configuration(
        results, nonempty(results.reliability(), "a model with logits for the classes")
    )
    table = table[table["density"] > 0.05]  # elsewhere the curve rests on a few samples
    parts = {
        name: own
        for name, own in (
            (VAL, table[table["dataset"] == VAL]),
            ("shifted sets", table[table["dataset"] != VAL]),
        )
        if len(own)
    }
    figure, grid = panels(list(parts), "confidence", "accuracy", share_y=True)
    for axes, own in zip(grid, parts.values(), strict=True):
        axes.plot([0, 1], [0, 1], color=INK, linestyle="--", linewidth=1)
        curves(axes, own, "confidence", "accuracy", "configuration", order)
    return with_legend(figure)


@styled
def sensitivity(results: Results) -> Figure:
    """Noisy val images pushed ever further in random directions. As accuracy falls, a model that knows it is
    lost raises its entropy."""
    table = nonempty(results.sensitivity(), "`sensitivity: true`")
    return _pair(
        results,
        table,
        "strength",
        "strength of the perturbation",
        {"entropy": "entropy (nats)", "accuracy": "accuracy"},
    )


@styled
def learning_curves(results: Results) -> Figure:
    """Loss and accuracy on the augmented train batches, against the labels as they were trained on."""
    table = nonempty(results.learning_curves(), "a trained model")
    return _pair(results, table, "epoch", "epoch", {"loss": "loss", "accuracy": "train accuracy"})
