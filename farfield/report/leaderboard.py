"""The report's leaderboard: every model and detector in one ranked table."""

import pandas as pd

from farfield.query import Results

_NAMES = ["model", "detector", "setting"]


def leaderboard(results: Results) -> pd.DataFrame:
    """The settings that have not seen the OOD sets, by their mean FPR, with each group's figures."""
    board, metric = results.leaderboard(), results.metric
    if not len(board):
        return pd.DataFrame()
    board = board[~board["oracle"]].set_index(_NAMES)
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
