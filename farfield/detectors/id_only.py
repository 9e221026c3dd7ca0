"""Choosing beta from in-distribution scores alone."""

from collections.abc import Sequence

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import VARIANTS


def tail_spread(scores: Array) -> Array:
    """How far the 95th percentile of the distance lies beyond its median, in units of a median distance.

    `scores` is (3, ..., N), in the order of `VARIANTS`. `rmd` has no scale of its own, and takes that
    of `md`.
    """
    median, tail = np.quantile(-scores, [0.5, 0.95], axis=-1)
    scale = median[[VARIANTS.index("mmd" if name == "mmd" else "md") for name in VARIANTS]]
    spread: Array = (tail - median) / np.maximum(scale, 1e-300)
    return spread


def id_only_beta(scores: Array, betas: Sequence[float]) -> dict[str, float]:
    """Each variant's beta, from the scores (3, betas, N) of held-out ID rows.

    The threshold sits at the 95th percentile of ID distances, so the beta with the shortest tail draws it
    nearest to the bulk. The choice never goes below 1: OOD images tend to have shorter embeddings than ID
    ones, which a larger beta exploits and ID data cannot reveal.
    """
    best = np.asarray(betas)[tail_spread(np.asarray(scores)).argmin(1)]
    return {name: max(1.0, float(beta)) for name, beta in zip(VARIANTS, best, strict=True)}
