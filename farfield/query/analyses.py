"""Tables of the two analyses beside detection: the embeddings' geometry, and the anchoring paper's safety."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from farfield._utils.names import TRAIN, VAL
from farfield.query.detection import on_shared_sets
from farfield.query.view import View, stacked
from farfield.steps.geometry import Geometry
from farfield.steps.metrics import IdOnly
from farfield.steps.safety import Accuracy, MeasureProbe
from farfield.study.summary import DatasetInfo

_RATIOS = (("Sb", "Sw"), ("Sb", "C"), ("Sw", "C"))

_SAFETY_COLUMNS = ["model", "dataset", "metric", "value"]


def spectra(view: View, model: str | None) -> pd.DataFrame:
    """Stack the eigenvalues of one model, which must be finished, or of all that are."""
    if model is not None:
        view.load(Geometry, model, TRAIN)
    return view.gather(Geometry, lambda output: output.spectra, ["matrix", "rank", "eigenvalue"], model)


def ratios(eigenvalues: pd.DataFrame) -> pd.DataFrame:
    """Divide the spectra of `spectra` by each other, rank by rank and by their traces."""
    tables = []
    for (model, dataset), of_set in eigenvalues.groupby(["model", "dataset"], sort=False):
        wide = of_set.pivot(index="rank", columns="matrix", values="eigenvalue")
        for above, below in _RATIOS:
            if above in wide and below in wide:
                by_rank = (wide[above] / wide[below]).dropna().rename("by_rank").reset_index()
                by_trace = wide[above].sum() / wide[below].sum()
                tables.append(
                    by_rank.assign(
                        model=str(model), dataset=str(dataset), ratio=f"{above}/{below}", by_trace=by_trace
                    )
                )
    return stacked(tables, ["model", "dataset", "ratio", "rank", "by_rank", "by_trace"])


def shifts(eigenvalues: pd.DataFrame, reference: pd.DataFrame, on: list[str]) -> pd.DataFrame:
    """Compute (lambda - lambda_reference) / lambda_reference, for the ranks that both tables have.

    Rows are paired by matrix, rank and the columns `on`.
    """
    on = [*on, "matrix", "rank"]
    pairs = eigenvalues.merge(reference[[*on, "eigenvalue"]], on=on, suffixes=("", "_reference"))
    shift = pairs["eigenvalue"] / pairs["eigenvalue_reference"] - 1
    return pairs.assign(shift=shift)[["model", "dataset", "matrix", "rank", "shift"]]


def ranking(view: View) -> pd.DataFrame:
    """Tabulate each model's geometry on train, sorted by the absolute value of `lid_slope`."""
    rows = []
    for entry, output in view.each(Geometry):
        if entry.dataset == TRAIN:
            values = output.geometry.set_index(["matrix", "metric"])["value"]
            accuracy, betas = view.find(Accuracy, entry.model, VAL), view.find(IdOnly, entry.model)
            rows.append(
                {
                    "model": entry.model,
                    "lid_slope": values["none", "lid_slope"],
                    "lid_25": values["none", "lid_25"],
                    "slope": values["Sw", "slope"],
                    "accuracy": accuracy.accuracy if accuracy else np.nan,
                    "id_only_beta": betas.md if betas else np.nan,
                    "few_rows": output.small,
                }
            )
    columns = ["model", "lid_slope", "lid_25", "slope", "accuracy", "id_only_beta", "few_rows"]
    return pd.DataFrame(rows, columns=columns).sort_values("lid_slope", key=abs, ignore_index=True)


def accuracy(view: View) -> pd.DataFrame:
    """Tabulate accuracy and calibration error, for each model and labelled set."""
    rows = [
        (entry.model, entry.dataset, item.source, item.accuracy, item.nearest_class_accuracy, item.smooth_ece)
        for entry, item in view.each(Accuracy)
    ]
    figures = ["accuracy", "nearest_class_accuracy", "smooth_ece"]
    return pd.DataFrame(rows, columns=["model", "dataset", "source", *figures]).astype(
        dict.fromkeys(figures, float)
    )


def safety(view: View, metrics: pd.DataFrame) -> pd.DataFrame:
    """Stack accuracy, calibration error, probe accuracy and energy's AUROC as (metric, value) rows."""
    rows: list[tuple[object, ...]] = []
    for entry, predictions in view.each(Accuracy):
        rows.append((entry.model, entry.dataset, "accuracy", predictions.accuracy))
        if predictions.smooth_ece is not None:
            rows.append((entry.model, entry.dataset, "smooth_ece", predictions.smooth_ece))
    rows += [
        (entry.model, entry.dataset, "probe_accuracy", probe.probe_accuracy)
        for entry, probe in view.each(MeasureProbe)
    ]
    energy = metrics[metrics["detector"] == "energy"]
    rows += [(row.model, row.dataset, "energy_auroc", row.auroc) for row in energy.itertuples()]
    return pd.DataFrame(rows, columns=_SAFETY_COLUMNS).astype({"value": float})


def configurations(view: View) -> dict[str, str]:
    """Map each model to a name that it shares with those that differ only by their training seed."""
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
    """Average the rows of `safety` over data sets, and then over training seeds."""
    by_model = pd.DataFrame(_measures(view, table, metrics), columns=["model", "measure", "value"])
    by_model["configuration"] = by_model["model"].map(configurations(view))
    values = by_model.groupby(["configuration", "measure"], sort=False)["value"]
    return values.agg(mean="mean", deviation="std", seeds="count").reset_index()


def _measure_name(metric: str, dataset: str, info: DatasetInfo) -> str:
    """Name the row of the summary that a metric on one data set is averaged into."""
    if metric == "probe_accuracy":
        return f"probe {dataset}"
    if metric == "energy_auroc":
        return "energy AUROC"
    if metric == "smooth_ece":
        return f"smooth ECE, {VAL if dataset == VAL else 'shifted'}"
    severity = f", severity {info.severity}" if info.severity else ""
    return f"accuracy, {info.family_title or VAL}{severity}"


def _measures(view: View, table: pd.DataFrame, metrics: pd.DataFrame) -> Iterator[tuple[str, str, float]]:
    """Yield (model, measure, value), where the value is a mean over the sets that all models have."""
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
