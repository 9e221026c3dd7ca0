"""The step of a user's own detector, whose code runs in a child process."""

import math
import signal
import time
from collections.abc import Hashable, Sequence
from typing import Self

from farfield._utils import children
from farfield._utils.plugins import source_file
from farfield._utils.progress import tracking
from farfield.errors import FarfieldError, InputError
from farfield.steps.core.base import Job, Ref, RunContext, unkeyed
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import StoredHead
from farfield.steps.rivals import RIVAL_PART, ScoreRival
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.scores import ScoresBySet
from farfield.study.schema import DetectorEntry


class ScorePlugin(ScoreRival):
    """A user's own class. Its state cannot be stored without a pickle, so it is fitted where it scores."""

    detector: tuple[str, str]
    """The name of the class, and the digest of its file."""
    labels: str
    needs: tuple[str, ...] = ()
    train: Ref[Embedding]
    head: Ref[StoredHead] | None
    index: Ref[RowIndex] = unkeyed()
    reference: str = unkeyed()
    folder: str = unkeyed()
    timeout: float | None = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, part

    def files(self) -> list[str]:
        return [source_file(self.reference, self.folder)]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        with tracking(f"{jobs[0].step.reference} on {jobs[0].model}", len(jobs), "sets") as advance:
            ctx.workers.call(_run_in_child, jobs, ctx)
            advance(len(jobs))


def _run_in_child(jobs: Sequence[Job[ScorePlugin]], ctx: RunContext) -> None:
    """Start `plugin_process.py`, wait for it, and raise what it raised."""
    step = jobs[0].step
    deadline = time.monotonic() + (step.timeout or math.inf)
    with children.connected("farfield.steps.plugin_process") as (child, connection):
        connection.send((jobs, ctx))
        while not connection.poll(0.2):
            if ctx.stop.is_set():
                raise FarfieldError(f"{step.reference} was interrupted.")
            if time.monotonic() > deadline:
                raise InputError(
                    f"{step.reference} was stopped after its `timeout` of {step.timeout:g} seconds."
                )
        try:
            error = connection.recv()
        except (EOFError, ConnectionError):
            status = child.wait()
            cause = f"by signal {-status}" if status < 0 else f"with status {status}"
            memory = " It may have run out of memory." if status == -signal.SIGKILL else ""
            raise InputError(f"The process of {step.reference} ended {cause}.{memory}") from None
    if error:
        raise error


def add_plugins(
    model: ModelGraph, entries: Sequence[DetectorEntry], head: Ref[StoredHead] | None
) -> dict[str, ScoresBySet]:
    """Add the scores of each of the user's detectors that has what it needs, by the detector's name."""
    return {
        entry.name: _add_plugin(model, entry, head if entry.needs else None)
        for entry in entries
        if entry.is_plugin and (head or not entry.needs)
    }


def _add_plugin(model: ModelGraph, entry: DetectorEntry, head: Ref[StoredHead] | None) -> ScoresBySet:
    scores = {}
    for name, embedded in model.scored_sets.items():
        step = ScorePlugin(
            detector=(entry.detector.partition(":")[2], model.inputs.plugins[entry.name]),
            arguments=entry.arguments,
            labels=model.train.labels.digest,
            needs=tuple(sorted(set(entry.needs))),
            rows=embedded.rows,
            train=model.train.rows,
            head=head,
            index=model.train.index,
            reference=entry.detector,
            folder=model.inputs.study.folder,
            timeout=entry.timeout,
        )
        scores[name] = {RIVAL_PART: model.add(step, name, entry.name)}
    return scores
