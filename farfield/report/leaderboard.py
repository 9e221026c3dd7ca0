"""Every model and detector in one ranked table."""

import pandas as pd

from farfield.detectors.selectors import best_rows
from farfield.query import Results
from farfield.query.detection import on_shared_sets


def leaderboard(results: Results) -> pd.DataFrame:
    """Each (model, detector) at its one beta of lowest mean FPR, with the mean FPR in each group of OOD
    sets."""
    metrics, metric, candidate = (
        on_shared_sets(results.metrics()),
        results.metric,
        ["model", "detector", "beta"],
    )
    means = metrics.groupby(candidate, as_index=False, dropna=False, sort=False)[[metric, "auroc"]].mean()
    board = best_rows(means, candidate[:2], metric)
    if metrics["group"].notna().any():
        for group, rows in metrics.fillna({"group": metrics["dataset"]}).groupby("group", sort=False):
            by_group = rows.groupby(candidate, as_index=False, dropna=False)[[metric]].mean()
            board = board.merge(by_group.rename(columns={metric: f"{metric}, {group}"}), how="left")
    at_one = means.loc[means["beta"] == 1, ["model", "detector", metric]].rename(
        columns={metric: f"{metric} at beta 1"}
    )
    board = board.merge(at_one, how="left").sort_values(
        [metric, "auroc"], ascending=[True, False], ignore_index=True
    )
    board = board[[*(name for name in board if name != "auroc"), "auroc"]]
    figures = {
        name: board[name].map("{:.3f}".format, na_action="ignore") for name in board.columns[len(candidate) :]
    }
    return board.assign(**figures)
