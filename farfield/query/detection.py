"""Tables about detection: metrics, intervals, the choices of beta, and the recommendation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.names import NEW_MODEL, OOD_METRICS, SELECTORS, VARIANTS
from farfield.errors import pluralise, require_known
from farfield.evaluation.bootstrap import BOOTSTRAPPED
from farfield.query.view import View, stacked
from farfield.steps.comparison import Selection
from farfield.steps.metrics import Bootstrap, IdOnly, Metrics

METRIC_COLUMNS = ["model", "dataset", "group", "detector", "beta", *OOD_METRICS]
GAINS = ["gain", "gain_low", "gain_high"]


@dataclass(frozen=True)
class Recommendation:
    """One backbone, detector and beta. `fpr` and `interval` are None if the study has no OOD set."""

    model: str
    detector: str
    beta: float | None
    metric: str
    fpr: float | None
    interval: tuple[float, float] | None
    basis: str

    @property
    def choice(self) -> str:
        return f"{self.detector}{'' if self.beta is None else f' at beta {self.beta:g}'} on {self.model}"

    def __str__(self) -> str:
        if self.fpr is None or self.interval is None:
            return f"{self.choice}. {self.basis}"
        spread = "95% interval {:.3f} to {:.3f}".format(*self.interval)
        return f"{self.choice}: {self.metric} {self.fpr:.3f} ({spread}). {self.basis}"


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


def gains(view: View, protocol: str) -> pd.DataFrame:
    selection, columns = view.find(Selection), ["model", "detector", "selector", view.summary.metric, *GAINS]
    if selection is None or (table := selection.gains) is None:
        return stacked([], columns)
    named = _model_keys(view).merge(table.rename(columns={"model": "key"}))
    return _in_selector_order(named[columns], ["model", "detector"], protocol)


def regression(view: View) -> pd.DataFrame:
    columns = ["detector", "protocol", "cases", "mae", "r2", view.summary.metric]
    return view.gather(Selection, lambda output: output.regression, columns)[columns]


def recommendation(view: View) -> Recommendation:
    advice = view.load(Selection).recommendation
    metric, keys = view.summary.metric, _model_keys(view)
    model = keys.loc[keys["key"] == advice["model"], "model"].iloc[0]
    sets = len(advice["sources"])
    if not sets:
        why = "It is the most accurate backbone. " if keys["key"].nunique() > 1 else ""
        basis = f"{why}The study has no OOD set, so the detection rate was not measured."
        return Recommendation(model, str(advice["detector"]), advice["beta"], metric, None, None, basis)
    detector = advice["detector"] or next(
        str(e.part) for e in view.catalog.entries if e.key == advice["sources"][0]
    )
    basis = (
        f"It has the lowest mean over {pluralise(sets, 'OOD set')}, {advice['in_sample']:.3f}, but they also "
        "chose it. The quoted figure is what choosing this way gave on each set when it was left out."
        if sets > 1
        else "It is the best on the only OOD set, which also chose it, so the figure is optimistic."
    )
    low, high = advice["interval"]
    return Recommendation(model, detector, advice["beta"], metric, advice["fpr"], (low, high), basis)
