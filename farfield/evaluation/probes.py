"""Logistic regression on frozen embeddings."""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score

from farfield._utils.arrays import Array, as_rows
from farfield.errors import InputError
from farfield.geometry.moments import class_codes

_STRENGTHS = np.logspace(-3, 2, 6)
_FOLDS = 5


def linear_probe(X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Fit a logistic regression to embeddings, with the C of lowest log loss over five folds.

    Parameters
    ----------
    X, y
        Embeddings (N, d), and their labels (N,), of at least two classes.

    Returns
    -------
    weight, bias
        Shapes (K, d) and (K,), for the labels in sorted order. Detectors take the pair as their `head`.

    Examples
    --------
    >>> weight, bias = linear_probe([[0.0], [1.0], [8.0], [9.0]], ["cat", "cat", "dog", "dog"])
    >>> int((weight @ [7.0] + bias).argmax())
    1
    """
    rows = as_rows(X)
    classes, codes = class_codes(y, len(rows))
    if len(classes) < 2:
        raise InputError("A linear probe needs at least two classes.")
    mean = rows.mean(0, dtype=np.float64)
    # One scale for all columns, so that C means the same for any features.
    scale = float(np.sqrt(rows.var(0, dtype=np.float64).mean())) or 1.0
    standard = (rows - mean) / scale
    foldable = np.bincount(codes)[codes] >= _FOLDS
    # A weight of C on every row is the same problem as the argument `C`, which scikit-learn 1.10 deprecates.
    probe = LogisticRegression(max_iter=300)
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", ConvergenceWarning
        )  # only weak penalties, which lose, fail to converge
        strength = _best_strength(probe, standard[foldable], codes[foldable])
        probe.fit(standard, codes, sample_weight=np.full(len(rows), strength))
    weight, bias = probe.coef_ / scale, probe.intercept_
    if len(classes) == 2:
        weight, bias = np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2
    return weight, bias - weight @ mean


def _best_strength(probe: LogisticRegression, rows: Array, codes: Array) -> float:
    """Choose the inverse penalty C by cross-validation."""
    if len(np.unique(codes)) < 2:
        return 1.0
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)

    def fitness(strength: float) -> float:
        weights = {"sample_weight": np.full(len(rows), strength)}
        return float(
            cross_val_score(probe, rows, codes, scoring="neg_log_loss", cv=folds, params=weights).mean()
        )

    return float(max(_STRENGTHS, key=fitness))
