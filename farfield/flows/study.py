"""Running a study: read and check it, do the missing jobs, publish a catalog, and thin the earlier runs."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from farfield._utils.display import showing_progress
from farfield._utils.hashing import JsonObject
from farfield._utils.notes import by_urgency
from farfield.errors import (
    InputError,
    RunFailedError,
    StoreError,
    TransientError,
    abbreviate,
    require_known,
    require_posix,
)
from farfield.flows.engines import execute
from farfield.flows.factories import check_factories
from farfield.flows.graph import plan_study
from farfield.flows.publish import fault_entries, publish_catalog, thin_earlier_runs, unchanged_run
from farfield.flows.run import Run
from farfield.flows.scheduler import JobGroup
from farfield.flows.takeover import refuse_takeover, scan_own_inputs
from farfield.steps.core.base import RunContext, label
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Screen
from farfield.steps.training import Train
from farfield.storage.leases import job_lease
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


def run(
    study: StudyLike,
    *,
    models: Sequence[str] = (),
    engine: str = "prefect",
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    sweep_device: str | None = None,
    compile: bool = False,
    reread: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> RunRecord:
    """Compute whatever a study lacks, and publish it.

    Parameters
    ----------
    study
        A study file, or a mapping with the same keys. In a mapping, precomputed embeddings may be arrays:
        `X`, `(X, y)` or `(X, y, logits)`.
    models
        Compute only these models' steps.
    engine
        `prefect` keeps the run's history in Prefect. `local` gives the same results with no server.
    scheduler
        The address of a `dask.distributed` scheduler. The default is a local cluster of `workers` processes.
    device, sweep_device
        Where networks run (`auto`, `cpu`, `cuda`, `mps`), and where the analysis does (`cuda`, `numpy`, or
        `cpu` for torch on the CPU). By default that is a GPU with fast float64, or else NumPy.
    compile
        Run the networks under `torch.compile`, which pays for itself on large sets. It changes no key.
    reread
        Read every file again, even if its size and times have not changed.
    quiet, verbose
        Show no progress; show Prefect's and Dask's logs too.

    Returns
    -------
    The record that `farfield run --json` prints. If some steps failed, the rest is published, and
    `RunFailedError` is raised with that record.

    Examples
    --------
    >>> record = farfield.run("study.yaml", models=["resnet18"], engine="local")  # doctest: +SKIP
    >>> record["images_embedded"]  # doctest: +SKIP
    1200
    """
    require_known("engine", engine, ("prefect", "local"))
    compute = Compute(scheduler, workers, device, sweep_device, compile, engine, verbose)
    with contextlib.nullcontext() if quiet else showing_progress(verbose=verbose):
        finished = run_study(study, compute, models, reread=reread)
    finished.raise_failures()
    return finished.record()


def run_study(
    study: StudyLike, compute: Compute, models: Sequence[str] = (), *, reread: bool = False
) -> "StudyRun":
    """Run a study, for the command, the function and the Prefect flow alike. A failed step does not raise."""
    with open_study(study, compute, models, reread=reread) as opened:
        opened.check_factories()
        if not opened.run.plan().todo and (run_id := unchanged_run(opened.inputs, opened.run.plan())):
            opened.run_id = run_id
            opened.log_model_notes()
            if opened.inputs.store.format() == FORMAT:  # a move alone is no reason to raise the format
                with contextlib.suppress(StoreError, TransientError):  # the store may be read-only
                    opened.claim_name()
        else:
            opened.claim_name()
            execute(opened.run, before_flow_ends=opened.report_to_prefect)
        thin_earlier_runs(opened.inputs.study, opened.owner)
    return opened


def train_alone(study: StudyLike, model: str, device: str) -> None:
    """Train one model in this process, as torchrun needs. No other step runs, except a `screen` before it."""
    from farfield.steps.training import train_here

    require_posix("Training")
    trainable = [entry.name for entry in load_study(study).models if entry.training]
    require_known("model with `training:`", model, trainable)
    with open_study(study, Compute(device=device), [model]) as opened, job_lease(opened.run.store) as lease:
        opened.claim_name()
        ctx = RunContext(opened.run.store, compute=opened.run.compute)
        for job in opened.run.plan().todo:
            if isinstance(job.step, Screen):
                JobGroup([job]).run(ctx)
        graph = opened.run.plan(fresh=True).graph
        for training in graph.jobs_of(Train):
            if training.model == model and training.key not in graph.done:
                train_here(training, ctx, log.info, lease.check)


@contextlib.contextmanager
def open_study(
    study: StudyLike, compute: Compute, models: Sequence[str] = (), *, reread: bool = False
) -> Iterator["StudyRun"]:
    """Read and check a study and its data. A mapping's arrays are in temporary files until the block ends."""
    require_posix("Running a study")
    with tempfile.TemporaryDirectory(prefix="farfield-") as spool:
        inputs, owner = scan_own_inputs(load_study(study, Path(spool)), download=True, reread=reread)
        opened = StudyRun(inputs, compute, [models] if isinstance(models, str) else models, owner)
        opened.check_models()
        yield opened


class StudyRun:
    """A study's inputs, with the `run` that completes them, and after it the id of the published catalog.

    `models`, if any, are the only ones whose steps are done. `owner` is the file that owns the study's name.
    """

    def __init__(
        self, inputs: StudyInputs, compute: Compute, models: Collection[str] = (), owner: Owner | None = None
    ) -> None:
        self.inputs, self.models, self.owner = inputs, models, owner
        self.run_id: str | None = None
        self.run = Run(
            inputs.study.name,
            inputs.store,
            compute,
            build=lambda failed: plan_study(self.inputs, models, failed),
            publish=self._publish,
        )

    def check_models(self) -> None:
        """Leave out the models with mistakes that show before any long work. Raise if no model is left."""
        for note in self.inputs.notes:
            log.warning(note)
        errors = dict(self.inputs.faults)
        for job in self.run.plan().todo:
            try:
                job.step.check()
            except InputError as error:
                if job.model is None:
                    raise
                errors[job.model] = str(error)
        if errors != self.inputs.faults:
            self.inputs = dataclasses.replace(self.inputs, faults=errors)
            self.run.plan(fresh=True)
        chosen = self.models or [model.name for model in self.inputs.study.models]
        messages = [f"The model {model}: {errors[model]}" for model in chosen if model in errors]
        if len(messages) == len(chosen):
            raise InputError("\n".join(messages))
        for message in messages:
            log.warning("%s The other models go on.", message)

    def check_factories(self) -> None:
        """Key each factory by the network that it gives now."""
        if (inputs := check_factories(self.inputs, self.models, self.run)).networks != self.inputs.networks:
            self.inputs = inputs
            self.run.plan(fresh=True)

    def claim_name(self) -> None:
        """Record which file owns the study's name. Raise `InputError` if another has just claimed it."""
        if self.owner and not self.owner.recorded:
            self.owner = record_owner(self.inputs.study, self.owner)
            refuse_takeover(self.inputs, self.owner)

    def log_model_notes(self) -> None:
        for note in by_urgency(self.run.plan().graph.notes):
            log.warning(note)

    def report_to_prefect(self) -> None:
        """Show the results in the running Prefect flow, and fail that flow if any step failed."""
        from farfield.flows.prefect.reporting import publish_results

        publish_results(self.inputs.study, self.run_id)
        self.raise_failures()

    def record(self) -> RunRecord:
        """Summarise what was computed and what failed."""
        computed = dict.fromkeys(job.slot[:3] for job in self.run.computed)
        failures = [(*job.slot[:3], error) for job, error in self.run.failed.values()]
        for entry in fault_entries(self.inputs):
            if not self.models or entry.model in self.models:
                failures.append((*entry.slot[:3], entry.error or ""))
        return RunRecord(
            study=self.inputs.study.name,
            run=self.run_id,
            images_embedded=self.run.images_embedded,
            computed=[
                StepRecord(step=step, model=model, dataset=dataset) for step, model, dataset in computed
            ],
            failed=[
                FailureRecord(step=step, model=model, dataset=dataset, error=error)
                for step, model, dataset, error in dict.fromkeys(failures)
            ],
            notes=by_urgency([*self.inputs.notes, *self.run.plan().graph.notes]),
            datasets=[vars(reading) for reading in self.inputs.readings],
        )

    def raise_failures(self) -> None:
        """Raise `RunFailedError` if any step failed."""
        record = self.record()
        lines = [
            f"{label(item['step'], item['model'], item['dataset'])} failed: {item['error']}"
            for item in record["failed"]
        ]
        if lines:
            raise RunFailedError(
                abbreviate(lines, 12, "\n") + "\nEverything else was published.", dict(record)
            )

    def _publish(self, run: Run) -> None:
        self.log_model_notes()
        errors = {key: error for key, (_, error) in run.failed.items()}
        self.run_id = publish_catalog(self.inputs, run.plan(), errors)
