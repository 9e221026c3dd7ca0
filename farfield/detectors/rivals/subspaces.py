"""Rivals that ask how much of a row lies in the train rows' principal subspace."""

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.registry import NotApplicableError
from farfield.detectors.rivals.base import (
    Blocks,
    LinearHead,
    Rival,
    energy,
    ratio,
    require_count,
    require_share,
    top_logit,
    train_mean,
)
from farfield.errors import InputError
from farfield.geometry.devices import (
    DeviceArray,
    fetch,
    namespace,
    send,
)
from farfield.geometry.radial import row_norms


def _sums_about(origin: Array, blocks: Blocks) -> tuple[DeviceArray, int, float]:
    """Return the sum (d, d) of (z - origin)(z - origin)', the number of rows, and the sum of top logits."""
    products: DeviceArray = 0
    count = 0
    top_logits = 0.0
    for rows, logits in blocks():
        moved = rows - send(origin, like=rows)
        products += moved.T @ moved
        count += len(rows)
        if logits is not None:
            top_logits += float(top_logit(logits).sum())
    return products, count, top_logits


class ViM(Rival):
    """Scores by the energy, less the distance from the train rows' principal subspace, scaled like a logit.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,).
    dimensions
        The size of the subspace. By default it is 1,000 from width 1,500, 512 from width 768, and otherwise
        half the width, but never over half the number of train rows.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = ViM(head).fit(X).score_samples([X[0], [4, 0, 9, 9]])
    >>> bool(usual > odd)
    True
    """

    def __init__(self, head: LinearHead | None = None, *, dimensions: int | None = None) -> None:
        self.head = head
        self.dimensions = dimensions

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        weight, bias = self._linear_head()
        width = weight.shape[1]
        origin = -np.linalg.pinv(weight) @ bias
        second_moment, count, top_logits = _sums_about(origin, blocks)
        # A subspace that held all of a small train set would leave no residual to scale by.
        usual = min(1000 if width >= 1500 else 512 if width >= 768 else width // 2, count // 2)
        kept = usual if self.dimensions is None else self.dimensions
        if not 0 <= kept < width:
            raise InputError(f"ViM's dimensions must be fewer than the width, {width}, not {kept}.")
        residual = namespace(second_moment).linalg.eigh(second_moment)[1][:, : width - kept]
        sent_origin = send(origin, like=residual)
        lengths = sum(float(row_norms((rows - sent_origin) @ residual).sum()) for rows, _ in blocks())
        if not lengths:
            raise NotApplicableError("ViM needs train rows that leave its principal subspace.")
        return {"origin": origin, "residual": fetch(residual), "alpha": np.array([top_logits / lengths])}

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        distance = row_norms((rows - self.state_["origin"]) @ self.state_["residual"])
        return energy(logits) - self.state_["alpha"] * distance


class NECO(Rival):
    """Scores by the fraction of a standardised row's length in the principal subspace, times its top logit.

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.
    variance
        The subspace has the fewest directions that hold more than this fraction of the variance.
    dimensions
        The size of the subspace, in place of `variance`.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = NECO(head).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    def __init__(
        self, head: LinearHead | None = None, *, variance: float = 0.9, dimensions: int | None = None
    ) -> None:
        self.head = head
        self.variance = variance
        self.dimensions = dimensions

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        require_share("NECO's variance", self.variance)
        mean = train_mean(blocks)
        scatter, count, _ = _sums_about(mean, blocks)
        deviation = np.sqrt(fetch(scatter.diagonal()) / count)
        constant = deviation <= 1e-12 * np.abs(mean)
        if constant.all():
            raise NotApplicableError("NECO needs train rows that differ.")
        deviation[constant] = 1  # as in scikit-learn's StandardScaler
        scales = send(deviation, like=scatter)
        values, vectors = map(fetch, namespace(scatter).linalg.eigh(scatter / scales / scales[:, None]))
        principal = vectors[:, ::-1][:, : self._dimensions(values[::-1].clip(0))]
        return {"mean": mean, "deviation": deviation, "principal": np.ascontiguousarray(principal)}

    def _dimensions(self, eigenvalues: Array) -> int:
        """Choose the size of the subspace, from the eigenvalues in descending order."""
        if self.dimensions is None:
            return int((eigenvalues.cumsum() <= self.variance * eigenvalues.sum()).sum()) + 1
        require_count("NECO's dimensions", self.dimensions)
        if self.dimensions > len(eigenvalues):
            raise InputError(
                f"NECO's dimensions cannot exceed the width, {len(eigenvalues)}, but are {self.dimensions}."
            )
        return self.dimensions

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        standard = (rows - self.state_["mean"]) / self.state_["deviation"]
        share = ratio(row_norms(standard @ self.state_["principal"]), row_norms(standard))
        return share * top_logit(logits)
