"""Figures about safety. Models that differ only by their seed share a line."""

import pandas as pd
from matplotlib.figure import Figure

from farfield._utils.names import VAL
from farfield.query import Results
from farfield.query.analyses import configurations
from farfield.report.drawing import INK, curves, nonempty, panels, report_figure, with_legend


def _by_configuration(results: Results, table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Add each model's `configuration` to a table, and list the configurations in order."""
    names = configurations(results.view)
    return table.assign(configuration=table["model"].map(names)), list(dict.fromkeys(names.values()))


def _panel_per_column(
    results: Results, table: pd.DataFrame, x: str, x_label: str, titles: dict[str, str]
) -> Figure:
    """Plot each column in `titles` against `x`, with a line for each configuration."""
    table, order = _by_configuration(results, table)
    figure, grid = panels(list(titles.values()), x_label, "")
    for axes, column in zip(grid, titles, strict=True):
        curves(axes, table, x, column, "configuration", order)
    return with_legend(figure)


@report_figure("Accuracy by severity", "safety")
def accuracy_by_severity(results: Results) -> Figure:
    """Plot accuracy against the severity of corruptions.

    Accuracy as the corruptions grow stronger, averaged over their kinds. Severity 0 is val. A flatter line is
    more robust.
    """
    table, order = _by_configuration(results, results.accuracy())
    infos = pd.DataFrame(
        {"dataset": name, "family": info.family_title, "severity": info.severity}
        for name, info in results.view.summary.datasets.items()
    )
    table = table.merge(infos)
    families = nonempty(table.dropna(subset="severity"), "shifted sets with severities").groupby(
        "family", sort=False
    )
    titles = [str(name) for name, _ in families]
    figure, grid = panels(titles, "severity", "accuracy", share_y=True, columns=2)
    for axes, (_, rows) in zip(grid, families, strict=True):
        curves(
            axes,
            pd.concat([table[table["dataset"] == VAL].assign(severity=0), rows]),
            "severity",
            "accuracy",
            "configuration",
            order,
        )
    return with_legend(figure)


@report_figure("Reliability", "safety")
def reliability(results: Results) -> Figure:
    """Plot reliability diagrams for val and for the shifted sets.

    Smoothed accuracy against confidence. A line below the diagonal is overconfident.
    """
    table, order = _by_configuration(
        results, nonempty(results.reliability(), "a model with logits for the classes")
    )
    table = table[table["density"] > 0.05]  # elsewhere the curve rests on a few samples
    parts = {
        name: rows
        for name, rows in (
            (VAL, table[table["dataset"] == VAL]),
            ("shifted sets", table[table["dataset"] != VAL]),
        )
        if len(rows)
    }
    figure, grid = panels(list(parts), "confidence", "accuracy", share_y=True)
    for axes, rows in zip(grid, parts.values(), strict=True):
        axes.plot([0, 1], [0, 1], color=INK, linestyle="--", linewidth=1)
        curves(axes, rows, "confidence", "accuracy", "configuration", order)
    return with_legend(figure)


@report_figure("Sensitivity", "safety")
def sensitivity(results: Results) -> Figure:
    """Plot entropy and accuracy against the strength of a perturbation.

    Noisy val images pushed ever further in random directions. As accuracy falls, a model that knows it is
    lost raises its entropy.
    """
    table = nonempty(results.sensitivity(), "`sensitivity: true`")
    return _panel_per_column(
        results,
        table,
        "strength",
        "strength of the perturbation",
        {"entropy": "entropy (nats)", "accuracy": "accuracy"},
    )


@report_figure("Learning curves", "safety")
def learning_curves(results: Results) -> Figure:
    """Plot loss and accuracy against the epoch of training.

    Loss and accuracy on the augmented train batches, against the labels as they were trained on.
    """
    table = nonempty(results.learning_curves(), "a trained model")
    return _panel_per_column(results, table, "epoch", "epoch", {"loss": "loss", "accuracy": "train accuracy"})
