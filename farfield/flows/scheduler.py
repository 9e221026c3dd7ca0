"""The scheduler: it groups jobs into batches, and hands each to an engine once its inputs are there."""

import graphlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from farfield.errors import ClusterLostError, StoreError
from farfield.steps.core.base import AnyJob, RunContext, label

MOST_AT_ONCE = 8
RETRY_DELAYS = (1, 10)  # seconds


@dataclass(frozen=True, eq=False)
class Batch:
    """Jobs of one class of step, which are done in one pass."""

    jobs: Sequence[AnyJob]

    @property
    def title(self) -> str:
        models = dict.fromkeys(job.model or "" for job in self.jobs)
        datasets = {job.dataset for job in self.jobs}
        return label(
            self.jobs[0].step.name, " + ".join(models), datasets.pop() if len(datasets) == 1 else None
        )

    def turn(self, *, remote: bool) -> str | None:
        """Batches that give the same value here do not run at once."""
        step = self.jobs[0].step
        return step.name if step.fills_a_machine and not remote else step.exclusive

    def run(self, ctx: RunContext) -> None:
        self.jobs[0].step.run_batch(self.jobs, ctx)


Engine = Callable[[Batch], Future[None]]
"""Starts a batch. The future raises what the step raised."""


def next_stage(todo: Sequence[AnyJob]) -> Sequence[AnyJob]:
    """The jobs to do before planning again.

    First come those that expand the graph, then each model's own, then training, and last the comparisons.
    """

    def stage(job: AnyJob) -> int:
        step = job.step
        return 3 if step.crosses_models else 2 if step.takes_hours else 0 if step.expands_graph else 1

    first = min(map(stage, todo))
    return [job for job in todo if stage(job) == first]


def schedule(
    jobs: Sequence[AnyJob],
    engine: Engine,
    is_stored: Callable[[str], bool],
    check_alive: Callable[[], None],
    *,
    remote: bool = False,
) -> Iterator[tuple[Batch, list[AnyJob], BaseException | None]]:
    """Do the jobs, and yield each batch as it ends, with the jobs that it failed to store and its error.

    A job whose input failed is not started. `check_alive` is called every second, and may raise.
    """
    order = _order(jobs)
    ready: list[Batch] = []
    running: dict[Future[None], tuple[Batch, Batch]] = {}  # each batch as planned, and as started
    lost: set[str] = set()
    while order.is_active():
        check_alive()
        ready += order.get_ready()
        for batch in list(ready):
            taken = {started.turn(remote=remote) for _, started in running.values()} - {None}
            if len(running) >= MOST_AT_ONCE or batch.turn(remote=remote) in taken:
                continue
            ready.remove(batch)
            lost |= {job.key for job in batch.jobs if not lost.isdisjoint(job.step.inputs)}
            if viable := [job for job in batch.jobs if job.key not in lost]:
                started = Batch(viable)
                running[engine(started)] = batch, started
            else:
                order.done(batch)
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
            batch, started = running.pop(future)
            error = future.exception()
            if type(error) in (StoreError, ClusterLostError):  # these would fail every other step too
                future.result()
            missing = [job for job in started.jobs if not is_stored(job.key)]
            lost |= {job.key for job in missing}
            order.done(batch)
            yield started, missing, error


def group_into_batches(jobs: Sequence[AnyJob]) -> list[Batch]:
    groups: dict[tuple[type, Hashable], list[AnyJob]] = {}
    for job in jobs:
        groups.setdefault((type(job.step), job.step.batch(job.model, job.dataset, job.part)), []).append(job)
    return [Batch(group) for group in groups.values()]


def _order(jobs: Sequence[AnyJob]) -> "graphlib.TopologicalSorter[Batch]":
    batches = group_into_batches(jobs)
    maker = {job.key: batch for batch in batches for job in batch.jobs}
    order = graphlib.TopologicalSorter[Batch](dict.fromkeys(batches, ()))
    for batch in batches:
        order.add(batch, *{maker[key] for job in batch.jobs for key in job.step.inputs if key in maker})
    order.prepare()
    return order
