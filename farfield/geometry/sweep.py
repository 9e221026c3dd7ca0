"""The moments at every beta of a grid, from one pass over the rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.geometry.arithmetic import NUMPY, Arithmetic
from farfield.geometry.moments import Moments
from farfield.geometry.radial import radial_scales, row_norms
from farfield.geometry.shells import ShellSums, lay_grid

_DIRECT_BYTES = 64 << 20


def bytes_per_beta(classes: int, width: int) -> int:
    """The memory that each beta of a `MomentSweep` may take."""
    return 8 * width * (classes + width)


class MomentSweep:
    """Accumulates blocks of rows. Each block takes the shell method or direct products, whichever suits
    it."""

    def __init__(self, betas: Sequence[float], classes: int, arithmetic: Arithmetic = NUMPY) -> None:
        self._betas, self._classes, self._arithmetic = np.array(betas, float), classes, arithmetic
        self._direct: dict[int, Moments] = {}
        self._shells: ShellSums | None = None
        self.zero_rows = 0

    def add(self, rows: Array, codes: Array) -> None:
        """Add rows of shape (n, d), whose classes are `codes`."""
        norms = row_norms(rows)
        if zeros := int(np.count_nonzero(norms == 0)):
            self.zero_rows += zeros
            self._add_directly(rows[norms == 0], codes[norms == 0], np.zeros(zeros))
            rows, codes, norms = rows[norms > 0], codes[norms > 0], norms[norms > 0]
        grid = lay_grid(norms, codes, self._betas) if len(rows) else None
        if grid is None:
            self._add_directly(rows, codes, norms)
            return
        if self._shells is None:
            self._shells = ShellSums(self._betas, self._classes, rows, norms, self._arithmetic)
        self._shells.add(rows, codes, norms, grid)

    def results(self) -> Iterator[Moments]:
        """The moments at each beta in turn."""
        for index in range(len(self._betas)):
            if self._shells is None:
                yield self._direct[index]
            elif self._direct:
                yield self._direct[index].merge(self._shells.moments(index))
            else:
                yield self._shells.moments(index)

    def _add_directly(self, rows: Array, codes: Array, norms: Array) -> None:
        # Merging costs as much as one row for each class, so a span holds many more rows than classes.
        for span in spans(len(rows), max(_DIRECT_BYTES // (8 * rows.shape[1]), self._classes)):
            for index, beta in enumerate(self._betas):
                mapped = rows[span] * radial_scales(norms[span], beta)[:, None]
                block = Moments.of_block(mapped, codes[span], self._classes, self._arithmetic)
                self._direct[index] = self._direct[index].merge(block) if index in self._direct else block
