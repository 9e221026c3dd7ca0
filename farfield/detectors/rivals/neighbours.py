"""Rivals that search the train rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.detectors.rivals.base import Blocks, LinearHead, Rival, energy, require_count, require_share
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map

_BANK_BYTES = 64 << 20
_QUERY_ENTRIES = 1 << 23  # large, since each block of queries reads the whole bank


def _bank_spans(bank: Any) -> Iterator[slice]:
    return spans(len(bank), max(1, _BANK_BYTES // (8 * bank.shape[1])))


class KNN(Rival):
    """Minus the distance to the `k`-th nearest train row, with all rows scaled to length 1."""

    block_entries = _QUERY_ENTRIES

    def __init__(self, *, k: int = 50) -> None:
        self.k = k

    def _score(self, rows: Array, logits: None) -> Array:
        require_count("k", self.k)
        scores = np.empty(len(rows))
        for few in spans(len(rows), max(1, self.block_entries // self.k)):
            bank = (radial_map(self.bank_[span], 1) for span in _bank_spans(self.bank_))
            distances, _ = nearest_in_blocks(radial_map(rows[few], 1), bank, self.k)
            scores[few] = -distances[:, -1]
        return scores


class NNGuide(Rival):
    """The energy, times the mean of the `k` largest products of a train row's energy and its cosine.

    It searches a seeded `sample` of the train rows: all by default, and 0.01 in the authors' code.
    """

    block_entries = _QUERY_ENTRIES
    sample = 1.0  # for pickles from before it was an argument

    def __init__(self, head: LinearHead | None = None, *, k: int = 10, sample: float = 1.0) -> None:
        self.head = head
        self.k = k
        self.sample = sample

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        require_share("NNGuide's sample", self.sample)
        energies = np.concatenate([energy(logits) for _, logits in blocks()])
        if self.sample == 1:
            return {"energies": energies}
        order = np.random.default_rng(0).permutation(len(energies))
        return {"energies": energies, "searched": np.sort(order[: math.ceil(self.sample * len(order))])}

    def _score(self, rows: Array, logits: Array) -> Array:
        require_count("k", self.k)
        energies = self.state_["energies"]
        searched = np.zeros(len(energies), bool)
        searched[self.state_.get("searched", slice(None))] = True
        k = min(self.k, int(searched.sum()))
        units = radial_map(rows, 1)
        best = np.full((len(rows), k), -np.inf)
        for span in _bank_spans(self.bank_):
            guides = radial_map(self.bank_[span][searched[span]], 1)
            guides *= energies[span][searched[span], None]
            for few in spans(len(rows), max(1, (1 << 22) // (k + len(guides)))):
                best[few] = np.partition(np.hstack([best[few], units[few] @ guides.T]), -k, axis=1)[:, -k:]
        return np.asarray(energy(logits) * best.mean(1))
