"""Rivals that ask how much of a row lies in the train rows' principal subspace."""

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.rivals.base import (
    Blocks,
    LinearHead,
    NotApplicableError,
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
    """The sum of (z - origin)(z - origin)', the number of rows, and the sum of any top logits."""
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
    """The energy, less the row's distance from the train rows' principal subspace, scaled like a logit.

    The subspace has 1,000 `dimensions` from width 1,500, 512 from width 768, and otherwise half the width.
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
    """The share of a standardised row's length in the top principal directions, times its largest logit.

    The directions are the fewest that hold more than `variance` of the total, unless `dimensions` is given.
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
