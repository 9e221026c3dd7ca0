"""The tables that `farfield results` can write. The command line reads this, so it imports nothing heavy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from farfield._utils.names import TRAIN

if TYPE_CHECKING:
    import pandas as pd

    from farfield.query.results import Results

TABLES = (
    *("summary", "by_dataset", "leaderboard", "samples", "tuning", "metrics", "intervals"),
    *("beta_targets", "beta_predictions", "gains", "regression", "id_only_betas"),
    *("geometry", "spectra", "ratios", "shifts", "separation", "ablation", "correlations", "ranking"),
    *("accuracy", "safety", "safety_summary", "reliability", "sensitivity", "learning_curves"),
    *("inputs", "skipped", "unfinished", "runs"),
)
"""Each is a method of `Results`, except for `summary` and `by_dataset`."""

BY_METRIC = (
    "summary",
    "by_dataset",
    "beta_targets",
    "beta_predictions",
    "gains",
    "regression",
    "correlations",
)
"""The tables whose figures depend on the study's convention of FPR, but do not name it."""


def build_table(
    results: "Results", name: str, models: Sequence[str] = (), datasets: Sequence[str] = ()
) -> "pd.DataFrame":
    """Build one of `TABLES`. `models` and `datasets` limit only `samples`, which can be very long."""
    from farfield.query.summary import dataset_table, selector_table

    if name == "summary":
        return selector_table(results)
    if name == "by_dataset":
        return dataset_table(results)
    if name == "samples":
        return _stacked_samples(results, models, datasets)
    table: pd.DataFrame = getattr(results, name)()
    return table


def _stacked_samples(results: "Results", models: Sequence[str], datasets: Sequence[str]) -> "pd.DataFrame":
    """Stack `Results.samples` of some models and data sets. The default is all that were scored."""
    import pandas as pd

    from farfield.steps.scores import Score

    scored = dict.fromkeys((entry.model, entry.dataset) for entry, _ in results.view.each(Score))
    tables = {
        (model, dataset): results.samples(model, dataset)
        for model in models or results.models
        for dataset in datasets or results.datasets
        if (model, dataset) in scored
        or (datasets and any(model == name for name, _ in scored) and dataset == TRAIN)
    }
    if not tables:
        return pd.DataFrame(columns=["model", "dataset", "sample", "path", "label", "digest"])
    return pd.concat(tables, names=["model", "dataset"]).reset_index()
