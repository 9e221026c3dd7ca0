"""The fused detector as a scikit-learn estimator. `fusion.py` has the formula."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows, spans
from farfield.detectors.fusion import BETA, Fusion, layer_distances
from farfield.detectors.gaussians import Gaussians, Shrinkage, fit_at
from farfield.detectors.mahalanobis import RowsEstimator
from farfield.errors import InputError
from farfield.geometry.moments import class_codes
from farfield.geometry.spectra import CUT

_HELD_OUT = 5  # one row in this many is held out to set the scales


class Fused(RowsEstimator):
    """Sums the normalised `md` and `rmd` distances of an embedding and, if given, of an inner layer.

    Parameters
    ----------
    shrinkage, cut
        As for `Mahalanobis`.

    Attributes
    ----------
    classes_, gaussians_, fusion_
        The distinct labels, the fit of each layer, and the scales of their distances.

    Examples
    --------
    >>> import numpy as np
    >>> X, inner = np.random.default_rng(0).normal(5, 1, (2, 200, 4))
    >>> detector = Fused().fit(X, np.arange(200) % 2, inner=inner)
    >>> usual, odd = detector.score_samples([[5, 5, 5, 5]] * 2, inner=[[5, 5, 5, 5], [5, -5, 5, -5]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, *, shrinkage: Shrinkage = "auto", cut: float | str = CUT) -> None:
        self.shrinkage = shrinkage
        self.cut = cut

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        inner: ArrayLike | None = None,
        X_val: ArrayLike | None = None,
        inner_val: ArrayLike | None = None,
    ) -> Self:
        """Fit the Gaussians of each layer, and set the scales of their distances.

        The scales come from `X_val` and `inner_val`, which are other ID samples. Without those, a seeded
        fifth of each class is left out of the fit to set them. Do not calibrate a threshold on either.

        Parameters
        ----------
        X, y
            Embeddings (N, d), and their labels (N,). Without labels there is one class.
        inner
            An inner layer's features (N, d') of the same samples.
        X_val, inner_val
            The embeddings (M, d) and inner features (M, d') of other ID samples.
        """
        train = as_layers(self._rows(X, fitting=True), inner)
        self.classes_, codes = class_codes(y, len(train[0]))
        if X_val is not None:
            fitted = np.arange(len(codes))
            val = as_layers(as_rows(X_val, "X_val"), inner_val)
        elif inner_val is not None:
            raise InputError("`inner_val` needs `X_val`, the embeddings of the same samples.")
        else:
            held_out = held_out_fifth(codes, "fused")
            fitted = np.flatnonzero(~held_out)
            val = [rows[held_out] for rows in train]
        self.gaussians_ = [self._fit_layer(rows, codes, fitted) for rows in train]
        self.fusion_ = Fusion.of(self._distances(val))
        return self

    def score_samples(self, X: ArrayLike, *, inner: ArrayLike | None = None) -> Array:
        """Score embeddings (N, d), with `inner` (N, d') if the fit had it.

        The scores have the shape (N,). Higher means more in-distribution.
        """
        distances = self._distances(as_layers(self._rows(X, fitting=False), inner))
        return self.fusion_.scores(distances)

    def _fit_layer(self, rows: Array, codes: Array, fitted: Array) -> Gaussians:
        """Fit one layer's Gaussians to the rows whose indices are in `fitted`."""
        parts = [fitted[span] for span in spans(len(fitted), 1 << 14)]
        return fit_at(
            BETA,
            lambda: ((rows[part], codes[part]) for part in parts),
            len(self.classes_),
            self.shrinkage,
            self.cut,
        )

    def _distances(self, layers: list[Array]) -> list[Array]:
        """Check each layer's width against the fit, and return its `layer_distances`."""
        expected = [len(fit.mean) for fit in self.gaussians_]
        given = [rows.shape[1] for rows in layers]
        if given != expected:
            raise InputError(
                f"This detector was fitted on {_describe(expected)}, but was given {_describe(given)}."
            )
        return [layer_distances(fit, rows) for fit, rows in zip(self.gaussians_, layers, strict=True)]


def as_layers(rows: Array, inner: ArrayLike | None) -> list[Array]:
    """Return the embeddings and, if it is given, the inner layer as checked rows."""
    if inner is None:
        return [rows]
    inner_rows = as_rows(inner, "inner")
    if len(inner_rows) != len(rows):
        raise InputError(f"There are {len(rows)} embeddings, but {len(inner_rows)} rows of the inner layer.")
    return [rows, inner_rows]


def _describe(widths: list[int]) -> str:
    """Name the layers of these widths, for an error message."""
    inner = f"`inner` rows of width {widths[1]}" if len(widths) > 1 else "no `inner` rows"
    return f"embeddings of width {widths[0]} and {inner}"


def held_out_fifth(codes: Array, detector: str) -> Array:
    """Return a mask (N,) of a seeded fifth of each class, rounded down. `detector` is named in errors."""
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
    place_in_class = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    mask = np.zeros(len(codes), bool)
    mask[order] = place_in_class % _HELD_OUT == _HELD_OUT - 1
    if mask.sum() < 2:
        raise InputError(
            f"`{detector}` sets its scales on a fifth of each class, and {len(codes)} sample(s) are too few "
            "for that. Add rows, or pass `X_val`."
        )
    return mask
