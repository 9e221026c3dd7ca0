"""The scheduler: it puts jobs into groups, and starts each group once its inputs are stored."""

import graphlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from farfield.errors import ClusterLostError, StoreError
from farfield.steps.core.base import AnyJob, RunContext, label

MAX_RUNNING_GROUPS = 8
RETRY_DELAYS = (1, 10)  # seconds


@dataclass(frozen=True, eq=False)
class JobGroup:
    """Jobs of one class of step, which are done in one pass."""

    jobs: Sequence[AnyJob]

    @property
    def title(self) -> str:
        models = dict.fromkeys(job.model or "" for job in self.jobs)
        datasets = {job.dataset for job in self.jobs}
        return label(
            self.jobs[0].step.name, " + ".join(models), datasets.pop() if len(datasets) == 1 else None
        )

    def lock_name(self, *, remote: bool) -> str | None:
        """Name the resource that this group needs to itself, if any. Groups with one name run in turn."""
        step = self.jobs[0].step
        return step.name if step.fills_a_machine and not remote else step.exclusive

    def run(self, ctx: RunContext) -> None:
        self.jobs[0].step.run_batch(self.jobs, ctx)


StartGroup = Callable[[JobGroup], Future[None]]
"""Starts a group. The future raises what the step raised."""


def next_stage(todo: Sequence[AnyJob]) -> Sequence[AnyJob]:
    """Choose the jobs to do before planning again.

    First come those that expand the graph, then each model's own, then training, and last the comparisons.
    """

    def stage(job: AnyJob) -> int:
        step = job.step
        return 3 if step.crosses_models else 2 if step.takes_hours else 0 if step.expands_graph else 1

    first = min(map(stage, todo))
    return [job for job in todo if stage(job) == first]


def schedule(
    jobs: Sequence[AnyJob],
    start: StartGroup,
    is_stored: Callable[[str], bool],
    check_alive: Callable[[], None],
    *,
    remote: bool = False,
) -> Iterator[tuple[JobGroup, list[AnyJob], BaseException | None]]:
    """Do the jobs, and yield each group as it ends, with the jobs that it failed to store and its error.

    A job whose input failed is not started. `check_alive` is called every second, and may raise.
    """
    order = _order(jobs)
    ready: list[JobGroup] = []
    running: dict[Future[None], tuple[JobGroup, JobGroup]] = {}  # each group as planned, and as started
    failed: set[str] = set()
    while order.is_active():
        check_alive()
        ready += order.get_ready()
        for group in list(ready):
            taken = {started.lock_name(remote=remote) for _, started in running.values()} - {None}
            if len(running) >= MAX_RUNNING_GROUPS or group.lock_name(remote=remote) in taken:
                continue
            ready.remove(group)
            failed |= {job.key for job in group.jobs if not failed.isdisjoint(job.step.inputs)}
            if viable := [job for job in group.jobs if job.key not in failed]:
                started = JobGroup(viable)
                running[start(started)] = group, started
            else:
                order.done(group)
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
            group, started = running.pop(future)
            error = future.exception()
            if type(error) in (StoreError, ClusterLostError):  # these would fail every other step too
                future.result()
            missing = [job for job in started.jobs if not is_stored(job.key)]
            failed |= {job.key for job in missing}
            order.done(group)
            yield started, missing, error


def group_jobs(jobs: Sequence[AnyJob]) -> list[JobGroup]:
    """Put together the jobs that their step can do in one pass."""
    groups: dict[tuple[type, Hashable], list[AnyJob]] = {}
    for job in jobs:
        groups.setdefault((type(job.step), job.step.batch(job.model, job.dataset, job.part)), []).append(job)
    return [JobGroup(group) for group in groups.values()]


def _order(jobs: Sequence[AnyJob]) -> "graphlib.TopologicalSorter[JobGroup]":
    groups = group_jobs(jobs)
    maker = {job.key: group for group in groups for job in group.jobs}
    order = graphlib.TopologicalSorter[JobGroup](dict.fromkeys(groups, ()))
    for group in groups:
        order.add(group, *{maker[key] for job in group.jobs for key in job.step.inputs if key in maker})
    order.prepare()
    return order
