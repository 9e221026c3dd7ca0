"""Rivals that see only the logits."""

import numpy as np
from scipy.special import softmax

from farfield._utils.arrays import Array
from farfield.detectors.rivals.base import LinearHead, Rival, energy, require_count


class MaxSoftmax(Rival):
    """The largest class probability."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: Array, logits: Array) -> Array:
        return np.asarray(softmax(logits, axis=1).max(1))


class MaxLogit(Rival):
    """The largest logit."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: Array, logits: Array) -> Array:
        return np.asarray(logits.max(1))


class Energy(Rival):
    """logsumexp of the logits."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: Array, logits: Array) -> Array:
        return energy(logits)


class GEN(Rival):
    """Minus the generalised entropy, the sum of (p (1 - p))^gamma over the `top` most probable classes."""

    def __init__(self, head: LinearHead | None = None, *, gamma: float = 0.1, top: int = 100) -> None:
        self.head = head
        self.gamma = gamma
        self.top = top

    def _score(self, rows: Array, logits: Array) -> Array:
        require_count("top", self.top)
        ascending = np.sort(softmax(logits, axis=1), axis=1)
        rest = 1 - ascending
        rest[:, -1] = ascending[:, :-1].sum(1)  # 1 - p would round to 0 for a confident row
        return np.asarray(-((ascending * rest)[:, -self.top :] ** self.gamma).sum(1))
