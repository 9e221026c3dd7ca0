"""Taking a few rows out of a fit, without reading the others again."""

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.gaussians import Gaussians
from farfield.geometry.devices import cholesky
from farfield.geometry.moments import Moments
from farfield.geometry.products import invert_lower_in_place

_MIN_KEPT = 0.5  # of each class's rows, and of the scatter in every direction. So errors at most double


def moments_without(fit: Gaussians, counts: Array, removed: Moments) -> Moments | None:
    """Compute the moments that `fit` was made from, less those of some of its rows, mapped at its beta.

    `counts` (K,) holds the sizes of the fit's classes. Returns None if the fit does not determine its
    moments, or if the removed rows are so large a part of them that subtracting would be inaccurate.
    """
    kept = counts - removed.counts
    if fit.shrinkage or fit.within_rank < len(fit.mean) or (kept < _MIN_KEPT * counts.clip(1)).any():
        return None
    root = invert_lower_in_place(fit.within_factor.copy())  # R' R = Sw
    means = fit.mean + fit.centres @ root
    scatter = counts.sum() * (root.T @ root)

    # This undoes `Moments.merge`.
    means += (means - removed.means) * (removed.counts / kept)[:, None]
    apart = (removed.means - means) * np.sqrt(kept * removed.counts / counts)[:, None]
    rest = scatter - removed.scatter - apart.T @ apart
    return None if cholesky(rest - _MIN_KEPT * scatter) is None else Moments(kept, means, rest)
