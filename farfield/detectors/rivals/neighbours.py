"""Rivals that search the train rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.detectors.rivals.base import Blocks, LinearHead, Rival, energy, require_count, require_share
from farfield.geometry.devices import (
    DeviceArray,
    fetch,
    namespace,
    send,
    smallest_columns,
    tile_rows,
    zeros,
)
from farfield.geometry.neighbours import nearest_in_blocks
from farfield.geometry.radial import radial_map

_BANK_BYTES = 64 << 20
_QUERY_ENTRIES = 1 << 23  # large, since each block of queries reads the whole bank


def _bank_blocks(bank: Any, *, like: DeviceArray) -> Iterator[tuple[slice, DeviceArray]]:
    """Yield the train rows in blocks, each with its slice of `bank`, on the device that holds `like`."""
    width = bank.shape[1]
    for span in spans(len(bank), tile_rows(width, like=like, host_entries=_BANK_BYTES // 8)):
        yield span, send(bank[span], like=like)


class KNN(Rival):
    """Scores by minus the distance to the `k`-th nearest train row, with all rows scaled to length 1.

    Parameters
    ----------
    k
        Which neighbour to measure to. If there are fewer train rows, it is the farthest.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = KNN(k=5).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    block_entries = _QUERY_ENTRIES

    def __init__(self, *, k: int = 50) -> None:
        self.k = k

    def _score(self, rows: DeviceArray, logits: None) -> DeviceArray:
        require_count("k", self.k)
        scores = zeros((len(rows),), like=rows)
        for queries in spans(len(rows), tile_rows(self.k, like=rows, host_entries=self.block_entries)):
            bank = (radial_map(block, 1) for _, block in _bank_blocks(self.bank_, like=rows))
            distances, _ = nearest_in_blocks(radial_map(rows[queries], 1), bank, self.k)
            scores[queries] = -distances[:, -1]
        return scores


class NNGuide(Rival):
    """Scores by the energy, times the mean of the `k` largest values of (a train row's energy * its cosine).

    Parameters
    ----------
    head
        The classifier's last layer: a weight (K, d) and a bias (K,). Without it, pass `logits` (N, K) to
        `fit` and `score_samples`.
    k
        How many train rows enter the mean.
    sample
        The fraction of the train rows to search, drawn with a fixed seed. The authors' code uses 0.01.

    Examples
    --------
    >>> import numpy as np
    >>> y, head = np.arange(200) % 2, (np.eye(2, 4), np.zeros(2))
    >>> X = 4 * np.eye(4)[y] + np.random.default_rng(0).random((200, 4))
    >>> usual, odd = NNGuide(head, k=5).fit(X).score_samples([X[0], [0.5, 0.5, 0.5, 0.5]])
    >>> bool(usual > odd)
    True
    """

    block_entries = _QUERY_ENTRIES
    sample = 1.0  # for pickles from before it was an argument

    def __init__(self, head: LinearHead | None = None, *, k: int = 10, sample: float = 1.0) -> None:
        self.head = head
        self.k = k
        self.sample = sample

    def learn(self, blocks: Blocks, codes: Array | None = None) -> dict[str, Array]:
        require_share("NNGuide's sample", self.sample)
        energies = np.concatenate([fetch(energy(logits)) for _, logits in blocks()])
        if self.sample == 1:
            return {"energies": energies}
        order = np.random.default_rng(0).permutation(len(energies))
        return {"energies": energies, "searched": np.sort(order[: math.ceil(self.sample * len(order))])}

    def _score(self, rows: DeviceArray, logits: DeviceArray) -> DeviceArray:
        require_count("k", self.k)
        xp = namespace(rows)
        energies = self.state_["energies"]
        searched = xp.zeros(len(energies), dtype=xp.bool, device=rows.device)
        searched[self.state_.get("searched", slice(None))] = True
        k = min(self.k, int(searched.sum()))
        units = radial_map(rows, 1)
        lowest = zeros((len(rows), k), like=rows) + math.inf  # of the negated products
        for span, block in _bank_blocks(self.bank_, like=rows):
            guides = radial_map(block[searched[span]], 1)
            guides *= -energies[span][searched[span]][:, None]
            columns = k + len(guides)
            for queries in spans(len(rows), tile_rows(columns, like=rows, host_entries=1 << 22)):
                products = xp.concat([lowest[queries], units[queries] @ guides.T], axis=1)
                lowest[queries] = xp.take_along_axis(products, smallest_columns(products, k), axis=1)
        return -energy(logits) * xp.mean(lowest, axis=1)
