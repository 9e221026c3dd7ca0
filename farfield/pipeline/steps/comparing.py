"""The cross-model steps.

Their artifacts hold no display names. A model is known by the key of its `id_only` artifact, and a row of
metrics by `source`, the key of the artifact that it came from.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from farfield._utils.arrays import Array
from farfield._utils.names import OOD_METRICS
from farfield.detectors import recommendation, selectors
from farfield.detectors.regression import as_predictors
from farfield.evaluation.bootstrap import BOOTSTRAPPED, interval
from farfield.pipeline.jobs import Job
from farfield.storage.store import Store


def _numbered(job: Job, step: str) -> dict[tuple[int, ...], str]:
    """The keys of the parents with roles such as `metrics 0 2 1`, by those numbers."""
    roles = {tuple(role.split()): key for role, key in job.inputs.items()}
    return dict(
        sorted((tuple(map(int, numbers)), key) for (name, *numbers), key in roles.items() if name == step)
    )


def _geometry(job: Job, store: Store) -> dict[str, pd.DataFrame]:
    """Each model's train geometry, with its val accuracy as one more metric."""
    found = {}
    for (number,), key in _numbered(job, "id_only").items():
        table = job.open(store, f"geometry {number}").table("geometry")
        accuracy = (
            job.open(store, f"accuracy {number}").record["accuracy"]
            if f"accuracy {number}" in job.inputs
            else np.nan
        )
        found[key] = pd.concat([table, pd.DataFrame([("none", "accuracy", accuracy)], columns=table.columns)])
    return found


def _metrics(job: Job, store: Store) -> pd.DataFrame:
    tables = [
        (table := store.open(key).table("metrics")).assign(
            model=job.inputs[f"id_only {model}"],
            dataset=dataset,
            source=key,
            detector=table["detector"].fillna(f"rival {rival}"),
        )
        for (model, dataset, rival), key in _numbered(job, "metrics").items()
    ]
    metrics = (
        pd.concat(tables, ignore_index=True)
        if tables
        else pd.DataFrame(columns=["model", "dataset", "source", "detector", "beta", *OOD_METRICS])
    )
    return metrics.assign(row=np.arange(len(metrics)))


def selection(job: Job, store: Store) -> None:
    """Every selector's betas with their gains, the regression, and the recommendation."""
    metric, metrics = job.settings["metric"], _metrics(job, store)
    described = pd.DataFrame({key: as_predictors(table) for key, table in _geometry(job, store).items()}).T
    record: dict[str, Any] = {"no_regression": selectors.why_no_regression(metrics), "regressors": {}}
    if not len(metrics):
        model = recommendation.most_accurate(described.rename_axis("model").reset_index())
        record["recommendation"] = {"model": model, "detector": "md", "beta": 1.0, "sources": []}
        store.save(job.recipe, record=record)
        return

    parts = (store.open(key).array("replicates")[:] for key in _numbered(job, "bootstrap").values())
    replicates = np.concatenate(list(parts))[:, BOOTSTRAPPED.index(metric)]
    predictors = described.drop(columns="accuracy")
    id_only = {key: store.open(key).record for key in described.index}
    chosen = selectors.choose_betas(metrics, predictors, id_only, metric)
    if not record["no_regression"]:
        betas = sorted(metrics["beta"].dropna().unique().tolist())
        for detector, targets in selectors.beta_targets(metrics, metric).groupby("detector"):
            record["regressors"][detector] = vars(
                selectors.fit_regressor(targets, predictors, betas, by="model")
            )
    record["recommendation"] = _recommend(recommendation.comparable(metrics), replicates, metric)

    case = ["model", "dataset", "detector"]
    baseline = chosen[case].merge(metrics[metrics["beta"] == 1], how="left", on=case)
    gain = baseline[metric].to_numpy() - chosen[metric].to_numpy()
    paired = replicates[baseline["row"]] - replicates[chosen["row"]]
    by_set = chosen[["source", "detector", "beta", "selector"]].assign(gain=gain)
    by_set[["gain_low", "gain_high"]] = [interval(values) for values in paired]
    overall = [
        (*names, chosen[metric].to_numpy()[rows].mean(), gain[rows].mean(), *interval(paired[rows].mean(0)))
        for names, rows in chosen.groupby(["model", "detector", "selector"], sort=False).indices.items()
    ]
    tables = {
        "choices": by_set,
        "gains": pd.DataFrame(
            overall, columns=["model", "detector", "selector", metric, "gain", "gain_low", "gain_high"]
        ),
        "regression": selectors.regression_quality(chosen, metric),
    }
    store.save(job.recipe, record=record, tables=tables)


def _recommend(metrics: pd.DataFrame, replicates: Array, metric: str) -> dict[str, Any]:
    best = recommendation.lowest_mean_fpr(metrics, metric)
    quoted = recommendation.held_out_rows(metrics, metric) if len(best) > 1 else best
    beta = best["beta"].iloc[0]
    return {
        "model": best["model"].iloc[0],
        "detector": None if np.isnan(beta) else best["detector"].iloc[0],
        "beta": None if np.isnan(beta) else float(beta),
        "sources": best["source"].tolist(),
        "in_sample": float(best[metric].mean()),
        "fpr": float(quoted[metric].mean()),
        "interval": interval(replicates[quoted["row"]].mean(0)),
    }


def correlation(job: Job, store: Store) -> None:
    """Spearman's rho, across models, of each metric with each variant's mean FPR at beta = 0."""
    metrics = recommendation.comparable(_metrics(job, store))
    fpr = metrics[metrics["beta"] == 0].pivot_table(job.settings["metric"], "model", "detector")
    geometry = pd.concat(_geometry(job, store), names=["model", None]).reset_index(level="model")
    geometry.loc[
        geometry["metric"] == "lid_slope", "value"
    ] *= -1  # nearer zero is better, and it is negative
    rows = []
    for (matrix, name), part in geometry[~geometry["metric"].isin(["lid_rows", "lid_queries"])].groupby(
        ["matrix", "metric"], sort=False
    ):
        for detector in fpr:
            pairs = pd.concat([part.set_index("model")["value"], fpr[detector]], axis=1).dropna().to_numpy()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", stats.ConstantInputWarning)
                rho, p = stats.spearmanr(pairs) if len(pairs) >= 3 else (np.nan, np.nan)
            rows.append((detector, matrix, name, rho, p, len(pairs)))
    columns = ["detector", "matrix", "metric", "spearman", "p", "n"]
    store.save(job.recipe, tables={"correlations": pd.DataFrame(rows, columns=columns)})
