"""What all rivals share: fitting and scoring in blocks of rows, so that the logits never fill the memory."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from farfield._utils.arrays import Array, require_finite, spans
from farfield.detectors.mahalanobis import RowsEstimator
from farfield.detectors.registry import RIVALS, Needs, NotApplicableError
from farfield.errors import InputError
from farfield.geometry.devices import (
    Device,
    DeviceArray,
    as_array,
    as_float64,
    fetch,
    namespace,
    tile_rows,
)
from farfield.geometry.moments import class_codes

LinearHead = tuple[Array, Array]
"""A weight of shape (K, d) and a bias of shape (K,)."""

Blocks = Callable[[], Iterable[tuple[DeviceArray, DeviceArray]]]
"""Yields the train rows (n, d) block by block on every call, each with its logits (n, K) or None.

They may lie on any one device.
"""

_MAX_NEGATIVE_SHARE = 0.05  # beyond it, the threshold that accepts 95% of ID lies among the inverted scores


class Rival(RowsEstimator):
    """The interface that all rivals share.

    Logits come from `head`, or are passed to `fit` and `score_samples`. What fitting learns is `state_`, a
    mapping of plain arrays. Detectors that search the train rows also keep `bank_`, which may be any array
    that can be sliced by rows, so it need not be in memory.
    """

    needs: ClassVar[Needs] = Needs(logits=True)
    block_entries: ClassVar[int] = 1 << 20
    """The maximum number of entries in a block of rows, or of their logits."""
    head: LinearHead | None = None
    bank_: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for entry in RIVALS.values():
            if cls.__name__ == entry.estimator and cls.__module__.startswith(f"{__package__}."):
                cls.needs = entry.needs

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, logits: ArrayLike | None = None) -> Self:
        """Fit to the train set.

        Parameters
        ----------
        X
            Embeddings of shape (N, d).
        y
            Labels of shape (N,). Only `SHE` needs them.
        logits
            Shape (N, K), in place of those that `head` gives. Detectors that need the head's weights ignore
            them.
        """
        rows = self._rows(X, fitting=True)
        given = self._checked_logits(rows, logits)
        codes = class_codes(y, len(rows))[1] if self.needs.labels and y is not None else None
        offset = (
            logit_offset(self._blocks(rows, given, with_logits=True)) if self.needs.positive_logits else 0
        )
        state = self.learn_with_offset(
            lambda: self._blocks(rows, given, with_logits=self.needs.train_logits), codes, offset
        )
        return self.restore(state, rows)

    def score_samples(self, X: ArrayLike, logits: ArrayLike | None = None) -> Array:
        """Score embeddings (N, d), with `logits` as for `fit`. Higher means more in-distribution."""
        rows = self._rows(X, fitting=False)
        return self._score_checked(rows, self._checked_logits(rows, logits))

    def scorer_on(self, device: Device) -> Callable[[DeviceArray, DeviceArray | None], Array]:
        """Return a `score_samples` for rows and logits that are on `device`. It does not check its input.

        The head and the state are sent once, and so is a bank that fits there.
        """
        moved = copy.copy(self)
        moved.state_ = {name: device.put(values) for name, values in self.state_.items()}
        if self.head is not None:
            weight, bias = self._linear_head()
            moved.head = device.put(weight), device.put(bias)
        if self.bank_ is not None and device.name and 4 * math.prod(self.bank_.shape) <= device.memory:
            moved.bank_ = device.put(self.bank_[:])
        return moved._score_checked

    def _score_checked(self, rows: DeviceArray, given: DeviceArray | None) -> Array:
        """Score validated rows block by block, and return the scores (N,) in NumPy."""
        blocks = self._blocks(rows, None if self.needs.head else given, with_logits=self.needs.logits)
        if "offset" in self.state_:
            blocks = ((block, logits - self.state_["offset"]) for block, logits in blocks)
        return np.concatenate([fetch(self._score(as_float64(block), logits)) for block, logits in blocks])

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        """Compute `state_` in NumPy, from train rows that need not fit in memory and their class codes."""
        return {}

    def learn_with_offset(self, blocks: Blocks, codes: Array | None, offset: float) -> dict[str, Array]:
        """Call `learn` with `offset` taken from every logit, and record it so that scoring does the same."""
        if not offset:
            return self.learn(blocks, codes)
        raised = copy.copy(self)
        if self.head is not None:
            weight, bias = self._linear_head()
            raised.head = weight, bias - offset
        state = raised.learn(
            lambda: ((rows, None if logits is None else logits - offset) for rows, logits in blocks()), codes
        )
        return state | {"offset": np.array([offset])}

    def restore(self, state: dict[str, Array], bank: Any = None) -> Self:
        """Mark the detector as fitted, with the `state` from `learn` and the train rows as `bank`."""
        self.state_ = state
        self.bank_ = bank if self.needs.searches_train else None
        return self

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        """Score one block of float64 rows (n, d), with their logits (n, K) if the detector needs them."""
        raise NotImplementedError

    def _linear_head(self) -> LinearHead:
        """Return the head in float64, or raise `NotApplicableError` if there is none."""
        if self.head is None:
            raise NotApplicableError(f"{type(self).__name__} needs a linear head: its weight and its bias.")
        return as_float64(as_array(self.head[0])), as_float64(as_array(self.head[1]))

    def _checked_logits(self, rows: Array, logits: ArrayLike | None) -> Array | None:
        """Validate and return the caller's logits. Return None if the head gives them or none are needed."""
        if not self.needs.logits:
            return None
        if logits is None or self.needs.head:
            weight, _ = self._linear_head()
            if weight.shape[1:] != rows.shape[1:]:
                raise InputError(
                    f"The head's weight must have the shape (classes, {rows.shape[1]}), not {weight.shape}."
                )
            return None
        given = np.asarray(logits)
        if given.ndim != 2 or not given.size:
            raise InputError(f"logits must have the shape (rows, classes), not {given.shape}.")
        if len(given) != len(rows):
            raise InputError(f"There are {len(rows)} rows, but logits for {len(given)}.")
        require_finite(given, "logits")
        return given

    def _blocks(
        self, rows: DeviceArray, given: DeviceArray | None, *, with_logits: bool
    ) -> Iterator[tuple[DeviceArray, DeviceArray]]:
        """Split rows into blocks, each paired with its logits or with None."""

        def parts(classes: int) -> Iterator[slice]:
            columns = max(rows.shape[1], classes)
            return spans(
                len(rows), tile_rows(columns, like=rows, min_rows=64, host_entries=self.block_entries)
            )

        if not with_logits:
            return ((rows[span], None) for span in parts(0))
        if given is not None:
            return ((rows[span], as_float64(given[span])) for span in parts(given.shape[1]))
        weight, bias = self._linear_head()
        return ((rows[span], as_float64(rows[span]) @ weight.T + bias) for span in parts(len(weight)))


def top_logit(logits: DeviceArray) -> DeviceArray:
    return namespace(logits).max(logits, axis=1)


def logit_offset(blocks: Iterable[tuple[DeviceArray, DeviceArray]]) -> float:
    """Compute the constant to take from all logits so that the top ones are positive, or 0 if they are.

    Cross-entropy training leaves the mean logit near 0, which ViM, NNGuide and NECO rely on. A binary loss
    leaves it near -10. Taking it away changes no probability.
    """
    parts = [(fetch(top_logit(logits)), fetch(logits.mean(1))) for _, logits in blocks]
    tops, means = map(np.concatenate, zip(*parts, strict=True))
    if np.mean(tops < 0) <= _MAX_NEGATIVE_SHARE:
        return 0.0
    return float(min(means.mean(), tops.min()))


def energy(logits: DeviceArray) -> DeviceArray:
    """Compute the logsumexp (n,) of logits (n, K)."""
    xp = namespace(logits)
    top = top_logit(logits)
    return top + xp.log(xp.sum(xp.exp(logits - top[:, None]), axis=1))


def softmax(logits: DeviceArray) -> DeviceArray:
    xp = namespace(logits)
    powers = xp.exp(logits - top_logit(logits)[:, None])
    return powers / xp.sum(powers, axis=1, keepdims=True)


def train_mean(blocks: Blocks) -> Array:
    """Compute the mean (d,) of the train rows, in float64."""
    total: Any = 0
    count = 0
    for rows, _ in blocks():
        xp = namespace(rows)
        total = total + xp.sum(rows, axis=0, dtype=xp.float64)
        count += len(rows)
    return fetch(total / count)


def ratio(numerator: DeviceArray, denominator: DeviceArray) -> DeviceArray:
    """Divide, with 0 as the result where the denominator is not positive."""
    return numerator / namespace(denominator).where(denominator > 0, denominator, math.inf)


def require_count(name: str, value: object) -> None:
    """Raise `InputError` unless `value` is a whole number of at least 1."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def require_share(name: str, value: object) -> None:
    """Raise `InputError` unless `value` is above 0 and at most 1."""
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f"{name} must be a share above 0 and at most 1, not {value!r}.")
