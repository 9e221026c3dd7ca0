"""Fitting the class-conditional and the marginal Gaussian at one beta."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from farfield._utils.arrays import Array, squared_norms
from farfield.errors import InputError
from farfield.geometry.moments import Moments
from farfield.geometry.radial import radial_map
from farfield.geometry.spectra import CUT, rank_of

Shrinkage = str | float | None
"""`"auto"`, `"none"` (or None), or an intensity from 0 to 1."""


@dataclass(frozen=True)
class Gaussians:
    """All that scoring needs.

    `within_factor` and `total_factor` are lower-triangular (d, d) matrices T with T T' equal to the
    pseudo-inverse of Sw and of C. `centres` (K, d) holds the class means, less `mean`, times `within_factor`.
    """

    beta: float
    mean: Array
    within_factor: Array
    total_factor: Array
    centres: Array
    within_rank: int
    total_rank: int
    shrinkage: float

    def whiten(self, rows: Array) -> Array:
        """Rows centred and whitened by the marginal Gaussian, for `whiten_first`."""
        whitened: Array = (rows - self.mean) @ self.total_factor[:, : self.total_rank]
        return whitened


def shrinkage_intensity(
    setting: Shrinkage, moments: Moments, beta: float, blocks: Callable[[], Iterable[tuple[Array, Array]]]
) -> float:
    """The intensity that a setting means. `blocks` gives rows and class codes, and is read only for
    `auto`."""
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
    if not (scale := np.trace(within) / moments.width):
        return 0.0
    fourth = sum(
        np.square(squared_norms(radial_map(rows, beta) - moments.means[codes]) / scale).sum()
        for rows, codes in blocks()
    )
    square = np.square(within / scale).sum()
    error, distance = (fourth / moments.rows - square) / moments.rows, square - moments.width
    return float(np.clip(error / distance, 0, 1)) if distance > 0 else 0.0


def covariances(moments: Moments, shrinkage: float) -> list[tuple[Array, int]]:
    """Sw and C, each with the most eigenvalues that it may keep.

    C is the shrunk Sw plus Sb. Shrinking it on its own would make the marginal distance exceed the class
    distance for far points, and so invert `rmd`.
    """
    within = moments.within()
    if shrinkage == 0:
        return [(within, moments.rows - moments.classes), (within + moments.between(), moments.rows - 1)]
    within = (1 - shrinkage) * within + shrinkage * np.trace(within) / moments.width * np.eye(moments.width)
    return [(within, moments.width), (within + moments.between(), moments.width)]


def fit_gaussians(moments: Moments, beta: float, shrinkage: float = 0.0, cut: float = CUT) -> Gaussians:
    """Fit to the moments of rows that were mapped at `beta`."""
    if moments.rows <= moments.classes:
        raise InputError(
            "A covariance needs a class with at least two rows, but every class has 1 sample. "
            "Add rows, or leave out the labels."
        )
    if not np.isfinite(moments.scatter).all():
        raise InputError(f"The mapped rows overflow at beta = {beta:g}. Use betas nearer to 0.")
    mean = moments.mean()
    (within, within_rank), (total, total_rank) = (
        _inverse_factor(matrix, most, mean, cut) for matrix, most in covariances(moments, shrinkage)
    )
    centres = (moments.means - mean) @ within
    return Gaussians(beta, mean, within, total, centres, within_rank, total_rank, shrinkage)


def whitening_basis(matrix: Array, most: int, mean: Array, cut: float = CUT) -> Array:
    """The kept eigenvectors as columns, the largest eigenvalue first, each over its eigenvalue's root."""
    values, vectors = np.linalg.eigh(matrix)
    rank = rank_of(values[::-1], most, mean, cut)
    basis: Array = vectors[:, ::-1][:, :rank] / np.sqrt(values[::-1][:rank])
    return basis


def _inverse_factor(matrix: Array, most: int, mean: Array, cut: float) -> tuple[Array, int]:
    """A triangular factor, which whitens at half the cost of a full one, and its rank."""
    width = len(matrix)
    if most >= width and (factor := _cholesky_inverse(matrix)) is not None:
        # These bound the extreme eigenvalues, so passing proves that the cut would drop nothing.
        bounds = np.array([np.linalg.norm(matrix), 1 / np.square(factor).sum()])
        if rank_of(bounds, 2, mean, cut) == 2:
            return factor, width
    basis = whitening_basis(matrix, most, mean, cut)
    factor = np.zeros((width, width))
    factor[:, : basis.shape[1]] = np.transpose(np.linalg.qr(basis.T, mode="r"))
    return factor, basis.shape[1]


def _cholesky_inverse(matrix: Array) -> Array | None:
    # Factorising the reversed matrix makes the inverse's factor lower-triangular, as QR's is.
    lower, failed = linalg.lapack.dpotrf(matrix[::-1, ::-1], lower=True, clean=True)
    if failed:
        return None
    return np.ascontiguousarray(linalg.lapack.dtrtri(lower, lower=True)[0].T[::-1, ::-1])


def relative_cut(setting: float | str, width: int) -> float:
    """The share of the largest eigenvalue that a `cut` setting means."""
    if setting == "sklearn":
        return width * float(np.finfo(np.float64).eps)
    if isinstance(setting, str) or not 0 < setting < 1:
        raise InputError(f"cut must be 'sklearn' or a number between 0 and 1, not {setting!r}.")
    return setting
