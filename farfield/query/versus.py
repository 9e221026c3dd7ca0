"""Two backbones side by side, with paired intervals for their differences."""

import functools

import numpy as np
import pandas as pd

from farfield._utils.names import VAL, beta_name
from farfield.errors import InputError, NotComputedError, require_known
from farfield.evaluation.ood import BOOTSTRAPPED, interval
from farfield.query.detection import load_replicates
from farfield.query.view import View

ALL_SETS = "all sets"
_COLUMNS = ["detector", "beta", "dataset", "metric", "first", "second", "difference", "low", "high", "paired"]


def compare_models(view: View, metrics: pd.DataFrame, first: str, second: str, beta: float) -> pd.DataFrame:
    """Compare two models' rows of `sourced_metrics`. See `Results.compare_models`.

    Models share their bootstrap resamples of a set, so an image that is hard for both cancels out.
    Precomputed sets of different sizes are resampled independently.
    """
    view.check_names(first)
    view.check_names(second)
    require_known("beta", beta_name(beta), map(beta_name, view.summary.betas))
    if first == second:
        raise InputError(f"Name two different models, not {first} twice.")
    at_beta = metrics[metrics["beta"].isna() | (metrics["beta"] == round(beta, 6))].reset_index(names="row")
    ours, theirs = (at_beta[at_beta["model"] == name] for name in (first, second))
    both = ours.merge(theirs, on=["detector", "beta", "dataset"], suffixes=("", "_second"))
    if not len(both):
        raise NotComputedError(f"{first} and {second} have results on no OOD set in common.")
    replicates, rows = load_replicates(view), []

    @functools.cache
    def same_size(dataset: str) -> bool:
        return view.index(first, dataset).rows == view.index(second, dataset).rows

    for detector, sets in both.groupby("detector", sort=False):
        parts = [(ALL_SETS, sets)] if len(sets) > 1 else []
        for dataset, part in [*parts, *sets.groupby("dataset", sort=False)]:
            differences = (replicates[part["row"]] - replicates[part["row_second"]]).mean(0)
            paired = all(same_size(name) for name in (VAL, *part["dataset"]))
            for metric, resampled in zip(BOOTSTRAPPED, differences, strict=True):
                one, other = part[metric].mean(), part[f"{metric}_second"].mean()
                figures = (one, other, one - other, *interval(resampled))
                rows.append((detector, part["beta"].iloc[0], dataset, metric, *figures, paired))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.assign(beyond_noise=np.sign(table["low"]) * np.sign(table["high"]) > 0)
