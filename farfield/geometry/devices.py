"""Where the analysis computes: in NumPy on the CPU, or in torch on a GPU.

The analysis is written once, against the array API. A function finds its library with `namespace`, and its
results lie where its arguments did. Arrays cross to a device only through `Device.put` and `send`, and come
back only through `fetch`. The few operations that the standard lacks are at the end of this file.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from array_api_compat import is_torch_array

from farfield._utils.arrays import Array, even_spans

Item = TypeVar("Item")
Result = TypeVar("Result")

DeviceArray = Any
"""A NumPy array or a torch tensor. They share no base class."""

_CACHE_ENTRIES = 1 << 18
_GPU_TILE_ENTRIES = 1 << 26
_HOST_BYTES = 1 << 30
_FAST_NVIDIA = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}  # P100, V100, A100, H100, B200 and their kin
_FAST_AMD = ("gfx906", "gfx908", "gfx90a", "gfx94", "gfx95")  # Instinct


@dataclass(frozen=True)
class Device:
    """A torch device by its `name`, or NumPy for None. `threads` is how many cores the work may use."""

    name: str | None = None
    threads: int = 1

    def put(self, values: DeviceArray) -> DeviceArray:
        """Copy the values to this device, unless they are there already."""
        return values if self.name is None else _to_torch(values, self.name)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function to each item, in order. NumPy gets our threads, and torch has its own."""
        return in_threads(function, items, self.threads if self.name is None else 1)

    def split_rows(self, count: int, max_rows: int) -> list[slice]:
        """Split `count` rows into slices of at most `max_rows`, evenly among the threads.

        On a torch device, slices are up to 64 times as long.
        """
        if self.name is not None:
            return even_spans(count, 64 * max_rows)
        rounds = -(-count // (self.threads * max_rows))
        return even_spans(count, -(-count // max(1, self.threads * rounds)))

    @property
    def memory(self) -> int:
        """Return how many bytes a step may plan to hold at once, apart from its temporaries."""
        if self.name is None or self.name == "cpu":
            return _HOST_BYTES
        import torch

        free, _ = torch.cuda.mem_get_info(self.name)
        reusable = torch.cuda.memory_reserved(self.name) - torch.cuda.memory_allocated(self.name)
        return int(free + reusable) // 3

    def release_memory(self) -> None:
        """Free the GPU memory that torch has cached, since a training process may need it."""
        if self.name not in (None, "cpu"):
            import torch

            torch.cuda.empty_cache()


NUMPY = Device()


def has_fast_float64() -> bool:
    """Check whether there is a GPU that multiplies float64 at about half its float32 rate, or faster.

    Most others do so at a 32nd or a 64th, which is no faster than the cores beside them.
    """
    import torch

    if not torch.cuda.is_available():
        return False
    if torch.version.hip:
        return str(torch.cuda.get_device_properties(0).gcnArchName).startswith(_FAST_AMD)
    return torch.cuda.get_device_capability(0) in _FAST_NVIDIA


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Apply a function to each item in threads, and return the results in order.

    The first failure cancels the calls that have not started.
    """
    if threads == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def namespace(array: DeviceArray) -> Any:
    """Return the array API namespace of the library that holds `array`: NumPy's or torch's."""
    if not is_torch_array(array):
        return np
    from array_api_compat import torch

    return torch


def send(values: DeviceArray, *, like: DeviceArray) -> DeviceArray:
    """Copy the values to the device that holds `like`, unless they are there already."""
    return _to_torch(values, like.device) if is_torch_array(like) else values


def fetch(array: DeviceArray) -> Array:
    """Convert an array on any device to NumPy."""
    return np.asarray(array.cpu().numpy() if is_torch_array(array) else array)


def _to_torch(values: DeviceArray, device: Any) -> DeviceArray:
    import torch

    if not is_torch_array(values):
        values = np.require(values, requirements=["C", "W"])  # torch refuses reversed and read-only arrays
    return torch.asarray(values, device=device)


def zeros(shape: tuple[int, ...], *, like: DeviceArray) -> DeviceArray:
    """Create float64 zeros on the device that holds `like`."""
    xp = namespace(like)
    return xp.zeros(shape, dtype=xp.float64, device=like.device)


def as_array(values: Any) -> DeviceArray:
    """Convert anything but a torch tensor to a NumPy array."""
    return values if is_torch_array(values) else np.asarray(values)


def as_float64(array: DeviceArray) -> DeviceArray:
    xp = namespace(array)
    return xp.astype(array, xp.float64, copy=False)


def tile_rows(
    columns: int, *, like: DeviceArray, min_rows: int = 1, host_entries: int = _CACHE_ENTRIES
) -> int:
    """Choose how many rows to compute at once: few enough for a CPU's cache, or enough to fill a GPU.

    In NumPy, a temporary of that many rows and `columns` columns has about `host_entries` entries.
    """
    entries = _GPU_TILE_ENTRIES if is_torch_array(like) else host_entries
    return max(min_rows, entries // max(columns, 1))


def sum_by_class(rows: DeviceArray, codes: DeviceArray, classes: int) -> DeviceArray:
    """Sum float64 rows (N, d) by their class codes (N,), into (classes, d)."""
    if is_torch_array(rows):
        return zeros((classes, rows.shape[1]), like=rows).index_add_(0, codes, rows)
    from scipy import sparse

    members = sparse.csr_array((np.ones(len(rows)), (codes, np.arange(len(rows)))), (classes, len(rows)))
    return members @ rows


def cholesky(matrix: DeviceArray) -> DeviceArray | None:
    """Return the lower Cholesky factor, or None if the matrix is not positive definite."""
    xp = namespace(matrix)
    try:
        return xp.linalg.cholesky(matrix)
    except xp.linalg.LinAlgError:
        return None


def triangle_of_qr(matrix: DeviceArray) -> DeviceArray:
    """Compute only the R of a QR decomposition, which is half the work."""
    factors = namespace(matrix).linalg.qr(matrix, mode="r")
    return factors.R if is_torch_array(matrix) else factors


def smallest_columns(values: DeviceArray, count: int) -> DeviceArray:
    """Find the column indices (n, count) of each row's `count` smallest values, in no order.

    In NumPy, selecting is ten times as slow as taking minima. So the columns are dealt into small groups, and
    only the `count` groups with the lowest minima, which must hold the answer, are searched.
    """
    if is_torch_array(values):
        return values.topk(count, dim=1, largest=False, sorted=False).indices
    size = int(np.sqrt(values.shape[1] / count))
    if size < 3:
        return np.argpartition(values, count - 1, axis=1)[:, :count]
    groups = values.shape[1] // size
    minima = values[:, : groups * size].reshape(len(values), size, groups).min(1)
    best = np.argpartition(minima, count - 1, axis=1)[:, :count]
    rest = np.tile(np.arange(groups * size, values.shape[1]), (len(values), 1))
    columns = np.hstack([*(best + member * groups for member in range(size)), rest])
    within = np.argpartition(np.take_along_axis(values, columns, 1), count - 1, axis=1)[:, :count]
    return np.take_along_axis(columns, within, 1)
