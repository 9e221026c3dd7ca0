"""Tables about detection: metrics, intervals, the choices of beta, and the recommendation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.names import NEW_MODEL, OOD_METRICS, SELECTORS, VARIANTS
from farfield.errors import pluralise, require_known
from farfield.evaluation.bootstrap import BOOTSTRAPPED
from farfield.query.view import View, stacked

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
    for entry, artifact in view.each("metrics"):
        table, group = artifact.table("metrics"), view.outline["datasets"][entry.dataset].get("group")
        detector = entry.part or table["detector"].astype(str)
        tables.append(
            table.assign(
                model=entry.model, dataset=entry.dataset, group=group, detector=detector, source=entry.key
            )
        )
    return stacked(tables, [*METRIC_COLUMNS, "source"]).astype(dict.fromkeys(["beta", *OOD_METRICS], float))


def intervals(view: View, metrics: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for entry, artifact in view.each("bootstrap"):
        own = metrics["detector"].isin([entry.part] if entry.part else VARIANTS)
        rows = metrics[own & (metrics["model"] == entry.model) & (metrics["dataset"] == entry.dataset)]
        if len(rows):
            low, high = np.quantile(artifact.array("replicates")[:], [0.025, 0.975], axis=2)
            for index, name in enumerate(BOOTSTRAPPED):
                rows = rows.assign(**{f"{name}_low": low[:, index], f"{name}_high": high[:, index]})
            tables.append(rows)
    return stacked(
        tables, [*METRIC_COLUMNS[:5], *(name + end for name in BOOTSTRAPPED for end in ("", "_low", "_high"))]
    )


def _selection_table(view: View, name: str) -> pd.DataFrame | None:
    selection = view.find("selection")
    return selection.table(name) if selection and f"{name}.parquet" in selection.manifest.files else None


def _in_selector_order(table: pd.DataFrame, within: list[str], protocol: str) -> pd.DataFrame:
    require_known("protocol", protocol, ("new_dataset", "new_model"))
    if protocol == "new_model":
        table = table[table["selector"] != "regression"].replace({"selector": {NEW_MODEL: "regression"}})
    table = table[table["selector"].isin(SELECTORS)]
    keys = [
        table["selector"].map(SELECTORS.index),
        *(pd.factorize(table[name])[0] for name in reversed(within)),
    ]
    return table.iloc[np.lexsort(keys)].reset_index(drop=True)


def choices(view: View, metrics: pd.DataFrame, protocol: str) -> pd.DataFrame:
    chosen, columns = _selection_table(view, "choices"), [*METRIC_COLUMNS, "selector", *GAINS]
    if chosen is None:
        return stacked([], columns)
    chosen = chosen.astype({"detector": str}).drop_duplicates(["source", "detector", "selector"])
    return _in_selector_order(metrics.merge(chosen)[columns], ["model", "dataset", "detector"], protocol)


def _model_keys(view: View) -> pd.DataFrame:
    entries = (entry for entry in view.catalog.entries if entry.step == "id_only")
    return pd.DataFrame([(entry.model, entry.key) for entry in entries], columns=["model", "key"])


def gains(view: View, protocol: str) -> pd.DataFrame:
    table, columns = (
        _selection_table(view, "gains"),
        ["model", "detector", "selector", view.outline["metric"], *GAINS],
    )
    if table is None:
        return stacked([], columns)
    named = _model_keys(view).merge(table.rename(columns={"model": "key"}))
    return _in_selector_order(named[columns], ["model", "detector"], protocol)


def regression(view: View) -> pd.DataFrame:
    table = _selection_table(view, "regression")
    return stacked(
        [] if table is None else [table],
        ["detector", "protocol", "cases", "mae", "r2", view.outline["metric"]],
    )


def recommendation(view: View) -> Recommendation:
    found, metric, keys = (
        view.get("selection").record["recommendation"],
        view.outline["metric"],
        _model_keys(view),
    )
    model = keys.loc[keys["key"] == found["model"], "model"].iloc[0]
    sets = len(found["sources"])
    if not sets:
        why = "It is the most accurate backbone. " if keys["key"].nunique() > 1 else ""
        basis = f"{why}The study has no OOD set, so the detection rate was not measured."
        return Recommendation(model, found["detector"], found["beta"], metric, None, None, basis)
    detector = found["detector"] or next(
        str(e.part) for e in view.catalog.entries if e.key == found["sources"][0]
    )
    basis = (
        f"It has the lowest mean over {pluralise(sets, 'OOD set')}, {found['in_sample']:.3f}, but they also "
        "chose it. The quoted figure is what choosing this way gave on each set when it was left out."
        if sets > 1
        else "It is the best on the only OOD set, which also chose it, so the figure is optimistic."
    )
    return Recommendation(
        model, detector, found["beta"], metric, found["fpr"], tuple(found["interval"]), basis
    )
