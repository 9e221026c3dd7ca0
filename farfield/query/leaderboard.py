"""The table that a paper prints, with each detector's means over each group of OOD sets, and its layouts."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import OOD_METRICS, VAL, VARIANTS, beta_name
from farfield.detectors.recommendation import comparable
from farfield.detectors.selectors import best_rows
from farfield.errors import InputError, NotComputedError
from farfield.evaluation.ood import BOOTSTRAPPED, Resampled, ood_metrics, replicate_metrics
from farfield.query.detection import detector_scores, load_replicates, tuned_settings
from farfield.query.formats import PaperLayout
from farfield.query.view import View
from farfield.steps.safety import Accuracy
from farfield.steps.scores import Score

COLUMNS = [
    *("model", "detector", "setting", "group", *BOOTSTRAPPED),
    *(f"{name}_{end}" for name in BOOTSTRAPPED for end in ("low", "high")),
    *("accuracy", "sets", "beta", "oracle"),
]
ORACLE = "oracle"
_ROW_KEYS = ["model", "detector", "setting"]
_MAX_RESAMPLED = 200_000  # pooled ID rows. Resampling takes 1 kB for each

log = logging.getLogger(__name__)


def leaderboard(view: View, metrics: pd.DataFrame, *, full_spectrum: bool) -> pd.DataFrame:
    """Build a row for each model, detector, setting and group. A set without a group is its own group."""
    metrics = metrics.assign(group=metrics["group"].fillna(metrics["dataset"]))
    by_group = [comparable(rows) for _, rows in metrics.groupby("group", sort=False)]
    if not by_group:
        return pd.DataFrame(columns=COLUMNS)
    metrics = pd.concat(by_group).sort_index()
    id_sets = {model: _id_sets(view, model, full_spectrum) for model in metrics["model"].unique()}
    pooled = _PooledId(view, id_sets)
    if full_spectrum:
        metrics = pooled.remeasured(metrics)
    stored = None if full_spectrum else _stored_replicates(view, metrics.index.max() + 1)

    rows = []
    for setting, chosen in _settings(view, metrics):
        for (model, detector, group), sets in chosen.groupby(["model", "detector", "group"], sort=False):
            replicates = pooled.replicates(sets) if stored is None else stored[sets.index]
            ends = np.quantile(replicates.mean(0), [0.025, 0.975], axis=1).T.ravel()
            beta = sets["beta"].iloc[0] if sets["beta"].nunique() == 1 else np.nan
            means = sets[list(BOOTSTRAPPED)].mean()
            accuracy = _accuracy(view, str(model), id_sets[model])
            name = setting if isinstance(setting, str) else setting[str(model), str(detector)]
            rows.append(
                (model, detector, name, group, *means, *ends, accuracy, len(sets), beta, name == ORACLE)
            )
    board = pd.DataFrame(rows, columns=COLUMNS)
    order = [
        pd.Index(metrics[name].unique()).get_indexer(pd.Index(board[name])) for name in ("detector", "model")
    ]
    return board.iloc[np.lexsort(order)].reset_index(drop=True)


def _settings(
    view: View, metrics: pd.DataFrame
) -> Iterator[tuple[str | Mapping[tuple[str, str], str], pd.DataFrame]]:
    """Yield each way of choosing beta, with its label and its rows of metrics."""
    for beta in (0, 1):
        yield f"beta={beta}", metrics[metrics["beta"] == beta]
    tuned = tuned_settings(view)
    tuned_beta = metrics.join(
        tuned.set_index(["model", "detector"])["beta"].rename("tuned"), ["model", "detector"]
    )
    names = dict.fromkeys(zip(metrics["model"], metrics["detector"], strict=True), "")
    names |= {key: "without strays" for key in names if key[1] in (view.summary.trimmed or ())}
    names |= {(model, detector): f"{setting} (tuned)" for model, detector, setting, _ in tuned.to_numpy()}
    yield names, metrics[metrics["beta"].isna() | (metrics["beta"] == tuned_beta["tuned"])]
    swept = metrics[metrics["detector"].isin(VARIANTS)]
    yield ORACLE, best_rows(swept, ["model", "dataset", "detector"], view.summary.metric)


def _stored_replicates(view: View, rows: int) -> Array:
    """Load the bootstrap replicates (rows, metrics, replicates), or NaN if the run was thinned."""
    try:
        return load_replicates(view)
    except NotComputedError as error:
        log.warning("The leaderboard has no intervals. %s", error)
        return np.full((rows, len(BOOTSTRAPPED), 1), np.nan)


def _id_sets(view: View, model: str, full_spectrum: bool) -> list[str]:
    """List the sets that count as ID: val, and under `full_spectrum` the shifted sets too."""
    if not full_spectrum:
        return [VAL]
    shifted = view.summary.datasets_with_role("shifted")
    if not (scored := [name for name in shifted if view.entry(Score, model, name, beta_name(0))]):
        raise InputError(
            f"The full spectrum counts shifted sets as ID, and {model} has none that this run scored. List "
            "some under `shifted:`, and run the study."
        )
    return [VAL, *scored]


def _accuracy(view: View, model: str, id_sets: list[str]) -> float:
    """Compute the accuracy over all the images of the ID sets."""
    by_set = [view.find(Accuracy, model, name) for name in id_sets]
    sizes = [view.index(model, name).rows for name in id_sets]
    return float(np.average([item.accuracy if item else np.nan for item in by_set], weights=sizes))


@dataclass(frozen=True, eq=False)
class _PooledId:
    """Metrics computed from the stored scores, with each model's val and shifted sets together as ID."""

    view: View
    id_sets: Mapping[str, list[str]]

    def remeasured(self, metrics: pd.DataFrame) -> pd.DataFrame:
        """Replace the OOD metrics in each row by those against the pooled ID scores."""
        figures: dict[int, dict[str, float]] = {}
        for _, rows in metrics.groupby(["model", "beta", "detector"], dropna=False):
            id_scores, ood_scores = self._scores(rows)
            figures |= {
                row: ood_metrics(id_scores, ood) for row, ood in zip(rows.index, ood_scores, strict=True)
            }
        return metrics.drop(columns=list(OOD_METRICS)).join(pd.DataFrame.from_dict(figures, orient="index"))

    def replicates(self, rows: pd.DataFrame) -> Array:
        """Compute the bootstrap replicates (rows, metrics, replicates) of one model and detector."""
        replicates = {}
        for _, at_beta in rows.groupby("beta", dropna=False):
            id_scores, ood_scores = self._scores(at_beta)
            if len(id_scores) > _MAX_RESAMPLED:
                id_scores = np.random.default_rng(0).choice(id_scores, _MAX_RESAMPLED, replace=False)
            resampled = Resampled.of(id_scores, is_id=True)
            for row, scores in zip(at_beta.index, ood_scores, strict=True):
                replicates[row] = replicate_metrics(resampled, Resampled.of(scores, is_id=False))
        return np.stack([replicates[row] for row in rows.index])

    def _scores(self, rows: pd.DataFrame) -> tuple[Array, list[Array]]:
        """Load the pooled ID scores, and each row's OOD scores, for one model, detector and beta."""
        model, detector, beta = rows[["model", "detector", "beta"]].iloc[0]
        scores = functools.partial(detector_scores, self.view, model, detector=detector, beta=beta)
        id_scores = np.concatenate([scores(name) for name in self.id_sets[model]])
        return id_scores, [scores(name) for name in rows["dataset"]]


def side_by_side(board: pd.DataFrame, metric: str, *, intervals: bool) -> tuple[pd.DataFrame, PaperLayout]:
    """Lay out the leaderboard for a paper, in percent, with its groups as columns.

    The best cell of each column is bold. An oracle is a bound, so it is never the best.
    """
    wide = 100 * board.drop_duplicates(_ROW_KEYS).set_index(_ROW_KEYS)[["accuracy"]].astype(float)
    wide = wide.rename(columns={"accuracy": "ID accuracy"})
    groups: list[str | None] = [None] * (len(_ROW_KEYS) + 1)
    ranges = pd.DataFrame(index=wide.index)
    for group, rows in board.set_index(_ROW_KEYS).groupby("group", sort=False):
        for figure in dict.fromkeys(["auroc", metric, *BOOTSTRAPPED]):
            ends = 100 * rows[[f"{figure}_low", f"{figure}_high"]].dropna()
            texts = [f"[{low:.1f}, {high:.1f}]" for low, high in ends.to_numpy()]
            wide[f"{group} {figure}"] = 100 * rows[figure].astype(float)
            ranges[f"{group} {figure}"] = pd.Series(texts, ends.index, object)
            groups.append(str(group))
    wide = wide.round(2).reset_index()
    best = pd.DataFrame(False, wide.index, wide.columns)
    for column in wide.columns[len(_ROW_KEYS) + 1 :]:
        figures = wide.loc[wide["setting"] != ORACLE, column]
        best.loc[figures.index, column] = figures == (
            figures.max() if column.endswith("auroc") else figures.min()
        )
    layout = PaperLayout(best, groups, ranges.reindex(columns=wide.columns) if intervals else None)
    return wide.replace({"setting": {ORACLE: "oracle (bound)"}}), layout


def ranked(board: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Lay out the leaderboard for the report, sorted by mean FPR and without the oracles."""
    if not len(board):
        return pd.DataFrame()
    board = board[~board["oracle"]].set_index(_ROW_KEYS)
    groups = list(board.groupby("group", sort=False))
    columns = {f"{name}, {group}": rows[name] for name in (metric, "auroc") for group, rows in groups}
    table = pd.DataFrame(columns)
    shared = [
        rows for _, rows in groups if set(rows.index.unique("model")) == set(board.index.unique("model"))
    ]
    if shared:
        totals = sum(rows[metric] * rows["sets"] for rows in shared) / sum(rows["sets"] for rows in shared)
        table.insert(0, f"{metric}, all sets", totals)
    table = table.sort_values(table.columns[0], kind="stable")
    return table.map("{:.3f}".format, na_action="ignore").reset_index()
