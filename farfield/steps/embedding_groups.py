"""Filling one data set's embeddings: networks go in groups that fit in memory, with one decode for each."""

import contextlib
import logging
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.progress import tracking
from farfield.errors import FAULTS_OF_THE_RUN, FarfieldError, InputError, explain
from farfield.features.data.listing import Listing
from farfield.steps.core.base import RunContext, label
from farfield.steps.core.workers import InProcess
from farfield.steps.embedding_blocks import (
    BlockReport,
    BlockTask,
    RowSources,
    copy_blocks,
    embed_blocks,
    embed_task,
)
from farfield.steps.loaded_networks import Failure, NetworkSpec, first_group, stop_loader

_COPY_BYTES = 128 << 20
_WORTH_FREEZING = 200  # images for each worker
_MOST_GPU_TASK_IMAGES = 16_384  # progress is shown, and a stop is heeded, between tasks

log = logging.getLogger(__name__)


@dataclass(eq=False)
class NetworkWork:
    """One network's part in embedding a data set, and how it went. `sources` follow the spec's features."""

    spec: NetworkSpec
    models: Sequence[str]
    sources: Sequence[RowSources]
    devices: set[str] = field(default_factory=set)
    failure: Failure | None = None

    def rows_to_embed(self) -> Array:
        """Whether each row is neither stored nor cached, for some feature."""
        masks = []
        for source in self.sources:
            block_of_row = np.arange(len(source.origin)) // source.target.layout.chunk_rows
            masks.append((source.origin < 0) & np.isin(block_of_row, source.target.missing()))
        return np.asarray(np.any(masks, 0))


def fill(works: Sequence[NetworkWork], listing: Listing, dataset: str | None, ctx: RunContext) -> None:
    """Fill the missing blocks, which must all have one size. A network that fails gets its `failure`."""
    _copy([source for work in works for source in work.sources], ctx)
    waiting = [work for work in works if work.rows_to_embed().any()]
    while waiting:
        tried = waiting
        try:
            tried = _next_group(waiting, ctx)
            _embed([work for work in tried if not work.failure], listing, dataset, ctx)
            suspects = [work for work in tried if work.failure and work.failure.out_of_memory]
        except FAULTS_OF_THE_RUN:
            raise
        except Exception as error:
            if ctx.stop.is_set():
                raise
            for work in tried:
                work.failure = work.failure or Failure(explain(error))
            # A worker that died does not say which network killed it.
            suspects = [] if isinstance(error, InputError) else tried
        for work in suspects if len(tried) > 1 else ():
            work.failure = None
            fill([work], listing, dataset, ctx)
        waiting = [work for work in waiting if work not in tried]


def _copy(sources: Sequence[RowSources], ctx: RunContext) -> None:
    """Write the blocks whose rows are all cached."""
    calls = []
    for source in sources:
        layout = source.target.layout
        blocks = [
            block for block in source.target.missing() if source.origin[layout.rows_of(block)].min() >= 0
        ]
        # After a reordering every block draws on every cached chunk, so copies go many blocks at a time.
        at_once = max(1, _COPY_BYTES // (4 * layout.chunk_rows * layout.shape[1]))
        for span in spans(len(blocks), at_once):
            calls.append((source.take(_rows_of(blocks[span], source)), blocks[span]))
    list(ctx.workers.map(copy_blocks, calls))


def _rows_of(blocks: Sequence[int], source: RowSources) -> Array:
    return np.concatenate([np.r_[source.target.layout.rows_of(block)] for block in blocks])


def _next_group(waiting: list[NetworkWork], ctx: RunContext) -> list[NetworkWork]:
    """The first networks that fit in a worker together, with any among them that failed to load."""
    if len(waiting) == 1:
        return waiting
    names, failures = ctx.workers.call(first_group, [work.spec for work in waiting], ctx, gpu=True)
    for work in waiting:
        work.failure = failures.get(work.spec.name)
    return [work for work in waiting if work.failure or work.spec.name in names]


def _embed(group: Sequence[NetworkWork], listing: Listing, dataset: str | None, ctx: RunContext) -> None:
    if not group:
        return
    first = group[0].sources[0]
    new_rows = np.flatnonzero(np.any([work.rows_to_embed() for work in group], 0))
    images_in_block = np.bincount(new_rows // first.target.layout.chunk_rows)
    freeze = len(new_rows) >= _WORTH_FREEZING * ctx.workers.count
    tasks = []
    for blocks in _cut_into_tasks(
        np.flatnonzero(images_in_block).tolist(), first.target.layout.chunk_rows, ctx
    ):
        rows = _rows_of(blocks, first)
        sources = {work.spec.name: [source.take(rows) for source in work.sources] for work in group}
        tasks.append(BlockTask(blocks, listing.take(rows), [work.spec for work in group], sources, freeze))

    title = label("embed", " + ".join(model for work in group for model in work.models), dataset)
    with tracking(title, len(new_rows), "images") as advance, contextlib.closing(_run(tasks, ctx)) as reports:
        for report in reports:
            advance(int(images_in_block[report.block]))
            ctx.images_embedded.extend(report.embedded.values())
            for work in group:
                work.failure = work.failure or report.failures.get(work.spec.name)
                if report.device and report.embedded.get(work.spec.name):
                    work.devices.add(report.device)
            if all(work.failure for work in group):
                return
            if ctx.stop.is_set():
                raise FarfieldError("The run was stopped.")


def _cut_into_tasks(blocks: list[int], block_rows: int, ctx: RunContext) -> list[list[int]]:
    """Decoding runs ahead within a task, so a GPU's are long. With several GPUs they shrink towards the end.

    A cluster's CPU workers share their cores between decoding and networks, and gain nothing from that.
    """
    if isinstance(ctx.workers, InProcess):
        return [blocks] if blocks else []
    gpus, tasks = ctx.workers.gpus, []
    while blocks:
        share = len(blocks) if gpus == 1 else math.ceil(len(blocks) / (2 * gpus)) if gpus else 1
        size = max(1, min(share, _MOST_GPU_TASK_IMAGES // block_rows))
        tasks.append(blocks[:size])
        blocks = blocks[size:]
    return tasks


def _run(tasks: Sequence[BlockTask], ctx: RunContext) -> Generator[BlockReport, None, None]:
    if isinstance(ctx.workers, InProcess):  # which can report each block as it ends
        try:
            for task in tasks:
                yield from embed_blocks(task, ctx)
        finally:
            stop_loader()  # this is the user's own process
        return
    shown: set[str] = set()
    for _, reports in ctx.workers.map(embed_task, [(task, ctx) for task in tasks], gpu=True):
        for warning in set(reports[-1].warnings) - shown:
            log.warning(warning)
            shown.add(warning)
        yield from reports
