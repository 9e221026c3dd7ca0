"""The moments at every beta of a grid, from one pass over the rows."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from farfield._utils.arrays import Array, even_spans, spans
from farfield.geometry.devices import NUMPY, Device, DeviceArray, Result, fetch, namespace, tile_rows
from farfield.geometry.moments import Moments
from farfield.geometry.products import Packing
from farfield.geometry.radial import radial_scales, row_norms
from farfield.geometry.shells import ClassSums, Origin, ShellBlock, ShellGrams, lay_grid

LabelledBlocks = Callable[[], Iterable[tuple[DeviceArray, Array]]]
"""Gives blocks of rows with their class codes, and the same ones on each call."""

_DIRECT_BYTES = 64 << 20


class MomentSweep:
    """Accumulates blocks of rows, each by the shell method or by direct products, whichever suits it.

    With many classes, the means at every beta may not fit in memory. Then choose a few betas with
    `next_pass`, add all blocks, and repeat. The Gram products are made only in the first pass.
    """

    def __init__(self, betas: Sequence[float], classes: int, device: Device = NUMPY) -> None:
        self._betas = np.array(betas, float)
        self._classes = classes
        self._device = device
        self._origin: Origin | None = None
        self._grams: ShellGrams | None = None
        self.next_pass(slice(0, len(betas)))

    def next_pass(self, chosen: slice) -> None:
        """Start a pass over the rows that sums the class means at `betas[chosen]`."""
        self._chosen = chosen
        self._adds_grams = self._grams is None
        self._class_sums: ClassSums | None = None
        self._direct: dict[int, Moments] = {}
        self.zero_rows = 0

    def add(self, rows: DeviceArray, codes: Array) -> None:
        """Add rows of shape (n, d), whose classes are `codes`."""
        rows = self._device.put(rows)
        codes = codes.astype(np.int64, copy=False)
        norms = threaded_norms(rows, self._device)
        is_zero = fetch(norms == 0)
        if is_zero.any():
            self.zero_rows += int(is_zero.sum())
            self._add_directly(rows[norms == 0], codes[is_zero], norms[norms == 0])
            rows, codes, norms = rows[norms > 0], codes[~is_zero], norms[norms > 0]
        grid = lay_grid(fetch(norms), codes, self._betas) if len(rows) else None
        if grid is None:
            self._add_directly(rows, codes, norms)
            return
        if self._origin is None or self._grams is None:
            self._origin = Origin.of(rows, norms)
            self._grams = ShellGrams(len(self._betas), self._origin, self._device)
        if self._class_sums is None:
            self._class_sums = ClassSums(self._chosen, self._classes, self._origin, self._device)
        block = ShellBlock(rows, norms, grid, self._origin, self._betas)
        self._class_sums.add(block, codes)
        if self._adds_grams:
            self._grams.add(block)

    def take(self, index: int) -> Moments:
        """Return the moments at `betas[index]`. This consumes their sums, so call it only once for each."""
        direct = self._direct.pop(index, None)
        if self._class_sums is None or self._grams is None:
            assert direct is not None, "no rows were added"
            return direct
        moments = self._class_sums.take_moments(index, self._betas[index], self._grams)
        return moments if direct is None else moments.merge(direct)

    def results(self) -> Iterator[Moments]:
        """Take the moments at each beta of this pass, in order."""
        return map(self.take, range(self._chosen.start, self._chosen.stop))

    def _add_directly(self, rows: DeviceArray, codes: Array, norms: DeviceArray) -> None:
        """Add rows by one Gram product for each beta, without the shell method."""
        sent_codes = self._device.put(codes)
        # Merging costs as much as one row for each class, so a span holds many more rows than classes.
        min_rows = max(_DIRECT_BYTES // (8 * rows.shape[1]), self._classes)

        parts = list(spans(len(rows), tile_rows(rows.shape[1], like=rows, min_rows=min_rows)))
        indices = range(self._chosen.start, self._chosen.stop)
        # Threads that have no beta of their own take spans, which are merged in order all the same.
        for_spans = dataclasses.replace(self._device, threads=max(1, self._device.threads // len(indices)))

        def add_at(index: int) -> None:
            def moments_of(span: slice) -> Moments:
                mapped = rows[span] * radial_scales(norms[span], self._betas[index])[:, None]
                return Moments.of_block(mapped, sent_codes[span], self._classes, self._device)

            for group in spans(len(parts), for_spans.threads):
                for block in for_spans.map(moments_of, parts[group]):
                    self._direct[index] = self._direct[index].merge(block) if index in self._direct else block

        self._device.map(add_at, indices)


def threaded_norms(rows: DeviceArray, device: Device) -> DeviceArray:
    """Compute `row_norms` with all of the device's threads."""
    parts = [rows[span] for span in device.split_rows(len(rows), len(rows))]
    return namespace(rows).concat(device.map(row_norms, parts))


def map_moments(
    function: Callable[[int, Moments], Result],
    blocks: LabelledBlocks,
    betas: Sequence[float],
    shape: tuple[int, int],
    device: Device = NUMPY,
) -> tuple[list[Result], int]:
    """Call `function(index, moments)` for each beta, within the device's memory.

    `shape` holds the number of classes and the width. Returns the results, and the number of zero rows.
    """
    classes, width = shape
    memory = device.memory
    # Each call of the function is taken to hold eight matrices and a copy or two of the means.
    calls_at_once = max(2, 2 * memory // (8 * width * (8 * width + 2 * classes)))
    finisher = dataclasses.replace(device, threads=min(device.threads, calls_at_once))
    results: list[Result] = []
    zero_rows = 0
    for group in even_spans(len(betas), memory // (8 * Packing(width).size)):
        sweep = MomentSweep(betas[group], classes, device)
        for chosen in even_spans(group.stop - group.start, memory // (8 * classes * width)):
            sweep.next_pass(chosen)
            for rows, codes in blocks():
                sweep.add(rows, codes)
                del rows  # before the next block is read
            results += _finish(function, sweep, chosen, group.start, finisher)
            zero_rows = sweep.zero_rows
    return results, zero_rows


def _finish(
    function: Callable[[int, Moments], Result], sweep: MomentSweep, chosen: slice, first: int, device: Device
) -> list[Result]:
    """Call `function` on the moments of a finished pass. `first` is the index of the sweep's first beta."""
    return device.map(
        lambda index: function(first + index, sweep.take(index)), range(chosen.start, chosen.stop)
    )
