"""What changed between two runs: their inputs, and the metrics that moved."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.display import html_view
from farfield._utils.hashing import Json, JsonObject, canonical_json
from farfield._utils.names import VAL
from farfield.errors import NotComputedError, pluralise
from farfield.evaluation.ood import BOOTSTRAPPED
from farfield.query.detection import intervals, load_replicates, sourced_metrics
from farfield.query.provenance import provenance
from farfield.query.view import View
from farfield.steps.datasets import Index, describe_difference
from farfield.steps.networks import Resolve
from farfield.steps.rivals import ScoreRival

_CASE = ["model", "dataset", "detector", "beta"]
_RESULTS_NOT_INPUTS = {"within_rank", "total_rank", "shrinkage", "digest"}
_METRIC_COLUMNS = [*_CASE, "metric", "before", "after", "change", "change_low", "change_high", "beyond_noise"]


@dataclass(frozen=True, eq=False)
class Comparison:
    """How the run `after` differs from the run `before`.

    `inputs` has `kind`, `name`, `what`, `before` and `after`. `metrics` has a row for each figure that moved,
    with a 95% bootstrap interval of its `change`. `beyond_noise` says that the interval excludes 0.
    """

    before: str
    after: str
    inputs: pd.DataFrame
    metrics: pd.DataFrame

    def __repr__(self) -> str:
        beyond = int(self.metrics["beyond_noise"].sum())
        return (
            f"From run {self.before} to {self.after}: {pluralise(len(self.inputs), 'difference')} in the "
            f"inputs. {pluralise(len(self.metrics), 'figure')} moved, {beyond:,} beyond sampling noise."
        )

    def headline(self, metric: str) -> pd.DataFrame:
        """Select the changes in one metric at beta = 1 and for the rivals, the largest first.

        Parameters
        ----------
        metric
            `auroc`, `fpr95` or `fpr95_openood`.
        """
        rows = self.metrics[(self.metrics["metric"] == metric) & (self.metrics["beta"].fillna(1) == 1)]
        return rows.sort_values("change", key=abs, ascending=False, kind="stable")

    def _repr_html_(self) -> str:
        tables = {"Inputs": self.inputs, "The largest changes in fpr95": self.headline("fpr95").head(10)}
        return html_view(repr(self), tables=tables, ask=["comparison.inputs", "comparison.metrics"])


def compare(before: View, after: View) -> Comparison:
    """Compare the inputs and the metrics of two runs."""
    inputs = pd.DataFrame(_input_changes(before, after), columns=["kind", "name", "what", "before", "after"])
    return Comparison(before.catalog.run.id, after.catalog.run.id, inputs, _metric_changes(before, after))


def _facts(view: View) -> dict[tuple[str, str], JsonObject]:
    """Collect the settings, models, data sets and detectors of a run, by (kind, name)."""
    origin, summary = provenance(view), view.summary
    facts: dict[tuple[str, str], JsonObject] = {
        ("study", "settings"): {name: getattr(summary, name) for name in origin["settings"]},
        ("study", "versions"): origin["versions"],
    }
    for model, known in origin["models"].items():
        resolved = view.find(Resolve, model)
        inputs = {name: value for name, value in known.items() if name not in _RESULTS_NOT_INPUTS}
        facts["model", model] = {**inputs, **(resolved.feature.settings() if resolved else {})}
    for dataset, known in origin["datasets"].items():
        facts["data set", dataset] = {name: value for name, value in known.items() if name != "digest"}
    for name, kind in summary.detectors.items():
        scores = (view.find(ScoreRival, model, VAL, name) for model in summary.models)
        facts["detector", name] = {"kind": kind, "arguments": [item.arguments for item in scores if item][:1]}
    return facts


def _input_changes(before: View, after: View) -> Iterator[tuple[str, str, str, str, str]]:
    """Yield (kind, name, what, before, after) for each input that differs."""
    old, new = _facts(before), _facts(after)
    for kind, name in {**old, **new}:
        if (kind, name) not in old or (kind, name) not in new:
            yield kind, name, "added" if (kind, name) in new else "removed", "", ""
            continue
        was, now = _flattened(old[kind, name]), _flattened(new[kind, name])
        for what in {**was, **now}:
            if was.get(what) != now.get(what):
                yield kind, name, what, was.get(what, ""), now.get(what, "")
    for entry, index in after.each(Index):
        earlier = before.find(Index, entry.model, entry.dataset)
        if earlier and earlier.artifact.key != index.artifact.key:
            try:
                known = earlier.samples is not None and index.samples is not None
                what = describe_difference(earlier.by_path(), index.by_path()) if known else "labels changed"
            except NotComputedError:  # a thinned run no longer lists its files
                what = "files changed"
            yield "data set", " / ".join(filter(None, (entry.model, entry.dataset))), what, "", ""


def _flattened(facts: JsonObject, prefix: str = "") -> dict[str, str]:
    """Flatten nested objects into text values under dotted names."""
    flat: dict[str, str] = {}
    for name, value in facts.items():
        flat |= (
            _flattened(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: _text(value)}
        )
    return flat


def _text(value: Json) -> str:
    return "" if value is None else value if isinstance(value, str) else canonical_json(value).decode()


def _metric_changes(before: View, after: View) -> pd.DataFrame:
    """Tabulate the metrics that changed, each with a 95% interval of its change.

    Runs on the same images share their bootstrap resamples, so the difference is paired.
    """
    old, new = (sourced_metrics(view).reset_index(names="row") for view in (before, after))
    both = old.merge(new, on=_CASE, suffixes=("_before", "_after"))
    try:
        changes = load_replicates(after)[both["row_after"].to_numpy(int)]
        changes -= load_replicates(before)[both["row_before"].to_numpy(int)]
        ends = np.quantile(changes, [0.025, 0.975], axis=2)
    except NotComputedError:
        ends = _unpaired_intervals(both, before, after)
    tables = []
    for index, metric in enumerate(BOOTSTRAPPED):
        was, now, (low, high) = both[f"{metric}_before"], both[f"{metric}_after"], ends[..., index]
        table = both[_CASE].assign(metric=metric, before=was, after=now, change=now - was)
        table = table.assign(change_low=low, change_high=high, beyond_noise=(low > 0) | (high < 0))
        tables.append(table[table["change"].abs() > 1e-12])
    return pd.concat(tables).sort_index(kind="stable", ignore_index=True)[_METRIC_COLUMNS]


def _unpaired_intervals(both: pd.DataFrame, before: View, after: View) -> Array:
    """Estimate the intervals (2, rows, metrics) of the changes from each run's own intervals.

    This is for a thinned run, which has no bootstrap replicates left.
    """
    old, new = (
        both[_CASE].merge(intervals(view, sourced_metrics(view)), how="left") for view in (before, after)
    )
    figures, lows, highs = ([name + end for name in BOOTSTRAPPED] for end in ("", "_low", "_high"))
    change = new[figures].to_numpy() - old[figures].to_numpy()
    half_width = np.hypot(*(table[highs].to_numpy() - table[lows].to_numpy() for table in (old, new))) / 2
    return np.stack([change - half_width, change + half_width])
