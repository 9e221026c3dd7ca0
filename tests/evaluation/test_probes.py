"""The linear probe, against scikit-learn's own search over C."""

import warnings

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from farfield.evaluation import linear_probe


@pytest.mark.parametrize("separation", [0.1, 2])
def test_weighting_the_rows_equals_setting_c_and_does_not_warn(separation):
    labels = np.arange(90) % 3
    rows = np.random.default_rng(0).normal(size=(90, 6)) + separation * np.eye(3, 6)[labels]
    rows = (rows - rows.mean(0)) / np.sqrt(rows.var(0).mean())
    with warnings.catch_warnings(action="error", category=FutureWarning):
        weight, bias = linear_probe(rows, labels)

    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    search = GridSearchCV(
        LogisticRegression(), {"C": np.logspace(-3, 2, 6)}, scoring="neg_log_loss", cv=folds
    )
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        expected = search.fit(rows, labels).best_estimator_
    np.testing.assert_allclose(np.c_[weight, bias], np.c_[expected.coef_, expected.intercept_], atol=1e-8)
