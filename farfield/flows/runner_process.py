"""Prefect's runner for one schedule, as a child process: `SCHEDULE_AS_JSON`.

The runner's own limit keeps runs apart. A deployment's concurrency limit would not survive a restart: the
server counts its slots in the database, but keeps the leases that free them in memory.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Cancelled, Crashed
from prefect.types.entrypoint import EntrypointType

from farfield._utils.children import end_with_parent
from farfield.flows.serve import Schedule

_STARTED = filters.FlowRunFilterStateType(any_=[StateType.PENDING, StateType.RUNNING, StateType.CANCELLING])


async def _serve(schedule: Schedule) -> None:
    from farfield.flows import pipeline

    flow, runner = getattr(pipeline, schedule.flow), Runner(limit=1)
    async with get_client() as client:
        deployment = await runner.aadd_flow(  # which also resumes a paused one, and lifts its limit
            flow,
            name=await _deployment_name(client, flow.name, schedule),
            tags=[_tag(schedule)],
            schedule=Cron(schedule.cron, timezone=schedule.timezone),
            parameters=dict(schedule.parameters),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        await _settle_runs(client, deployment, idle=lambda: True)
        running = asyncio.create_task(runner.start())
        while not running.done():
            await asyncio.wait([running], timeout=runner.query_seconds / 2)
            if runner.started:
                with contextlib.suppress(httpx.HTTPError, ObjectNotFound):  # the next round tries again
                    await _settle_runs(client, deployment, idle=runner.has_slots_available)
        await running


def _tag(schedule: Schedule) -> str:
    return f"farfield-{schedule.identity}"


async def _deployment_name(client: PrefectClient, flow: str, schedule: Schedule) -> str:
    """Return the name of the deployment that this schedule has, with its history, or else a new one."""
    tagged = filters.DeploymentFilter(tags=filters.DeploymentFilterTags(all_=[_tag(schedule)]))
    if found := await client.read_deployments(deployment_filter=tagged):
        return found[0].name
    with contextlib.suppress(ObjectNotFound):  # release 0.2.0 used the bare name, and no tag
        bare = await client.read_deployment_by_name(f"{flow}/{schedule.slug}")
        claimed = bare.work_pool_name or any(tag.startswith("farfield-") for tag in bare.tags)
        if not claimed and schedule.subject(bare.parameters) == schedule.subject(schedule.parameters):
            return bare.name
    return f"{schedule.slug}-{schedule.identity}"


async def _settle_runs(client: PrefectClient, deployment: UUID, idle: Callable[[], bool]) -> None:
    """Mark runs that have no process as crashed, and cancel those that are due while another is going."""
    was_idle = idle()
    due = await client.get_scheduled_flow_runs_for_deployments([deployment], datetime.now(UTC))
    started = await client.read_flow_runs(
        deployment_filter=filters.DeploymentFilter(id=filters.DeploymentFilterId(any_=[deployment])),
        flow_run_filter=filters.FlowRunFilter(state=filters.FlowRunFilterState(type=_STARTED)),
    )
    if idle() != was_idle:  # a run began or ended meanwhile, so these lists are out of date
        return
    if was_idle:
        for run in started:
            await client.set_flow_run_state(run.id, Crashed(message="The run was interrupted."), force=True)
    elif started:
        for waiting in {run.id for run in due} - {run.id for run in started}:
            await client.set_flow_run_state(waiting, Cancelled(message="Another run was still going."))


if __name__ == "__main__":
    end_with_parent()
    asyncio.run(_serve(Schedule(**json.loads(sys.argv[1]))))
elif __name__ == "__mp_main__":  # a flow run's process, which must end even if the runner was killed first
    end_with_parent()
