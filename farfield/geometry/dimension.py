"""Local and global intrinsic dimension, from the distances to nearest neighbours.

Repeated rows are removed first. One image, embedded in two batches or saved at two precisions, gives two rows
that differ in their last bits, and the logarithm of that distance would swamp the estimate.
"""

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, as_rows, spans
from farfield._utils.hashing import digest_bytes
from farfield.geometry.devices import NUMPY, Device, DeviceArray, as_float64, fetch, namespace, send
from farfield.geometry.neighbours import nearest_neighbours
from farfield.geometry.radial import row_norms

LID_NEIGHBOURS = (10, 25, 50, 100)
_POOLED_NEIGHBOURS = 20
_MAX_ROWS, _MAX_QUERIES = 50_000, 10_000

_COARSEST_ROUNDING = 2.0**-7  # a last bit of bfloat16, as a share of the row's length
_MAX_TOLERANCE = 0.05  # as a fraction of the usual distance between neighbours
_FALSE_COPY_PROBABILITY = 1e-3  # that any two distinct rows of a set are taken for copies
_PILOT_ROWS = 256
_COPY_NEIGHBOURS = 100
_SKETCH_WIDTH = 16


def sample_rows(count: int, max_rows: int = _MAX_ROWS) -> Array:
    """Return the indices of all `count` rows, or of a seeded sample of `max_rows` of them, in order."""
    if count <= max_rows:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, max_rows, replace=False))


def dimension_metrics(X: ArrayLike, *, sampled: bool = False, device: Device = NUMPY) -> dict[str, float]:
    """Estimate the local intrinsic dimension (LID) and the global one, by maximum likelihood.

    Rows that are repeated, exactly or but for rounding, count once.

    Parameters
    ----------
    X
        Embeddings of shape (N, d). Of more than 50,000, a seeded sample is used.
    sampled
        Whether `X` is already a `sample_rows` of a larger set. A sample's LID is the mean over at most 10,000
        of its rows.
    device
        Where to search for neighbours.

    Returns
    -------
    dict
        `lid_10`, `lid_25`, `lid_50` and `lid_100` by the number of neighbours, `intrinsic_dimension`, and the
        sample sizes `lid_rows` and `lid_queries`. A metric that needs more neighbours than there are rows is
        NaN.

    Examples
    --------
    >>> generator = np.random.default_rng(0)
    >>> plane = generator.random((500, 2)) @ generator.normal(size=(2, 10))
    >>> round(dimension_metrics(plane)["intrinsic_dimension"])
    2
    """
    rows = as_rows(X)
    if len(rows) > _MAX_ROWS:
        rows, sampled = rows[sample_rows(len(rows))], True
    rows = without_near_copies(device.put(distinct_rows(rows)))
    queries = rows[device.put(sample_rows(len(rows), _MAX_QUERIES))] if sampled else rows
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
    """Sum ln(r_k / r_j) over each point's k neighbours. Skip points whose neighbours are all equally far."""
    if k > logs.shape[1]:
        return np.empty(0)
    sums: Array = (logs[:, k - 1, None] - logs[:, :k]).sum(1)
    return sums[sums > 1e-9]


def distinct_rows(rows: Array) -> Array:
    """Drop the rows that repeat another exactly."""
    positions = {digest_bytes((row + 0.0).tobytes()): index for index, row in enumerate(rows)}  # -0.0 is 0.0
    return rows if len(positions) == len(rows) else rows[sorted(positions.values())]


def without_near_copies(rows: DeviceArray) -> DeviceArray:
    """Drop the rows that differ from an earlier one by rounding alone. Exact repeats must be gone already."""
    if len(rows) < 3:
        return rows
    tolerances = _tolerances(rows)
    suspects = _suspects(rows, tolerances)
    keep = np.ones(len(rows), bool)
    while len(suspects) > 1:  # one round leaves a few of a group with more copies than neighbours
        candidates = rows[send(suspects, like=rows)]
        distances, indices = map(
            fetch, nearest_neighbours(candidates, candidates, min(_COPY_NEIGHBOURS, len(suspects)))
        )
        close = distances <= tolerances[suspects, None]
        is_copy = (close & (indices < np.arange(len(suspects))[:, None])).any(1)
        if not is_copy.any():
            break
        keep[suspects[is_copy]] = False
        suspects = suspects[~is_copy & close[:, 1]]
    return rows if keep.all() else rows[send(np.flatnonzero(keep), like=rows)]


def _pilot(rows: DeviceArray) -> DeviceArray:
    """Sample a few hundred evenly spaced rows."""
    return rows[:: max(1, len(rows) // _PILOT_ROWS)]


def _tolerances(rows: DeviceArray) -> Array:
    """Compute for each row the distance (N,) within which another row counts as its copy.

    In m dimensions, a row whose k-th neighbour is r away has one within s r with a chance of about k s^m.
    Medians over a few rows give r and m, and copies do not move medians far.

    That distance is within rounding, and shorter than chance would give two distinct rows.
    """
    k = min(_COPY_NEIGHBOURS, len(rows) - 1)
    distances = fetch(nearest_neighbours(_pilot(rows), rows, k + 1)[0])[:, 1:]
    ratios = distances[:, (k - 1) // 2] / distances[:, -1]  # half of the neighbours lie within 2^(-1/m) r
    inverse_dimension = -np.log2(np.median(ratios))
    share = min(_MAX_TOLERANCE, (_FALSE_COPY_PROBABILITY / (k * len(rows))) ** inverse_dimension)
    norms = fetch(row_norms(rows))
    last_bit = float(namespace(rows).finfo(rows.dtype).eps) * norms
    tolerances: Array = np.clip(share * np.median(distances[:, -1]), last_bit, _COARSEST_ROUNDING * norms)
    return tolerances


def _suspects(rows: DeviceArray, tolerances: Array) -> Array:
    """Find the rows that may have a copy. A projection only shortens distances, so none is missed."""
    from scipy.spatial import KDTree

    pilot = fetch(as_float64(_pilot(rows)))
    principal_axes = np.linalg.svd(pilot - pilot.mean(0), full_matrices=False)[2][:_SKETCH_WIDTH]
    axes = send(principal_axes.T, like=rows)
    sketch = np.concatenate([fetch(as_float64(rows[span]) @ axes) for span in spans(len(rows), 4096)])
    reach = 1.01 * tolerances.max()
    distances, _ = KDTree(sketch).query(sketch, k=[2], distance_upper_bound=reach)
    return np.flatnonzero(distances[:, 0] <= 1.01 * tolerances)
