"""Cutting one model's analysis into tasks for the workers of a cluster.

Each task has a cost that does not shrink with its rows, such as preparing the fits or reading the train rows.
So blocks are few and equal: one for each worker, or a whole number of rounds.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from farfield._utils.arrays import equal_spans, even_spans
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Task


def cluster_size(ctx: RunContext) -> int:
    """Count the workers that an analysis can spread over. It is 0 without a scheduler, or on torch."""
    in_numpy = ctx.compute.sweep_device in (None, "numpy")
    return ctx.workers.count if ctx.compute.scheduler and in_numpy else 0


def row_blocks(rows: int, workers: int, min_rows: int, max_rows: int) -> list[slice]:
    """Split rows into equal blocks, as many for each worker, within the limits on a block's size."""
    rounds = math.ceil(rows / (workers * max_rows))
    return equal_spans(rows, max(min(workers * rounds, rows // min_rows), len(even_spans(rows, max_rows))))


def end_to_end(sizes: Sequence[int]) -> list[slice]:
    """Return the slice that each of these sizes takes when they are laid end to end."""
    stops = list(itertools.accumulate(sizes))
    return list(map(slice, [0, *stops], stops))


def overlaps(spans: Sequence[slice], wanted: slice) -> dict[int, slice]:
    """Find the spans that overlap `wanted`. Returns each one's overlap, counted from its start, by index."""
    return {
        index: slice(max(wanted.start - span.start, 0), min(wanted.stop, span.stop) - span.start)
        for index, span in enumerate(spans)
        if span.start < wanted.stop and wanted.start < span.stop
    }


def task(function: Callable[..., Any], *arguments: Any, inputs: Sequence[Task] = ()) -> Task:
    """Make a task that calls `function` with the arguments and then the inputs' results, on one core."""
    name = function.__name__.strip("_")
    return Task(name, functools.partial(_on_one_core, function, *arguments), inputs)


def _on_one_core(function: Callable[..., Any], *arguments: Any) -> Any:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # the machine's other cores have workers of their own
        return function(*arguments)
