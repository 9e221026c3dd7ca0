"""A threshold with a finite-sample guarantee."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv

from farfield._utils.arrays import Array
from farfield.errors import InputError


class TooFewSamplesError(InputError):
    """No calibration score is low enough to be the threshold. `needed` says how many samples would do."""

    def __init__(self, accept: float, confidence: float | None, count: int) -> None:
        super().__init__(accept, confidence, count)
        self._accept, self._confidence, self._count = accept, confidence, count
        least = 1 / (1 - accept) - 1 if confidence is None else math.log(1 - confidence) / math.log(accept)
        self.needed = math.ceil(least - 1e-9)

    @property
    def shortfall(self) -> str:
        surely = "" if self._confidence is None else f" with {self._confidence * 100:g}% confidence"
        return (
            f"Accepting {self._accept * 100:g}% of ID{surely} needs at least {self.needed:,} calibration "
            f"samples, and there are {self._count:,}."
        )

    def __str__(self) -> str:
        return f"{self.shortfall} Add {self.needed - self._count:,} more, or ask for less."


@dataclass(frozen=True)
class Threshold:
    """The conformal threshold that accepts, on average, at least a share `accept` of new ID samples.

    That holds if `scores`, which ascend, come from ID samples that neither fitting nor choosing has seen.
    With a `confidence`, it holds for that share of calibration sets, and not merely on average.

    >>> Threshold.calibrate(np.arange(1, 100), accept=0.95).value
    5.0
    >>> Threshold.calibrate(np.arange(1, 100), accept=0.95, confidence=0.95).value
    2.0
    """

    scores: Array
    accept: float
    confidence: float | None = None

    @classmethod
    def calibrate(
        cls, id_scores: ArrayLike, accept: float = 0.95, confidence: float | None = None
    ) -> "Threshold":
        if not 0 < accept < 1:
            raise InputError(
                f"The share of ID to accept must lie between 0 and 1, such as 0.95, not {accept}."
            )
        if confidence is not None and not 0.5 <= confidence < 1:
            raise InputError(
                f"The confidence must be at least 0.5 and below 1, such as 0.95, not {confidence}."
            )
        threshold = cls(np.sort(np.asarray(id_scores, float)), accept, confidence)
        if threshold.rank < 1:
            raise TooFewSamplesError(accept, confidence, len(threshold.scores))
        return threshold

    @functools.cached_property
    def rank(self) -> int:
        """The threshold's place among the scores, counted from 1 at the lowest."""
        count = len(self.scores)
        if self.confidence is None:
            return min(math.floor((count + 1) * (1 - self.accept) + 1e-9), count)
        # Rank k flags too much just when fewer than k scores fell below the true quantile.
        risks = bdtr(np.arange(count), count, 1 - self.accept)
        return int(np.count_nonzero(risks <= (1 - self.confidence) * (1 + 1e-9)))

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
        """The chance that an ID sample scores this low or lower. A NaN counts as the lowest of all."""
        as_low = np.where(np.isnan(scores), 0, np.searchsorted(self.scores, scores, "right"))
        return np.asarray((1 + as_low) / (len(self.scores) + 1))
