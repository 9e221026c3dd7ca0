"""Logistic regression on frozen embeddings."""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from farfield._utils.arrays import Array, as_rows
from farfield.errors import InputError
from farfield.geometry.moments import class_codes

_STRENGTHS = np.logspace(-3, 2, 6)
_FOLDS = 5


def linear_probe(X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """A weight (K, d) and a bias (K,) for the sorted labels, with C chosen by the log loss over five
    folds."""
    rows = as_rows(X)
    classes, codes = class_codes(y, len(rows))
    if len(classes) < 2:
        raise InputError("A linear probe needs at least two classes.")
    mean = rows.mean(0, dtype=np.float64)
    scale = (
        float(np.sqrt(rows.var(0, dtype=np.float64).mean())) or 1.0
    )  # one scale, so C means the same anywhere
    standard = (rows - mean) / scale
    foldable = np.bincount(codes)[codes] >= _FOLDS
    probe = LogisticRegression(max_iter=300)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the weakest penalties need not converge to lose
        if len(np.unique(codes[foldable])) >= 2:
            folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
            search = GridSearchCV(probe, {"C": _STRENGTHS}, scoring="neg_log_loss", cv=folds, refit=False)
            probe.set_params(**search.fit(standard[foldable], codes[foldable]).best_params_)
        probe.fit(standard, codes)
    weight, bias = probe.coef_ / scale, probe.intercept_
    if len(classes) == 2:
        weight, bias = np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2
    return weight, bias - weight @ mean
