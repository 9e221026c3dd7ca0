"""Rivals that see only the logits."""

from farfield.detectors.rivals.base import LinearHead, Rival, energy, require_count, softmax, top_logit
from farfield.geometry.devices import DeviceArray, namespace


class MaxSoftmax(Rival):
    """Scores by the largest class probability (MSP).

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.

    Examples
    --------
    >>> import numpy as np
    >>> X, head = np.array([[4.0, 0.0], [1.0, 1.0]]), (np.eye(2), np.zeros(2))
    >>> MaxSoftmax(head).fit(X).score_samples(X).round(2).tolist()
    [0.98, 0.5]
    """

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return namespace(logits).max(softmax(logits), axis=1)


class MaxLogit(Rival):
    """Scores by the largest logit.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.

    Examples
    --------
    >>> import numpy as np
    >>> X, head = np.array([[4.0, 0.0], [1.0, 1.0]]), (np.eye(2), np.zeros(2))
    >>> MaxLogit(head).fit(X).score_samples(X).round(2).tolist()
    [4.0, 1.0]
    """

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return top_logit(logits)


class Energy(Rival):
    """Scores by the logsumexp of the logits, which these modules call the energy.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.

    Examples
    --------
    >>> import numpy as np
    >>> X, head = np.array([[4.0, 0.0], [1.0, 1.0]]), (np.eye(2), np.zeros(2))
    >>> Energy(head).fit(X).score_samples(X).round(2).tolist()
    [4.02, 1.69]
    """

    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        return energy(logits)


class GEN(Rival):
    """Scores by minus the generalised entropy, the sum of (p (1 - p))^gamma over class probabilities p.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.
    gamma
        The exponent. A small one gives more weight to small probabilities.
    top
        How many of the most probable classes enter the sum.

    Examples
    --------
    >>> import numpy as np
    >>> X, head = np.array([[4.0, 0.0], [1.0, 1.0]]), (np.eye(2), np.zeros(2))
    >>> GEN(head).fit(X).score_samples(X).round(2).tolist()
    [-1.34, -1.74]
    """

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
