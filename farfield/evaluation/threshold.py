"""A threshold with a finite-sample guarantee."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from farfield._utils.arrays import Array
from farfield.errors import InputError


@dataclass(frozen=True)
class Threshold:
    """The conformal threshold that accepts, on average, at least a share `accept` of new ID samples.

    That holds if `scores`, which ascend, come from ID samples that neither fitting nor choosing has seen.

    >>> Threshold.calibrate(np.arange(1, 100), accept=0.95).value
    5.0
    """

    scores: Array
    accept: float

    @classmethod
    def calibrate(cls, id_scores: ArrayLike, accept: float = 0.95) -> "Threshold":
        if not 0 < accept < 1:
            raise InputError(
                f"The share of ID to accept must lie between 0 and 1, such as 0.95, not {accept}."
            )
        threshold = cls(np.sort(np.asarray(id_scores, float)), accept)
        if threshold.rank < 1:
            raise InputError(
                f"Accepting {accept * 100:g}% of ID needs at least "
                f"{math.ceil(1 / (1 - accept) - 1 - 1e-9):,} calibration samples, and there are "
                f"{len(threshold.scores):,}. Add some, or accept a smaller share."
            )
        return threshold

    @property
    def rank(self) -> int:
        return min(math.floor((len(self.scores) + 1) * (1 - self.accept) + 1e-9), len(self.scores))

    @property
    def value(self) -> float:
        """Scores below this are out of distribution."""
        return float(self.scores[self.rank - 1])

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the share of ID that this very threshold accepts."""
        low, high = betaincinv(len(self.scores) + 1 - self.rank, self.rank, [0.025, 0.975])
        return float(low), float(high)

    def p_values(self, scores: Array) -> Array:
        """The chance that an ID sample scores this low or lower."""
        return (1 + np.searchsorted(self.scores, scores, "right")) / (len(self.scores) + 1)
