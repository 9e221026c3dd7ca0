"""Tables about detection: metrics, intervals, and the choices of beta and of tuned settings."""

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import NEW_MODEL, OOD_METRICS, SELECTORS, VARIANTS, beta_name
from farfield.detectors.recommendation import shared_sets
from farfield.errors import require_known
from farfield.evaluation.ood import BOOTSTRAPPED, REPLICATES
from farfield.query.view import View, stacked
from farfield.steps.comparison import Selection
from farfield.steps.metrics import Bootstrap, IdOnly, Metrics
from farfield.steps.tuning import Tune

METRIC_COLUMNS = ["model", "dataset", "group", "detector", "beta", *OOD_METRICS]
GAINS = ["gain", "gain_low", "gain_high"]


def sourced_metrics(view: View) -> pd.DataFrame:
    """The metrics, with the key of each row's artifact as `source`."""
    tables = []
    for entry, output in view.each(Metrics):
        table, group = output.metrics, view.summary.datasets[entry.dataset or ""].group
        detector = entry.part or table["detector"].astype(str)
        tables.append(
            table.assign(
                model=entry.model, dataset=entry.dataset, group=group, detector=detector, source=entry.key
            )
        )
    return stacked(tables, [*METRIC_COLUMNS, "source"]).astype(dict.fromkeys(["beta", *OOD_METRICS], float))


def intervals(view: View, metrics: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for entry, output in view.each(Bootstrap):
        of_family = metrics["detector"].isin([entry.part] if entry.part else VARIANTS)
        rows = metrics[of_family & (metrics["model"] == entry.model) & (metrics["dataset"] == entry.dataset)]
        if len(rows):
            low, high = output.interval()
            for index, name in enumerate(BOOTSTRAPPED):
                rows = rows.assign(**{f"{name}_low": low[:, index], f"{name}_high": high[:, index]})
            tables.append(rows)
    return stacked(
        tables, [*METRIC_COLUMNS[:5], *(name + end for name in BOOTSTRAPPED for end in ("", "_low", "_high"))]
    )


def _in_selector_order(table: pd.DataFrame, within: list[str], protocol: str) -> pd.DataFrame:
    require_known("protocol", protocol, ("new_dataset", "new_model"))
    if protocol == "new_model":
        table = table[table["selector"] != "regression"].replace({"selector": {NEW_MODEL: "regression"}})
    table = table[table["selector"].isin(SELECTORS)]
    keys = [
        table["selector"].map(SELECTORS.index).to_numpy(),
        *(pd.factorize(table[name])[0] for name in reversed(within)),
    ]
    return table.iloc[np.lexsort(keys)].reset_index(drop=True)


def choices(view: View, metrics: pd.DataFrame, protocol: str) -> pd.DataFrame:
    selection, columns = view.find(Selection), [*METRIC_COLUMNS, "selector", *GAINS]
    if selection is None or (chosen := selection.choices) is None:
        return stacked([], columns)
    chosen = chosen.astype({"detector": str}).drop_duplicates(["source", "detector", "selector"])
    return _in_selector_order(metrics.merge(chosen)[columns], ["model", "dataset", "detector"], protocol)


def _model_keys(view: View) -> pd.DataFrame:
    entries = IdOnly.entries(view.catalog)
    return pd.DataFrame([(entry.model, entry.key) for entry in entries], columns=["model", "key"])


def gains(view: View, metrics: pd.DataFrame, protocol: str) -> pd.DataFrame:
    selection, columns = (
        view.find(Selection),
        ["model", "detector", "selector", view.summary.metric, *GAINS, "sets"],
    )
    if selection is None or (table := selection.gains) is None:
        return stacked([], columns)
    named = _model_keys(view).merge(table.rename(columns={"model": "key"}))
    named["sets"] = named["model"].map(metrics.groupby("model")["dataset"].nunique())
    return _in_selector_order(named[columns], ["model", "detector"], protocol)


def regression(view: View) -> pd.DataFrame:
    columns = ["detector", "protocol", "cases", "mae", "r2", view.summary.metric]
    return view.gather(Selection, lambda output: output.regression, columns)[columns]


def load_replicates(view: View) -> Array:
    """The bootstrap replicates of each row of `sourced_metrics`, of shape (rows, metrics, replicates)."""
    parts = [np.empty((0, len(BOOTSTRAPPED), REPLICATES))]
    for entry, output in view.each(Metrics):
        resampled = view.find(Bootstrap, entry.model, entry.dataset, entry.part)
        parts.append(
            resampled.replicates if resampled else np.full((len(output.metrics), *parts[0].shape[1:]), np.nan)
        )
    return np.concatenate(parts)


def on_shared_sets(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the data sets that all its models have. If they share none, all the rows."""
    shared = shared_sets(table)
    return table[table["dataset"].isin(shared)] if shared else table


def tuning(view: View) -> pd.DataFrame:
    tables = []
    for entry, tuned in view.each(Tune):
        trials = tuned.trials.assign(model=entry.model)
        if entry.part:
            names = (view.summary.grids or {})[entry.part]
            trials = trials.assign(
                detector=entry.part, setting=[names[number] for number in trials["candidate"]]
            )
        else:
            trials = trials.assign(setting=[f"beta={beta_name(beta)}" for beta in trials["beta"]])
        tables.append(trials)
    return stacked(tables, ["model", "detector", "setting", "beta", "auroc", view.summary.metric, "chosen"])


def tuned_settings(view: View) -> pd.DataFrame:
    """The `setting` and `beta` that the tuning sets chose, for each model and detector."""
    trials = tuning(view)
    return trials.loc[trials["chosen"].astype(bool), ["model", "detector", "setting", "beta"]].astype(
        {"beta": float}
    )
