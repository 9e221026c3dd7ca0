"""Tables about geometry that follow at once from the stored spectra."""

import numpy as np
import pandas as pd

from farfield._utils.names import TRAIN
from farfield.query.view import View, stacked

_RATIOS = (("Sb", "Sw"), ("Sb", "C"), ("Sw", "C"))


def spectra(view: View, model: str | None) -> pd.DataFrame:
    if model is not None:
        view.get("geometry", model, TRAIN)
    return view.gather("geometry", "spectra", ["matrix", "rank", "eigenvalue"], model)


def ratios(eigenvalues: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for (model, dataset), own in eigenvalues.groupby(["model", "dataset"], sort=False):
        wide = own.pivot(index="rank", columns="matrix", values="eigenvalue")
        for above, below in _RATIOS:
            if above in wide and below in wide:
                by_rank = (wide[above] / wide[below]).dropna().rename("by_rank").reset_index()
                by_trace = wide[above].sum() / wide[below].sum()
                tables.append(
                    by_rank.assign(model=model, dataset=dataset, ratio=f"{above}/{below}", by_trace=by_trace)
                )
    return stacked(tables, ["model", "dataset", "ratio", "rank", "by_rank", "by_trace"])


def shifts(eigenvalues: pd.DataFrame, reference: pd.DataFrame, on: list[str]) -> pd.DataFrame:
    """(lambda - lambda_reference) / lambda_reference, for the ranks that both have."""
    on = [*on, "matrix", "rank"]
    pairs = eigenvalues.merge(reference[[*on, "eigenvalue"]], on=on, suffixes=("", "_reference"))
    shift = pairs["eigenvalue"] / pairs["eigenvalue_reference"] - 1
    return pairs.assign(shift=shift)[["model", "dataset", "matrix", "rank", "shift"]]


def ranking(view: View) -> pd.DataFrame:
    rows = []
    for entry, artifact in view.each("geometry"):
        if entry.dataset == TRAIN:
            values = artifact.table("geometry").set_index(["matrix", "metric"])["value"]
            accuracy, betas = view.find("accuracy", entry.model, "val"), view.find("id_only", entry.model)
            rows.append(
                {
                    "model": entry.model,
                    "lid_slope": values["none", "lid_slope"],
                    "lid_25": values["none", "lid_25"],
                    "slope": values["Sw", "slope"],
                    "accuracy": accuracy.record["accuracy"] if accuracy else np.nan,
                    "id_only_beta": betas.record["md"] if betas else np.nan,
                    "few_rows": artifact.record["small"],
                }
            )
    columns = ["model", "lid_slope", "lid_25", "slope", "accuracy", "id_only_beta", "few_rows"]
    return pd.DataFrame(rows, columns=columns).sort_values("lid_slope", key=abs, ignore_index=True)
