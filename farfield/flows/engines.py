"""Executing a run: in this process, on Dask, or on Dask under Prefect.

Prefect and Dask are imported only once it is known that there is work for them.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from farfield.errors import RETRIED_ERRORS
from farfield.flows.resources import is_small, with_sweep_device
from farfield.flows.run import Run
from farfield.flows.scheduler import MAX_RUNNING_GROUPS, RETRY_DELAYS, JobGroup, StartGroup
from farfield.steps.core.base import RunContext
from farfield.storage.leases import job_lease


def execute(run: Run, before_flow_ends: Callable[[], None] = lambda: None) -> None:
    """Do a run's jobs with the engine that it asks for, and publish.

    If this starts a Prefect flow, that calls `before_flow_ends` last, to report the results there.
    """
    compute, plan = run.compute, run.plan()
    needs_no_cluster = compute.workers == 1 or (compute.workers is None and is_small(plan))
    if not plan.todo or (compute.engine == "local" and not compute.scheduler and needs_no_cluster):
        _run_in_this_process(run)
    elif compute.engine == "local":
        from farfield.flows.dask.cluster import open_context

        with open_context(run) as (ctx, lease), in_threads(ctx) as start:
            run.complete(start, ctx, lease)
    else:
        from farfield.flows.prefect.engine import run_as_flow, run_as_tasks

        if compute.engine == "tasks":
            run_as_tasks(run)
        else:
            run_as_flow(run, before_flow_ends)


def _run_in_this_process(run: Run) -> None:
    ctx = with_sweep_device(run.plan(), RunContext(run.store, compute=run.compute))
    with job_lease(run.store) as lease:
        run.complete(in_this_thread(ctx), ctx, lease)


@contextlib.contextmanager
def in_threads(ctx: RunContext) -> Iterator[StartGroup]:
    """Yield a function that starts each group in a thread, which then waits for the workers."""
    with ThreadPoolExecutor(MAX_RUNNING_GROUPS) as pool:
        yield lambda group: pool.submit(_run_with_retries, group, ctx)


def in_this_thread(ctx: RunContext) -> StartGroup:
    """Return a `StartGroup` that runs each group synchronously."""

    def start(group: JobGroup) -> Future[None]:
        future: Future[None] = Future()
        try:
            _run_with_retries(group, ctx)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
        return future

    return start


def _run_with_retries(group: JobGroup, ctx: RunContext) -> None:
    for delay in RETRY_DELAYS:
        try:
            return group.run(ctx)
        except RETRIED_ERRORS:
            if ctx.stop.wait(delay):
                raise
    return group.run(ctx)
