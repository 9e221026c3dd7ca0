"""Choosing one backbone, detector and beta.

The best of many betas looks better than it is, by chance. So a beta other than 1 is chosen only if it is
significantly better.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield.evaluation.ood import BOOTSTRAPPED, Resampled, ood_metrics, replicate_metrics

CANDIDATE = ["model", "detector", "beta"]
_CLEAR_MARGIN = 0.02  # of FPR. `few_shot` may cost this much on outliers unlike its examples

Replicates = Callable[[int], Array]
"""Gives the bootstrap replicates of the FPR in a row of the metrics, by that row's position."""


def shared_sets(metrics: pd.DataFrame) -> set[str]:
    """Return the names of the OOD sets that all models were measured on."""
    by_model = [set(rows["dataset"]) for _, rows in metrics.groupby("model")]
    return set.intersection(*by_model) if by_model else set()


def comparable(metrics: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of `metrics` on which the models can be compared: those of the OOD sets that all have.

    If there is no such set, keep the models that have the most sets.
    """
    if not len(metrics):
        return metrics
    by_model = {model: set(rows["dataset"]) for model, rows in metrics.groupby("model")}
    shared = shared_sets(metrics) or max(by_model.values(), key=len)
    models = [model for model, sets in by_model.items() if shared <= sets]
    return metrics[metrics["dataset"].isin(shared) & metrics["model"].isin(models)]


@dataclass(frozen=True)
class Choice:
    """The chosen candidate. `rows` holds the positions of its rows in the metrics, one for each OOD set."""

    rows: Array
    held_out: Array
    """For each set, its row of the candidate that the other sets choose. With one set, these are `rows`."""
    unproven: Array | None
    """The rows of a beta that has a lower mean FPR, but was passed over for lack of evidence."""


def recommend(
    metrics: pd.DataFrame, metric: str, replicates: Replicates, preferred: str | None = None
) -> Choice:
    """Choose among the candidates that were measured on every OOD set of `metrics`.

    The default is the best of those at beta = 1 or without a beta. Another beta replaces it only if it wins
    beyond sampling noise on sets that had no part in choosing it. The detector `preferred` has learnt of
    outliers that these sets do not measure, so it gives way only to one that is clearly better.
    """
    numbered = metrics.assign(position=np.arange(len(metrics)), beta=metrics["beta"].fillna(1))
    positions = numbered.pivot_table("position", CANDIDATE, "dataset", sort=False).dropna()
    rows = positions.to_numpy(int)
    evidence = _Evidence(
        rows=rows,
        fpr=metrics[metric].to_numpy(float)[rows],
        auroc=metrics["auroc"].to_numpy(float)[rows],
        from_one=np.abs(positions.index.get_level_values("beta").to_numpy(float) - 1),
        is_preferred=np.asarray(positions.index.get_level_values("detector") == preferred),
        replicates=replicates,
    )
    sets = np.arange(rows.shape[1])
    chosen, lowest = evidence.choose(sets), evidence.lowest(sets)
    held_out = evidence.each_held_out(evidence.choose, sets) if len(sets) > 1 else rows[chosen]
    unproven = evidence.fpr[lowest].mean() < evidence.fpr[chosen].mean()
    return Choice(rows[chosen], held_out, rows[lowest] if unproven else None)


@dataclass(frozen=True)
class _Evidence:
    """The candidates' results. Methods take `sets`, the columns to judge by, and return a candidate's index.

    `rows`, `fpr` and `auroc` have the shape (candidates, sets). `from_one` holds each candidate's |beta - 1|.
    """

    rows: Array
    fpr: Array
    auroc: Array
    from_one: Array
    is_preferred: Array
    replicates: Replicates

    def lowest(self, sets: Array) -> int:
        """Pick the candidate of lowest mean FPR."""
        return int(self._ranking(sets)[0])

    def default(self, sets: Array) -> int:
        """Pick the best candidate at beta = 1 or without a beta."""
        ranking = self._ranking(sets)
        return int(ranking[np.argmax(self.from_one[ranking] == 0)])  # the lowest of all, if none is at 1

    def choose(self, sets: Array) -> int:
        """Pick the best preferred candidate, unless there is none or `best` beats it by a clear margin."""
        best, ranking = self.best(sets), self._ranking(sets)
        if not self.is_preferred.any():
            return best
        preferred = int(ranking[np.argmax(self.is_preferred[ranking])])
        gain = self._gain(self.rows[preferred, sets], self.rows[best, sets])
        return best if np.quantile(gain, 0.025) > _CLEAR_MARGIN else preferred

    def best(self, sets: Array) -> int:
        """Pick the candidate of lowest FPR if it beats the default significantly, or else the default."""
        lowest, default = self.lowest(sets), self.default(sets)
        if lowest == default:
            return default
        gain = self._gain(self.rows[default, sets], self.rows[lowest, sets])
        if len(sets) == 1:  # nothing can be held out, so it must win in every replicate
            return lowest if gain.min() > 0 else default
        fair_gain = self._gain(self.each_held_out(self.default, sets), self.each_held_out(self.lowest, sets))
        return lowest if min(np.quantile(gain, 0.025), np.quantile(fair_gain, 0.025)) > 0 else default

    def each_held_out(self, rule: Callable[[Array], int], sets: Array) -> Array:
        """Leave out each set in turn, and return its row of the candidate that `rule` then picks."""
        return np.array([self.rows[rule(sets[sets != left_out]), left_out] for left_out in sets])

    def _ranking(self, sets: Array) -> Array:
        """Sort the candidates by mean FPR. Ties go to the higher AUROC, and then to the beta nearest 1."""
        fpr, auroc = self.fpr[:, sets].mean(1).round(12), self.auroc[:, sets].mean(1).round(12)
        return np.lexsort([self.from_one, -auroc, fpr])

    def _gain(self, baseline: Array, other: Array) -> Array:
        """Bootstrap the mean fall in FPR from the rows `baseline` to the rows `other`."""
        falls = [
            self.replicates(old) - self.replicates(new) for old, new in zip(baseline, other, strict=True)
        ]
        return np.asarray(np.mean(falls, axis=0))


class Candidate(NamedTuple):
    model: str
    detector: str
    beta: float | None


def halves(count: int) -> tuple[Array, Array]:
    """Split val's `count` rows in a seeded way, into the indices to choose on and those to calibrate on.

    A threshold keeps its guarantee only on samples that had no part in choosing the detector.
    """
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[: count // 2]), np.sort(order[count // 2 :])


def choose(
    candidates: Sequence[Candidate],
    scores: Callable[[Candidate], tuple[Array, Mapping[str, Array]]],
    metric: str,
    preferred: str | None = None,
) -> Candidate:
    """Apply `recommend` to raw scores, and return the chosen candidate.

    `scores(candidate)` gives the ID scores to choose on, and the scores of each OOD set by its name.
    """
    rows = []
    for number, candidate in enumerate(candidates):
        id_scores, ood_scores = scores(candidate)
        names = {**candidate._asdict(), "number": number}
        rows += [
            {**names, "dataset": name, **ood_metrics(id_scores, values)}
            for name, values in ood_scores.items()
        ]
    metrics = comparable(pd.DataFrame(rows).astype({"beta": float}))

    @functools.cache
    def replicates(position: int) -> Array:
        number, dataset = metrics[["number", "dataset"]].iloc[position]
        id_scores, ood_scores = scores(candidates[number])
        sides = Resampled.of(id_scores, is_id=True), Resampled.of(ood_scores[dataset], is_id=False)
        return np.asarray(replicate_metrics(*sides)[BOOTSTRAPPED.index(metric)])

    return candidates[int(metrics["number"].iloc[recommend(metrics, metric, replicates, preferred).rows[0]])]
