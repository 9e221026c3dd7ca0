"""Class means and scatter matrices that can be computed block by block and merged."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from farfield._utils.arrays import Array, as_rows
from farfield.errors import InputError
from farfield.geometry.arithmetic import NUMPY, Arithmetic


def class_codes(labels: ArrayLike | None, count: int) -> tuple[Array, Array]:
    """The distinct labels, and each row's index among them. Without labels there is one class."""
    values = np.zeros(count, int) if labels is None else np.asarray(labels)
    if values.shape != (count,):
        raise InputError(f"There are {count} rows, but the labels have the shape {values.shape}.")
    return np.unique(values, return_inverse=True)


@dataclass(frozen=True)
class Moments:
    """The first two moments of labelled rows, in float64.

    `counts` is (K,) and `means` is (K, d). `scatter` is (d, d): the sum of the outer products of each
    row's difference from its class mean. Keeping it centred makes it safe far from the origin.
    """

    counts: Array
    means: Array
    scatter: Array

    @classmethod
    def of(cls, X: ArrayLike, y: ArrayLike | None = None) -> "Moments":
        """The moments of rows `X`, of shape (N, d), with any kind of labels `y`."""
        rows = as_rows(X)
        classes, codes = class_codes(y, len(rows))
        return cls.of_block(rows.astype(np.float64), codes, len(classes))

    @classmethod
    def of_block(cls, rows: Array, codes: Array, classes: int, arithmetic: Arithmetic = NUMPY) -> "Moments":
        """The moments of float64 `rows`, which are overwritten. Classes may be absent."""
        counts = np.bincount(codes, minlength=classes)
        members = sparse.csr_array((np.ones(len(rows)), (codes, np.arange(len(rows)))), (classes, len(rows)))
        means = members @ rows
        means /= np.maximum(counts, 1)[:, None]
        rows -= means[codes]
        residuals = arithmetic.put(rows)
        return cls(counts, means, arithmetic.get(residuals.T @ residuals))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, by the pairwise update of Chan, Golub and LeVeque."""
        counts = self.counts + other.counts
        share = other.counts / np.maximum(counts, 1)
        step = other.means - self.means
        both = np.flatnonzero(self.counts * other.counts)
        apart = step[both] * np.sqrt(self.counts * share)[both, None]
        step *= share[:, None]
        step += self.means
        return Moments(counts, step, self.scatter + other.scatter + apart.T @ apart)

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def classes(self) -> int:
        return int(np.count_nonzero(self.counts))

    @property
    def width(self) -> int:
        return len(self.scatter)

    @property
    def is_small(self) -> bool:
        """Whether N - K < 4d, below which the small eigenvalues of Sw are mostly noise."""
        return self.rows - self.classes < 4 * self.width

    def mean(self) -> Array:
        overall: Array = self.counts @ self.means / self.rows
        return overall

    def within(self) -> Array:
        """Sw."""
        return self.scatter / self.rows

    def between(self) -> Array:
        """Sb."""
        offsets = self.means - self.mean()
        offsets *= np.sqrt(self.counts / self.rows)[:, None]
        product: Array = offsets.T @ offsets
        return product
