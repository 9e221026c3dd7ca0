"""Scoring in float32, at twice the speed of float64, with a bound on each row's rounding error.

As in `geometry.shells`, write a row as its direction c + u and its length. Let a be the length of phi(z) in
units of its typical value S. Then

    (phi(z) - mean) / (a S) = u + (1 - 1/a) c + (1/a) (c - mean / S).

So u is computed and rounded once for all betas. A beta adds two columns to it, and two rows to each factor.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.gaussians import Distances, Gaussians, nearest_centres
from farfield.geometry.products import times_lower
from farfield.geometry.radial import row_norms, row_squares
from farfield.geometry.shells import Origin

ALLOWED_ERROR = 5e-5  # half of the promised 1e-4, since `rmd` adds two errors


def rounding_error(width: int) -> float:
    """Estimate the rounding error of a float32 sum of `width` terms, relative to the size of the terms."""
    return float(np.finfo(np.float32).eps / 4 * np.sqrt(max(width, 64)))


class RowTile:
    """A few rows (n, d), prepared once for all betas.

    `columns` (n, d + 2) holds u in float32, then 1 - 1/a and 1/a for the beta that was set last.
    """

    def __init__(self, rows: Array, origin: Origin) -> None:
        norms = row_norms(rows)
        norms[norms == 0] = np.exp(origin.log_norm)  # a zero row stays zero at any length
        self.centred = rows / norms[:, None]
        self.centred -= origin.pivot
        self.columns = np.zeros((len(rows), rows.shape[1] + 2), np.float32)
        self.columns[:, :-2] = self.centred
        self.squares = np.square(self.columns)
        self._log_norms = np.log(norms) - origin.log_norm

    def set_beta(self, beta: float) -> Array:
        """Write this beta's last two columns, and return the lengths a, of shape (n,)."""
        log_lengths = (1 - beta) * self._log_norms
        self.columns[:, -2] = -np.expm1(-log_lengths)
        self.columns[:, -1] = np.exp(-log_lengths)
        self.squares[:, -2:] = np.square(self.columns[:, -2:])
        lengths: Array = np.exp(log_lengths)
        return lengths


@dataclass(frozen=True)
class Whitened:
    """Whitened rows y (n, d), their lengths a (n,), and a bound on the rounding error of each y (n,)."""

    rows: Array
    lengths: Array
    errors: Array


class Float32Fit:
    """One beta's Gaussians, rounded to float32."""

    def __init__(self, fit: Gaussians, origin: Origin) -> None:
        self.beta = fit.beta
        self.unit = float(np.exp((1 - fit.beta) * origin.log_norm))  # S
        self.centres = fit.centres.astype(np.float32, copy=False)
        self.half_squares = (row_squares(fit.centres) / 2).astype(np.float32)
        shifts = np.stack([origin.pivot * self.unit, origin.pivot * self.unit - fit.mean])
        self.within = self._extended(fit.within_factor, shifts)
        self._total = self._extended(fit.total_factor, shifts)
        self._gains = np.stack([np.vecdot(factor, factor) for factor in (self.within, self._total)], 1)

    def _extended(self, factor: Array, shifts: Array) -> Array:
        """Scale a factor (d, d) by S, and append the two rows that match a tile's last two columns."""
        extended = np.empty((len(factor) + 2, len(factor)), np.float32)
        np.multiply(factor, self.unit, out=extended[:-2], casting="same_kind")
        extended[-2:] = shifts @ factor
        return extended

    def score(
        self, tile: RowTile, search: Callable[[Whitened], Array] | None = None
    ) -> tuple[Distances, Array]:
        """Return the tile's distances, and a mask (n,) of the rows whose error bound is within the tolerance.

        `search` finds the nearest classes. Without it, all classes are tried.
        """
        lengths = tile.set_beta(self.beta)
        # A sum of d terms is off by about sqrt(d) roundings of its terms' size. Here every coordinate is
        # taken to be off in the worst direction at once.
        rounding = rounding_error(self.centres.shape[1])
        errors = rounding * lengths[:, None] * np.sqrt(tile.squares @ self._gains)

        whitened = times_lower(tile.columns, self.within)
        whitened *= lengths.astype(np.float32)[:, None]
        if search:
            nearest = search(Whitened(whitened, lengths, errors[:, 0]))
        else:
            nearest = nearest_centres(whitened, self.centres, self.half_squares)
        reach = 2 * np.sqrt(_squares(whitened))
        whitened -= self.centres[nearest]
        to_class = _squares(whitened)
        one_class = len(self.centres) == 1  # then Sw is C, and `rmd` is zero rather than rounding noise
        to_mean = to_class if one_class else _squares(times_lower(tile.columns, self._total)) * lengths**2

        wrong_class = rounding * (reach + np.sqrt(to_class)) ** 2 / 2
        class_error = 2 * np.sqrt(to_class) * errors[:, 0] + wrong_class
        mean_error = 2 * np.sqrt(to_mean) * errors[:, 1] + rounding * to_mean
        accurate = class_error <= ALLOWED_ERROR * np.maximum(to_class, 1)
        accurate &= mean_error <= ALLOWED_ERROR * np.maximum(np.minimum(to_class, to_mean), 1)
        return Distances(to_class, to_mean, nearest), accurate & np.isfinite(to_class + to_mean)


def _squares(rows: Array) -> Array:
    squares: Array = np.vecdot(rows, rows).astype(np.float64)
    return squares
