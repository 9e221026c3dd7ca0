"""Choosing a detector and setting its threshold without using any sample for both."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield.detectors.recommendation import comparable, recommend
from farfield.evaluation.bootstrap import BOOTSTRAPPED, Resampled, replicate_metrics
from farfield.evaluation.ood import ood_metrics


class Candidate(NamedTuple):
    model: str
    detector: str
    beta: float | None


def halves(count: int) -> tuple[Array, Array]:
    """Seeded row numbers of val: those to choose on, and those to calibrate on."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[: count // 2]), np.sort(order[count // 2 :])


def choose(
    candidates: Sequence[Candidate],
    scores: Callable[[Candidate], tuple[Array, Mapping[str, Array]]],
    metric: str,
) -> Candidate:
    """The candidate to recommend. `scores` gives the ID scores to choose on, and each OOD set's."""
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

    return candidates[int(metrics["number"].iloc[recommend(metrics, metric, replicates).rows[0]])]
