"""The ways to choose beta. They work on tables with the columns of `Results.metrics()`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from farfield._utils.names import NEW_MODEL
from farfield.errors import pluralise

if TYPE_CHECKING:
    from farfield.detectors.regression import BetaRegressor

_CASE = ["model", "dataset", "detector"]


def best_rows(table: pd.DataFrame, within: list[str], metric: str) -> pd.DataFrame:
    """In each group, the row of lowest FPR. Ties go to the higher AUROC, then to the beta nearest 1."""
    keys = [(table["beta"] - 1).abs().fillna(0), -table["auroc"].round(12), table[metric].round(12)]
    ranked = table.iloc[np.lexsort([key.to_numpy(float) for key in keys])]
    return ranked.drop_duplicates(within).sort_index() if within else ranked.head(1)


def beta_targets(metrics: pd.DataFrame, metric: str = "fpr95") -> pd.DataFrame:
    """The row at each (model, dataset, detector)'s best beta. `on_edge` marks the ends of the grid."""
    swept = metrics[metrics["beta"].notna()]
    best = best_rows(swept, _CASE, metric)
    return best.assign(on_edge=best["beta"].isin([swept["beta"].min(), swept["beta"].max()])).reset_index(
        drop=True
    )


def why_no_regression(metrics: pd.DataFrame) -> str | None:
    models, sets = metrics["model"].nunique(), metrics["dataset"].nunique()
    if models >= 3 and sets >= 2:
        return None
    has = f"{pluralise(models, 'model')} and {pluralise(sets, 'set')}"
    return f"it needs 3 distinct models and 2 OOD sets, and has {has}"


def choose_betas(
    metrics: pd.DataFrame,
    predictors: pd.DataFrame | None = None,
    id_only: Mapping[str, Mapping[str, float]] | None = None,
    metric: str = "fpr95",
) -> pd.DataFrame:
    """The rows of `metrics` that each selector chooses, with a `selector` column.

    `predictors` has a row of train geometry for each model, and `id_only` gives each model's `id_only_beta`.
    A selector whose inputs are lacking is left out.
    """
    swept = metrics[metrics["beta"].notna()]
    targets = beta_targets(swept, metric)
    cases = targets[_CASE]
    chosen = [cases.assign(selector="standard", beta=0.0), cases.assign(selector="plus_plus", beta=1.0)]
    if id_only:
        betas = [id_only[model][detector] for model, _, detector in cases.itertuples(index=False)]
        chosen.append(cases.assign(selector="id_only", beta=np.array(betas, float)))
    for dataset in swept["dataset"].unique():
        others = swept[swept["dataset"] != dataset].groupby(["model", "detector", "beta"], as_index=False)
        best = best_rows(others[[metric, "auroc"]].mean(), ["model", "detector"], metric)
        chosen.append(best[["model", "detector", "beta"]].assign(dataset=dataset, selector="transfer"))
    if predictors is not None and not why_no_regression(swept):
        rows = _held_out_predictions(targets, predictors, sorted(swept["beta"].unique().tolist()))
        chosen.append(pd.DataFrame(rows, columns=[*_CASE, "selector", "beta"]))
    chosen.append(targets[[*_CASE, "beta"]].assign(selector="oracle"))
    choices = pd.concat([table for table in chosen if len(table)] or chosen[:1])
    return choices.merge(swept, on=[*_CASE, "beta"])[[*swept.columns, "selector"]]


def fit_regressor(
    targets: pd.DataFrame, predictors: pd.DataFrame, betas: list[float], by: str
) -> "BetaRegressor":
    """Fit to one detector's targets. The inner validation leaves out `by`, as the outer one does."""
    from farfield.detectors.regression import BetaRegressor  # scikit-learn would double a query's time

    groups = targets[by if targets[by].nunique() > 1 else "model"].to_numpy()
    return BetaRegressor.fit(predictors.loc[targets["model"]], targets["beta"].to_numpy(), groups, betas)


def regression_quality(chosen: pd.DataFrame, metric: str = "fpr95") -> pd.DataFrame:
    """For each detector and protocol: the MAE and R^2 of the predicted betas, and their mean FPR."""
    best = chosen[chosen["selector"] == "oracle"].set_index(_CASE)["beta"]
    protocols, rows = {"regression": "new_dataset", NEW_MODEL: "new_model"}, []
    for (detector, selector), part in chosen[chosen["selector"].isin(protocols)].groupby(
        ["detector", "selector"], sort=False
    ):
        truth = best.loc[list(part[_CASE].itertuples(index=False, name=None))].to_numpy()
        errors, spread = part["beta"].to_numpy() - truth, truth.var()
        r2 = 1 - np.mean(errors**2) / spread if spread else np.nan
        rows.append(
            (detector, protocols[str(selector)], len(part), np.abs(errors).mean(), r2, part[metric].mean())
        )
    return pd.DataFrame(rows, columns=["detector", "protocol", "cases", "mae", "r2", metric])


def _held_out_predictions(
    targets: pd.DataFrame, predictors: pd.DataFrame, betas: list[float]
) -> Iterator[tuple[object, ...]]:
    for detector, rows in targets.groupby("detector", sort=False):
        for dataset, held_out in rows.groupby("dataset", sort=False):
            if not len(seen := rows[rows["dataset"] != dataset]):
                continue
            regressor = fit_regressor(seen, predictors, betas, by="dataset")
            for model in held_out["model"]:
                geometry = predictors.loc[model].to_dict()
                yield model, dataset, detector, "regression", regressor.predict(geometry)
                if len(strangers := seen[seen["model"] != model]):
                    unseen = fit_regressor(strangers, predictors, betas, by="model")
                    yield model, dataset, detector, NEW_MODEL, unseen.predict(geometry)
