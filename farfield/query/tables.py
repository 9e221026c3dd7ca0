"""The tables that `farfield results` can write. The command line reads this, so it imports nothing heavy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farfield._utils.names import TRAIN

if TYPE_CHECKING:
    import pandas as pd

    from farfield.query.results import Results


@dataclass(frozen=True)
class Table:
    """`by_metric` says that its figures follow the study's convention of FPR, without naming it."""

    build: "Callable[[Results], pd.DataFrame]"
    by_metric: bool = False


def _selectors(results: "Results", *, by_dataset: bool) -> "pd.DataFrame":
    from farfield.query.summary import selector_table

    return selector_table(results, by_dataset=by_dataset)


def all_samples(
    results: "Results", models: Sequence[str] = (), datasets: Sequence[str] = ()
) -> "pd.DataFrame":
    """`Results.samples` of some models and data sets, stacked. The default is all that were scored."""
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


TABLES = {
    "summary": Table(lambda results: _selectors(results, by_dataset=False), by_metric=True),
    "by_dataset": Table(lambda results: _selectors(results, by_dataset=True), by_metric=True),
    "leaderboard": Table(lambda results: results.leaderboard()),
    "samples": Table(all_samples),
    "tuning": Table(lambda results: results.tuning()),
    "metrics": Table(lambda results: results.metrics()),
    "intervals": Table(lambda results: results.intervals()),
    "beta_targets": Table(lambda results: results.beta_targets(), by_metric=True),
    "beta_predictions": Table(lambda results: results.beta_predictions(), by_metric=True),
    "gains": Table(lambda results: results.gains(), by_metric=True),
    "regression": Table(lambda results: results.regression(), by_metric=True),
    "id_only_betas": Table(lambda results: results.id_only_betas()),
    "geometry": Table(lambda results: results.geometry()),
    "spectra": Table(lambda results: results.spectra()),
    "ratios": Table(lambda results: results.ratios()),
    "shifts": Table(lambda results: results.shifts()),
    "separation": Table(lambda results: results.separation()),
    "ablation": Table(lambda results: results.ablation()),
    "correlations": Table(lambda results: results.correlations(), by_metric=True),
    "ranking": Table(lambda results: results.ranking()),
    "accuracy": Table(lambda results: results.accuracy()),
    "safety": Table(lambda results: results.safety()),
    "safety_summary": Table(lambda results: results.safety_summary()),
    "reliability": Table(lambda results: results.reliability()),
    "sensitivity": Table(lambda results: results.sensitivity()),
    "learning_curves": Table(lambda results: results.learning_curves()),
    "inputs": Table(lambda results: results.inputs()),
    "skipped": Table(lambda results: results.skipped()),
    "unfinished": Table(lambda results: results.unfinished()),
    "runs": Table(lambda results: results.runs()),
}
