"""Choosing one backbone, detector and beta."""

import pandas as pd

from farfield.detectors.selectors import best_rows

_CANDIDATE = ["model", "detector", "beta"]


def comparable(metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows of the OOD sets that all models have, or failing that of the models that have the most."""
    sets = metrics.groupby("model")["dataset"].agg(frozenset)
    shared = frozenset.intersection(*sets) or max(sets, key=len)
    return metrics[
        metrics["dataset"].isin(shared) & metrics["model"].isin(sets.index[sets.map(shared.issubset)])
    ]


def lowest_mean_fpr(metrics: pd.DataFrame, metric: str, among: pd.DataFrame | None = None) -> pd.DataFrame:
    """The rows, in `among` or else in `metrics`, of the candidate with the lowest mean FPR in `metrics`."""
    means = metrics.groupby(_CANDIDATE, as_index=False, dropna=False, sort=False)[[metric, "auroc"]].mean()
    return (metrics if among is None else among).merge(best_rows(means, [], metric)[_CANDIDATE])


def held_out_rows(metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    """For each OOD set, its row of the candidate that the other sets would choose."""
    rows = [
        lowest_mean_fpr(metrics[metrics["dataset"] != dataset], metric, among=own)
        for dataset, own in metrics.groupby("dataset", sort=False)
    ]
    return pd.concat(rows, ignore_index=True)


def most_accurate(models: pd.DataFrame) -> str:
    """Of rows with `model`, `accuracy` and `lid_slope`: the most accurate, and in a tie the slope
    nearest 0."""
    ranked = models.assign(lid_slope=models["lid_slope"].abs()).sort_values(
        ["accuracy", "lid_slope"], ascending=[False, True]
    )
    return str(ranked["model"].iloc[0])
