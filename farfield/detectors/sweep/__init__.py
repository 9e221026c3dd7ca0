"""Scoring rows at many betas at once, by the fastest way that keeps the tolerance.

`float32` halves the cost of the products, and `pruning` skips most classes.
"""

import functools
from collections.abc import Sequence

import numpy as np

from farfield._utils.arrays import Array, even_spans
from farfield.detectors.gaussians import Distances, Gaussians, Scorer
from farfield.detectors.sweep.float32 import Float32Fit, RowTile
from farfield.detectors.sweep.pruning import Pruner, plan_pruning
from farfield.geometry.devices import NUMPY, Device, DeviceArray
from farfield.geometry.radial import row_norms
from farfield.geometry.shells import Origin
from farfield.geometry.sweep import threaded_norms

SAMPLE_ROWS = 96
_MIN_WORK_FOR_FLOAT32 = 2 * 10**9  # multiplications for one beta. With fewer, float32 saves too little
_MIN_ACCURATE = 0.6  # the fraction of the sample that float32 must get right, or it would only add work
_TILE_ROWS = 512
_FLOAT64_TASK_ROWS = 8192


class SweepScorer:
    """Scores blocks of rows against the fits of several betas.

    `rows` counts the rows to come. `sample` (n, d) holds a few of them, and affects only the speed.

    In NumPy, a large job is done in float32 at the betas where that suits the sample, with classes pruned
    across those betas. Any row whose rounding error might be too large is done again in float64. On a torch
    device all is float64.
    """

    def __init__(self, fits: Sequence[Gaussians], sample: Array, rows: int, device: Device = NUMPY) -> None:
        self._fits = [fit.moved(device.put) for fit in fits]
        self._device = device
        self.rounded: dict[int, Float32Fit] = {}
        self.pruner: Pruner | None = None
        classes, width = fits[0].centres.shape
        sample = sample[sample.any(1)]
        if device.name is None and len(sample) and rows * width * (width + classes) >= _MIN_WORK_FOR_FLOAT32:
            self.origin = Origin.of(sample, row_norms(sample))
            rounded = device.map(lambda fit: self._round_if_safe(fit, sample), fits)
            self.rounded = {index: fit for index, fit in enumerate(rounded) if fit}
        if self.rounded:
            self.pruner = plan_pruning(
                list(self.rounded.values()), RowTile(sample, self.origin), rows, device
            )

    def __call__(self, rows: DeviceArray) -> list[Distances]:
        """Compute the squared distances of rows (N, d) at each beta, in the order of the fits."""
        rows = self._device.put(rows)
        distances = [Distances.empty(len(rows)) for _ in self._fits]
        inexact = np.ones((len(self._fits), len(rows)), bool)

        def in_float32(span: slice) -> None:
            with np.errstate(over="ignore", invalid="ignore"):  # such rows are redone in float64
                tile = RowTile(rows[span], self.origin)
                projected = self.pruner and self.pruner.project(tile)
                for position, (index, fit) in enumerate(self.rounded.items()):
                    search = None
                    if self.pruner and projected:
                        search = functools.partial(self.pruner.search, position, tile, projected)
                    scored, accurate = fit.score(tile, search)
                    distances[index].assign(span, scored)
                    inexact[index, span] = ~accurate

        def in_float64(task: tuple[int, slice | Array]) -> None:
            index, chosen = task
            distances[index].assign(chosen, Scorer(self._fits[index])(rows[chosen], norms[chosen]))

        if self.rounded:
            self._device.map(in_float32, self._device.split_rows(len(rows), _TILE_ROWS))
        if inexact.any():
            norms = threaded_norms(rows, self._device)
            self._device.map(in_float64, self._float64_tasks(inexact))
        return distances

    def _round_if_safe(self, fit: Gaussians, sample: Array) -> Float32Fit | None:
        """Round a fit to float32, or return None if too few rows of the sample would be accurate."""
        if not fit.within_rank:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = Float32Fit(fit, self.origin)
            _, accurate = rounded.score(RowTile(sample[::3], self.origin))
        return rounded if accurate.mean() >= _MIN_ACCURATE else None

    def _float64_tasks(self, inexact: Array) -> list[tuple[int, slice | Array]]:
        """Split the rows that `inexact` (betas, N) marks into tasks, each a beta's index and some rows."""
        tasks: list[tuple[int, slice | Array]] = []
        for index, marks in enumerate(inexact):
            if self._device.name is not None:
                tasks.append((index, slice(None)))
            else:
                chosen = np.flatnonzero(marks)
                tasks += [(index, chosen[span]) for span in even_spans(len(chosen), _FLOAT64_TASK_ROWS)]
        return tasks


def scoring_bytes(classes: int, width: int) -> int:
    """Estimate the memory that a `SweepScorer` holds for each beta."""
    return width * (24 * width + 5 * classes)
