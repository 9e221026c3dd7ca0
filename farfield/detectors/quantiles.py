"""An exact quantile of more values than fit in memory, in two passes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from farfield.geometry.devices import (
    DeviceArray,
    fetch,
    namespace,
)

_BINS = 1 << 16
# The bins by ascending value. The upper half has the sign bit set, and there more means lower.
_ASCENDING = np.r_[_BINS - 1 : _BINS // 2 - 1 : -1, : _BINS // 2]


def quantile_in_blocks(blocks: Callable[[], Iterable[DeviceArray]], share: float) -> float:
    """`np.quantile` of all entries of all blocks.

    The first pass counts values by the leading 16 bits of their float32 form. The second counts each distinct
    value, but only in the one or two bins that hold the answer.
    """
    counts = np.zeros(_BINS, np.int64)
    for block in blocks():
        counts += fetch(namespace(block).bincount(_bins(block).reshape(-1), minlength=_BINS))
    cumulative = counts[_ASCENDING].cumsum()
    position = share * (cumulative[-1] - 1)
    ranks = np.array([math.floor(position), math.ceil(position)])
    first, last = np.searchsorted(cumulative, ranks, side="right")

    tally = Counter[float]()
    for block in blocks():
        bins = _bins(block)
        wanted = fetch(block[(bins == int(_ASCENDING[first])) | (bins == int(_ASCENDING[last]))])
        distinct, repeats = np.unique(wanted, return_counts=True)
        tally.update(dict(zip(distinct.tolist(), repeats.tolist(), strict=True)))
    values = sorted(tally)
    below = cumulative[first] - counts[_ASCENDING[first]]
    lower, upper = np.searchsorted(below + np.cumsum([tally[value] for value in values]), ranks, side="right")
    return float(values[lower] + (position - ranks[0]) * (values[upper] - values[lower]))


def _bins(block: DeviceArray) -> DeviceArray:
    xp = namespace(block)
    return (xp.astype(block, xp.float32, copy=False).view(xp.int32) >> 16) & (_BINS - 1)
