"""Finding rows that repeat an earlier row, exactly or but for rounding.

One image, embedded in two batches or saved at two precisions, gives two rows that differ in their last bits.
The logarithm of that distance would swamp an estimate of the intrinsic dimension.
"""

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import digest_bytes
from farfield.geometry.devices import DeviceArray, as_float64, fetch, namespace, send
from farfield.geometry.neighbours import nearest_neighbours
from farfield.geometry.radial import row_norms

_COARSEST_ROUNDING = 2.0**-7  # a last bit of bfloat16, as a share of the row's length
_LARGEST_SHARE = 0.05  # of the usual distance between neighbours
_CHANCE = 1e-3  # that any two distinct rows of a set are taken for copies
_PILOT_ROWS = 256
_NEIGHBOURS = 100
_SKETCH_WIDTH = 16


def distinct_rows(rows: Array) -> Array:
    """The rows without their exact repeats."""
    positions = {digest_bytes((row + 0.0).tobytes()): index for index, row in enumerate(rows)}  # -0.0 is 0.0
    return rows if len(positions) == len(rows) else rows[sorted(positions.values())]


def without_near_copies(rows: DeviceArray) -> DeviceArray:
    """Distinct rows, without those that differ from an earlier one by rounding alone."""
    if len(rows) < 3:
        return rows
    tolerances = _tolerances(rows)
    suspects = _suspects(rows, tolerances)
    keep = np.ones(len(rows), bool)
    while len(suspects) > 1:  # one round leaves a few of a group that has more than _NEIGHBOURS copies
        candidates = rows[send(suspects, like=rows)]
        distances, indices = map(
            fetch, nearest_neighbours(candidates, candidates, min(_NEIGHBOURS, len(suspects)))
        )
        close = distances <= tolerances[suspects, None]
        is_copy = (close & (indices < np.arange(len(suspects))[:, None])).any(1)
        if not is_copy.any():
            break
        keep[suspects[is_copy]] = False
        suspects = suspects[~is_copy & close[:, 1]]
    return rows if keep.all() else rows[send(np.flatnonzero(keep), like=rows)]


def _pilot(rows: DeviceArray) -> DeviceArray:
    return rows[:: max(1, len(rows) // _PILOT_ROWS)]


def _tolerances(rows: DeviceArray) -> Array:
    """How near to each row its copies lie: within rounding, and nearer than chance would put another row.

    In m dimensions, a row whose k-th neighbour is r away has one within s r with a chance of about k s^m.
    Medians over a few rows give r and m, and copies do not move medians far.
    """
    k = min(_NEIGHBOURS, len(rows) - 1)
    distances = fetch(nearest_neighbours(_pilot(rows), rows, k + 1)[0])[:, 1:]
    ratios = distances[:, (k - 1) // 2] / distances[:, -1]  # half of the neighbours lie within 2^(-1/m) r
    inverse_dimension = -np.log2(np.median(ratios))
    share = min(_LARGEST_SHARE, (_CHANCE / (k * len(rows))) ** inverse_dimension)
    norms = fetch(row_norms(rows))
    last_bit = float(namespace(rows).finfo(rows.dtype).eps) * norms
    tolerances: Array = np.clip(share * np.median(distances[:, -1]), last_bit, _COARSEST_ROUNDING * norms)
    return tolerances


def _suspects(rows: DeviceArray, tolerances: Array) -> Array:
    """The rows that may have a copy. A projection only shortens distances, so it misses none."""
    from scipy.spatial import KDTree

    pilot = fetch(as_float64(_pilot(rows)))
    principal_axes = np.linalg.svd(pilot - pilot.mean(0), full_matrices=False)[2][:_SKETCH_WIDTH]
    axes = send(principal_axes.T, like=rows)
    sketch = np.concatenate([fetch(as_float64(rows[span]) @ axes) for span in spans(len(rows), 4096)])
    reach = 1.01 * tolerances.max()
    distances, _ = KDTree(sketch).query(sketch, k=[2], distance_upper_bound=reach)
    return np.flatnonzero(distances[:, 0] <= 1.01 * tolerances)
