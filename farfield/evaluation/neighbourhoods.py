"""Neighbourhoods of images in which newcomers would gather."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from farfield._utils.arrays import Array

_SIZES = (8, 16, 32, 64)
_SHRINKAGE = 2.0  # times the mean variance
_SMOOTHING_ROWS, _SMOOTHING_STEPS = 12, 2


class Neighbourhoods:
    """Finds neighbourhoods among the `candidates` (U,) of a pool's `rows` (N, d) with their `classes` (N,).

    Rows are compared by cosine, after their class's mean is removed and the rest is whitened. That mutes the
    ways in which the known classes vary, and leaves what newcomers share. No row's batch has any part in it.
    """

    def __init__(self, rows: Array, classes: Array, candidates: Array) -> None:
        self._means = {name: rows[classes == name].mean(0) for name in np.unique(classes).tolist()}
        self._mean = rows.mean(0)
        residuals = self._residuals(rows, classes)
        scatter = residuals.T @ residuals
        scatter[np.diag_indices_from(scatter)] += _SHRINKAGE * np.trace(scatter) / len(scatter) + 1e-12
        self._factor = cholesky(scatter, lower=True, check_finite=False)
        self._centre = residuals[candidates].mean(0)
        self._directions = self._whiten(residuals[candidates])

    def around_first(self, count: int) -> Array:
        """Mask the neighbourhoods (S, U) of the first candidates, each moved to the mean of its nearest."""
        directions = self._directions
        similarities = directions[:count] @ directions.T
        nearest = min(_SMOOTHING_ROWS, len(directions))
        for _ in range(_SMOOTHING_STEPS):
            inside = similarities >= np.partition(similarities, -nearest, axis=1)[:, [-nearest]]
            similarities = (_distinct(inside).astype(np.float32) @ directions) @ directions.T
        return _nearest(similarities)

    def around(self, rows: Array, classes: Array) -> Array:
        """Mask the neighbourhoods (S, U) of the mean of other `rows` (M, d) with their `classes` (M,)."""
        return _nearest((self._directions @ self._whiten(self._residuals(rows, classes)).mean(0))[None])

    def _residuals(self, rows: Array, classes: Array) -> Array:
        return np.asarray(rows - np.array([self._means.get(name, self._mean) for name in classes.tolist()]))

    def _whiten(self, residuals: Array) -> Array:
        white = solve_triangular(self._factor, (residuals - self._centre).T, lower=True, check_finite=False).T
        return np.asarray(white / np.maximum(np.linalg.norm(white, axis=1, keepdims=True), 1e-12))


def _nearest(similarities: Array) -> Array:
    """Mask the nearest images (S, U) to each of C centres, for each size, from their cosines (C, U)."""
    ordered = np.sort(similarities, axis=1)
    sizes = [min(size, similarities.shape[1]) for size in _SIZES]
    return _distinct(np.concatenate([similarities >= ordered[:, [-size]] for size in sizes]))


def _distinct(masks: Array) -> Array:
    first = {packed.tobytes(): row for row, packed in enumerate(np.packbits(masks, axis=1))}
    return masks[list(first.values())]
