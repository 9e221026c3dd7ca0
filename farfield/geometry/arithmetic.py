"""The sweep's large products, on the CPU through BLAS or on a GPU through torch.

The sweep is written once, against these few methods and the operators that NumPy and torch share.
"""

from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from farfield._utils.arrays import Array


class Arithmetic:
    """NumPy arrays. Symmetric matrices are packed, which halves both the work and the memory."""

    allows_float32 = True

    def put(self, values: Array) -> Any:
        return values

    def get(self, values: Any) -> Array:
        return np.asarray(values)

    def symmetric_zeros(self, count: int, width: int) -> Any:
        return np.zeros((count, width * (width + 1) // 2))

    def gram(self, rows: Any, out: Any) -> None:
        """Write `rows.T @ rows` into one of the `symmetric_zeros`."""
        lapack.dsfrk(rows.shape[1], len(rows), 1.0, rows.T, 0.0, out, overwrite_c=True)

    def unpack(self, packed: Any, width: int) -> Array:
        upper = np.triu(lapack.dtfttr(width, packed)[0])
        full: Array = upper + np.triu(upper, 1).T
        return full

    def add_product(self, total: Any, left: Any, right: Any) -> None:
        """`total += left @ right`, without a temporary."""
        blas.dgemm(1.0, right.T, left.T, 1.0, total.T, overwrite_c=True)

    def times_lower(self, rows: Any, lower: Any) -> Any:
        """`rows @ lower`, for a lower-triangular matrix."""
        multiply = blas.strmm if rows.dtype == np.float32 else blas.dtrmm
        return multiply(1.0, lower.T, rows.T).T

    def row_squares(self, rows: Any) -> Array:
        return np.vecdot(rows, rows).astype(np.float64, copy=False)  # type: ignore[no-any-return]


class TorchArithmetic(Arithmetic):
    """float64 tensors on a torch device."""

    allows_float32 = False

    def __init__(self, device: str) -> None:
        import torch

        self._torch, self._device = torch, torch.device(device)

    def put(self, values: Array) -> Any:
        return self._torch.tensor(values, device=self._device)

    def get(self, values: Any) -> Array:
        return np.asarray(values.cpu().numpy())

    def symmetric_zeros(self, count: int, width: int) -> Any:
        return self._torch.zeros(count, width * width, dtype=self._torch.float64, device=self._device)

    def gram(self, rows: Any, out: Any) -> None:
        self._torch.mm(rows.T, rows, out=out.view(rows.shape[1], -1))

    def unpack(self, packed: Any, width: int) -> Array:
        return self.get(packed).reshape(width, width).copy()

    def add_product(self, total: Any, left: Any, right: Any) -> None:
        total.addmm_(left, right)

    def times_lower(self, rows: Any, lower: Any) -> Any:
        return rows @ lower

    def row_squares(self, rows: Any) -> Array:
        return self.get(rows.square().sum(1))


NUMPY = Arithmetic()


def arithmetic_on(device: str | None) -> Arithmetic:
    """NumPy for None, and otherwise torch on that device."""
    return NUMPY if device is None else TorchArithmetic(device)
