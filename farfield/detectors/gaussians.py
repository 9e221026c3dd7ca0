"""Fitting the class-conditional and the marginal Gaussian at one beta, and scoring against them in float64.

Sw, Sb and C = Sw + Sb are the within-class, between-class and total covariances, of N rows of width d in K
classes.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.names import VARIANTS
from farfield.errors import InputError
from farfield.geometry.devices import (
    DeviceArray,
    as_float64,
    fetch,
    namespace,
    send,
    tile_rows,
    triangle_of_qr,
    zeros,
)
from farfield.geometry.moments import Moments
from farfield.geometry.products import inverse_root, times_lower
from farfield.geometry.radial import radial_map, radial_scales, row_norms, row_squares
from farfield.geometry.spectra import CUT, rank_of
from farfield.geometry.sweep import LabelledBlocks, MomentSweep

Shrinkage = str | float | None
"""`"auto"`, `"none"` (or None), or an intensity from 0 to 1."""


@dataclass(frozen=True)
class Gaussians:
    """The fitted Gaussians of one beta, in the form that scoring needs.

    `within_factor` and `total_factor` are lower-triangular (d, d) matrices T with T T' equal to the
    pseudo-inverse of Sw and of C. `centres` (K, d) holds the class means, less `mean`, times `within_factor`.
    """

    beta: float
    mean: DeviceArray
    within_factor: DeviceArray
    total_factor: DeviceArray
    centres: DeviceArray
    within_rank: int
    total_rank: int
    shrinkage: float

    def whiten(self, rows: DeviceArray) -> DeviceArray:
        """Centre and whiten rows (N, d) by the marginal Gaussian, into (N, total_rank)."""
        return (rows - self.mean) @ self.total_factor[:, : self.total_rank]

    def moved(self, move: Callable[[DeviceArray], DeviceArray]) -> "Gaussians":
        """Return a copy with `move` applied to each array: `Device.put` or `fetch`, to change its device."""
        return dataclasses.replace(
            self,
            mean=move(self.mean),
            within_factor=move(self.within_factor),
            total_factor=move(self.total_factor),
            centres=move(self.centres),
        )


def shrinkage_intensity(setting: Shrinkage, moments: Moments, beta: float, blocks: LabelledBlocks) -> float:
    """Turn a `shrinkage` setting into an intensity from 0 to 1.

    `"auto"` gives Ledoit and Wolf's estimate if N - K < 4d, and otherwise 0. Only that estimate reads
    `blocks`.
    """
    if setting is None or setting == "none":
        return 0.0
    if setting != "auto":
        if isinstance(setting, str) or not 0 <= setting <= 1:
            raise InputError(f"shrinkage must be 'auto', 'none' or a number from 0 to 1, not {setting!r}.")
        return float(setting)
    if not moments.is_small:
        return 0.0
    # Ledoit and Wolf: the sampling error of Sw, over its distance from a multiple of the identity.
    within = moments.within()
    scale = float(within.trace()) / moments.width
    if not scale:
        return 0.0
    fourth = 0.0
    for rows, codes in blocks():
        sent_codes = send(codes.astype(np.int64), like=rows)
        for span in spans(len(rows), tile_rows(moments.width, like=rows)):
            residuals = radial_map(rows[span], beta) - moments.means[sent_codes[span]]
            fourth += float(((row_squares(residuals) / scale) ** 2).sum())
    square = float(((within / scale) ** 2).sum())
    error = (fourth / moments.rows - square) / moments.rows
    distance = square - moments.width
    return float(np.clip(error / distance, 0, 1)) if distance > 0 else 0.0


def covariances(moments: Moments, shrinkage: float) -> list[tuple[DeviceArray, int]]:
    """Return Sw and C, each of shape (d, d) and paired with its highest possible rank.

    C is the shrunk Sw plus Sb. Shrinking it on its own would make the marginal distance exceed the class
    distance for far points, and so invert `rmd`.
    """
    within = moments.within()
    if shrinkage == 0:
        return [(within, moments.rows - moments.classes), (within + moments.between(), moments.rows - 1)]
    diagonal = namespace(within).arange(moments.width, device=within.device)
    ridge = shrinkage * float(within.trace()) / moments.width
    within *= 1 - shrinkage
    within[diagonal, diagonal] += ridge
    return [(within, moments.width), (within + moments.between(), moments.width)]


def fit_gaussians(moments: Moments, beta: float, shrinkage: float = 0.0, cut: float = CUT) -> Gaussians:
    """Fit the Gaussians to the moments of rows that were mapped at `beta`, on the moments' device."""
    if moments.rows <= moments.classes:
        raise InputError(
            "A covariance needs a class with at least two rows, but every class has 1 sample. "
            "Add rows, or leave out the labels."
        )
    if not namespace(moments.scatter).isfinite(moments.scatter).all():
        raise InputError(f"The mapped rows overflow at beta = {beta:g}. Use betas nearer to 0.")
    mean = moments.mean()
    (within, within_rank), (total, total_rank) = (
        _inverse_factor(matrix, max_rank, mean, cut) for matrix, max_rank in covariances(moments, shrinkage)
    )
    centres = zeros(moments.means.shape, like=mean)
    for span in spans(len(centres), tile_rows(moments.width, like=mean, min_rows=1024)):
        centres[span] = times_lower(moments.means[span] - mean, within)
    return Gaussians(beta, mean, within, total, centres, within_rank, total_rank, shrinkage)


def fit_at(
    beta: float, blocks: LabelledBlocks, classes: int, shrinkage: Shrinkage, cut: float | str
) -> Gaussians:
    """Fit the Gaussians at one beta, to the train rows (n, d) and class codes (n,) that `blocks()` yields."""
    sweep = MomentSweep([beta], classes)
    for rows, codes in blocks():
        sweep.add(rows, codes)
    (moments,) = sweep.results()
    intensity = shrinkage_intensity(shrinkage, moments, beta, blocks)
    return fit_gaussians(moments, beta, intensity, relative_cut(cut, moments.width))


def whitening_basis(matrix: DeviceArray, max_rank: int, mean: DeviceArray, cut: float = CUT) -> DeviceArray:
    """Return the eigenvectors (d, rank), each divided by the root of its eigenvalue, the largest first."""
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(matrix)
    values = xp.flip(values, axis=0)
    rank = rank_of(fetch(values), max_rank, fetch(mean), cut)
    return xp.flip(vectors, axis=1)[:, :rank] / xp.sqrt(values[:rank])


def _inverse_factor(
    matrix: DeviceArray, max_rank: int, mean: DeviceArray, cut: float
) -> tuple[DeviceArray, int]:
    """Return a lower-triangular T (d, d) with T T' the pseudo-inverse of `matrix`, and its rank.

    A triangular factor whitens at half the cost of a full one.
    """
    xp = namespace(matrix)
    width = len(matrix)
    if max_rank >= width and (factor := inverse_root(matrix)) is not None:
        # These bound the extreme eigenvalues, so passing proves that the cut would drop nothing.
        bounds = [float(xp.linalg.norm(matrix)), 1 / float(row_squares(factor).sum())]
        if rank_of(np.array(bounds), 2, fetch(mean), cut) == 2:
            return factor, width
    basis = whitening_basis(matrix, max_rank, mean, cut)
    factor = zeros((width, width), like=matrix)
    factor[:, : basis.shape[1]] = triangle_of_qr(basis.T).T
    return factor, basis.shape[1]


def relative_cut(setting: float | str, width: int) -> float:
    """Turn a `cut` setting into a fraction of the largest eigenvalue."""
    if setting == "sklearn":
        return width * float(np.finfo(np.float64).eps)
    if isinstance(setting, str) or not 0 < setting < 1:
        raise InputError(f"cut must be 'sklearn' or a number between 0 and 1, not {setting!r}.")
    return setting


@dataclass(frozen=True)
class Distances:
    """Squared Mahalanobis distances to the nearest class and to the overall mean, and that class's index.

    Each has the shape (N,).
    """

    to_class: Array
    to_mean: Array
    nearest: Array

    @classmethod
    def empty(cls, count: int) -> "Distances":
        return cls(np.empty(count), np.empty(count), np.empty(count, np.int32))

    def assign(self, rows: slice | Array, other: "Distances") -> None:
        """Copy `other` into these rows."""
        self.to_class[rows] = other.to_class
        self.to_mean[rows] = other.to_mean
        self.nearest[rows] = other.nearest

    def scores(self) -> Array:
        """Return the scores (3, N), in the order of `VARIANTS`. Higher means more in-distribution."""
        by_name = {"md": -self.to_class, "rmd": self.to_mean - self.to_class, "mmd": -self.to_mean}
        return np.stack([by_name[name] for name in VARIANTS])


class Scorer:
    """Measures rows against fitted Gaussians, on the device that holds both."""

    def __init__(self, gaussians: Gaussians) -> None:
        self._fit = gaussians
        self._centres = as_float64(gaussians.centres)
        self._half_squares = row_squares(self._centres) / 2

    def __call__(self, rows: DeviceArray, norms: DeviceArray | None = None) -> Distances:
        """Compute the squared Mahalanobis distances of rows (N, d), after the radial map, as NumPy arrays.

        Pass the rows' `norms` (N,) if they are known already.
        """
        scales = radial_scales(row_norms(rows) if norms is None else norms, self._fit.beta)
        distances = Distances.empty(len(rows))
        for span in spans(len(rows), tile_rows(max(self._centres.shape), like=rows, min_rows=512)):
            centred = rows[span] * scales[span, None]
            centred -= self._fit.mean
            distances.assign(span, self._score_centred(centred))
        return distances

    def _score_centred(self, centred: DeviceArray) -> Distances:
        """Compute the distances of mapped rows (n, d), from which the overall mean has been subtracted."""
        whitened = times_lower(centred, self._fit.within_factor)
        nearest = nearest_centres(whitened, self._centres, self._half_squares)
        whitened -= self._centres[nearest]
        to_class = fetch(row_squares(whitened))
        if len(self._centres) == 1:  # Sw is C, so `rmd` is zero and not rounding noise
            return Distances(to_class, to_class, fetch(nearest))
        to_mean = row_squares(times_lower(centred, self._fit.total_factor))
        return Distances(to_class, fetch(to_mean), fetch(nearest))


def nearest_centres(whitened: DeviceArray, centres: DeviceArray, half_squares: DeviceArray) -> DeviceArray:
    """Find the index (n,) of the nearest of `centres` (K, d) to each whitened row (n, d).

    `half_squares` (K,) holds half of each centre's squared length.
    """
    closeness = whitened @ centres.T
    closeness -= half_squares  # (|y|^2 - |y - m_k|^2) / 2
    return namespace(closeness).argmax(closeness, axis=1)
