"""Class means and scatter matrices that can be computed block by block and merged."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield.errors import InputError
from farfield.geometry.devices import NUMPY, Device, DeviceArray, as_float64, namespace, sum_by_class


def class_codes(labels: ArrayLike | None, count: int) -> tuple[Array, Array]:
    """The distinct labels, and each row's index among them. Without labels there is one class."""
    values = np.zeros(count, int) if labels is None else np.asarray(labels)
    if values.shape != (count,):
        raise InputError(f"There are {count} rows, but the labels have the shape {values.shape}.")
    return np.unique(values, return_inverse=True)


@dataclass(frozen=True)
class Moments:
    """The first two moments of labelled rows, in float64, on any one device.

    `counts` is (K,) and `means` is (K, d). `scatter` is (d, d): the sum of the outer products of each
    row's difference from its class mean. Keeping it centred makes it safe far from the origin.
    `known_between` is Sb, where it was a by-product.
    """

    counts: DeviceArray
    means: DeviceArray
    scatter: DeviceArray
    known_between: DeviceArray | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, X: ArrayLike, y: ArrayLike | None = None) -> "Moments":
        """The moments of rows `X`, of shape (N, d), with any kind of labels `y`."""
        rows = as_rows(X)
        classes, codes = class_codes(y, len(rows))
        return cls.of_block(rows.astype(np.float64), codes, len(classes))

    @classmethod
    def of_block(
        cls, rows: DeviceArray, codes: DeviceArray, classes: int, arithmetic: Device = NUMPY
    ) -> "Moments":
        """The moments of float64 `rows`, on the device `arithmetic`. The rows are overwritten.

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
        """The moments of both sets of rows together, by the pairwise update of Chan, Golub and LeVeque."""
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
        return int(self.counts.sum())

    @property
    def classes(self) -> int:
        return int((self.counts > 0).sum())

    @property
    def width(self) -> int:
        return len(self.scatter)

    @property
    def is_small(self) -> bool:
        """Whether N - K < 4d, below which the small eigenvalues of Sw are mostly noise."""
        return self.rows - self.classes < 4 * self.width

    def mean(self) -> DeviceArray:
        return as_float64(self.counts) @ self.means / self.rows

    def within(self) -> DeviceArray:
        """Sw."""
        return self.scatter / self.rows

    def between(self) -> DeviceArray:
        """Sb."""
        if self.known_between is not None:
            return self.known_between
        offsets = self.between_root()
        return offsets.T @ offsets

    def between_root(self) -> DeviceArray:
        """The (K, d) matrix R with R' R = Sb."""
        offsets = self.means - self.mean()
        offsets *= namespace(offsets).sqrt(as_float64(self.counts) / self.rows)[:, None]
        return offsets
