"""The local engine: the same scheduler and steps, with no Prefect server."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from farfield.errors import PASSING_FAULTS
from farfield.flows.resources import with_sweep_device
from farfield.flows.scheduler import MOST_AT_ONCE, RETRY_DELAYS, Batch, Engine
from farfield.flows.state import Run
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute

# A Dask cluster takes some seconds to start, which work below these sizes would not win back.
_FEW_ROWS = 50_000
_FEW_IMAGES = 1_000


def run_locally(state: Run, compute: Compute, *, verbose: bool = False) -> None:
    """Complete a run: in this process if it is small or has one worker, and otherwise on Dask."""
    if not compute.scheduler and (compute.workers == 1 or (compute.workers is None and _is_small(state))):
        ctx = with_sweep_device(state, RunContext(state.inputs.store, compute=compute))
        with state.leased() as lease:
            state.complete(in_this_thread(ctx), ctx, lease)
        return

    from farfield.flows.dask.cluster import open_context

    with open_context(state, compute, verbose=verbose) as (ctx, lease), in_threads(ctx) as engine:
        state.complete(engine, ctx, lease)


@contextlib.contextmanager
def in_threads(ctx: RunContext) -> Iterator[Engine]:
    """Yield an engine that runs batches side by side, each in a thread that waits for the workers."""
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        yield lambda batch: pool.submit(_run_with_retries, batch, ctx)


def in_this_thread(ctx: RunContext) -> Engine:
    """An engine that finishes each batch before it returns."""

    def start(batch: Batch) -> Future[None]:
        future: Future[None] = Future()
        try:
            _run_with_retries(batch, ctx)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
        return future

    return start


def _run_with_retries(batch: Batch, ctx: RunContext) -> None:
    for delay in RETRY_DELAYS:
        try:
            return batch.run(ctx)
        except PASSING_FAULTS:
            if ctx.stop.wait(delay):
                raise
    return batch.run(ctx)


def _is_small(state: Run) -> bool:
    inputs = state.inputs
    images = sum(len(image_set.listing) for image_set in inputs.images.values())
    given = sum(item.file.rows for sets in inputs.embeddings.values() for item in sets.values())
    return images + given < _FEW_ROWS and (images < _FEW_IMAGES or not state.plan().runs_networks)
