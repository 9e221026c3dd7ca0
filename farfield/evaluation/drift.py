"""Whether a batch has more flagged images than in-distribution images would give."""

import bisect
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv
from scipy.stats import betabinom

from farfield.errors import InputError


@dataclass(frozen=True)
class DriftTest:
    """Tests whether a batch has more flagged images than in-distribution images would give.

    The threshold's true flag rate is U ~ Beta(rank, calibration + 1 - rank), so the number of flagged images
    in an ID batch is beta-binomial. The methods take `flagged`, that number, and `images`, the batch's size.

    Parameters
    ----------
    calibration, rank
        The threshold is the `rank`-th lowest of `calibration` ID scores.
    level
        An alarm needs a p-value under this.
    min_share
        An alarm also needs a lower bound on the batch's share of OOD images that exceeds this.

    Examples
    --------
    >>> test = DriftTest(calibration=400, rank=20)
    >>> test.alarm(flagged=8, images=100), test.alarm(flagged=24, images=100)
    (False, True)
    """

    calibration: int
    rank: int
    level: float = 0.01
    min_share: float = 0.0

    def __post_init__(self) -> None:
        if not 1 <= self.rank <= self.calibration:
            raise InputError(f"The rank must be from 1 to {self.calibration:,}, not {self.rank}.")
        if not 0 < self.level < 1:
            raise InputError(f"The level must lie between 0 and 1, such as 0.01, not {self.level}.")
        if not 0 <= self.min_share < 1:
            raise InputError(
                f"The least OOD share must be at least 0 and under 1, such as 0.1, not {self.min_share}."
            )

    @property
    def expected_rate(self) -> float:
        """Return the fraction of ID images that is flagged, on average over calibration sets."""
        return self.rank / (self.calibration + 1)

    def p_value(self, flagged: int, images: int) -> float:
        """Compute the probability that an ID batch of this size has at least this many flagged images."""
        if flagged == 0:
            return 1.0
        # The upper tail is summed, since SciPy's `sf` is 1 - cdf, which is noise below about 1e-12.
        tail = betabinom.pmf(np.arange(flagged, images + 1), images, *self._beta_parameters)
        return min(1.0, float(tail.sum()))

    def share_at_least(self, flagged: int, images: int) -> float:
        """Compute a lower bound on the batch's share of OOD images, with the confidence 1 - `level`.

        With an OOD share s the flag rate q is at most s + (1 - s) U, so s >= (q - U) / (1 - U).
        """
        if flagged == 0:
            return 0.0
        lowest_q = betaincinv(flagged, images - flagged + 1, self.level / 2)  # Clopper and Pearson's limit
        highest_u = betaincinv(*self._beta_parameters, 1 - self.level / 2)
        return float((lowest_q - highest_u) / (1 - highest_u)) if lowest_q > highest_u else 0.0

    def alarm(self, flagged: int, images: int) -> bool:
        """Decide whether this many flagged images raise an alarm."""
        return (
            self.share_at_least(flagged, images) > self.min_share
            and self.p_value(flagged, images) < self.level
        )

    def alarm_from(self, images: int) -> int | None:
        """Find the fewest flagged images that raise an alarm, or None if the batch is too small for one."""
        fewest = bisect.bisect_left(range(images + 1), True, key=lambda flagged: self.alarm(flagged, images))
        return fewest if fewest <= images else None

    def usual_range(self, images: int) -> tuple[int, int]:
        """Return the range of flagged counts that holds at least 95% of ID batches of this size."""
        cumulative = betabinom.pmf(np.arange(images + 1), images, *self._beta_parameters).cumsum()
        low, high = np.searchsorted(cumulative, [0.025, 0.975])
        return int(low), int(high)

    @property
    def _beta_parameters(self) -> tuple[int, int]:
        """Return the two parameters of U's beta distribution."""
        return self.rank, self.calibration + 1 - self.rank
