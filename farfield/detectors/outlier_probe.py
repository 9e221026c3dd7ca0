"""The few-shot score: a base detector, and a linear probe that tells known outliers from the train rows.

    u(s)     = (s - median) / (95th percentile - median),  both over ID rows that no fit has seen
    few_shot = -( u(-base) + GAIN * softplus(SHARPNESS * (u(probe) - ONSET)) / SHARPNESS )

The probe can only add suspicion, and adds little below `ONSET`, its 95th percentile. So an outlier that is
unlike the examples keeps the base's score, and few ID rows move.
"""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import InputError, pluralise
from farfield.geometry.radial import radial_map

GAIN, ONSET, SHARPNESS = 2.5, 1.0, 4.0
MAX_TRAIN_ROWS = 10_000
"""The probe needs no more train rows than a sample of this size."""
_STRENGTH = 3.0  # the inverse penalty C


def fit_direction(train: Array, outliers: Array) -> Array:
    """Fit a logistic probe to train rows (N, d) and known outliers (M, d), and return its weights (d,).

    Rows are scaled to length 1, and both sides weigh the same. A seeded sample stands in for many rows.
    """
    from sklearn.linear_model import LogisticRegression

    from farfield.geometry.dimension import sample_rows

    sides = [radial_map(rows[sample_rows(len(rows), MAX_TRAIN_ROWS)], 1.0) for rows in (train, outliers)]
    counts = np.array([len(rows) for rows in sides])
    weights = np.repeat(_STRENGTH * counts.sum() / (2 * counts), counts)
    probe = LogisticRegression(max_iter=1000, tol=1e-6)
    probe.fit(np.concatenate(sides), np.repeat([0, 1], counts), sample_weight=weights)
    direction: Array = probe.coef_[0]
    return direction


@dataclass(frozen=True)
class OutlierProbe:
    """The probe's `direction` (d,), and the `medians` (2,) and `weights` (2,) of the base and of the probe.

    A weight is 1 over the spread, so u(s) is (s - median) * weight.
    """

    direction: Array
    medians: Array
    weights: Array

    @classmethod
    def of(cls, direction: Array, rows: Array, base: Array) -> "OutlierProbe":
        """Set the scales from ID rows (N, d) that no fit has seen, and their base scores (N,)."""
        medians, tails = np.quantile(_suspicions(direction, rows, base), [0.5, 0.95], axis=0)
        spreads = tails - medians
        if not spreads[0] > 0:
            raise InputError(
                f"`few_shot` sets its scales on {pluralise(len(rows), 'held-out ID row')}, whose scores do "
                "not vary. It needs more rows, which differ from each other."
            )
        return cls(direction, medians, np.divide(1.0, spreads, out=np.zeros(2), where=spreads > 0))

    def scores(self, rows: Array, base: Array) -> Array:
        """Score rows (N, d), given their base scores (N,). In both, higher means more in-distribution."""
        of_base, of_probe = ((_suspicions(self.direction, rows, base) - self.medians) * self.weights).T
        return np.asarray(-of_base - GAIN * np.logaddexp(0, SHARPNESS * (of_probe - ONSET)) / SHARPNESS)


def _suspicions(direction: Array, rows: Array, base: Array) -> Array:
    """Return the negated base score and the probe's output (N, 2) for each row."""
    return np.stack([-base, radial_map(rows, 1.0) @ direction], 1)
