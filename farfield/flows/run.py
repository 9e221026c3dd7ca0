"""`Run`: doing the jobs that a graph lacks, and publishing. A study, `embed` and `monitor` each make one."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from farfield.errors import JobsFailedError, RunFailedError, explain
from farfield.flows.scheduler import JobGroup, StartGroup, next_stage, schedule
from farfield.steps.core.base import AnyJob, RunContext
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import Compute
from farfield.storage.leases import Lease
from farfield.storage.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A graph, and those of its jobs that are still to do."""

    graph: Graph
    todo: list[AnyJob]

    @classmethod
    def of(cls, graph: Graph, failed: Collection[str] = ()) -> "Plan":
        """Plan a graph's missing jobs, except for the `failed` keys and their dependants."""
        return cls(graph, distinct(missing_jobs(graph, failed)))

    @property
    def runs_networks(self) -> bool:
        """Return whether a network will run, now or once the graph has grown."""
        return any(job.step.exclusive == "network" or job.step.expands_graph for job in self.todo)


def missing_jobs(graph: Graph, failed: Collection[str] = ()) -> list[AnyJob]:
    """List the jobs that are not stored, and that neither failed nor depend on a job that did."""
    blocked, missing = set(failed), []
    for job in graph.jobs:
        if job.key in graph.done:
            continue
        if job.key in blocked or not blocked.isdisjoint(job.step.inputs):
            blocked.add(job.key)
        else:
            missing.append(job)
    return missing


def distinct(jobs: Iterable[AnyJob]) -> list[AnyJob]:
    """Keep the first job of each key. Two models or data sets may ask for the same work."""
    by_key: dict[str, AnyJob] = {}
    for job in jobs:
        by_key.setdefault(job.key, job)
    return list(by_key.values())


@dataclass
class Run:
    """Jobs to compute in a store, with those done and failed so far. `engines.execute` runs them.

    `build` lays out the jobs from what is stored, given the keys that have failed. It is called again after
    each stage, since some outputs enter later keys. `publish` is called last, under the run's lease. It gives
    the results a name, without which gc would remove them.
    """

    name: str
    store: Store
    compute: Compute
    build: Callable[[Collection[str]], Plan]
    publish: Callable[["Run"], None]
    computed: list[AnyJob] = field(default_factory=list)
    failed: dict[str, tuple[AnyJob, str]] = field(default_factory=dict)
    """Each failed job with its error, by its key."""
    images_embedded: int = 0
    _plan: Plan | None = None

    def plan(self, *, fresh: bool = False) -> Plan:
        """Return the last plan, or with `fresh` look at the store again."""
        if fresh or self._plan is None:
            self._plan = self.build(self.failed)
        return self._plan

    def complete(self, start: StartGroup, ctx: RunContext, lease: Lease) -> None:
        """Do all the missing jobs, stage by stage, and publish."""
        try:
            while todo := self.plan(fresh=True).todo:
                self.do_jobs(next_stage(todo), start, lease)
        finally:
            ctx.stop.set()  # after an error or an interrupt, so that running steps give up
        self.images_embedded = sum(ctx.images_embedded)
        lease.check()
        self.publish(self)

    def raise_first_failure(self, notes: Sequence[str] = ()) -> None:
        """Raise `RunFailedError` if a job has failed."""
        for job, error in self.failed.values():
            failure = {"step": job.step.name, "model": job.model, "dataset": job.dataset, "error": error}
            record = {"images_embedded": self.images_embedded, "failed": [failure], "notes": list(notes)}
            raise RunFailedError(f"{job.title} failed: {error}", record)

    def do_jobs(self, jobs: Sequence[AnyJob], start: StartGroup, lease: Lease) -> None:
        """Do these jobs, and record how each ended."""
        remote = bool(self.compute.scheduler)
        for group, missing, error in schedule(jobs, start, self.store.has, lease.check, remote=remote):
            self.computed += [job for job in group.jobs if job not in missing]
            message = explain(error) if error else "The step ended without its artifact."
            messages = error.messages if isinstance(error, JobsFailedError) else {}
            by_message: dict[str, list[AnyJob]] = {}
            for job in missing:
                by_message.setdefault(messages.get(job.key, message), []).append(job)
            for reason, failed in by_message.items():
                self.failed |= {job.key: (job, reason) for job in failed}
                log.warning("%s failed: %s", JobGroup(failed).title, reason)
                log.debug("Its traceback:", exc_info=error)
