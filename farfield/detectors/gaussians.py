"""Fitting the class-conditional and the marginal Gaussian at one beta."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import spans
from farfield.errors import InputError
from farfield.geometry.devices import (
    DeviceArray,
    fetch,
    namespace,
    send,
    tile_rows,
    triangle_of_qr,
    zeros,
)
from farfield.geometry.moments import Moments
from farfield.geometry.products import inverse_root, times_lower
from farfield.geometry.radial import radial_map, row_squares
from farfield.geometry.spectra import CUT, rank_of
from farfield.geometry.sweep import LabelledBlocks

Shrinkage = str | float | None
"""`"auto"`, `"none"` (or None), or an intensity from 0 to 1."""


@dataclass(frozen=True)
class Gaussians:
    """All that scoring needs.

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
        """Rows centred and whitened by the marginal Gaussian, for `whiten_first`."""
        return (rows - self.mean) @ self.total_factor[:, : self.total_rank]

    def moved(self, move: Callable[[DeviceArray], DeviceArray]) -> "Gaussians":
        """The same fit with its arrays on another device. `move` is `Device.put` or `fetch`."""
        return dataclasses.replace(
            self,
            mean=move(self.mean),
            within_factor=move(self.within_factor),
            total_factor=move(self.total_factor),
            centres=move(self.centres),
        )


def shrinkage_intensity(setting: Shrinkage, moments: Moments, beta: float, blocks: LabelledBlocks) -> float:
    """The intensity that a setting means. `blocks` is read only for `auto`, and only if the rows are few."""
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
    """Sw and C, each with the most eigenvalues that it may keep.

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
    """Fit to the moments of rows that were mapped at `beta`, on the device that holds them."""
    if moments.rows <= moments.classes:
        raise InputError(
            "A covariance needs a class with at least two rows, but every class has 1 sample. "
            "Add rows, or leave out the labels."
        )
    if not namespace(moments.scatter).isfinite(moments.scatter).all():
        raise InputError(f"The mapped rows overflow at beta = {beta:g}. Use betas nearer to 0.")
    mean = moments.mean()
    (within, within_rank), (total, total_rank) = (
        _inverse_factor(matrix, most, mean, cut) for matrix, most in covariances(moments, shrinkage)
    )
    centres = zeros(moments.means.shape, like=mean)
    for span in spans(len(centres), tile_rows(moments.width, like=mean, least=1024)):
        centres[span] = times_lower(moments.means[span] - mean, within)
    return Gaussians(beta, mean, within, total, centres, within_rank, total_rank, shrinkage)


def whitening_basis(matrix: DeviceArray, most: int, mean: DeviceArray, cut: float = CUT) -> DeviceArray:
    """The kept eigenvectors as columns, the largest eigenvalue first, each over its eigenvalue's root."""
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(matrix)
    values = xp.flip(values, axis=0)
    rank = rank_of(fetch(values), most, fetch(mean), cut)
    return xp.flip(vectors, axis=1)[:, :rank] / xp.sqrt(values[:rank])


def _inverse_factor(matrix: DeviceArray, most: int, mean: DeviceArray, cut: float) -> tuple[DeviceArray, int]:
    """A triangular factor, which whitens at half the cost of a full one, and its rank."""
    xp = namespace(matrix)
    width = len(matrix)
    if most >= width and (factor := inverse_root(matrix)) is not None:
        # These bound the extreme eigenvalues, so passing proves that the cut would drop nothing.
        bounds = [float(xp.linalg.norm(matrix)), 1 / float(row_squares(factor).sum())]
        if rank_of(np.array(bounds), 2, fetch(mean), cut) == 2:
            return factor, width
    basis = whitening_basis(matrix, most, mean, cut)
    factor = zeros((width, width), like=matrix)
    factor[:, : basis.shape[1]] = triangle_of_qr(basis.T).T
    return factor, basis.shape[1]


def relative_cut(setting: float | str, width: int) -> float:
    """The share of the largest eigenvalue that a `cut` setting means."""
    if setting == "sklearn":
        return width * float(np.finfo(np.float64).eps)
    if isinstance(setting, str) or not 0 < setting < 1:
        raise InputError(f"cut must be 'sklearn' or a number between 0 and 1, not {setting!r}.")
    return setting
