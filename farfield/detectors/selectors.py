"""The ways to choose beta: from in-distribution scores alone, or from a table like `Results.metrics()`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import NEW_MODEL, VARIANTS
from farfield.errors import pluralise

if TYPE_CHECKING:
    from farfield.detectors.regression import BetaRegressor

_CASE = ["model", "dataset", "detector"]


def tail_spread(scores: Array) -> Array:
    """Compute (95th percentile - median) / median of the distances, from scores (3, ..., N).

    The first axis follows `VARIANTS`. `rmd` has no scale of its own, so it is divided by the median of `md`.
    """
    median, tail = np.quantile(-scores, [0.5, 0.95], axis=-1)
    scale = median[[VARIANTS.index("mmd" if name == "mmd" else "md") for name in VARIANTS]]
    spread: Array = (tail - median) / np.maximum(scale, 1e-300)
    return spread


def id_only_beta(scores: Array, betas: Sequence[float]) -> dict[str, float]:
    """Choose the beta of `md`, `rmd` and `mmd` from in-distribution scores alone.

    The threshold sits at the 95th percentile of ID distances, so the beta with the shortest tail draws it
    nearest to the bulk. The choice never goes below 1: OOD images tend to have shorter embeddings than ID
    ones, which a larger beta exploits and ID data cannot reveal.

    Parameters
    ----------
    scores
        The scores (3, betas, N) of held-out ID rows by `md`, `rmd` and `mmd`.
    betas
        The beta of each entry of the second axis.

    Examples
    --------
    >>> distances = 10 + np.outer([3, 2, 1], np.linspace(0, 1, 100))  # the tail is shortest at beta = 2
    >>> id_only_beta(-np.stack([distances] * 3), betas=[0, 1, 2])
    {'md': 2.0, 'rmd': 2.0, 'mmd': 2.0}
    """
    best = np.asarray(betas)[tail_spread(np.asarray(scores)).argmin(1)]
    return {name: max(1.0, float(beta)) for name, beta in zip(VARIANTS, best, strict=True)}


def best_rows(table: pd.DataFrame, within: list[str], metric: str) -> pd.DataFrame:
    """Select the row of lowest `metric` in each group of the columns `within`, or overall if there are none.

    Ties go to the higher AUROC, and then to the beta nearest 1.
    """
    keys = [(table["beta"] - 1).abs().fillna(0), -table["auroc"].round(12), table[metric].round(12)]
    ranked = table.iloc[np.lexsort([key.to_numpy(float) for key in keys])]
    return ranked.drop_duplicates(within).sort_index() if within else ranked.head(1)


def beta_targets(metrics: pd.DataFrame, metric: str = "fpr95") -> pd.DataFrame:
    """Select the row of the best beta for each model, OOD set and detector.

    Parameters
    ----------
    metrics
        A table with the columns model, dataset, detector, beta, auroc and `metric`, as `Results.metrics()`
        gives. Rows without a beta are ignored.
    metric
        The false-positive rate to minimise.

    Returns
    -------
    DataFrame
        Those rows, with a column `on_edge` that is true where the best beta is an end of the grid.

    Examples
    --------
    >>> case = {"model": "vit", "dataset": "far", "detector": "md", "auroc": 0.9}
    >>> metrics = pd.DataFrame({**case, "beta": [0.0, 1, 2], "fpr95": [0.5, 0.3, 0.2]})
    >>> beta_targets(metrics)[["beta", "on_edge"]].to_numpy().tolist()
    [[2.0, True]]
    """
    swept = metrics[metrics["beta"].notna()]
    best = best_rows(swept, _CASE, metric)
    return best.assign(on_edge=best["beta"].isin([swept["beta"].min(), swept["beta"].max()])).reset_index(
        drop=True
    )


def why_no_regression(metrics: pd.DataFrame) -> str | None:
    """Explain why there is too little data to fit the regression, or return None if there is enough."""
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
    """Apply every way of choosing beta. A selector whose inputs are lacking is left out.

    Parameters
    ----------
    metrics, metric
        As for `beta_targets`.
    predictors
        The train geometry, with a row for each model and a column for each metric. The regression needs it.
    id_only
        Each model's `id_only_beta`, by the model's name.

    Returns
    -------
    DataFrame
        The rows of `metrics` that each selector chooses, with its name in the column `selector`.

    Examples
    --------
    >>> case = {"model": "vit", "dataset": "far", "detector": "md", "auroc": 0.9}
    >>> metrics = pd.DataFrame({**case, "beta": [0.0, 1, 2], "fpr95": [0.5, 0.3, 0.2]})
    >>> choose_betas(metrics).set_index("selector")["beta"].to_dict()
    {'standard': 0.0, 'plus_plus': 1.0, 'oracle': 2.0}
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
    """Fit a regressor to one detector's `beta_targets`, with cross-validation folds by the column `by`."""
    from farfield.detectors.regression import BetaRegressor  # scikit-learn would double a query's time

    groups = targets[by if targets[by].nunique() > 1 else "model"].to_numpy()
    return BetaRegressor.fit(predictors.loc[targets["model"]], targets["beta"].to_numpy(), groups, betas)


def regression_quality(chosen: pd.DataFrame, metric: str = "fpr95") -> pd.DataFrame:
    """Tabulate the MAE, R^2 and mean FPR of the predicted betas, for each detector and protocol."""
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
    """Yield (model, dataset, detector, selector, beta), from regressors that have not seen that OOD set.

    The selector `NEW_MODEL` has not seen that model either.
    """
    for detector, rows in targets.groupby("detector", sort=False):
        for dataset, held_out in rows.groupby("dataset", sort=False):
            if not len(seen := rows[rows["dataset"] != dataset]):
                continue
            regressor = fit_regressor(seen, predictors, betas, by="dataset")
            for model in held_out["model"]:
                geometry = predictors.loc[model].to_dict()
                yield model, dataset, detector, "regression", regressor.predict(geometry)
                if len(other_models := seen[seen["model"] != model]):
                    unseen = fit_regressor(other_models, predictors, betas, by="model")
                    yield model, dataset, detector, NEW_MODEL, unseen.predict(geometry)
