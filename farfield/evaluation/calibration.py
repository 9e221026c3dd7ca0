"""Smoothed expected calibration error, from "Smooth ECE: Principled Reliability Diagrams via Kernel
Smoothing"."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import fft, optimize

from farfield._utils.arrays import Array
from farfield.errors import InputError

_NODES = 4097
_GRID = np.linspace(0, 1, _NODES)
_MIN_BANDWIDTH = 1e-3  # four grid steps; a narrower kernel would not be resolved


def smooth_ece(confidence: ArrayLike, correct: ArrayLike) -> float:
    """Compute the smoothed expected calibration error.

    It is the integral of |confidence - correct| after smoothing by a Gaussian kernel reflected at 0 and 1, at
    the bandwidth that equals the result.

    Parameters
    ----------
    confidence
        The probability (N,) that the classifier gave to each of its predictions.
    correct
        Whether each prediction was right, of shape (N,).

    Examples
    --------
    >>> round(smooth_ece([1.0] * 500 + [0.5] * 500, [0] * 500 + [0, 1] * 250), 3)
    0.5
    """
    confidence, correct = _checked(confidence, correct)
    residuals = _cosine_series(confidence, confidence - correct)

    def error(bandwidth: float) -> float:
        return float(np.trapezoid(np.abs(_smoothed(residuals, bandwidth)), _GRID))

    if error(_MIN_BANDWIDTH) <= _MIN_BANDWIDTH:
        return error(_MIN_BANDWIDTH)
    return float(
        optimize.brentq(lambda bandwidth: error(bandwidth) - bandwidth, _MIN_BANDWIDTH, 1.001, xtol=1e-7)
    )


def reliability_curve(confidence: ArrayLike, correct: ArrayLike) -> pd.DataFrame:
    """Compute a smoothed reliability diagram.

    Parameters
    ----------
    confidence, correct
        Both of shape (N,), as for `smooth_ece`.

    Returns
    -------
    DataFrame
        `accuracy` and `density` at 65 values of `confidence`. Accuracy is NaN where there are no data.

    Examples
    --------
    >>> curve = reliability_curve([0.75] * 100, [0, 1] * 50)
    >>> round(curve.query("confidence == 0.75")["accuracy"].item(), 3)
    0.5
    """
    confidence, correct = _checked(confidence, correct)
    bandwidth = max(smooth_ece(confidence, correct), 0.05)  # any narrower, and the curve is mostly noise
    density, right = (
        _smoothed(_cosine_series(confidence, weights), bandwidth)[::64]
        for weights in (np.ones_like(correct), correct)
    )
    accuracy = np.where(density > 1e-3, right / np.maximum(density, 1e-3), np.nan).clip(0, 1)
    return pd.DataFrame({"confidence": _GRID[::64], "accuracy": accuracy, "density": density.clip(0)})


def _checked(confidence: ArrayLike, correct: ArrayLike) -> tuple[Array, Array]:
    confidences, right = np.asarray(confidence, float), np.asarray(correct, float)
    if confidences.ndim != 1 or confidences.shape != right.shape or not len(confidences):
        raise InputError(
            f"confidence and correct need one equal length, not {confidences.shape} and {right.shape}."
        )
    for name, values in (("confidence", confidences), ("correct", right)):
        if (outside := ~((values >= 0) & (values <= 1))).any():
            raise InputError(
                f"{name} must lie in [0, 1], but is {values[outside][0]} in row {outside.argmax()}."
            )
    return confidences, right


def _cosine_series(confidence: Array, weights: Array) -> Array:
    """Bin the weights by confidence, and take the cosine transform, which builds in the reflection."""
    position = confidence * (_NODES - 1)
    left = np.minimum(position.astype(int), _NODES - 2)
    mass = np.bincount(left, weights * (left + 1 - position), _NODES)
    mass += np.bincount(left + 1, weights * (position - left), _NODES)
    mass[[0, -1]] *= 2  # the end nodes stand for half a step each
    series: Array = fft.dct(mass * (_NODES - 1) / len(weights), type=1)
    return series


def _smoothed(series: Array, bandwidth: float) -> Array:
    """Smooth a cosine series by a Gaussian kernel, and return its values on the grid."""
    curve: Array = fft.idct(series * np.exp(-((np.pi * bandwidth * np.arange(_NODES)) ** 2) / 2), type=1)
    return curve
