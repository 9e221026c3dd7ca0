"""Finding samples that two sets share, which biases every metric."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import pluralise
from farfield.features.data.accounting import valid_text

COMPARED_ROLES = ("train", "val", "calibration", "ood")
_MOST_COMPARED = 40


@dataclass(frozen=True)
class Hashed:
    """A set's samples as 64-bit hashes, which tell a billion apart, and their paths if they have any."""

    hashes: Array
    paths: Array | None = None

    def name_of(self, row: int) -> str:
        return f"row {row}" if self.paths is None else valid_text(self.paths[row])


def overlaps(sets: Mapping[str, Hashed], noun: str) -> Iterator[str]:
    """A note for each pair of sets that share samples, with two examples."""
    ascending = {name: np.sort(sets[name].hashes) for name in itertools.islice(sets, _MOST_COMPARED)}
    for first, second in itertools.combinations(ascending, 2):
        places = np.searchsorted(ascending[first], ascending[second]).clip(max=len(ascending[first]) - 1)
        shared = ascending[second][ascending[first][places] == ascending[second]]
        if len(shared):
            one, other = sets[first], sets[second]
            rows = np.flatnonzero(np.isin(other.hashes, shared))[:2].tolist()
            twins = [int(np.argmax(one.hashes == other.hashes[row])) for row in rows]
            examples = ", ".join(
                f"{other.name_of(row)} = {one.name_of(twin)}" for row, twin in zip(rows, twins, strict=True)
            )
            yield (
                f"{second} and {first} share {pluralise(len(shared), f'identical {noun}')}, which "
                "biases every "
                f"metric: {examples}{', ...' * (len(shared) > 2)}."
            )
