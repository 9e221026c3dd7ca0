"""Choosing one backbone, detector and beta.

The best of many betas is flattered by chance, so a beta other than 1 must prove that it is better.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array

CANDIDATE = ["model", "detector", "beta"]

Replicates = Callable[[int], Array]
"""Gives the bootstrap replicates of the FPR in a row of the metrics, by that row's position."""


def shared_sets(metrics: pd.DataFrame) -> set[str]:
    """The OOD sets that all models have."""
    by_model = [set(rows["dataset"]) for _, rows in metrics.groupby("model")]
    return set.intersection(*by_model) if by_model else set()


def comparable(metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows of the OOD sets that all models have, or failing that of the models that have the most."""
    if not len(metrics):
        return metrics
    by_model = {model: set(rows["dataset"]) for model, rows in metrics.groupby("model")}
    shared = shared_sets(metrics) or max(by_model.values(), key=len)
    models = [model for model, sets in by_model.items() if shared <= sets]
    return metrics[metrics["dataset"].isin(shared) & metrics["model"].isin(models)]


@dataclass(frozen=True)
class Choice:
    """A candidate, as the positions of its rows in the metrics, with one for each OOD set."""

    rows: Array
    held_out: Array
    """For each set, its row of the candidate that the other sets choose. With one set, these are `rows`."""
    unproven: Array | None
    """The rows of a beta that has a lower mean FPR, but was passed over for lack of evidence."""


def recommend(metrics: pd.DataFrame, metric: str, replicates: Replicates) -> Choice:
    """Choose among the candidates that were measured on every OOD set of `metrics`.

    The default is the best of those at beta = 1 or without a beta. Another beta replaces it only if it wins
    beyond sampling noise on sets that had no part in choosing it.
    """
    numbered = metrics.assign(position=np.arange(len(metrics)), beta=metrics["beta"].fillna(1))
    positions = numbered.pivot_table("position", CANDIDATE, "dataset", sort=False).dropna()
    rows = positions.to_numpy(int)
    evidence = _Evidence(
        rows=rows,
        fpr=metrics[metric].to_numpy(float)[rows],
        auroc=metrics["auroc"].to_numpy(float)[rows],
        from_one=np.abs(positions.index.get_level_values("beta").to_numpy(float) - 1),
        replicates=replicates,
    )
    sets = np.arange(rows.shape[1])
    chosen, lowest = evidence.choose(sets), evidence.lowest(sets)
    held_out = evidence.each_held_out(evidence.choose, sets) if len(sets) > 1 else rows[chosen]
    unproven = evidence.fpr[lowest].mean() < evidence.fpr[chosen].mean()
    return Choice(rows[chosen], held_out, rows[lowest] if unproven else None)


@dataclass(frozen=True)
class _Evidence:
    """Arrays of shape (candidates, sets), and how far each candidate's beta lies from 1."""

    rows: Array
    fpr: Array
    auroc: Array
    from_one: Array
    replicates: Replicates

    def lowest(self, sets: Array) -> int:
        return int(self._ranking(sets)[0])

    def default(self, sets: Array) -> int:
        ranking = self._ranking(sets)
        return int(ranking[np.argmax(self.from_one[ranking] == 0)])  # the lowest of all, if none is at 1

    def choose(self, sets: Array) -> int:
        lowest, default = self.lowest(sets), self.default(sets)
        if lowest == default:
            return default
        gain = self._gain(self.rows[default, sets], self.rows[lowest, sets])
        if len(sets) == 1:  # nothing can be held out, so it must win in every replicate
            return lowest if gain.min() > 0 else default
        fair_gain = self._gain(self.each_held_out(self.default, sets), self.each_held_out(self.lowest, sets))
        return lowest if min(np.quantile(gain, 0.025), np.quantile(fair_gain, 0.025)) > 0 else default

    def each_held_out(self, rule: Callable[[Array], int], sets: Array) -> Array:
        """For each set, its row of the candidate that `rule` picks from the other sets."""
        return np.array([self.rows[rule(sets[sets != left_out]), left_out] for left_out in sets])

    def _ranking(self, sets: Array) -> Array:
        """The candidates by mean FPR. Ties go to the higher AUROC, and then to the beta nearest 1."""
        fpr, auroc = self.fpr[:, sets].mean(1).round(12), self.auroc[:, sets].mean(1).round(12)
        return np.lexsort([self.from_one, -auroc, fpr])

    def _gain(self, baseline: Array, other: Array) -> Array:
        """The replicates of the mean fall in FPR from the rows `baseline` to the rows `other`."""
        falls = [
            self.replicates(old) - self.replicates(new) for old, new in zip(baseline, other, strict=True)
        ]
        return np.asarray(np.mean(falls, axis=0))
