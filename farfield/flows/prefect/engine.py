"""The Prefect engine: each batch of jobs is a task, with retries and history. Dask does the fine work."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec

from prefect import Flow, Task, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from farfield.errors import PASSING_FAULTS
from farfield.flows.dask.cluster import open_context
from farfield.flows.prefect import reporting
from farfield.flows.prefect.server import prefect_api
from farfield.flows.scheduler import MOST_AT_ONCE, RETRY_DELAYS, Batch, Engine
from farfield.flows.state import Run
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute

Parameters = ParamSpec("Parameters")


def refresh_flow(
    run_name: Callable[[], str],
) -> Callable[[Callable[Parameters, None]], Flow[Parameters, None]]:
    """The decorator of a flow that completes a run, whether by a schedule or by hand."""
    return flow(
        name="farfield-refresh",
        flow_run_name=run_name,
        task_runner=ThreadPoolTaskRunner(max_workers=MOST_AT_ONCE),
        persist_result=False,
    )


def run_as_flow(state: Run, compute: Compute, *, verbose: bool) -> None:
    """Complete a run that has been read, as a flow in this process. It starts a server if there is none."""
    with (
        prefect_api(verbose=verbose) as connect,
        open_context(state, compute, verbose=verbose) as (ctx, lease),  # while the server starts
        connect(),
    ):

        @refresh_flow(lambda: reporting.dated(state.inputs.study.name))
        def refresh() -> None:
            with reporting.to_prefect():
                state.complete(as_tasks(ctx), ctx, lease)
                reporting.publish_results(state)
            state.raise_failures()

        refresh()


def _may_pass(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, PASSING_FAULTS)


@task(
    task_run_name="{title}",
    retries=len(RETRY_DELAYS),
    retry_delay_seconds=list(RETRY_DELAYS),
    retry_condition_fn=_may_pass,
    cache_policy=NO_CACHE,  # the store is the only cache
    persist_result=False,
)
def _step(title: str, work: Callable[[], None]) -> None:
    work()


def as_tasks(ctx: RunContext) -> Engine:
    """An engine that submits each batch as a task of the current flow."""
    makers: dict[str, PrefectFuture[None]] = {}

    def start(batch: Batch) -> Future[None]:
        # The inputs are ready, and their tasks are named only so that the UI draws the edges.
        parents = {makers[key] for job in batch.jobs for key in job.step.inputs if key in makers}
        submitted = _step.with_options(name=batch.jobs[0].step.name).submit(
            batch.title, functools.partial(batch.run, ctx), wait_for=list(parents), return_state=False
        )
        outcome: Future[None] = Future()

        def settle(finished: PrefectFuture[None]) -> None:
            try:
                finished.result()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                makers.update(dict.fromkeys((job.key for job in batch.jobs), finished))
                outcome.set_result(None)

        submitted.add_done_callback(settle)
        return outcome

    return start
