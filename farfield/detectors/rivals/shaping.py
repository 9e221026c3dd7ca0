"""Rivals that clip, prune or scale a row, and then take the energy of the head's output."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Real

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.registry import NotApplicableError
from farfield.detectors.rivals.base import Blocks, LinearHead, Rival, energy, ratio
from farfield.errors import InputError
from farfield.geometry.devices import (
    DeviceArray,
    fetch,
    namespace,
    smallest_columns,
)

_BINS = 1 << 16
# The bins in ascending order of value. The upper half holds the negative floats, whose order is reversed.
_ASCENDING = np.r_[_BINS - 1 : _BINS // 2 - 1 : -1, : _BINS // 2]


class _Shaping(Rival):
    """The base of rivals that change the activations before the head sees them."""

    percentile: float

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        """Return the changed activations (n, d)."""
        raise NotImplementedError

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        weight, bias = self._linear_head()
        return energy(self._shape(rows) @ weight.T + bias)

    def _fraction(self) -> float:
        """Return `percentile` as a fraction. pytorch-ood writes 0.9 and OpenOOD 90, and both work."""
        if isinstance(self.percentile, Real) and 0 <= self.percentile < 100 and self.percentile != 1:
            return self.percentile if self.percentile < 1 else self.percentile / 100
        raise InputError(
            f"{type(self).__name__}'s percentile must be a share below 1, such as 0.9, or a percentage "
            f"between 1 and 100, such as 90. It is {self.percentile!r}."
        )


class ReAct(_Shaping):
    """Scores by the energy, after clipping the activations from above.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,).
    percentile
        The percentile of all train activations to clip at. Either a fraction, such as 0.9, or a percentage,
        such as 90.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = ReAct(head).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.9) -> None:
        self.head = head
        self.percentile = percentile

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        self._linear_head()
        ceiling = quantile_in_blocks(lambda: (rows for rows, _ in blocks()), self._fraction())
        return {"ceiling": np.array([ceiling])}

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        return namespace(rows).minimum(rows, self.state_["ceiling"])


class _Sharpening(_Shaping):
    """The base of ASH and SCALE, which are defined only for non-negative activations."""

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        self._linear_head()
        if any(rows.min() < 0 for rows, _ in blocks()):
            raise NotApplicableError(
                f"{type(self).__name__} is defined for non-negative features, and these have negative values."
            )
        return {}

    def _prune(self, rows: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Zero all but each row's top values. Also return exp(sum before / sum after) as (n, 1)."""
        width = rows.shape[1]
        dropped = min(round(width * self._fraction()), width - 1)
        xp = namespace(rows)
        top = xp.arange(len(rows), device=rows.device)[:, None], smallest_columns(-rows, width - dropped)
        pruned = xp.zeros_like(rows)
        pruned[top] = rows[top]
        return pruned, xp.exp(ratio(rows.sum(1), pruned.sum(1)))[:, None]


class ASH(_Sharpening):
    """Scores by ASH-S: the energy of a row's top values alone, scaled by exp(the row's sum / their sum).

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,).
    percentile
        Each row's values below this become 0. Either a fraction, such as 0.9, or a percentage, such
        as 90.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = ASH(head, percentile=0.5).fit(X).score_samples([X[0], [0.2, 0.2, 0.2, 0.2]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.9) -> None:
        self.head = head
        self.percentile = percentile

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        pruned, factor = self._prune(rows)
        return pruned * factor


class SCALE(_Sharpening):
    """Scores by the energy of a whole row, scaled by exp(its sum / the sum of its top values).

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,).
    percentile
        The percentile of each row above which its top values lie. Either a fraction, such as 0.9, or a
        percentage, such as 90.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = SCALE(head, percentile=0.5).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.85) -> None:
        self.head = head
        self.percentile = percentile

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        _, factor = self._prune(rows)
        return rows * factor


def quantile_in_blocks(blocks: Callable[[], Iterable[DeviceArray]], fraction: float) -> float:
    """Compute the exact `np.quantile` of all entries of all blocks, with one block in memory at a time.

    The first pass counts values by the leading 16 bits of their float32 form. The second counts each distinct
    value, but only in the one or two bins that hold the answer.
    """
    counts = np.zeros(_BINS, np.int64)
    for block in blocks():
        counts += fetch(namespace(block).bincount(_bins(block).reshape(-1), minlength=_BINS))
    cumulative = counts[_ASCENDING].cumsum()
    position = fraction * (cumulative[-1] - 1)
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
    """Return the leading 16 bits of each value's float32 form."""
    xp = namespace(block)
    return (xp.astype(block, xp.float32, copy=False).view(xp.int32) >> 16) & (_BINS - 1)
