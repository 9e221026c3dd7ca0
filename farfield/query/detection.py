"""Tables about detection: metrics, intervals, the choices of beta and of tuned settings, and scores."""

import contextlib

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import NEW_MODEL, OOD_METRICS, SELECTORS, VARIANTS, beta_name
from farfield.detectors.recommendation import shared_sets
from farfield.errors import NotComputedError, require_known
from farfield.evaluation.ood import BOOTSTRAPPED, REPLICATES
from farfield.query.view import View, stacked
from farfield.steps.comparison import Selection
from farfield.steps.metrics import Bootstrap, IdOnly, Metrics
from farfield.steps.scores import Score
from farfield.steps.tuning import Tune

METRIC_COLUMNS = ["model", "dataset", "group", "detector", "beta", *OOD_METRICS]
GAINS = ["gain", "gain_low", "gain_high"]


def sourced_metrics(view: View) -> pd.DataFrame:
    """Stack all the metrics, with the key of each row's artifact as `source`."""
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
    """Add 95% bootstrap intervals to the rows of `sourced_metrics`."""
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
    """Keep the selectors of one protocol, and sort by the columns `within` and then by selector."""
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
    """Join each selector's choice of beta with the metrics at that beta."""
    selection, columns = view.find(Selection), [*METRIC_COLUMNS, "selector", *GAINS]
    if selection is None or (chosen := selection.choices) is None:
        return stacked([], columns)
    chosen = chosen.astype({"detector": str}).drop_duplicates(["source", "detector", "selector"])
    return _in_selector_order(metrics.merge(chosen)[columns], ["model", "dataset", "detector"], protocol)


def _model_keys(view: View) -> pd.DataFrame:
    """Tabulate each model's name with the key by which `Selection` refers to it."""
    entries = IdOnly.entries(view.catalog)
    return pd.DataFrame([(entry.model, entry.key) for entry in entries], columns=["model", "key"])


def gains(view: View, metrics: pd.DataFrame, protocol: str) -> pd.DataFrame:
    """Tabulate each selector's mean FPR, and its gain over beta = 1."""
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
    """Tabulate how well the regression predicts the best beta."""
    columns = ["detector", "protocol", "cases", "mae", "r2", view.summary.metric]
    return view.gather(Selection, lambda output: output.regression, columns)[columns]


def load_replicates(view: View) -> Array:
    """Load the bootstrap replicates (rows, metrics, replicates) of the rows of `sourced_metrics`."""
    parts = [np.empty((0, len(BOOTSTRAPPED), REPLICATES))]
    for entry, output in view.each(Metrics):
        resampled = view.find(Bootstrap, entry.model, entry.dataset, entry.part)
        parts.append(
            resampled.replicates if resampled else np.full((len(output.metrics), *parts[0].shape[1:]), np.nan)
        )
    return np.concatenate(parts)


def on_shared_sets(table: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of the data sets that all models have. If they share none, keep every row."""
    shared = shared_sets(table)
    return table[table["dataset"].isin(shared)] if shared else table


def tuning(view: View) -> pd.DataFrame:
    """Stack the trials of every tuned detector, with each candidate setting by name."""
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
    """Tabulate the `setting` and `beta` that the tuning sets chose, for each model and detector."""
    trials = tuning(view)
    return trials.loc[trials["chosen"].astype(bool), ["model", "detector", "setting", "beta"]].astype(
        {"beta": float}
    )


def detector_scores(view: View, model: str, dataset: str, detector: str, beta: float) -> Array:
    """Load one detector's scores (N,) of one set. Only the Mahalanobis variants use `beta`."""
    from farfield.query.arrays import scores

    if detector in VARIANTS:
        return np.asarray(view.load(Score, model, dataset, beta_name(beta)).score[VARIANTS.index(detector)])
    return scores(view, model, dataset, detector).to_numpy()


def samples(view: View, model: str, dataset: str, beta: float) -> pd.DataFrame:
    """Tabulate each image with every detector's score. See `Results.samples`."""
    require_known("beta", beta_name(beta), map(beta_name, view.summary.betas))
    view.embedding(model, dataset)  # raises, with the reason, if the model has no such set
    index = view.index(model, dataset)
    table = pd.DataFrame({"path": None, "label": index.labels.per_row(), "digest": None}, dtype=object)
    if index.samples is not None:
        table = table.assign(path=index.samples["path"], digest=index.samples["digest"].map(bytes.hex))
    if view.entry(Score, model, dataset, beta_name(beta)) is None:  # train is not scored
        return table.rename_axis("sample")
    scores = {
        row.detector: row.values for row in view.load(Score, model, dataset, beta_name(beta)).by_detector()
    }
    for name in view.summary.kinds:
        with contextlib.suppress(NotComputedError):  # not defined for this model, which the notes say
            scores[name] = detector_scores(view, model, dataset, name, beta)
    return pd.concat([table, pd.DataFrame(scores)], axis=1).rename_axis("sample")
