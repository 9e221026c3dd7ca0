"""Figures about detection and about beta."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from farfield._utils.arrays import Array
from farfield._utils.names import VAL, VARIANTS, beta_name
from farfield.errors import require_known
from farfield.evaluation.ood import accepting_threshold
from farfield.query import Results
from farfield.query.arrays import labels_and_paths
from farfield.query.detection import on_shared_sets
from farfield.query.recommendation import deployed_choice, describe_choice
from farfield.report.drawing import (
    COLOURS,
    INK,
    curves,
    distinct,
    model_points,
    nonempty,
    panels,
    plain,
    report_figure,
    set_colour,
    set_styles,
    with_legend,
)

_MARKERS = {
    "standard": "s",
    "plus_plus": "D",
    "id_only": "^",
    "transfer": "v",
    "regression": "P",
    "oracle": "*",
}
_OOD = "an OOD set"


class ShownScores(NamedTuple):
    """One detector's scores of val and of each OOD set."""

    model: str
    detector: str
    beta: float | None
    id_scores: Array
    ood_scores: dict[str, Array]

    @property
    def title(self) -> str:
        """Name the detector, as in `md at beta 1 on resnet50`."""
        return describe_choice(self.model, self.detector, self.beta)

    @property
    def threshold(self) -> float:
        """Compute the score above which 95% of val lies."""
        return accepting_threshold(self.id_scores)


def shown_scores(
    results: Results, model: str | None = None, detector: str | None = None, beta: float | None = None
) -> ShownScores:
    """Load the scores of the detector to deploy. With a model or detector, the default is `md` at beta 1."""
    if model is None and detector is None and beta is None:
        model, detector, beta = deployed_choice(results.view)
    elif model is None and detector is None:
        recommended = results.recommendation()
        model, detector = recommended.model, recommended.detector
    model, detector = model or results.recommendation().model, detector or "md"
    beta = (1.0 if beta is None else beta) if detector in VARIANTS else None
    if beta is not None:
        require_known("beta", beta_name(beta), map(beta_name, results.view.summary.betas))

    def scores(dataset: str) -> Array:
        shown = results.scores(model, dataset, detector)
        return (shown if beta is None else shown.sel(beta=round(beta, 6))).to_numpy()

    metrics = results.metrics()
    sets = metrics.loc[metrics["model"] == model, "dataset"].unique()
    return ShownScores(model, detector, beta, scores(VAL), {name: scores(name) for name in sets})


def rates_by_class(results: Results, model: str, dataset: str, is_wrong: Array) -> pd.DataFrame:
    """Tabulate each class's `wrong` verdicts, `images` and `rate`, the worst first. One class gives none."""
    labels = labels_and_paths(results.view, model, dataset)["label"]
    by_class = pd.Series(is_wrong).groupby(labels)
    rates = pd.DataFrame({"wrong": by_class.sum(), "images": by_class.size(), "rate": by_class.mean()})
    return rates.sort_values(["rate", "images"], ascending=False) if len(rates) > 1 else rates[:0]


def mean_fpr(results: Results, beta: float = 0) -> pd.DataFrame:
    """Average each model's FPR at one beta over the OOD sets, with a column for each variant."""
    metrics = nonempty(on_shared_sets(results.metrics()), _OOD)
    return metrics[metrics["beta"] == beta].pivot_table(results.metric, "model", "detector", sort=False)


@report_figure("FPR against beta", "beta")
def fpr_against_beta(results: Results) -> Figure:
    """Plot each model's mean FPR against beta.

    Each line is a detector's mean FPR over the OOD sets. A marker shows a selector's median beta and the mean
    FPR that it got, so one that varies beta by set can lie off the line.
    """
    metrics, chosen, metric = (
        on_shared_sets(results.metrics()).dropna(subset="beta"),
        on_shared_sets(results.beta_predictions()),
        results.metric,
    )
    models = nonempty(metrics, _OOD)["model"].unique()
    figure, grid = panels(models, "beta", f"mean {metric}", share_y=True)
    for axes, model in zip(grid, models, strict=True):
        curves(axes, metrics[metrics["model"] == model], "beta", metric, "detector", VARIANTS)
        for (detector, selector), rows in chosen[chosen["model"] == model].groupby(
            ["detector", "selector"], sort=False
        ):
            style: dict[str, Any] = {
                "markerfacecolor": "white",
                "markersize": 8 if selector == "oracle" else 5,
                "markeredgewidth": 0.9,
            }
            axes.plot(
                rows["beta"].median(),
                rows[metric].mean(),
                _MARKERS[selector],
                color=COLOURS[VARIANTS.index(detector)],
                **style,
            )
    for selector in chosen["selector"].unique():
        grid[-1].plot([], [], _MARKERS[selector], color=INK, markerfacecolor="white", label=selector)
    return with_legend(figure)


@report_figure("Scores", "scores")
def score_histograms(
    results: Results, model: str | None = None, detector: str | None = None, beta: float | None = None
) -> Figure:
    """Plot a detector's scores of val against those of each OOD set.

    Scores to the right of the dashed line, which keeps 95% of val, are accepted. Less overlap is better. The
    lowest scores are gathered in the first bar.

    Parameters
    ----------
    results
        The run to plot.
    model, detector, beta
        The default is the recommendation. If a model or a detector is named, it is `md` at beta 1.
    """
    shown = shown_scores(results, model, detector, beta)
    figure, grid = panels(
        list(shown.ood_scores) or [VAL], f"score of {plain(shown.title, 70)}", "share of the set"
    )
    for axes, (name, ood_scores) in zip(
        grid, (shown.ood_scores or {VAL: shown.id_scores}).items(), strict=True
    ):
        low = min(np.quantile(ood_scores, 0.05), np.quantile(shown.id_scores, 0.01))
        high = max(shown.id_scores.max(), ood_scores.max())
        edges = np.histogram_bin_edges([low, high], 40)
        for dataset, values in {VAL: shown.id_scores, name: ood_scores}.items():
            axes.stairs(
                np.histogram(values.clip(low), edges)[0] / len(values),
                edges,
                fill=True,
                alpha=0.55,
                color=set_colour(results, dataset),
                label=VAL if dataset == VAL else None,
            )
        axes.axvline(shown.threshold, color=INK, linestyle="--", linewidth=1)
        axes.locator_params(axis="x", nbins=4)
    return with_legend(figure)


@report_figure("ROC curves", "scores")
def roc_curves(
    results: Results, model: str | None = None, detector: str | None = None, beta: float | None = None
) -> Figure:
    """Plot a detector's ROC curve for each OOD set.

    Nearer the top left is better. Where a curve crosses the dashed line, the horizontal axis reads fpr95.

    Parameters
    ----------
    results
        The run to plot.
    model, detector, beta
        The default is the recommendation. If a model or a detector is named, it is `md` at beta 1.
    """
    shown = shown_scores(results, model, detector, beta)
    nonempty(pd.DataFrame(list(shown.ood_scores)), _OOD)
    figure, (axes,) = panels([shown.title], "share of OOD accepted", "share of ID accepted", height=2.8)
    for (name, ood_scores), label in zip(shown.ood_scores.items(), distinct(shown.ood_scores), strict=True):
        false, true, _ = roc_curve(
            np.r_[np.ones(len(shown.id_scores)), np.zeros(len(ood_scores))],
            np.r_[shown.id_scores, ood_scores],
        )
        axes.plot(false, true, label=label, **set_styles(results)[name])
    axes.axhline(0.95, color=INK, linestyle="--", linewidth=1)
    return with_legend(figure)


@report_figure("FPR by OOD class", None)
def fpr_by_class(
    results: Results, model: str | None = None, detector: str | None = None, beta: float | None = None
) -> Figure:
    """Plot the FPR of the OOD classes that are accepted most often.

    The classes of each OOD set that slip through most often, at the threshold that keeps 95% of val.

    Parameters
    ----------
    results
        The run to plot.
    model, detector, beta
        The default is the recommendation. If a model or a detector is named, it is `md` at beta 1.
    """
    shown, tables = shown_scores(results, model, detector, beta), {}
    for name, ood_scores in shown.ood_scores.items():
        if len(rates := rates_by_class(results, shown.model, name, ood_scores >= shown.threshold)):
            tables[name] = rates.head(10)[::-1]
    nonempty(pd.DataFrame(list(tables)), "an OOD set with classes")
    figure, grid = panels(list(tables), f"share accepted by {plain(shown.title, 70)}", "", columns=3)
    for axes, (name, rates) in zip(grid, tables.items(), strict=True):
        bars = axes.barh(range(len(rates)), rates["rate"], color=set_colour(results, name))
        axes.bar_label(bars, [f"{row.wrong} of {row.images}" for row in rates.itertuples()], padding=3)
        axes.set_yticks(range(len(rates)), distinct(rates.index, 22))
        axes.set(xlim=(0, 1.3), xticks=[0, 0.5, 1])
    return figure


@report_figure("Accuracy against FPR", "geometry", compares="models")
def accuracy_against_fpr(results: Results) -> Figure:
    """Plot each backbone's mean FPR against its accuracy on val.

    Each point is a backbone at beta = 0. If accuracy foretold detection, the points would fall to the right.
    """
    points = (
        mean_fpr(results).join(results.ranking().set_index("model")["accuracy"]).dropna(subset="accuracy")
    )
    variants = [name for name in VARIANTS if name in nonempty(points, "val labels")]
    figure, grid = panels(variants, "accuracy on val", f"mean {results.metric}", share_y=True, height=2.5)
    for axes, variant in zip(grid, variants, strict=True):
        model_points(axes, points, "accuracy", variant, results.models)
    return with_legend(figure)


@report_figure("Best betas", "selectors", compares="models")
def best_betas(results: Results) -> Figure:
    """Plot the best betas on each OOD set.

    The best beta of every model on each OOD set. A larger dot is more models; a wide spread means that no one
    beta suits them all.
    """
    targets, betas = nonempty(results.beta_targets(), _OOD), results.view.summary.betas
    variants, sets = targets["detector"].unique(), list(targets["dataset"].unique())
    figure, grid = panels(variants, "best beta", "", share_y=True, height=0.3 * len(sets) + 0.5)
    for axes, variant in zip(grid, variants, strict=True):
        counts = targets[targets["detector"] == variant].value_counts(["dataset", "beta"]).reset_index()
        axes.axvline(1, color=INK, linestyle="--", linewidth=1)
        axes.scatter(
            counts["beta"],
            counts["dataset"].map(sets.index),
            22 * counts["count"],
            [set_colour(results, name) for name in counts["dataset"]],
            alpha=0.75,
        )
        axes.set(xlim=(betas[0] - 0.3, betas[-1] + 0.3), ylim=(len(sets) - 0.4, -0.6))
        axes.set_yticks(range(len(sets)), distinct(sets))
    return figure


@report_figure("Predicted against best", "selectors")
def predicted_against_best(results: Results) -> Figure:
    """Plot the regression's predicted beta against the best one.

    The regression's beta for an OOD set that it has not seen, against that set's best. Points on the diagonal
    are exact, and a larger one is more cases.
    """
    chosen, betas = results.beta_predictions(), results.view.summary.betas
    nonempty(chosen[chosen["selector"] == "regression"], "3 models and 2 OOD sets")
    pairs = chosen.pivot(
        index=["detector", "model", "dataset"], columns="selector", values="beta"
    ).reset_index()
    quality = results.regression().query("protocol == 'new_dataset'")
    titles = [f"{row.detector}: MAE {row.mae:.2f}, R² {row.r2:.2f}" for row in quality.itertuples()]
    figure, grid = panels(titles, "best beta", "predicted beta", share_y=True, height=2.6)
    for axes, variant in zip(grid, quality["detector"], strict=True):
        counts = pairs[pairs["detector"] == variant].value_counts(["oracle", "regression"]).reset_index()
        axes.margins(0.09)
        axes.plot(betas, betas, color=INK, linestyle="--", linewidth=1)
        axes.scatter(
            counts["oracle"],
            counts["regression"],
            22 * counts["count"],
            COLOURS[VARIANTS.index(variant)],
            alpha=0.75,
        )
    return figure
