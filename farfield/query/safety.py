"""The tables of the anchoring paper: accuracy under shift, calibration, anomaly rejection and adaptation."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from farfield._utils.names import VAL
from farfield.query.view import View

_COLUMNS = ["model", "dataset", "metric", "value"]


def accuracy(view: View) -> pd.DataFrame:
    rows = [
        {"model": entry.model, "dataset": entry.dataset, **artifact.record}
        for entry, artifact in view.each("accuracy")
    ]
    return pd.DataFrame(
        rows, columns=["model", "dataset", "source", "accuracy", "nearest_class_accuracy", "smooth_ece"]
    )


def safety(view: View, metrics: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (entry.model, entry.dataset, metric, artifact.record[metric])
        for step in ("accuracy", "probe")
        for entry, artifact in view.each(step)
        for metric in ("accuracy", "smooth_ece", "probe_accuracy")
        if metric in artifact.record
    ]
    energy = metrics[metrics["detector"] == "energy"]
    rows += [(row.model, row.dataset, "energy_auroc", row.auroc) for row in energy.itertuples()]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"value": float})


def configurations(view: View) -> dict[str, str]:
    """For each model, a name that it shares with those that differ from it only by their seed."""
    trained: Mapping[str, Mapping[str, Any]] = view.outline["training"]
    varying = {
        key
        for own in trained.values()
        for key in own
        if len({str(other[key]) for other in trained.values() if key in other}) > 1
    }
    names = {}
    for model in view.outline["models"]:
        settings = trained.get(model, {})
        others = [
            f"{key} {value}"
            for key, value in settings.items()
            if key in varying - {"seed", "arch", "anchoring"} and value
        ]
        names[model] = (
            ", ".join([settings["arch"], f"anchoring {settings['anchoring']}", *others])
            if settings
            else model
        )
    return names


def safety_summary(view: View, table: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    by_model = pd.DataFrame(_measures(view, table, metrics), columns=["model", "measure", "value"])
    by_model["configuration"] = by_model["model"].map(configurations(view))
    grouped = by_model.groupby(["configuration", "measure"], sort=False, as_index=False)["value"]
    return grouped.agg(mean="mean", deviation="std", seeds="count")


def _measures(view: View, table: pd.DataFrame, metrics: pd.DataFrame) -> Iterator[tuple[str, str, float]]:
    about, fpr = view.outline["datasets"], view.outline["metric"]

    def measure(row: Any) -> str:
        found = about[row.dataset]
        if row.metric == "probe_accuracy":
            return f"probe {row.dataset}"
        if row.metric == "energy_auroc":
            return "energy AUROC"
        where = VAL if row.dataset == VAL else "shifted" if row.metric == "smooth_ece" else found["family"]
        origin = " (farfield's corruptions)" if found.get("derived") and row.metric == "accuracy" else ""
        severity = (
            f", severity {found['severity']}" if "severity" in found and row.metric == "accuracy" else ""
        )
        return f"{'smooth ECE' if row.metric == 'smooth_ece' else 'accuracy'}, {where}{origin}{severity}"

    named = table.assign(measure=[measure(row) for row in table.itertuples()]).sort_values(
        "metric", kind="stable"
    )
    for model in view.outline["models"]:
        for name, values in named[named["model"] == model].groupby("measure", sort=False)["value"]:
            yield model, name, values.mean()
            if name == "smooth ECE, shifted" and len(values) > 1:
                yield model, "smooth ECE, deviation over shifted sets", values.std()
        own = metrics[
            (metrics["model"] == model) & (metrics["detector"] == "md") & metrics["beta"].isin([0, 1])
        ]
        yield from (
            (model, f"md {fpr}, beta {beta:g}", value)
            for beta, value in own.groupby("beta")[fpr].mean().items()
        )
