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
    train_mean,
)
from farfield.errors import InputError
from farfield.geometry.radial import row_norms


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
        second_moment = np.zeros((width, width))
        count = 0
        top_logits = 0.0
        for rows, logits in blocks():
            moved = rows - origin
            second_moment += moved.T @ moved
            count += len(rows)
            top_logits += logits.max(1).sum()
        # A subspace that held all of a small train set would leave no residual to scale by.
        usual = min(1000 if width >= 1500 else 512 if width >= 768 else width // 2, count // 2)
        kept = usual if self.dimensions is None else self.dimensions
        if not 0 <= kept < width:
            raise InputError(f"ViM's dimensions must be fewer than the width, {width}, not {kept}.")
        residual = np.linalg.eigh(second_moment)[1][:, : width - kept]
        lengths = sum(row_norms((rows - origin) @ residual).sum() for rows, _ in blocks())
        if not lengths:
            raise NotApplicableError("ViM needs train rows that leave its principal subspace.")
        return {"origin": origin, "residual": residual, "alpha": np.array([top_logits / lengths])}

    def _score(self, rows: Array, logits: Array) -> Array:
        distance = row_norms((rows - self.state_["origin"]) @ self.state_["residual"])
        return np.asarray(energy(logits) - self.state_["alpha"] * distance)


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
        scatter = np.zeros((len(mean), len(mean)))
        count = 0
        for rows, _ in blocks():
            centred = rows - mean
            scatter += centred.T @ centred
            count += len(rows)
        deviation = np.sqrt(scatter.diagonal() / count)
        constant = deviation <= 1e-12 * np.abs(mean)
        if constant.all():
            raise NotApplicableError("NECO needs train rows that differ.")
        deviation[constant] = 1  # as in scikit-learn's StandardScaler
        values, vectors = np.linalg.eigh(scatter / np.outer(deviation, deviation))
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

    def _score(self, rows: Array, logits: Array) -> Array:
        standard = (rows - self.state_["mean"]) / self.state_["deviation"]
        share = ratio(row_norms(standard @ self.state_["principal"]), row_norms(standard))
        return np.asarray(share * logits.max(1))
