"""What all rivals share: fitting and scoring in blocks of rows, so that the logits never fill the memory."""

from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from farfield._utils.arrays import Array, require_finite, spans
from farfield.detectors.mahalanobis import RowsEstimator
from farfield.detectors.registry import RIVALS, Needs
from farfield.errors import InputError
from farfield.geometry.moments import class_codes

LinearHead = tuple[Array, Array]
"""A weight of shape (K, d) and a bias of shape (K,)."""

Blocks = Callable[[], Iterable[tuple[Array, Any]]]
"""Gives the train rows block by block, as often as it is called, with their logits if those are needed."""


class NotApplicableError(InputError):
    """The detector is not defined for these features."""


class Rival(RowsEstimator):
    """The interface that all rivals share.

    Logits come from `head`, or are passed to `fit` and `score_samples`. What fitting learns is `state_`, a
    mapping of plain arrays. Detectors that search the train rows also keep `bank_`, which may be any array
    that can be sliced by rows, so it need not be in memory.
    """

    needs: ClassVar[Needs] = Needs(logits=True)
    block_entries: ClassVar[int] = 1 << 20
    """The most entries in a block of rows, or of their logits."""
    head: LinearHead | None = None
    bank_: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for entry in RIVALS.values():
            if cls.__name__ == entry.estimator and cls.__module__.startswith(f"{__package__}."):
                cls.needs = entry.needs

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, logits: ArrayLike | None = None) -> Self:
        """Fit to rows of shape (N, d). Only `SHE` needs the labels."""
        rows = self._rows(X, fitting=True)
        given = self._checked_logits(rows, logits)
        codes = class_codes(y, len(rows))[1] if self.needs.labels and y is not None else None
        state = self.learn(lambda: self._blocks(rows, given, with_logits=self.needs.train_logits), codes)
        return self.restore(state, rows)

    def score_samples(self, X: ArrayLike, logits: ArrayLike | None = None) -> Array:
        """One score for each row. Higher means more in-distribution."""
        rows = self._rows(X, fitting=False)
        blocks = self._blocks(rows, self._checked_logits(rows, logits), with_logits=self.needs.logits)
        return np.concatenate([self._score(block.astype(np.float64), logits) for block, logits in blocks])

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        """The state, from train rows that need not fit in memory. `codes` are their classes, from 0."""
        return {}

    def restore(self, state: dict[str, Array], bank: Any = None) -> Self:
        """Become fitted, with what `learn` returned."""
        self.state_ = state
        self.bank_ = bank if self.needs.searches_train else None
        return self

    def _score(self, rows: Array, logits: Any) -> Array:
        raise NotImplementedError

    def _linear_head(self) -> LinearHead:
        if self.head is None:
            raise NotApplicableError(f"{type(self).__name__} needs a linear head: its weight and its bias.")
        return np.asarray(self.head[0], np.float64), np.asarray(self.head[1], np.float64)

    def _checked_logits(self, rows: Array, logits: ArrayLike | None) -> Array | None:
        """The caller's logits if they are to be used, or None if the head gives them or none are needed."""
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

    def _blocks(self, rows: Array, given: Array | None, *, with_logits: bool) -> Iterator[tuple[Array, Any]]:
        def parts(classes: int) -> Iterator[slice]:
            return spans(len(rows), max(64, self.block_entries // max(rows.shape[1], classes)))

        if not with_logits:
            return ((rows[span], None) for span in parts(0))
        if given is not None:
            return ((rows[span], given[span].astype(np.float64)) for span in parts(given.shape[1]))
        weight, bias = self._linear_head()
        return ((rows[span], rows[span] @ weight.T + bias) for span in parts(len(weight)))


def energy(logits: Array) -> Array:
    return np.asarray(logsumexp(logits, axis=1))


def train_mean(blocks: Blocks) -> Array:
    sums, counts = zip(*((rows.sum(0, dtype=np.float64), len(rows)) for rows, _ in blocks()), strict=True)
    return np.asarray(np.sum(sums, 0) / sum(counts))


def ratio(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is not positive."""
    return np.asarray(np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > 0))


def require_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def require_share(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f"{name} must be a share above 0 and at most 1, not {value!r}.")
