"""The radial map, phi(z) = z / |z|^beta."""

import numpy as np

from farfield._utils.arrays import Array, squared_norms


def row_norms(rows: Array) -> Array:
    norms: Array = np.sqrt(squared_norms(rows))
    return norms


def radial_scales(norms: Array, beta: float) -> Array:
    """|z|^-beta. A zero row stays zero whatever it is multiplied by, so it gets 1."""
    scales: Array = np.where(norms > 0, norms, 1.0) ** -beta
    return scales


def radial_map(rows: Array, beta: float) -> Array:
    """Rows of shape (N, d), each divided by its length to the power `beta`, in float64."""
    mapped: Array = rows * radial_scales(row_norms(rows), beta)[:, None]
    return mapped
