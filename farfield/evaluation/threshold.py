"""A threshold with a finite-sample guarantee."""

import functools
import math
from collections.abc import Iterable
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
        minimum = 1 / (1 - accept) - 1 if confidence is None else math.log(1 - confidence) / math.log(accept)
        self.needed = math.ceil(minimum - 1e-9)

    @property
    def shortfall(self) -> str:
        """Say how many samples are needed and how many there are."""
        condition = "" if self._confidence is None else f" with {self._confidence * 100:g}% confidence"
        return (
            f"Accepting {self._accept * 100:g}% of ID{condition} needs at least {self.needed:,} calibration "
            f"samples, and there are {self._count:,}."
        )

    def __str__(self) -> str:
        return f"{self.shortfall} Add {self.needed - self._count:,} more, or ask for less."


@dataclass(frozen=True)
class Threshold:
    """The conformal threshold that accepts a given fraction of new ID samples. Make one with `calibrate`.

    Parameters
    ----------
    scores
        The scores (N,), in ascending order, of ID samples that had no part in fitting or choosing the
        detector.
    accept
        The fraction of ID samples to accept.
    confidence
        The fraction of calibration sets for which that must hold. With None, it holds on average.
    ceiling
        The threshold is at most this. `after_choice` sets it.

    Examples
    --------
    >>> Threshold.calibrate(np.arange(1, 100), accept=0.95).value
    5.0
    >>> Threshold.calibrate(np.arange(1, 100), accept=0.95, confidence=0.95).value
    2.0
    """

    scores: Array
    accept: float
    confidence: float | None = None
    ceiling: float = math.inf

    @classmethod
    def calibrate(
        cls, id_scores: ArrayLike, accept: float = 0.95, confidence: float | None = None
    ) -> "Threshold":
        """Set a threshold from ID scores (N,) in any order. Raise `TooFewSamplesError` if N is too small."""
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

    def after_choice(self, candidates: Iterable[Array]) -> "Threshold":
        """Lower the threshold so that it keeps its promise even if these same samples chose the detector.

        `candidates` yields the scores (N,) of every detector that could have been chosen, in one order of the
        samples. The promise is made to hold for whichever was luckiest. If even the lowest score is too high
        for that, `accept` is lowered to what it does keep.
        """
        count, generator = len(self.scores), np.random.default_rng(0)
        # The Bayesian bootstrap: the ID share below rank k is the weight of the k lowest samples, which is
        # Beta(k, N + 1 - k). Detectors that rank the same samples low are lucky together.
        weights = generator.standard_exponential((count + 1, max(200, min(4000, 10**7 // count))), np.float32)
        weights /= weights.sum(axis=0, dtype=np.float64)
        worst = np.zeros((self.rank, weights.shape[1]))
        for scores in candidates:
            order = np.argsort(scores) if len(scores) == count else generator.permutation(count)
            np.maximum(worst, weights[order[: self.rank]].cumsum(axis=0), out=worst)
        flagged = worst.mean(1) if self.confidence is None else np.quantile(worst, self.confidence, axis=1)
        rank = max(1, int(np.count_nonzero(flagged <= 1 - self.accept)))
        accept = self.accept if flagged[0] <= 1 - self.accept else math.floor(1000 * (1 - flagged[0])) / 1000
        return Threshold(self.scores, accept, self.confidence, float(self.scores[rank - 1]))

    @functools.cached_property
    def rank(self) -> int:
        """Compute the threshold's rank among the scores, counted from 1 at the lowest."""
        count = len(self.scores)
        highest = count - int(np.count_nonzero(self.scores > self.ceiling))
        if self.confidence is None:
            return min(math.floor((count + 1) * (1 - self.accept) + 1e-9), highest)
        # Rank k flags too much just when fewer than k scores fell below the true quantile.
        risks = bdtr(np.arange(count), count, 1 - self.accept)
        return min(int(np.count_nonzero(risks <= (1 - self.confidence) * (1 + 1e-9))), highest)

    @property
    def value(self) -> float:
        """Return the threshold. Scores below it are out of distribution."""
        return float(self.scores[self.rank - 1])

    @property
    def interval(self) -> tuple[float, float]:
        """Compute a 95% interval for the fraction of ID samples that this particular threshold accepts."""
        low, high = betaincinv(len(self.scores) + 1 - self.rank, self.rank, [0.025, 0.975])
        return float(low), float(high)

    def p_values(self, scores: Array) -> Array:
        """Compute, for each of `scores` (M,), the probability that an ID sample scores as low or lower.

        A NaN counts as the lowest score of all.
        """
        as_low = np.where(np.isnan(scores), 0, np.searchsorted(self.scores, scores, "right"))
        return np.asarray((1 + as_low) / (len(self.scores) + 1))
