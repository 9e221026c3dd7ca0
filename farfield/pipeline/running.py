"""One run of a study: do the missing jobs, stage by stage, and publish a catalog."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from farfield.errors import ClusterLostError, InputError, StoreError, explain
from farfield.pipeline.jobs import Job, Workshop, label
from farfield.pipeline.planning import CROSS_MODEL, GATES, Plan, make_plan
from farfield.pipeline.publishing import publish
from farfield.pipeline.survey import Survey
from farfield.pipeline.table import STEPS, perform
from farfield.storage.leases import Lease, job_lease

Batch = Sequence[Job]
Start = Callable[[Batch], Future[None]]
"""Begins a batch. The future raises what the step raised."""

MOST_AT_ONCE = 8
log = logging.getLogger(__name__)


@dataclass
class Run:
    """The state of a run. `models`, if any, are the only ones whose steps it does."""

    survey: Survey
    models: Collection[str] = ()
    computed: list[Job] = field(default_factory=list)
    failed: dict[str, tuple[Job, str]] = field(default_factory=dict)
    images_embedded: int = 0
    run_id: str | None = None
    _plan: Plan | None = None

    def plan(self, *, fresh: bool = False) -> Plan:
        if fresh or self._plan is None:
            self._plan = make_plan(self.survey, self.models, self.failed)
        return self._plan

    def check_models(self) -> None:
        """Say what is wrong before any long work. Checking a timm name imports torch, for new models only."""
        for note in self.survey.notes:
            log.warning(note)
        faults = dict(self.survey.faults)
        for job in self.plan().todo:
            if (
                job.model
                and job.step in ("resolve", "train")
                and (source := job.context["source"]).kind == "timm"
            ):
                from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS
                from farfield.features.backbones.from_timm import canonical_name

                try:
                    if job.step == "resolve" or source.name not in SMALL_IMAGE_NETWORKS:
                        canonical_name(source.name, pretrained=source.pretrained and not source.checkpoint)
                    elif source.pretrained:
                        raise InputError(f"{source.name} has no pretrained weights.")
                except InputError as error:
                    faults[job.model] = str(error)
        if faults != self.survey.faults:
            self.survey, self._plan = dataclasses.replace(self.survey, faults=faults), None
        chosen = self.models or [model.name for model in self.survey.study.models]
        messages = [f"The model {model}: {faults[model]}" for model in chosen if model in faults]
        if len(messages) == len(chosen):
            raise InputError("\n".join(messages))
        for message in messages:
            log.warning("%s The other models go on.", message)

    @contextlib.contextmanager
    def leased(self, *, remote: bool = False) -> Iterator[Lease]:
        self.survey.store.initialise()
        with job_lease(self.survey.store, remote=remote) as lease:
            yield lease

    def compute(self, start: Start, lease: Lease) -> None:
        """Do the gates until the whole graph is known, then each model's jobs, then the cross-model ones."""
        while todo := self.plan(fresh=True).todo:
            gates = [job for job in todo if job.step in GATES]
            own = [job for job in todo if job.step not in CROSS_MODEL]
            # Training takes long, so models that are ready go first.
            quick = [job for job in gates if job.step != "train"]
            self._do(quick or [job for job in own if job.step != "train"] or gates or todo, start, lease)

    def publish(self, lease: Lease | None = None) -> None:
        errors = {key: error for key, (_, error) in self.failed.items()}
        self.run_id = publish(self.survey, self.plan(), errors, lease)

    def finish(self, workshop: Workshop, lease: Lease) -> None:
        self.images_embedded = sum(workshop.embedded)
        self.publish(lease)

    def record(self) -> dict[str, Any]:
        """What `farfield run --json` prints."""
        names = ("step", "model", "dataset")
        computed = dict.fromkeys(job.slot[:3] for job in self.computed)
        failed = {job.slot[:3]: error for job, error in self.failed.values()}
        for model, fault in self.survey.faults.items():
            if model in (self.models or [model]):
                failed["resolve" if model in self.survey.networks else "import", model, None] = fault
        return {
            "study": self.survey.study.name,
            "run": self.run_id,
            "images_embedded": self.images_embedded,
            "computed": [dict(zip(names, slot, strict=True)) for slot in computed],
            "failed": [
                {**dict(zip(names, slot, strict=True)), "error": error} for slot, error in failed.items()
            ],
            "notes": list(self.survey.notes),
        }

    def _do(self, jobs: Sequence[Job], start: Start, lease: Lease) -> None:
        batches: dict[tuple[Any, ...], list[Job]] = {}
        for job in jobs:
            batches.setdefault(job.batch, []).append(job)
        waiting = list(batches.values())
        unfinished, lost = {job.key for job in jobs}, set[str]()
        running: dict[Future[None], Batch] = {}
        while waiting or running:
            lease.check()
            for batch in _ready(waiting, unfinished, running.values()):
                waiting.remove(batch)
                doomed = {job.key for job in batch if not lost.isdisjoint(job.inputs.values())}
                lost |= doomed
                unfinished -= doomed
                if viable := [job for job in batch if job.key not in doomed]:
                    running[start(viable)] = viable
            for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                ended = running.pop(future)
                lost |= self._settle(ended, future.exception())
                unfinished -= {job.key for job in ended}

    def _settle(self, batch: Batch, error: BaseException | None) -> set[str]:
        """Note a finished batch, and return the keys that it failed to make."""
        if error and type(error) in (StoreError, ClusterLostError):  # these would fail every other step too
            raise error
        missing = {job.key for job in batch if not self.survey.store.has(job.key)}
        message = explain(error) if error else "The step ended without its artifact."
        for job in batch:
            if job.key in missing:
                self.failed[job.key] = job, message
            else:
                self.computed.append(job)
        if missing:
            log.warning("%s failed: %s", batch_label(batch), message)
            log.debug("Its traceback:", exc_info=error)
        return missing


def _ready(waiting: Sequence[list[Job]], unfinished: set[str], running: Collection[Batch]) -> list[list[Job]]:
    """The batches whose inputs are settled and whose lane is free."""
    lanes, ready = {STEPS[batch[0].step].lane for batch in running}, list[list[Job]]()
    for batch in waiting:
        lane = STEPS[batch[0].step].lane
        if len(running) + len(ready) >= MOST_AT_ONCE:
            break
        if (lane is None or lane not in lanes) and all(
            unfinished.isdisjoint(job.inputs.values()) for job in batch
        ):
            lanes.add(lane)
            ready.append(batch)
    if waiting and not ready and not running:
        raise AssertionError(f"No batch can start, and {batch_label(waiting[0])} is the first that waits.")
    return ready


def batch_label(batch: Batch) -> str:
    models, datasets = ({getattr(job, name) or "": None for job in batch} for name in ("model", "dataset"))
    return label(batch[0].step, " + ".join(models), next(iter(datasets)) if len(datasets) == 1 else None)


def run_in_process(run: Run, workshop: Workshop | None = None) -> Run:
    """Do a run's steps one after another, without Prefect or Dask."""
    bench = workshop or Workshop(run.survey.store)

    def start(batch: Batch) -> Future[None]:
        future: Future[None] = Future()
        try:
            perform(batch, bench)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
        return future

    run.check_models()
    with run.leased() as lease:
        run.compute(start, lease)
        run.finish(bench, lease)
    return run
