"""Local and global intrinsic dimension, from the distances to nearest neighbours."""

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows
from farfield.geometry.copies import distinct_rows, without_near_copies
from farfield.geometry.devices import NUMPY, Device, fetch
from farfield.geometry.neighbours import nearest_neighbours

LID_NEIGHBOURS = (10, 25, 50, 100)
_POOLED_NEIGHBOURS = 20
_MOST_ROWS, _MOST_QUERIES = 50_000, 10_000


def sample_rows(count: int, most: int = _MOST_ROWS) -> Array:
    """The indices of all rows, or of a seeded sample if there are more than `most`, in order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def dimension_metrics(X: ArrayLike, *, sampled: bool = False, device: Device = NUMPY) -> dict[str, float]:
    """`lid_10` to `lid_100` and `intrinsic_dimension` of rows (N, d), with the sizes that they rest on.

    Rows that are repeated, exactly or but for rounding, count once. A metric that needs more neighbours than
    there are rows is NaN. Pass `sampled` if `X` is already a `sample_rows` of a larger set.
    """
    rows = as_rows(X)
    if len(rows) > _MOST_ROWS:
        rows, sampled = rows[sample_rows(len(rows))], True
    rows = without_near_copies(device.put(distinct_rows(rows)))
    queries = rows[device.put(sample_rows(len(rows), _MOST_QUERIES))] if sampled else rows
    neighbours = min(max(LID_NEIGHBOURS) + 1, len(rows))
    distances, _ = nearest_neighbours(queries, rows, neighbours, threads=device.threads)
    logs = np.log(fetch(distances)[:, 1:])  # the nearest is the point itself

    metrics = {}
    for k in LID_NEIGHBOURS:
        sums = _log_ratio_sums(logs, k)
        metrics[f"lid_{k}"] = float(np.mean(k / sums)) if len(sums) else np.nan
    sums = _log_ratio_sums(logs, _POOLED_NEIGHBOURS)
    metrics["intrinsic_dimension"] = float((_POOLED_NEIGHBOURS - 1) / sums.mean()) if len(sums) else np.nan
    return metrics | {"lid_rows": float(len(rows)), "lid_queries": float(len(queries))}


def _log_ratio_sums(logs: Array, k: int) -> Array:
    """Each point's sum of ln(r_k / r_j). Points whose neighbours are all equally far are left out."""
    if k > logs.shape[1]:
        return np.empty(0)
    sums: Array = (logs[:, k - 1, None] - logs[:, :k]).sum(1)
    return sums[sums > 1e-9]
