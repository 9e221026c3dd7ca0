"""The Mahalanobis detectors as a scikit-learn estimator."""

import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from farfield._utils.arrays import Array, require_finite, spans
from farfield._utils.names import VARIANTS
from farfield.detectors.gaussians import (
    Distances,
    Gaussians,
    Scorer,
    Shrinkage,
    fit_at,
)
from farfield.errors import require_known
from farfield.geometry.moments import class_codes
from farfield.geometry.spectra import CUT


class RowsEstimator(BaseEstimator):  # type: ignore[misc]
    """The base of farfield's estimators. It checks their input, and names any row that is not finite."""

    def _rows(self, X: ArrayLike, *, fitting: bool) -> Array:
        """Validate `X` as scikit-learn does, and return it as a float array (N, d)."""
        if not fitting:
            check_is_fitted(self)
        rows: Array = validate_data(
            self, X, reset=fitting, dtype=[np.float64, np.float32], ensure_all_finite=False
        )
        require_finite(rows, "X")
        return rows


class Mahalanobis(RowsEstimator):
    """Scores rows by their Mahalanobis distance after the radial map z / |z|^beta.

    Parameters
    ----------
    variant
        `"md"` for the distance to the nearest class, `"mmd"` for the distance to the overall mean, and
        `"rmd"` for the first less the second.
    beta
        0 gives the plain distance, and 1 gives Mahalanobis++.
    shrinkage
        `"auto"` applies Ledoit-Wolf shrinkage when N - K < 4d. Also `"none"`, or an intensity from 0 to 1.
    whiten_first
        Centre and whiten the rows before the radial map.
    cut
        Eigenvalues under this share of the largest are dropped. `"sklearn"` means d times float64's epsilon.

    Attributes
    ----------
    classes_, rank_, shrinkage_
        The distinct labels, the rank of Sw that was kept, and the intensity that was applied.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(5, 1, (200, 4))
    >>> near, far = Mahalanobis(beta=0.5).fit(X).score_samples([[5, 5, 5, 5], [5, -5, 5, -5]])
    >>> bool(near > far)
    True
    """

    def __init__(
        self,
        variant: str = "md",
        beta: float = 0.0,
        *,
        shrinkage: Shrinkage = "auto",
        whiten_first: bool = False,
        cut: float | str = CUT,
    ) -> None:
        self.variant = variant
        self.beta = beta
        self.shrinkage = shrinkage
        self.whiten_first = whiten_first
        self.cut = cut

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit to embeddings `X` (N, d) with labels `y` (N,). Without labels there is one class."""
        require_known("variant", self.variant, VARIANTS)
        rows = self._rows(X, fitting=True)
        self.classes_, codes = class_codes(y, len(rows))
        self.whitening_ = self._fit_at(0.0, rows, codes) if self.whiten_first else None
        self.gaussians_ = self._fit_at(float(self.beta), self._prepared(rows), codes)
        self.rank_, self.shrinkage_ = self.gaussians_.within_rank, self.gaussians_.shrinkage
        return self

    def score_samples(self, X: ArrayLike) -> Array:
        """Score embeddings (N, d) by their negated squared distances.

        The scores have the shape (N,). Higher means more in-distribution.
        """
        scores: Array = self._distances(X).scores()[VARIANTS.index(self.variant)]
        return scores

    def nearest_class(self, X: ArrayLike) -> Array:
        """Return the label (N,) of the class nearest to each embedding (N, d)."""
        nearest = self._distances(X).nearest
        labels: Array = self.classes_[nearest]
        return labels

    def _distances(self, X: ArrayLike) -> Distances:
        rows = self._prepared(self._rows(X, fitting=False))
        return Scorer(self.gaussians_)(rows)

    def _prepared(self, rows: Array) -> Array:
        """Whiten the rows under `whiten_first`, and warn if the radial map will meet a zero row."""
        rows = self.whitening_.whiten(rows) if self.whitening_ else rows
        if self.beta and not (nonzero := rows.any(1)).all():
            warnings.warn(
                f"Row {nonzero.argmin()} is zero, so the radial map leaves it at zero.", stacklevel=3
            )
        return rows

    def _fit_at(self, beta: float, rows: Array, codes: Array) -> Gaussians:
        def blocks() -> Iterator[tuple[Array, Array]]:
            return ((rows[span], codes[span]) for span in spans(len(rows), 1 << 16))

        return fit_at(beta, blocks, len(self.classes_), self.shrinkage, self.cut)
