"""Tables about geometry that follow at once from the stored spectra."""

import numpy as np
import pandas as pd

from farfield._utils.names import TRAIN, VAL
from farfield.query.view import View, stacked
from farfield.steps.geometry import Geometry
from farfield.steps.metrics import IdOnly
from farfield.steps.safety import Accuracy

_RATIOS = (("Sb", "Sw"), ("Sb", "C"), ("Sw", "C"))


def spectra(view: View, model: str | None) -> pd.DataFrame:
    if model is not None:
        view.load(Geometry, model, TRAIN)
    return view.gather(Geometry, lambda output: output.spectra, ["matrix", "rank", "eigenvalue"], model)


def ratios(eigenvalues: pd.DataFrame) -> pd.DataFrame:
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
    """(lambda - lambda_reference) / lambda_reference, for the ranks that both have."""
    on = [*on, "matrix", "rank"]
    pairs = eigenvalues.merge(reference[[*on, "eigenvalue"]], on=on, suffixes=("", "_reference"))
    shift = pairs["eigenvalue"] / pairs["eigenvalue_reference"] - 1
    return pairs.assign(shift=shift)[["model", "dataset", "matrix", "rank", "shift"]]


def ranking(view: View) -> pd.DataFrame:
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
