"""Rivals that see only the logits."""

from farfield.detectors.rivals.base import LinearHead, Rival, energy, require_count, softmax, top_logit
from farfield.geometry.devices import DeviceArray, namespace


class MaxSoftmax(Rival):
    """The largest class probability."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return namespace(logits).max(softmax(logits), axis=1)


class MaxLogit(Rival):
    """The largest logit."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return top_logit(logits)


class Energy(Rival):
    """logsumexp of the logits."""

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return energy(logits)


class GEN(Rival):
    """Minus the generalised entropy, the sum of (p (1 - p))^gamma over the `top` most probable classes."""

    def __init__(self, head: LinearHead | None = None, *, gamma: float = 0.1, top: int = 100) -> None:
        self.head = head
        self.gamma = gamma
        self.top = top

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        require_count("top", self.top)
        ascending = namespace(logits).sort(softmax(logits), axis=1, stable=False)
        rest = 1 - ascending
        rest[:, -1] = ascending[:, :-1].sum(1)  # 1 - p would round to 0 for a confident row
        return -((ascending * rest)[:, -self.top :] ** self.gamma).sum(1)
