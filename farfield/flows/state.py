"""One run of a study: check it, do the missing jobs stage by stage, and publish a catalog."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from farfield._utils.hashing import JsonObject
from farfield.errors import (
    InputError,
    JobsFailedError,
    RunFailedError,
    StoreError,
    TransientError,
    abbreviate,
    explain,
    require_posix,
)
from farfield.flows.keep_runs import thin_earlier_runs
from farfield.flows.plan import Plan, make_plan
from farfield.flows.publish import fault_entries, publish
from farfield.flows.scheduler import Batch, Engine, next_stage, schedule
from farfield.flows.takeover import refuse_takeover, scan_own_inputs
from farfield.steps.core.base import AnyJob, RunContext, label
from farfield.storage.leases import Lease, job_lease
from farfield.storage.store import FORMAT
from farfield.study import StudyLike, load_study
from farfield.study.inputs import StudyInputs
from farfield.study.ownership import Owner, record_owner

log = logging.getLogger(__name__)


class StepRecord(TypedDict):
    step: str
    model: str | None
    dataset: str | None


class FailureRecord(StepRecord):
    error: str


class RunRecord(TypedDict):
    """What `farfield run --json` prints."""

    study: str
    run: str | None
    images_embedded: int
    computed: list[StepRecord]
    failed: list[FailureRecord]
    notes: list[str]
    datasets: list[JsonObject]


@dataclass
class Run:
    """The state of a run. `models`, if any, are the only ones whose steps it does.

    `owner` is the file that owns the study's name. The run records it in the store before any work.
    """

    inputs: StudyInputs
    models: Collection[str] = ()
    owner: Owner | None = None
    computed: list[AnyJob] = field(default_factory=list)
    failed: dict[str, tuple[AnyJob, str]] = field(default_factory=dict)
    images_embedded: int = 0
    run_id: str | None = None
    _plan: Plan | None = None

    def plan(self, *, fresh: bool = False) -> Plan:
        if fresh or self._plan is None:
            self._plan = make_plan(self.inputs, self.models, self.failed)
        return self._plan

    def check_models(self) -> None:
        """Leave out the models whose faults show before any long work. It raises if none is left."""
        for note in self.inputs.notes:
            log.warning(note)
        faults = dict(self.inputs.faults)
        for job in self.plan().todo:
            try:
                job.step.check()
            except InputError as error:
                if job.model is None:
                    raise
                faults[job.model] = str(error)
        if faults != self.inputs.faults:
            self.inputs = dataclasses.replace(self.inputs, faults=faults)
            self._plan = None
        chosen = self.models or [model.name for model in self.inputs.study.models]
        messages = [f"The model {model}: {faults[model]}" for model in chosen if model in faults]
        if len(messages) == len(chosen):
            raise InputError("\n".join(messages))
        for message in messages:
            log.warning("%s The other models go on.", message)

    @contextlib.contextmanager
    def leased(self, *, remote: bool = False) -> Iterator[Lease]:
        with job_lease(self.inputs.store, remote=remote) as lease:
            self._record_owner()
            yield lease

    def _record_owner(self) -> None:
        if self.owner and not self.owner.recorded:
            self.owner = record_owner(self.inputs.study, self.owner)
            refuse_takeover(self.inputs, self.owner)  # another may have been first

    def complete(self, engine: Engine, ctx: RunContext, lease: Lease) -> None:
        """Do all that is missing, planning again after each stage, and publish."""
        try:
            while todo := self.plan(fresh=True).todo:
                self.compute(next_stage(todo), engine, lease, remote=bool(ctx.compute.scheduler))
        finally:
            ctx.stop.set()  # after an error or an interrupt, so that running steps give up
        self.images_embedded = sum(ctx.images_embedded)
        self.publish(lease)

    def compute(self, jobs: Sequence[AnyJob], engine: Engine, lease: Lease, *, remote: bool = False) -> None:
        """Do these jobs, and note how each ended."""
        for batch, missing, error in schedule(
            jobs, engine, self.inputs.store.has, lease.check, remote=remote
        ):
            self.computed += [job for job in batch.jobs if job not in missing]
            message = explain(error) if error else "The step ended without its artifact."
            messages = error.messages if isinstance(error, JobsFailedError) else {}
            by_message: dict[str, list[AnyJob]] = {}
            for job in missing:
                by_message.setdefault(messages.get(job.key, message), []).append(job)
            for reason, failed in by_message.items():
                self.failed |= {job.key: (job, reason) for job in failed}
                log.warning("%s failed: %s", Batch(failed).title, reason)
                log.debug("Its traceback:", exc_info=error)

    def publish(self, lease: Lease | None = None) -> None:
        errors = {key: error for key, (_, error) in self.failed.items()}
        for note in self.plan().graph.notes:
            log.warning(note)
        self.run_id = publish(self.inputs, self.plan(), errors, lease)
        # A study that has moved is recorded though it had no work, but that alone raises no store's format.
        if self.owner and not self.owner.recorded and self.inputs.store.format() == FORMAT:
            with contextlib.suppress(StoreError, TransientError):  # the store may be read-only
                self.owner = record_owner(self.inputs.study, self.owner)

    def record(self) -> RunRecord:
        computed = dict.fromkeys(job.slot[:3] for job in self.computed)
        failures = [(*job.slot[:3], error) for job, error in self.failed.values()]
        for entry in fault_entries(self.inputs):
            if not self.models or entry.model in self.models:
                failures.append((*entry.slot[:3], entry.error or ""))
        return RunRecord(
            study=self.inputs.study.name,
            run=self.run_id,
            images_embedded=self.images_embedded,
            computed=[
                StepRecord(step=step, model=model, dataset=dataset) for step, model, dataset in computed
            ],
            failed=[
                FailureRecord(step=step, model=model, dataset=dataset, error=error)
                for step, model, dataset, error in dict.fromkeys(failures)
            ],
            notes=[*self.inputs.notes, *self.plan().graph.notes],
            datasets=[vars(reading) for reading in self.inputs.readings],
        )

    def raise_failures(self) -> None:
        record = self.record()
        if lines := [
            f"{label(item['step'], item['model'], item['dataset'])} failed: {item['error']}"
            for item in record["failed"]
        ]:
            raise RunFailedError(
                abbreviate(lines, 12, "\n") + "\nEverything else was published.", dict(record)
            )


@contextlib.contextmanager
def open_run(study: StudyLike, models: Sequence[str] = (), *, reread: bool = False) -> Iterator[Run]:
    """Read and check a study and its data, and yield its run. Afterwards, apply `keep_runs`."""
    require_posix("Running a study")
    with tempfile.TemporaryDirectory(prefix="farfield-") as spool:
        inputs, owner = scan_own_inputs(load_study(study, Path(spool)), download=True, reread=reread)
        state = Run(inputs, [models] if isinstance(models, str) else models, owner)
        state.check_models()
        try:
            yield state
        except RunFailedError:  # what did not fail was published
            thin_earlier_runs(inputs.study, state.owner)
            raise
        thin_earlier_runs(inputs.study, state.owner)
