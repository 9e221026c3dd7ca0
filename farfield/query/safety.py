"""The tables of the anchoring paper: accuracy under shift, calibration, anomaly rejection and adaptation."""

from collections.abc import Iterator

import pandas as pd

from farfield._utils.names import VAL
from farfield.query.detection import on_shared_sets
from farfield.query.view import View
from farfield.steps.safety import Accuracy, Probe
from farfield.study.summary import DatasetInfo

_COLUMNS = ["model", "dataset", "metric", "value"]


def accuracy(view: View) -> pd.DataFrame:
    rows = [
        (entry.model, entry.dataset, item.source, item.accuracy, item.nearest_class_accuracy, item.smooth_ece)
        for entry, item in view.each(Accuracy)
    ]
    figures = ["accuracy", "nearest_class_accuracy", "smooth_ece"]
    return pd.DataFrame(rows, columns=["model", "dataset", "source", *figures]).astype(
        dict.fromkeys(figures, float)
    )


def safety(view: View, metrics: pd.DataFrame) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    for entry, predictions in view.each(Accuracy):
        rows.append((entry.model, entry.dataset, "accuracy", predictions.accuracy))
        if predictions.smooth_ece is not None:
            rows.append((entry.model, entry.dataset, "smooth_ece", predictions.smooth_ece))
    rows += [
        (entry.model, entry.dataset, "probe_accuracy", probe.probe_accuracy)
        for entry, probe in view.each(Probe)
    ]
    energy = metrics[metrics["detector"] == "energy"]
    rows += [(row.model, row.dataset, "energy_auroc", row.auroc) for row in energy.itertuples()]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"value": float})


def configurations(view: View) -> dict[str, str]:
    """For each model, a name that it shares with those that differ from it only by their seed."""
    trained = view.summary.training
    varying = {
        key
        for settings in trained.values()
        for key in settings
        if len({str(other[key]) for other in trained.values() if key in other}) > 1
    }
    names = {}
    for model in view.summary.models:
        settings = trained.get(model, {})
        others = [
            f"{key} {value}"
            for key, value in settings.items()
            if key in varying - {"seed", "arch", "anchoring"} and value
        ]
        names[model] = (
            ", ".join([str(settings["arch"]), f"anchoring {settings['anchoring']}", *others])
            if settings
            else model
        )
    return names


def safety_summary(view: View, table: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    by_model = pd.DataFrame(_measures(view, table, metrics), columns=["model", "measure", "value"])
    by_model["configuration"] = by_model["model"].map(configurations(view))
    values = by_model.groupby(["configuration", "measure"], sort=False)["value"]
    return values.agg(mean="mean", deviation="std", seeds="count").reset_index()


def _measure_name(metric: str, dataset: str, info: DatasetInfo) -> str:
    """The line of the summary that one figure counts towards."""
    if metric == "probe_accuracy":
        return f"probe {dataset}"
    if metric == "energy_auroc":
        return "energy AUROC"
    if metric == "smooth_ece":
        return f"smooth ECE, {VAL if dataset == VAL else 'shifted'}"
    origin = " (farfield's corruptions)" if info.derived else ""
    severity = f", severity {info.severity}" if info.severity else ""
    return f"accuracy, {info.family or VAL}{origin}{severity}"


def _measures(view: View, table: pd.DataFrame, metrics: pd.DataFrame) -> Iterator[tuple[str, str, float]]:
    fpr, datasets = view.summary.metric, view.summary.datasets
    measures = [
        _measure_name(metric, dataset, datasets[dataset])
        for metric, dataset in zip(table["metric"], table["dataset"], strict=True)
    ]
    named = table.assign(measure=measures).sort_values("metric", kind="stable")
    named = pd.concat(
        [named[:0], *(on_shared_sets(rows) for _, rows in named.groupby("measure", sort=False))]
    )
    metrics = on_shared_sets(metrics)
    for model in view.summary.models:
        for name, values in named[named["model"] == model].groupby("measure", sort=False)["value"]:
            yield model, str(name), values.mean()
            if name == "smooth ECE, shifted" and len(values) > 1:
                yield model, "smooth ECE, deviation over shifted sets", values.std()
        md = metrics[
            (metrics["model"] == model) & (metrics["detector"] == "md") & metrics["beta"].isin([0, 1])
        ]
        yield from (
            (model, f"md {fpr}, beta {beta:g}", value)
            for beta, value in md.groupby("beta")[fpr].mean().items()
        )
