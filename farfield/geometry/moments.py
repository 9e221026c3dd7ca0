"""Class means and scatter matrices that can be computed block by block and merged."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield.errors import InputError
from farfield.geometry.devices import NUMPY, Device, DeviceArray, as_float64, namespace, sum_by_class


def class_codes(labels: ArrayLike | None, count: int) -> tuple[Array, Array]:
    """Return the sorted distinct labels (K,), and each row's index among them (N,).

    Without labels there is one class.
    """
    values = np.zeros(count, int) if labels is None else np.asarray(labels)
    if values.shape != (count,):
        raise InputError(f"There are {count} rows, but the labels have the shape {values.shape}.")
    return np.unique(values, return_inverse=True)


@dataclass(frozen=True)
class Moments:
    """The first two moments of labelled rows, in float64, on any one device. Make them with `Moments.of`.

    Parameters
    ----------
    counts, means
        Each class's number of rows (K,) and mean (K, d).
    scatter
        The sum (d, d) of the outer products of each row's difference from its class mean. Keeping it centred
        avoids cancellation far from the origin.
    known_between
        The between-class covariance (d, d), if it was computed on the way.

    Examples
    --------
    >>> moments = Moments.of([[0.0], [2.0], [10.0], [12.0]], ["cat", "cat", "dog", "dog"])
    >>> moments.means.tolist(), moments.within().tolist(), moments.between().round(9).tolist()
    ([[1.0], [11.0]], [[1.0]], [[25.0]])
    """

    counts: DeviceArray
    means: DeviceArray
    scatter: DeviceArray
    known_between: DeviceArray | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, X: ArrayLike, y: ArrayLike | None = None) -> "Moments":
        """Compute the moments of rows `X` (N, d), with labels `y` (N,) of any kind, or as one class."""
        rows = as_rows(X)
        classes, codes = class_codes(y, len(rows))
        return cls.of_block(rows.astype(np.float64), codes, len(classes))

    @classmethod
    def of_block(
        cls, rows: DeviceArray, codes: DeviceArray, classes: int, arithmetic: Device = NUMPY
    ) -> "Moments":
        """Compute the moments of float64 `rows` (n, d) on the device `arithmetic`, and overwrite the rows.

        Classes may be absent.
        """
        rows = arithmetic.put(rows)
        codes = arithmetic.put(codes)
        xp = namespace(rows)
        counts = xp.bincount(codes, minlength=classes)
        means = sum_by_class(rows, codes, classes)
        means /= xp.clip(counts, 1, None)[:, None]
        rows -= means[codes]
        return cls(counts, means, rows.T @ rows)

    def merge(self, other: "Moments") -> "Moments":
        """Combine the moments of two sets of rows, by the pairwise update of Chan, Golub and LeVeque."""
        xp = namespace(self.means)
        counts = self.counts + other.counts
        share = as_float64(other.counts) / xp.clip(counts, 1, None)
        step = other.means - self.means
        in_both = self.counts * other.counts > 0
        apart = step[in_both] * xp.sqrt(self.counts * share)[in_both][:, None]
        step *= share[:, None]
        step += self.means
        return Moments(counts, step, self.scatter + other.scatter + apart.T @ apart)

    @property
    def rows(self) -> int:
        """Count the rows, N."""
        return int(self.counts.sum())

    @property
    def classes(self) -> int:
        """Count the classes that have rows, K."""
        return int((self.counts > 0).sum())

    @property
    def width(self) -> int:
        """Return the rows' width, d."""
        return len(self.scatter)

    @property
    def is_small(self) -> bool:
        """Return whether N - K < 4d, below which the small eigenvalues of Sw are mostly noise."""
        return self.rows - self.classes < 4 * self.width

    def mean(self) -> DeviceArray:
        """Compute the mean (d,) of all rows."""
        return as_float64(self.counts) @ self.means / self.rows

    def within(self) -> DeviceArray:
        """Compute the within-class covariance Sw, of shape (d, d)."""
        return self.scatter / self.rows

    def between(self) -> DeviceArray:
        """Compute the between-class covariance Sb, of shape (d, d)."""
        if self.known_between is not None:
            return self.known_between
        offsets = self.between_root()
        return offsets.T @ offsets

    def between_root(self) -> DeviceArray:
        """Compute the matrix R (K, d) with R' R = Sb."""
        offsets = self.means - self.mean()
        offsets *= namespace(offsets).sqrt(as_float64(self.counts) / self.rows)[:, None]
        return offsets
