"""`md`, `rmd` and `mmd` together: two triangular products and one with the class centres."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans, squared_norms
from farfield._utils.names import VARIANTS
from farfield.detectors.gaussians import Gaussians
from farfield.geometry.arithmetic import NUMPY, Arithmetic
from farfield.geometry.radial import radial_scales, row_norms

_TILE = 1 << 20  # entries in the widest temporary, so that it stays in cache
_ALLOWED_ERROR = 5e-5  # half of what is promised, since `rmd` adds two errors


@dataclass(frozen=True)
class Distances:
    """For each row: min_k MD_k, MD_0, and the k that attains the minimum."""

    to_class: Array
    to_mean: Array
    nearest: Array

    def scores(self) -> Array:
        """Shape (3, N), in the order of `VARIANTS`. Higher means more in-distribution."""
        by_name = {"md": -self.to_class, "rmd": self.to_mean - self.to_class, "mmd": -self.to_mean}
        return np.stack([by_name[name] for name in VARIANTS])


class Scorer:
    """Scores rows against fitted Gaussians.

    With `float32`, rows are mapped and centred in float64 and multiplied in float32, at twice the speed.
    Each row's rounding error is estimated from above, and rows that might be off are done again in float64.
    """

    def __init__(
        self, gaussians: Gaussians, arithmetic: Arithmetic = NUMPY, *, float32: bool = False
    ) -> None:
        self._fit, self._arithmetic = gaussians, arithmetic
        halves = squared_norms(gaussians.centres) / 2
        exact = (gaussians.within_factor, gaussians.total_factor, gaussians.centres, halves)
        self._exact = tuple(map(arithmetic.put, exact))
        self._float32 = float32 and arithmetic.allows_float32 and gaussians.within_rank > 0
        if self._float32:
            # In units of the within-class spread, so that float32 neither overflows nor underflows.
            self._unit = 1 / np.abs(gaussians.within_factor).max()
            rounded = (exact[0] * self._unit, exact[1] * self._unit, *exact[2:])
            self._rounded = tuple(matrix.astype(np.float32) for matrix in rounded)
            self._gains = np.stack([squared_norms(factor) for factor in rounded[:2]], 1).astype(np.float32)

    def __call__(self, rows: Array, norms: Array | None = None) -> Distances:
        scales = radial_scales(row_norms(rows) if norms is None else norms, self._fit.beta)
        found = Distances(np.empty(len(rows)), np.empty(len(rows)), np.empty(len(rows), np.int32))
        for span in spans(len(rows), max(256, _TILE // max(self._fit.centres.shape))):
            centred = rows[span] * scales[span, None]
            centred -= self._fit.mean
            tile = self._in_float32(centred) if self._float32 else self._in_float64(centred)
            found.to_class[span], found.to_mean[span], found.nearest[span] = tile
        if len(self._fit.centres) == 1:
            found.to_mean[:] = found.to_class  # Sw is C, so `rmd` is zero and not rounding noise
        return found

    def _products(self, centred: Any, matrices: tuple[Any, ...]) -> tuple[Any, Any, Array]:
        """The whitened rows, their nearest classes, and MD_0."""
        within_factor, total_factor, centres, halves = matrices
        whitened = self._arithmetic.times_lower(centred, within_factor)
        closeness = whitened @ centres.T
        closeness -= halves  # (|y|^2 - |y - m_k|^2) / 2
        to_mean = self._arithmetic.row_squares(self._arithmetic.times_lower(centred, total_factor))
        return whitened, closeness.argmax(1), to_mean

    def _in_float64(self, centred: Array) -> tuple[Array, Array, Array]:
        whitened, nearest, to_mean = self._products(self._arithmetic.put(centred), self._exact)
        whitened -= self._exact[2][nearest]
        return self._arithmetic.row_squares(whitened), to_mean, self._arithmetic.get(nearest)

    def _in_float32(self, centred: Array) -> tuple[Array, Array, Array]:
        with np.errstate(over="ignore", invalid="ignore"):  # such rows fail the check below
            rounded = np.multiply(centred, 1 / self._unit, out=np.empty(centred.shape, np.float32))
            whitened, nearest, to_mean = self._products(rounded, self._rounded)
            length = np.sqrt(self._arithmetic.row_squares(whitened))
            whitened -= self._rounded[2][nearest]
            to_class = self._arithmetic.row_squares(whitened)

            # A sum of d terms drifts by about sqrt(d) roundings of its terms' size. Here every coordinate
            # is taken to drift in the worst direction at once.
            drift = np.finfo(np.float32).eps / 4 * np.sqrt(max(centred.shape[1], 64))
            moved = drift * np.sqrt(np.square(rounded, out=rounded) @ self._gains)
            wrong_class = drift * (2 * length + np.sqrt(to_class)) ** 2 / 2
            class_error = 2 * np.sqrt(to_class) * moved[:, 0] + wrong_class
            mean_error = 2 * np.sqrt(to_mean) * moved[:, 1] + drift * to_mean
            allowed = _ALLOWED_ERROR * np.maximum(to_class, 1)
            sure = (class_error <= allowed) & (
                mean_error <= np.minimum(allowed, _ALLOWED_ERROR * np.maximum(to_mean, 1))
            )
            doubtful = np.flatnonzero(~(sure & np.isfinite(allowed)))
        if len(doubtful):
            to_class[doubtful], to_mean[doubtful], nearest[doubtful] = self._in_float64(centred[doubtful])
            self._float32 = len(doubtful) <= max(len(centred) // 2, 16)  # else float32 only adds work
        return to_class, to_mean, nearest
