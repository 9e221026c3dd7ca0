"""Choosing a detector and setting its threshold without using any sample for both."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield.detectors.recommendation import comparable, lowest_mean_fpr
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
    """The candidate of lowest mean FPR. `scores` gives the ID scores to choose on, and those of each
    OOD set."""
    rows = []
    for number, candidate in enumerate(candidates):
        id_scores, ood_scores = scores(candidate)
        own = {**candidate._asdict(), "number": number}
        rows += [
            {**own, "dataset": name, **ood_metrics(id_scores, values)} for name, values in ood_scores.items()
        ]
    best = lowest_mean_fpr(comparable(pd.DataFrame(rows).astype({"beta": float})), metric)
    return candidates[int(best["number"].iloc[0])]
