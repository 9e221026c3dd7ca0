"""Predicting the best beta from the geometry of in-distribution embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from farfield._utils.arrays import Array

_PENALTIES = np.logspace(3, -3, 13)  # strongest first, so that a tie goes to the simpler fit
_MAX_CORRELATION = 0.9
_INNER_FOLDS = 5


@dataclass(frozen=True)
class BetaRegressor:
    """Predicts a backbone's best beta from its train geometry, by ridge regression.

    The prediction is intercept + sum of weight * (predictor - mean) / scale, rounded to the nearest of
    `betas`. The fields are plain numbers, so it can be stored as JSON. Make one with `fit`.

    Examples
    --------
    >>> geometry = pd.DataFrame({"Sw.slope": [-0.1, -0.2, -0.3, -0.4]})
    >>> best_betas, models = np.array([0.0, 1, 2, 3]), np.array(["a", "b", "c", "d"])
    >>> regressor = BetaRegressor.fit(geometry, best_betas, models, betas=[0, 1, 2, 3])
    >>> regressor.predict({"Sw.slope": -0.28})
    2
    """

    predictors: Sequence[str]
    means: Sequence[float]
    scales: Sequence[float]
    weights: Sequence[float]
    intercept: float
    penalty: float
    betas: Sequence[float]

    @classmethod
    def fit(
        cls, predictors: pd.DataFrame, targets: Array, groups: Array, betas: Sequence[float]
    ) -> "BetaRegressor":
        """Fit the regression, with the ridge penalty that cross-validation chooses.

        Parameters
        ----------
        predictors
            N rows, one for each model and OOD set, with a column for each geometry metric.
        targets
            The best beta of each row, of shape (N,).
        groups
            A name for each row, of shape (N,). Rows of one name are always in the same fold.
        betas
            The grid that predictions are rounded to.
        """
        table, folds = predictors.to_numpy(float), pd.factorize(groups, sort=True)[0] % _INNER_FOLDS
        errors = np.zeros(len(_PENALTIES))
        for fold in np.unique(folds) if folds.any() else ():
            out = folds == fold
            kept, means, scales, weights = _ridge_path(table[~out], targets[~out])
            predicted = targets[~out].mean() + _standardised(table[out][:, kept], means, scales) @ weights
            errors += np.square(predicted.clip(min(betas), max(betas)) - targets[out, None]).sum(0)
        best = int(errors.argmin())
        kept, means, scales, weights = _ridge_path(table, targets)
        numbers = means.tolist(), scales.tolist(), weights[:, best].tolist()
        return cls(
            list(predictors.columns[kept]),
            *numbers,
            float(targets.mean()),
            float(_PENALTIES[best]),
            list(betas),
        )

    def predict(self, geometry: pd.DataFrame | Mapping[str, float]) -> float:
        """Predict one backbone's beta, from `farfield.geometry.describe` of its train rows.

        `geometry` may also map each predictor's name to its value.
        """
        values = as_predictors(geometry) if isinstance(geometry, pd.DataFrame) else geometry
        row = np.array([values.get(name, np.nan) for name in self.predictors], float)
        predicted = (
            self.intercept + _standardised(row, np.array(self.means), np.array(self.scales)) @ self.weights
        )
        return min(self.betas, key=lambda beta: (abs(beta - predicted), abs(beta - 1)))


def as_predictors(geometry: pd.DataFrame) -> dict[str, float]:
    """Flatten a geometry table into values with names such as `Sw.slope`. Sample sizes are left out."""
    return {
        metric if matrix == "none" else f"{matrix}.{metric}": value
        for matrix, metric, value in geometry[["matrix", "metric", "value"]].itertuples(index=False)
        if metric not in ("lid_rows", "lid_queries")
    }


def _standardised(values: Array, means: Array, scales: Array) -> Array:
    scores: Array = np.nan_to_num((values - means) / scales)  # an undefined metric counts as average
    return scores


def _ridge_path(table: Array, targets: Array) -> tuple[list[int], Array, Array, Array]:
    """Fit at every penalty.

    Returns the kept columns, their means and scales, and the weights (kept, penalties).
    """
    kept = _uncorrelated(table, targets)
    means, scales = table[:, kept].mean(0), table[:, kept].std(0)
    left, singular, right = np.linalg.svd((table[:, kept] - means) / scales, full_matrices=False)
    gains = singular[:, None] / (singular[:, None] ** 2 + _PENALTIES)
    return kept, means, scales, right.T @ (gains * (left.T @ (targets - targets.mean()))[:, None])


def _uncorrelated(table: Array, targets: Array) -> list[int]:
    """Select columns of which no two have a Spearman correlation above 0.9.

    Of two that do, the one that correlates more with the targets stays.
    """
    finite = np.flatnonzero(np.isfinite(table).all(0))
    usable = finite[table[:, finite].std(0) > 1e-12 * np.abs(table[:, finite]).max(0)]
    ranks = stats.rankdata(np.c_[table[:, usable], targets], axis=0)
    ranks -= ranks.mean(0)
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1e-300)
    strength = np.abs(ranks.T @ ranks)
    kept: list[int] = []
    for column in np.argsort(-strength[-1, :-1].round(12), kind="stable"):
        if not (strength[column, kept] > _MAX_CORRELATION).any():
            kept.append(column)
    return usable[kept].tolist()  # type: ignore[no-any-return]
