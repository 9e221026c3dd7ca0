"""Rivals that search the train rows.

In NumPy, float32 products narrow each query's search to a few rows, which are then measured in float64. A
query that ties with too many rows for that, and any on a torch device, is searched in float64 throughout.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, even_spans, spans, squared_norms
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
from farfield.geometry.radial import radial_map, radial_scales, row_norms
from farfield.geometry.screening import Candidates, principal_axes, screen

_BANK_BYTES = 64 << 20
_SCREENED_ROWS = 4096
_MIN_K_TO_GUESS = 400
_DRAWN_OF_K, _SAFE_RANK = 32, 60  # a sample that expects 32 of the k largest has 60 with a chance under 1e-5
_FEW_GUIDES = 64
_QUERY_ENTRIES = 1 << 23  # large, since each block of queries reads the whole bank


def _bank_blocks(bank: Any, *, like: DeviceArray) -> Iterator[tuple[slice, DeviceArray]]:
    """Yield the train rows in blocks, each with its slice of `bank`, on the device that holds `like`."""
    width = bank.shape[1]
    for span in spans(len(bank), tile_rows(width, like=like, host_entries=_BANK_BYTES // 8)):
        yield span, send(bank[span], like=like)


@dataclass(frozen=True)
class _Guides:
    """The rows of `bank` with these ascending `numbers`. `lengths` (N,) has one from -1 to 1 for each row."""

    bank: Any
    numbers: Array
    lengths: Array

    def screen(self, units: Array, k: int, zero_product: float = 0.0) -> Candidates:
        """Find the candidates for the `k` largest products of each of `units` (M, d) with these rows."""
        axes = principal_axes(units, len(self.numbers), self._sample)
        floors = None
        if axes is not None and k >= _MIN_K_TO_GUESS:
            # A large k takes most of a pass to raise its floors. A random sample tells where they will end.
            is_drawn = np.random.default_rng(0).random(len(self.numbers)) < _DRAWN_OF_K / k
            if is_drawn.sum() >= _SAFE_RANK:
                drawn = self._rounded(self.numbers[is_drawn])
                floors = screen(units, drawn, _SAFE_RANK, axes, zero_product).levels
        return screen(units, self._rounded(self.numbers), k, axes, zero_product, floors)

    def measure(
        self, function: Callable[[Array, Array], Array], units: Array, query: Array, row: Array
    ) -> Array:
        """Call `function` on pairs (P,) of one of `units` and a train row, both at length 1 in float64."""
        order, measured = np.argsort(row), np.empty(len(row))
        for span, block, places in self._read(row[order]):
            for part in spans(len(places), tile_rows(4 * block.shape[1], like=block)):
                pairs = order[span][part]
                measured[pairs] = function(units[query[pairs]], radial_map(block[places[part]], 1))
        return measured

    def _sample(self) -> Array:
        runs = [part[:512] for part in np.array_split(self.numbers, 16)]  # runs, since whole chunks are read
        return np.concatenate([rows for _, rows in self._rounded(np.concatenate(runs))])

    def _rounded(self, numbers: Array) -> Iterator[tuple[Array, Array]]:
        """Yield in blocks the numbers of these rows, and the rows at their lengths in float32."""
        for span, block, places in self._read(numbers):
            rows = block if len(places) == len(block) else block[places]
            scales = radial_scales(row_norms(rows), 1) * self.lengths[numbers[span]]
            yield numbers[span], np.multiply(rows, scales[:, None], out=np.empty(rows.shape, np.float32))

    def _read(self, numbers: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield slices of ascending row numbers, each with a block of `bank` and their places in it."""
        size = min(_SCREENED_ROWS, max(1, _BANK_BYTES // (8 * self.bank.shape[1])))
        ends = np.searchsorted(numbers, np.arange(size, len(self.bank) + size, size)).tolist()
        for span in map(slice, [0, *ends], ends):
            if len(wanted := numbers[span]):
                yield span, self.bank[int(wanted[0]) : int(wanted[-1]) + 1], wanted - wanted[0]


def _ranked(values: Array, query: Array) -> tuple[Array, Array, Array]:
    """Sort the values (P,) of each query. Return them, their queries, and their ranks from 0."""
    order = np.lexsort((values, query))
    query = query[order]
    return values[order], query, np.arange(len(query)) - np.searchsorted(query, query)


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
        k, scores = min(self.k, len(self.bank_)), zeros((len(rows),), like=rows)
        for span in even_spans(len(rows), tile_rows(k, like=rows, host_entries=self.block_entries)):
            search = self._screened if isinstance(rows, np.ndarray) else self._in_float64
            scores[span] = -search(radial_map(rows[span], 1), k)
        return scores

    def _screened(self, units: Array, k: int) -> Array:
        """Find each query's distance (M,) to its k-th neighbour, measuring only the rows that may be it."""
        guides = _Guides(self.bank_, np.arange(len(self.bank_)), np.broadcast_to(1.0, len(self.bank_)))
        found = guides.screen(units, k, zero_product=0.5)  # a zero row is as far as one at that cosine
        nearer = np.bincount(found.query[found.certain], minlength=len(units))
        query, row = found.query[~found.certain], found.row[~found.certain]
        squares = guides.measure(lambda first, second: squared_norms(first - second), units, query, row)
        squares, query, rank = _ranked(squares, query)
        distances = np.empty(len(units))
        distances[~found.unresolved] = np.sqrt(squares[rank + nearer[query] == k - 1])
        if found.unresolved.any():
            distances[found.unresolved] = self._in_float64(units[found.unresolved], k)
        return distances

    def _in_float64(self, units: DeviceArray, k: int) -> DeviceArray:
        bank = (radial_map(block, 1) for _, block in _bank_blocks(self.bank_, like=units))
        return nearest_in_blocks(units, bank, k)[0][:, -1]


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
        searched = len(self.state_.get("searched", self.state_["energies"]))
        k = min(self.k, searched)
        # Screening measures a query's k rows one by one, which is slower than a product if they are many.
        screens = isinstance(rows, np.ndarray) and k <= max(_FEW_GUIDES, searched // 50)
        guidance = zeros((len(rows),), like=rows)
        for span in even_spans(len(rows), tile_rows(k, like=rows, host_entries=self.block_entries)):
            search = self._screened if screens else self._in_float64
            guidance[span] = search(radial_map(rows[span], 1), k)
        return energy(logits) * guidance

    def _screened(self, units: Array, k: int) -> Array:
        """Average each query's `k` largest products, measuring only the rows that may be among them."""
        energies = self.state_["energies"]
        searched = self.state_.get("searched", np.arange(len(energies)))
        guides = _Guides(self.bank_, searched, energies / (np.abs(energies[searched]).max() or 1))
        found = guides.screen(units, k)
        products = guides.measure(np.vecdot, units, found.query, found.row) * energies[found.row]
        negated, _, rank = _ranked(-products, found.query)
        means = np.empty(len(units))
        means[~found.unresolved] = -negated[rank < k].reshape(-1, k).mean(1)
        if found.unresolved.any():
            means[found.unresolved] = self._in_float64(units[found.unresolved], k)
        return means

    def _in_float64(self, units: DeviceArray, k: int) -> DeviceArray:
        xp = namespace(units)
        energies = self.state_["energies"]
        searched = xp.zeros(len(energies), dtype=xp.bool, device=units.device)
        searched[self.state_.get("searched", slice(None))] = True
        lowest = zeros((len(units), k), like=units) + math.inf  # of the negated products
        for span, block in _bank_blocks(self.bank_, like=units):
            guides = radial_map(block[searched[span]], 1)
            guides *= -energies[span][searched[span]][:, None]
            columns = k + len(guides)
            for queries in spans(len(units), tile_rows(columns, like=units, host_entries=1 << 22)):
                products = xp.concat([lowest[queries], units[queries] @ guides.T], axis=1)
                lowest[queries] = xp.take_along_axis(products, smallest_columns(products, k), axis=1)
        return -xp.mean(lowest, axis=1)
