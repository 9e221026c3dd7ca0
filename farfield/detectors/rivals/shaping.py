"""Rivals that clip, prune or scale a row, and then take the energy of the head's output."""

from numbers import Real

import numpy as np

from farfield._utils.arrays import Array
from farfield.detectors.quantiles import quantile_in_blocks
from farfield.detectors.rivals.base import Blocks, LinearHead, NotApplicableError, Rival, energy, ratio
from farfield.errors import InputError
from farfield.geometry.devices import (
    DeviceArray,
    namespace,
    smallest_columns,
)


class _Shaping(Rival):
    percentile: float

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        raise NotImplementedError

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        weight, bias = self._linear_head()
        return energy(self._shape(rows) @ weight.T + bias)

    def _share(self) -> float:
        """`percentile` as a share. pytorch-ood writes 0.9 where OpenOOD writes 90, and both are taken."""
        if isinstance(self.percentile, Real) and 0 <= self.percentile < 100 and self.percentile != 1:
            return self.percentile if self.percentile < 1 else self.percentile / 100
        raise InputError(
            f"{type(self).__name__}'s percentile must be a share below 1, such as 0.9, or a percentage "
            f"between 1 and 100, such as 90. It is {self.percentile!r}."
        )


class ReAct(_Shaping):
    """The energy of a row clipped from above, at a `percentile` of all train activations."""

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.9) -> None:
        self.head = head
        self.percentile = percentile

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        self._linear_head()
        ceiling = quantile_in_blocks(lambda: (rows for rows, _ in blocks()), self._share())
        return {"ceiling": np.array([ceiling])}

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        return namespace(rows).minimum(rows, self.state_["ceiling"])


class _Sharpening(_Shaping):
    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        self._linear_head()
        if any(rows.min() < 0 for rows, _ in blocks()):
            raise NotApplicableError(
                f"{type(self).__name__} is defined for non-negative features, and these have negative values."
            )
        return {}

    def _prune(self, rows: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """The rows with only their top values left, and exp(sum before / sum after) as a column."""
        width = rows.shape[1]
        dropped = min(round(width * self._share()), width - 1)
        xp = namespace(rows)
        top = xp.arange(len(rows), device=rows.device)[:, None], smallest_columns(-rows, width - dropped)
        pruned = xp.zeros_like(rows)
        pruned[top] = rows[top]
        return pruned, xp.exp(ratio(rows.sum(1), pruned.sum(1)))[:, None]


class ASH(_Sharpening):
    """ASH-S: the energy of a row's values above `percentile`, scaled by exp(the row's sum / their sum)."""

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.9) -> None:
        self.head = head
        self.percentile = percentile

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        pruned, factor = self._prune(rows)
        return pruned * factor


class SCALE(_Sharpening):
    """The energy of a row scaled by exp(its sum / the sum of its values above `percentile`)."""

    def __init__(self, head: LinearHead | None = None, *, percentile: float = 0.85) -> None:
        self.head = head
        self.percentile = percentile

    def _shape(self, rows: DeviceArray) -> DeviceArray:
        _, factor = self._prune(rows)
        return rows * factor
