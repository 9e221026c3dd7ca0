"""The few-shot detector as a scikit-learn estimator. `outlier_probe.py` has the formula."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield._utils.names import FUSED
from farfield.detectors.fused import Fused, as_layers, held_out_fifth
from farfield.detectors.gaussians import Shrinkage
from farfield.detectors.mahalanobis import Mahalanobis, RowsEstimator
from farfield.detectors.outlier_probe import OutlierProbe, fit_direction
from farfield.errors import InputError, require_known
from farfield.geometry.moments import class_codes
from farfield.geometry.spectra import CUT


class FewShot(RowsEstimator):
    """Adds to a base detector the suspicion of a linear probe, which learns from a few known outliers.

    Parameters
    ----------
    base
        `"md"` for the Mahalanobis distance at beta = 1, or `"fused"`.
    shrinkage, cut
        As for `Mahalanobis`.

    Attributes
    ----------
    classes_, base_, probe_
        The distinct labels, the fitted base detector, and the probe, which is None without outliers.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(5, 1, (200, 4))
    >>> detector = FewShot().fit(X, outliers=[[7, 5, 5, 3]])
    >>> unlike, alike = detector.score_samples([[3, 5, 5, 7], [7, 5, 5, 3.5]])
    >>> bool(unlike > alike)
    True
    """

    def __init__(self, base: str = "md", *, shrinkage: Shrinkage = "auto", cut: float | str = CUT) -> None:
        self.base = base
        self.shrinkage = shrinkage
        self.cut = cut

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        outliers: ArrayLike | None = None,
        inner: ArrayLike | None = None,
        X_val: ArrayLike | None = None,
        inner_val: ArrayLike | None = None,
    ) -> Self:
        """Fit the base detector and the probe, and set their scales.

        The scales come from `X_val`, which are other ID samples. Without those, a seeded fifth of each class
        is left out of the fit to set them. Do not calibrate a threshold on either.

        Parameters
        ----------
        X, y
            Embeddings (N, d), and their labels (N,). Without labels there is one class.
        outliers
            The embeddings (M, d) of known outliers. One is enough. Without any, the scores are the base's.
        inner, X_val, inner_val
            As for `Fused`. Only that base takes an inner layer.
        """
        require_known("base", self.base, ("md", FUSED))
        train = as_layers(self._rows(X, fitting=True), inner)
        self.classes_, codes = class_codes(y, len(train[0]))
        labels = self.classes_[codes]
        if X_val is None and inner_val is not None:
            raise InputError("`inner_val` needs `X_val`, the embeddings of the same samples.")
        val = [] if X_val is None else as_layers(as_rows(X_val, "X_val"), inner_val)
        self.probe_: OutlierProbe | None = None
        if outliers is None:
            self.base_ = self._fit_base(train, labels, val)
            return self
        known = as_rows(outliers, "outliers")
        if known.shape[1] != self.n_features_in_:
            raise InputError(f"`outliers` has width {known.shape[1]}, but X has width {self.n_features_in_}.")
        if not val:
            # Rows are ordered by their values, so that the split does not depend on their order in X.
            order = np.argsort(train[0] @ np.random.default_rng(0).normal(size=known.shape[1]))
            held_out = held_out_fifth(codes[order], "few_shot")
            val, train = ([rows[order[mask]] for rows in train] for mask in (held_out, ~held_out))
            labels = labels[order[~held_out]]
        self.base_ = self._fit_base(train, labels, val)
        self.probe_ = OutlierProbe.of(fit_direction(train[0], known), val[0], self._base_scores(val))
        return self

    def score_samples(self, X: ArrayLike, *, inner: ArrayLike | None = None) -> Array:
        """Score embeddings (N, d), with `inner` (N, d') if the fit had it.

        The scores have the shape (N,). Higher means more in-distribution.
        """
        layers = as_layers(self._rows(X, fitting=False), inner)
        base = self._base_scores(layers)
        return self.probe_.scores(layers[0], base) if self.probe_ else base

    def _fit_base(self, train: list[Array], labels: Array, val: list[Array]) -> Fused | Mahalanobis:
        if self.base == FUSED:
            held_out = dict(zip(("X_val", "inner_val"), val, strict=False))
            fused = Fused(shrinkage=self.shrinkage, cut=self.cut)
            return fused.fit(train[0], labels, **self._inner(train), **held_out)
        plain = Mahalanobis(beta=1.0, shrinkage=self.shrinkage, cut=self.cut)
        return plain.fit(train[0], labels, **self._inner(train))

    def _base_scores(self, layers: list[Array]) -> Array:
        return self.base_.score_samples(layers[0], **self._inner(layers))

    def _inner(self, layers: list[Array]) -> dict[str, Array]:
        """Return the keyword argument that passes an inner layer to the base, if there is such a layer."""
        if len(layers) > 1 and self.base != FUSED:
            raise InputError('An inner layer needs `base="fused"`.')
        return {"inner": layers[1]} if len(layers) > 1 else {}
