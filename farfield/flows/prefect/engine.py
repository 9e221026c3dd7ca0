"""The Prefect engine: each group of jobs is a task, with retries and history. Dask runs within each."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec

from prefect import Flow, Task, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from farfield.errors import RETRIED_ERRORS, RunFailedError
from farfield.flows.dask.cluster import open_context
from farfield.flows.prefect import reporting
from farfield.flows.prefect.server import prefect_api
from farfield.flows.run import Run
from farfield.flows.scheduler import MAX_RUNNING_GROUPS, RETRY_DELAYS, JobGroup, StartGroup
from farfield.steps.core.base import RunContext

Parameters = ParamSpec("Parameters")


def farfield_flow(
    name: str, run_name: Callable[[], str]
) -> Callable[[Callable[Parameters, None]], Flow[Parameters, None]]:
    """Make the decorator of a flow whose tasks are a run's groups of jobs."""
    return flow(
        name=f"farfield-{name}",
        flow_run_name=run_name,
        task_runner=ThreadPoolTaskRunner(max_workers=MAX_RUNNING_GROUPS),
        persist_result=False,
    )


def run_as_flow(run: Run, before_flow_ends: Callable[[], None]) -> None:
    """Complete a run as a new flow in this process. Start a Prefect server if none is configured."""
    with (
        prefect_api(verbose=run.compute.verbose) as connect,
        open_context(run) as (ctx, lease),  # while the server starts
        connect(),
    ):

        @farfield_flow("refresh", lambda: reporting.dated(run.name))
        def refresh() -> None:
            with reporting.to_prefect():
                run.complete(_as_tasks(ctx), ctx, lease)
                before_flow_ends()

        # That error marks the flow as failed. The caller learns of the failures from `run.failed`.
        with contextlib.suppress(RunFailedError):
            refresh()


def run_as_tasks(run: Run) -> None:
    """Complete a run within the flow that is running, as a deployment does."""
    with open_context(run) as (ctx, lease):
        run.complete(_as_tasks(ctx), ctx, lease)


def _is_transient(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, RETRIED_ERRORS)


@task(
    task_run_name="{title}",
    retries=len(RETRY_DELAYS),
    retry_delay_seconds=list(RETRY_DELAYS),
    retry_condition_fn=_is_transient,
    cache_policy=NO_CACHE,  # the store is the only cache
    persist_result=False,
)
def _step(title: str, work: Callable[[], None]) -> None:
    work()


def _as_tasks(ctx: RunContext) -> StartGroup:
    """Make a function that submits each group as a task of the current flow."""
    producers: dict[str, PrefectFuture[None]] = {}

    def start(group: JobGroup) -> Future[None]:
        # The inputs are ready, and their tasks are named only so that the UI draws the edges.
        parents = {producers[key] for job in group.jobs for key in job.step.inputs if key in producers}
        submitted = _step.with_options(name=group.jobs[0].step.name).submit(
            group.title, functools.partial(group.run, ctx), wait_for=list(parents), return_state=False
        )
        outcome: Future[None] = Future()

        def settle(finished: PrefectFuture[None]) -> None:
            try:
                finished.result()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                producers.update(dict.fromkeys((job.key for job in group.jobs), finished))
                outcome.set_result(None)

        submitted.add_done_callback(settle)
        return outcome

    return start
