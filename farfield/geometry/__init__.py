"""The geometry of embeddings: moments, spectra and intrinsic dimension. Arrays in, arrays out."""

from farfield.geometry.dimension import dimension_metrics
from farfield.geometry.moments import Moments
from farfield.geometry.neighbours import nearest_neighbours
from farfield.geometry.radial import radial_map
from farfield.geometry.spectra import describe, spectra, spectral_shift, spectrum_metrics

__all__ = [
    "Moments",
    "describe",
    "dimension_metrics",
    "nearest_neighbours",
    "radial_map",
    "spectra",
    "spectral_shift",
    "spectrum_metrics",
]
