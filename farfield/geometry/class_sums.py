"""The first moments of each class at many betas, and how they join the Gram matrices of `shells`."""

from collections.abc import Iterator

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.geometry.devices import Device, DeviceArray, as_float64, namespace, send, tile_rows, zeros
from farfield.geometry.moments import Moments
from farfield.geometry.products import gram
from farfield.geometry.shells import Origin, ShellBlock, ShellGrams


class ClassSums:
    """Each class's sums of a u, a - 1 and (a - 1)^2 at the betas `chosen`. Threads take distinct classes."""

    def __init__(self, chosen: slice, classes: int, origin: Origin, device: Device) -> None:
        self._chosen = chosen
        self._origin = origin
        self._device = device
        betas = chosen.stop - chosen.start
        self._counts = np.zeros(classes, np.int64)
        self._sums = zeros((betas, classes, len(origin.pivot)), like=origin.pivot)
        self._excess = zeros((classes, betas), like=origin.pivot)
        self._squared_excess = zeros((classes, betas), like=origin.pivot)

    def add(self, block: ShellBlock, codes: Array) -> None:
        xp = namespace(block.rows)
        counts = np.bincount(codes, minlength=len(self._counts))
        self._counts += counts
        order = send(np.argsort(codes, kind="stable"), like=block.rows)
        sizes = send(counts, like=order)
        starts = xp.cumsum(sizes, 0) - sizes
        most_rows = tile_rows(block.rows.shape[1], like=order, least=256)

        def add_classes(group: Array) -> None:
            """The classes' rows are padded to a rectangle, so that one batched product sums them all."""
            classes = send(group, like=order)
            for span in spans(int(counts[group[0]]), most_rows):
                steps = xp.arange(span.start, span.stop, device=order.device)
                real = steps < sizes[classes, None]
                chosen = order[starts[classes, None] + steps * real]  # (classes, rows)
                lengths = block.lengths(chosen, self._chosen) * real[..., None]  # (classes, rows, betas)
                excess = lengths - as_float64(real[..., None])
                self._sums[:, classes] += xp.permute_dims(lengths.mT @ block.centred(chosen), (1, 0, 2))
                self._excess[classes] += xp.sum(excess, axis=1)
                self._squared_excess[classes] += xp.sum(excess * excess, axis=1)

        self._device.map(add_classes, _classes_of_like_size(counts, most_rows, len(self._sums)))

    def take_moments(self, index: int, beta: float, grams: ShellGrams) -> Moments:
        """The moments at the sweep's beta of this index. Its sums turn into the means, so call this once."""
        pivot = self._origin.pivot
        xp = namespace(pivot)
        column = index - self._chosen.start
        sums, excess = self._sums[column], self._excess[:, column]
        counts = send(self._counts, like=pivot)
        rows = int(self._counts.sum())
        total = xp.sum(sums, axis=0)
        offset = (total + xp.sum(excess) * pivot) / rows  # of the overall mean from the pivot
        unit = float(np.exp((1 - beta) * self._origin.log_norm))

        def weighted_offsets(span: slice) -> DeviceArray:
            """Turn these classes' sums into means, and return their weighted offsets from the mean."""
            sizes = as_float64(counts[span, None])
            means = sums[span]
            means += excess[span, None] * pivot
            means /= xp.clip(sizes, 1, None)
            weighted = means - offset
            weighted *= xp.sqrt(sizes)
            means += pivot
            means *= unit * xp.clip(sizes, None, 1)
            return weighted

        tiles = spans(len(sums), tile_rows(len(pivot), like=pivot, least=1024))
        between = gram(map(weighted_offsets, tiles), like=pivot)

        # The sum of (a u + (a - 1) c) times its transpose, less the overall mean's part and the classes'.
        scatter, weighted_total = grams.at(index)
        cross = weighted_total - total + xp.sum(self._squared_excess[:, column]) / 2 * pivot
        scatter += xp.stack([cross, pivot, offset], axis=1) @ xp.stack([pivot, cross, -rows * offset])
        scatter -= between
        scatter *= unit * unit
        between *= unit * unit / rows
        return Moments(counts, sums, scatter, between)


def _classes_of_like_size(counts: Array, most_rows: int, least_size: int) -> Iterator[Array]:
    """The classes that have rows, the largest first, in groups that pad to about `most_rows` rows."""
    classes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    negated = -counts[classes]
    first = 0
    while first < len(classes):
        largest = int(counts[classes[first]])
        half_as_large = int(np.searchsorted(negated, -largest / 2, "right"))
        stop = min(half_as_large, first + max(1, most_rows // max(largest, least_size)))
        yield classes[first:stop]
        first = stop
