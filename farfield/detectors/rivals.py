"""The detectors that Mahalanobis is judged against. For all, a higher score means more in-distribution."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax

from farfield._utils.arrays import Array, as_rows, spans
from farfield._utils.hashing import JsonObject
from farfield.detectors.mahalanobis import RowsEstimator
from farfield.detectors.registry import RIVALS, Needs
from farfield.errors import InputError, require_known
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map, row_norms

LinearHead = tuple[Array, Array]
"""A weight of shape (K, d) and a bias of shape (K,)."""

Blocks = Callable[[], Iterable[tuple[Array, Any]]]
"""Gives the train rows with their logits, block by block, as often as it is called."""

_BANK_BYTES = 64 << 20


class NotApplicableError(InputError):
    """The detector is not defined for these features."""


class Rival(RowsEstimator):
    """The interface that all rivals share.

    Logits come from `head`, or are passed to `fit` and `score_samples`. What fitting learns is `state_`, a
    mapping of plain arrays. Detectors that search the train rows also keep `bank_`, which may be any array
    that can be sliced by rows, so it need not be in memory.
    """

    needs: ClassVar[Needs] = Needs(logits=True)
    head: LinearHead | None = None
    bank_: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for entry in RIVALS.values():
            if (__name__, entry.estimator) == (cls.__module__, cls.__name__):
                cls.needs = entry.needs

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, logits: ArrayLike | None = None) -> Self:
        """Fit to rows of shape (N, d). No rival needs the labels."""
        rows = self._rows(X, fitting=True)
        given = self._logits(rows, logits)
        return self.restore(self.learn(lambda: [(rows, given)]), rows)

    def score_samples(self, X: ArrayLike, logits: ArrayLike | None = None) -> Array:
        rows = self._rows(X, fitting=False)
        return self._score(rows.astype(np.float64), self._logits(rows, logits))

    def learn(self, blocks: Blocks) -> dict[str, Array]:
        """The state, from train rows that need not fit in memory."""
        return {}

    def restore(self, state: dict[str, Array], bank: Any = None) -> Self:
        """Become fitted, with what `learn` returned."""
        self.state_, self.bank_ = state, bank if self.needs.searches_train else None
        return self

    def _score(self, rows: Array, logits: Any) -> Array:
        raise NotImplementedError

    def _linear_head(self) -> LinearHead:
        if self.head is None:
            raise NotApplicableError(f"{type(self).__name__} needs a linear head: its weight and its bias.")
        return np.asarray(self.head[0], np.float64), np.asarray(self.head[1], np.float64)

    def _logits(self, rows: Array, given: ArrayLike | None) -> Array | None:
        if not self.needs.logits:
            return None
        if given is None or self.needs.head:
            weight, bias = self._linear_head()
            return np.asarray(rows @ weight.T + bias)
        if len(logits := as_rows(given, "logits")) != len(rows):
            raise InputError(f"There are {len(rows)} rows, but logits for {len(logits)}.")
        return logits.astype(np.float64)

    def _unit_bank(self) -> Iterator[tuple[slice, Array]]:
        for span in spans(len(self.bank_), max(1, _BANK_BYTES // (8 * self.bank_.shape[1]))):
            yield span, radial_map(self.bank_[span], 1)


def _energy(logits: Array) -> Array:
    return np.asarray(logsumexp(logits, axis=1))


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


class _OfLogits(Rival):
    def __init__(self, head: LinearHead | None = None) -> None:
        self.head = head


class MaxSoftmax(_OfLogits):
    """The largest class probability."""

    def _score(self, rows: Array, logits: Array) -> Array:
        return np.asarray(softmax(logits, axis=1).max(1))


class MaxLogit(_OfLogits):
    """The largest logit."""

    def _score(self, rows: Array, logits: Array) -> Array:
        return np.asarray(logits.max(1))


class Energy(_OfLogits):
    """logsumexp of the logits."""

    def _score(self, rows: Array, logits: Array) -> Array:
        return _energy(logits)


class GEN(Rival):
    """Minus the generalised entropy, the sum of (p (1 - p))^gamma over the `top` most probable classes."""

    def __init__(self, head: LinearHead | None = None, *, gamma: float = 0.1, top: int = 100) -> None:
        self.head, self.gamma, self.top = head, gamma, top

    def _score(self, rows: Array, logits: Array) -> Array:
        _require_count("top", self.top)
        ascending = np.sort(softmax(logits, axis=1), axis=1)
        rest = 1 - ascending
        rest[:, -1] = ascending[:, :-1].sum(1)  # 1 - p would round to 0 for a confident row
        return np.asarray(-((ascending * rest)[:, -self.top :] ** self.gamma).sum(1))


class KNN(Rival):
    """Minus the distance to the `k`-th nearest train row, with all rows scaled to length 1."""

    def __init__(self, *, k: int = 50) -> None:
        self.k = k

    def _score(self, rows: Array, logits: None) -> Array:
        _require_count("k", self.k)
        distances, _ = nearest_in_blocks(
            radial_map(rows, 1), (block for _, block in self._unit_bank()), self.k
        )
        return -distances[:, -1]


class NNGuide(Rival):
    """The energy, times the mean of the `k` largest products of a train row's energy and its cosine."""

    def __init__(self, head: LinearHead | None = None, *, k: int = 10) -> None:
        self.head, self.k = head, k

    def learn(self, blocks: Blocks) -> dict[str, Array]:
        return {"energies": np.concatenate([_energy(logits) for _, logits in blocks()])}

    def _score(self, rows: Array, logits: Array) -> Array:
        _require_count("k", self.k)
        units, k = radial_map(rows, 1), min(self.k, len(self.bank_))
        best = np.full((len(rows), k), -np.inf)
        for span, block in self._unit_bank():
            block *= self.state_["energies"][span, None]
            for few in spans(len(rows), max(1, (1 << 22) // len(block))):
                best[few] = np.partition(np.hstack([best[few], units[few] @ block.T]), -k, axis=1)[:, -k:]
        return np.asarray(_energy(logits) * best.mean(1))


class ViM(Rival):
    """The energy, less the row's distance from the train rows' principal subspace, scaled like a logit.

    The subspace has 1,000 `dimensions` from width 1,500, 512 from width 768, and otherwise half the width.
    """

    def __init__(self, head: LinearHead | None = None, *, dimensions: int | None = None) -> None:
        self.head, self.dimensions = head, dimensions

    def learn(self, blocks: Blocks) -> dict[str, Array]:
        weight, bias = self._linear_head()
        origin, width = -np.linalg.pinv(weight) @ bias, weight.shape[1]
        second, count, top_logits = np.zeros((width, width)), 0, 0.0
        for rows, logits in blocks():
            moved = rows - origin
            second, count, top_logits = (
                second + moved.T @ moved,
                count + len(rows),
                top_logits + logits.max(1).sum(),
            )
        # A subspace that held all of a small train set would leave no residual to scale by.
        usual = min(1000 if width >= 1500 else 512 if width >= 768 else width // 2, count // 2)
        kept = usual if self.dimensions is None else self.dimensions
        if not 0 <= kept < width:
            raise InputError(f"ViM's dimensions must be fewer than the width, {width}, not {kept}.")
        residual = np.linalg.eigh(second)[1][:, : width - kept]
        if not (lengths := sum(row_norms((rows - origin) @ residual).sum() for rows, _ in blocks())):
            raise NotApplicableError("ViM needs train rows that leave its principal subspace.")
        return {"origin": origin, "residual": residual, "alpha": np.array([top_logits / lengths])}

    def _score(self, rows: Array, logits: Array) -> Array:
        distance = row_norms((rows - self.state_["origin"]) @ self.state_["residual"])
        return np.asarray(_energy(logits) - self.state_["alpha"] * distance)


class SCALE(Rival):
    """The energy of a row scaled by exp(its sum / the sum of its values above `percentile`)."""

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.85) -> None:
        self.head, self.percentile = head, percentile

    def learn(self, blocks: Blocks) -> dict[str, Array]:
        self._linear_head()
        if any(rows.min() < 0 for rows, _ in blocks()):
            raise NotApplicableError(
                "SCALE is defined for non-negative features, and these have negative values."
            )
        return {}

    def _score(self, rows: Array, logits: Array) -> Array:
        if not 0 <= self.percentile < 1:
            raise InputError(f"SCALE's percentile must lie in [0, 1), not {self.percentile!r}.")
        weight, bias = self._linear_head()
        pruned = min(round(rows.shape[1] * self.percentile), rows.shape[1] - 1)
        top = np.partition(rows, pruned, axis=1)[:, pruned:].sum(1)
        sharpness = np.divide(rows.sum(1), top, out=np.zeros(len(rows)), where=top > 0)
        return _energy((rows * np.exp(sharpness)[:, None]) @ weight.T + bias)


def make_rival(name: str, arguments: JsonObject, head: LinearHead | None) -> Rival:
    """An unfitted rival, by its name in a study."""
    rival: Rival = globals()[RIVALS[name].estimator]()
    for argument in arguments:
        require_known(f"argument of {name}", argument, set(rival.get_params()) - {"head"})
    rival.set_params(**arguments, **({"head": head} if rival.needs.logits else {}))
    return rival
