"""The step of a user's own detector. Its code runs in a child process, which may safely exit or hang."""

import contextlib
import inspect
import signal
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.plugins import load_plugin, source_file
from farfield._utils.progress import tracking
from farfield.detectors.registry import NotApplicableError
from farfield.errors import RETRIED_ERRORS, InputError, TransientError, explain
from farfield.steps.core.base import Job, Ref, RunContext, unkeyed
from farfield.steps.core.child import Send, run_in_child
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import StoredHead
from farfield.steps.rivals import RIVAL_PART, RivalScores, ScoreRival, blocks_with_logits, save_scores
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.scores import ScoresBySet
from farfield.study.schema import DetectorEntry


class ScorePlugin(ScoreRival):
    """Score a set by a user's own class. Storing its state would need a pickle, so it is fitted anew here."""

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
            ctx.workers.call(_score_in_child, jobs, ctx)
            advance(len(jobs))


def _score_in_child(jobs: Sequence[Job[ScorePlugin]], ctx: RunContext) -> None:
    """Run `_fit_and_score` in a child process, and raise if that process dies."""
    step = jobs[0].step
    status = run_in_child(_fit_and_score, jobs, ctx, name=step.reference, timeout=step.timeout)
    if status is not None:
        cause = f"by signal {-status}" if status < 0 else f"with status {status}"
        memory = " It may have run out of memory." if status == -signal.SIGKILL else ""
        raise InputError(f"The process of {step.reference} ended {cause}.{memory}")


def _fit_and_score(jobs: Sequence[Job[ScorePlugin]], ctx: RunContext, _send: Send) -> None:
    """Fit the user's detector once, and then score and save each job's set."""
    first = jobs[0].step
    head = ctx.load(first.head) if "logits" in first.needs else None
    try:
        detector = _fitted(first, ctx)
    except NotApplicableError as error:
        for job in jobs:
            ctx.save(job.step, RivalScores(skipped=str(error)))
        return
    for job in jobs:
        parts = []
        for rows, logits in blocks_with_logits(ctx.load(job.step.rows), head):
            with _user_errors(f"{first.reference}.score_samples"):
                given = detector.score_samples(rows, **({"logits": logits} if head else {}))
                scores = np.atleast_1d(np.asarray(given, float))
            if scores.shape != (len(rows),):
                raise InputError(
                    f"{job.part}.score_samples must give one number for each row, but gave the shape "
                    f"{scores.shape} for {len(rows)} rows."
                )
            parts.append(scores)
        save_scores(job, np.concatenate(parts), ctx)


def _fitted(step: ScorePlugin, ctx: RunContext) -> Any:
    """Import, build and fit the user's detector, with the head and the logits if it `needs` them."""
    head, train = ctx.load(step.head), ctx.load(step.train)
    arguments: dict[str, object] = dict(step.arguments)
    if head and "head" in step.needs:
        if head.linear is None:
            raise NotApplicableError("it needs the head's weight and bias, and precomputed logits have none.")
        arguments["head"] = head.linear
    with _user_errors(step.reference):
        detector = load_plugin(step.reference, step.folder, step.detector[1])(**arguments)
        wants_train_logits = "logits" in step.needs and _takes_logits(detector.fit)
    extra: dict[str, Array] = {}
    if head and wants_train_logits:
        extra["logits"] = np.empty((train.rows, len(head.classes)))
        start = 0
        for rows, logits in blocks_with_logits(train, head):
            extra["logits"][start : start + len(rows)] = logits
            start += len(rows)
    rows, (codes, _) = train.values[:], ctx.load(step.index).class_codes()
    with _user_errors(f"{step.reference}.fit"):
        detector.fit(rows, codes, **extra)
    return detector


def _takes_logits(method: Callable[..., object]) -> bool:
    return "logits" in inspect.signature(method).parameters


@contextlib.contextmanager
def _user_errors(code: str) -> Iterator[None]:
    """Convert any error of the user's code to farfield's own, with `code` named as its source."""
    try:
        yield
    except NotApplicableError:
        raise
    except SystemExit as error:
        raise InputError(f"{code} called sys.exit({error.code!r}).") from error
    except RETRIED_ERRORS as error:
        raise TransientError(f"{code} failed with {explain(error).rstrip('.')}.") from error
    except Exception as error:
        lacks = [name for name in ("logits", "head") if f"'{name}'" in str(error) and "missing" in str(error)]
        hint = f" To pass it, give its entry `needs: [{lacks[0]}]`." if lacks else ""
        raise InputError(f"{code} failed with {explain(error).rstrip('.')}.{hint}") from error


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
