"""The Prefect flows. A task is one step of a model or of a (model, data set); Dask does the fine work."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from prefect import Task, flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from farfield.errors import DamagedArtifactError, TransientError, abbreviate, pluralise
from farfield.flows import reporting
from farfield.flows.cluster import open_workers
from farfield.flows.launch import checked_compute, prepared, raise_failures
from farfield.flows.server import prefect_api
from farfield.pipeline.jobs import Compute, Workshop
from farfield.pipeline.running import MOST_AT_ONCE, Batch, Run, batch_label
from farfield.pipeline.table import perform
from farfield.storage.leases import Lease
from farfield.storage.store import Store
from farfield.study import load_study

_READY: contextvars.ContextVar[tuple[Run, Workshop, Lease]] = contextvars.ContextVar("ready")


def _handed_over() -> tuple[Run, Workshop, Lease] | None:
    """What `refresh_here` prepared. A served flow is pickled with the globals that it names, and a context
    variable cannot be, so the flow calls this."""
    return _READY.get(None)


def _may_pass(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError | ConnectionError | TimeoutError)


@task(
    task_run_name="{title}",
    retries=2,
    retry_delay_seconds=[1, 10],
    retry_condition_fn=_may_pass,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def step(title: str, work: Callable[[], None]) -> None:
    work()


@flow(
    name="farfield-refresh",
    flow_run_name=reporting.run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=MOST_AT_ONCE),
    persist_result=False,
)
def refresh(
    study: str,
    models: list[str] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
) -> None:
    """Read the study, compute what it lacks, and publish. The store is the only cache."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(reporting.to_prefect())
        if (ready := _handed_over()) is None:
            state = stack.enter_context(prepared(study, models or ()))
            ready = stack.enter_context(_equipped(state, checked_compute(scheduler, workers, device, None)))
        state, workshop, lease = ready
        stack.callback(workshop.stop.set)  # after an error or an interrupt, so that running tasks give up
        state.compute(functools.partial(_start, workshop, {}), lease)
        state.finish(workshop, lease)
        reporting.publish_results(state)
    raise_failures(state)


@flow(name="farfield-verify", flow_run_name=reporting.run_name, persist_result=False)
def verify(study: str) -> None:
    """Check every checksum in the study's store. It fails if anything is damaged, and changes nothing."""
    from farfield.storage.verify import verify as verify_store

    verdict = verify_store(Store(load_study(study).store))
    summary = f"{pluralise(verdict.artifacts, 'artifact')} checked, {pluralise(len(verdict.damage), 'file')} damaged."
    create_markdown_artifact(summary, key="farfield-verify")
    if verdict.damage:
        raise DamagedArtifactError(f"{summary} {abbreviate([item.path for item in verdict.damage])}")


def refresh_here(state: Run, compute: Compute, *, verbose: bool) -> None:
    """Run the flow in this process for a study that has been read, with a Prefect of our own if there
    is none."""
    with (
        prefect_api(verbose=verbose) as connect,
        _equipped(state, compute, verbose=verbose) as ready,
        connect(),
    ):
        token = _READY.set(ready)
        try:
            refresh(
                state.survey.study.name,
                list(state.models),
                compute.scheduler,
                compute.workers,
                compute.device,
            )
        finally:
            _READY.reset(token)


@contextlib.contextmanager
def _equipped(
    state: Run, compute: Compute, *, verbose: bool = False
) -> Iterator[tuple[Run, Workshop, Lease]]:
    with (
        state.leased(remote=bool(compute.scheduler)) as lease,
        open_workers(state, compute, lease, verbose=verbose) as workers,
    ):
        yield state, Workshop(state.survey.store, workers, compute, workers.stop), lease


def _start(workshop: Workshop, makers: dict[str, PrefectFuture[None]], batch: Batch) -> Future[None]:
    """Submit a batch as a task. Its inputs are ready, and are named only so that the UI draws the edges."""
    parents = {makers[key] for job in batch for key in job.inputs.values() if key in makers}
    submitted = step.with_options(name=batch[0].step).submit(
        batch_label(batch),
        functools.partial(perform, batch, workshop),
        wait_for=list(parents),
        return_state=False,
    )
    outcome: Future[None] = Future()

    def settle(finished: PrefectFuture[None]) -> None:
        try:
            finished.result()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            makers.update(dict.fromkeys((job.key for job in batch), finished))
            outcome.set_result(None)

    submitted.add_done_callback(settle)
    return outcome
