"""Running an analysis on a GPU or on all of one machine's cores, and feeding it the stored rows.

There an analysis is one task, whose threads share one copy of its sums or fits. So neither its work nor the
bytes that it reads and writes depend on the number of workers. `spreading` cuts it up for a cluster.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from farfield._utils.arrays import Array, even_spans
from farfield._utils.children import usable_cores
from farfield.geometry.devices import Device, DeviceArray, in_threads, namespace
from farfield.steps.core.base import RunContext
from farfield.steps.datasets import RowIndex
from farfield.steps.rows import Embedding
from farfield.steps.spreading import end_to_end

if TYPE_CHECKING:
    from farfield.detectors.gaussians import Gaussians
    from farfield.geometry.moments import Moments

Work = TypeVar("Work")
Result = TypeVar("Result")

_MAX_THREADS = 16
_MAX_BLOCK_BYTES = 4 << 30  # a GPU's block passes through the host's memory


def run_on_device(
    function: Callable[[Work, RunContext, Device], Result], work: Work, ctx: RunContext
) -> Result:
    """Call `function(work, ctx, device)` on a worker, with the run's device for analyses."""
    max_threads = min(_MAX_THREADS, ctx.workers.count) if ctx.compute.scheduler else _MAX_THREADS
    return ctx.workers.call(_analyse, function, work, ctx, max_threads, gpu=ctx.compute.analyses_on_gpu)


def _analyse(
    function: Callable[[Work, RunContext, Device], Result], work: Work, ctx: RunContext, max_threads: int
) -> Result:
    from threadpoolctl import threadpool_limits

    # Use one BLAS thread, because each of our own threads already runs its own products.
    with sweep_device(ctx, min(usable_cores(), max_threads)) as device, threadpool_limits(1, "blas"):
        return function(work, ctx, device)


@contextlib.contextmanager
def sweep_device(ctx: RunContext, threads: int = 1) -> Iterator[Device]:
    """Yield the run's device for analyses, and free its cached memory afterwards."""
    device = Device(None if ctx.compute.sweep_device == "numpy" else ctx.compute.sweep_device, threads)
    try:
        yield device
    finally:
        device.release_memory()


@dataclass
class DeviceRows:
    """The rows of some embeddings, end to end, in blocks of at most about `block_bytes` on a device.

    Rows that fit in one block are read and sent once, however often they are asked for. With
    `reuses_memory`, each block overwrites the one before, so the system need not clear fresh pages. `parts`
    chooses a slice of each embedding's rows, in place of all.
    """

    embeddings: Sequence[Embedding]
    device: Device
    block_bytes: int
    whitening: "Gaussians | None" = None
    reuses_memory: bool = False
    parts: Sequence[slice] = ()
    _only_block: DeviceArray | None = None

    def __post_init__(self) -> None:
        self.parts = self.parts or [slice(0, embedding.rows) for embedding in self.embeddings]

    def __len__(self) -> int:
        return sum(part.stop - part.start for part in self.parts)

    def __iter__(self) -> Iterator[tuple[slice, DeviceArray]]:
        """Yield each block (n, d), after the slice of rows that it holds."""
        chunks = [
            (embedding, span)
            for embedding, part in zip(self.embeddings, self.parts, strict=True)
            for span in _chunks_of(embedding, part)
        ]
        starts = np.cumsum([0, *(span.stop - span.start for _, span in chunks)]).tolist()
        row_bytes = self.embeddings[0].width * (20 if self.whitening else 4)  # with both float64 copies
        block_bytes = min(self.block_bytes, _MAX_BLOCK_BYTES)
        groups = even_spans(len(chunks), block_bytes * len(chunks) // (row_bytes * len(self)))
        if len(groups) == 1:
            if self._only_block is None:
                self._only_block = self._read(chunks)
            yield slice(0, len(self)), self._only_block
            return
        max_rows = max(starts[group.stop] - starts[group.start] for group in groups)
        buffer = self._empty(max_rows) if self.reuses_memory else None
        for group in groups:
            yield slice(starts[group.start], starts[group.stop]), self._read(chunks[group], buffer)

    def spans(self) -> list[slice]:
        """Return the slice of rows that belongs to each embedding."""
        return end_to_end([part.stop - part.start for part in self.parts])

    def sample(self, count: int) -> Array:
        """Read about `count` rows in NumPy, from each embedding's middle chunk, in proportion to its size."""
        parts: list[Array] = []
        for embedding, part in zip(self.embeddings, self.parts, strict=True):
            if wanted := round(count * (part.stop - part.start) / len(self)) or int(not parts):
                chunks = _chunks_of(embedding, part)
                chunk = embedding.values[chunks[(len(chunks) - 1) // 2]]
                parts.append(chunk[:: max(1, len(chunk) // wanted)][:wanted].copy())
        rows = np.concatenate(parts)
        return self.whitening.whiten(rows) if self.whitening else rows

    def _empty(self, count: int) -> Array:
        return np.empty((count, self.embeddings[0].width), np.float32)

    def _read(self, chunks: Sequence[tuple[Embedding, slice]], buffer: Array | None = None) -> DeviceArray:
        """Read chunks into one block, in `buffer` if given. Send it to the device, and whiten it if set."""
        starts = np.cumsum([0, *(span.stop - span.start for _, span in chunks)])
        block = self._empty(starts[-1]) if buffer is None else buffer[: starts[-1]]

        def read_chunk(index: int) -> None:
            embedding, span = chunks[index]
            block[starts[index] : starts[index + 1]] = embedding.values[span]

        in_threads(read_chunk, range(len(chunks)), self.device.threads)
        rows = self.device.put(block)
        if self.whitening is None:
            return rows
        parts = [rows[span] for span in even_spans(len(rows), 4096)]
        return namespace(rows).concat(self.device.map(self.whitening.moved(self.device.put).whiten, parts))


def _chunks_of(embedding: Embedding, part: slice) -> list[slice]:
    """Split a slice of an embedding's rows where its chunks end."""
    size = embedding.values.layout.chunk_rows
    starts = range(part.start - part.start % size, part.stop, size)
    return [slice(max(start, part.start), min(start + size, part.stop)) for start in starts]


@dataclass(frozen=True)
class LabelledRows:
    """A set's rows with their class codes (N,), as the `LabelledBlocks` that a fit reads."""

    rows: DeviceRows
    codes: Array
    classes: int

    @classmethod
    def open(
        cls,
        embedding: Embedding,
        index: RowIndex | None,
        whitening: "Gaussians | None",
        device: Device,
        part: slice | None = None,
    ) -> Self:
        """Pair an embedding, or `part` of it, with the classes in `index`, or else with one class."""
        part = part or slice(0, embedding.rows)
        codes, classes = index.class_codes() if index else (np.zeros(embedding.rows, int), 1)
        # Mixing shells into betas costs the same for any block, so blocks are large.
        return cls(
            DeviceRows(
                [embedding], device, device.memory * 3 // 4, whitening, reuses_memory=True, parts=[part]
            ),
            codes[part],
            classes,
        )

    def __call__(self) -> Iterator[tuple[DeviceArray, Array]]:
        """Yield each block of rows (n, d) with its class codes (n,)."""
        for span, block in self.rows:
            yield block, self.codes[span]
            del block  # before the next is read

    def moments(self, beta: float) -> "Moments":
        """Compute the moments of the rows after the radial map at `beta`."""
        from farfield.geometry.sweep import MomentSweep

        sweep = MomentSweep([beta], self.classes, self.rows.device)
        for block, codes in self():
            sweep.add(block, codes)
        return sweep.take(0)
