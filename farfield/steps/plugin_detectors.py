"""Fitting and scoring a user's own detector."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.plugins import load_plugin, source_file
from farfield.errors import FarfieldError, InputError, explain
from farfield.steps.base import Job, Ref, RunContext, unkeyed
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import StoredHead
from farfield.steps.rivals import RIVAL_PART, RivalScores, ScoreRival, blocks_with_logits, save_scores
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

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, part

    def files(self) -> list[str]:
        return [source_file(self.reference, self.folder)]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        ctx.workers.call(_fit_and_score, jobs, ctx)


def _fit_and_score(jobs: Sequence[Job[ScorePlugin]], ctx: RunContext) -> None:
    from farfield.detectors.rivals import NotApplicableError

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
            with _blaming(f"{first.reference}.score_samples"):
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
    from farfield.detectors.rivals import NotApplicableError

    head, train = ctx.load(step.head), ctx.load(step.train)
    arguments: dict[str, object] = dict(step.arguments)
    if head and "head" in step.needs:
        if head.linear is None:
            raise NotApplicableError("it needs the head's weight and bias, and precomputed logits have none.")
        arguments["head"] = head.linear
    with _blaming(step.reference):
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
    with _blaming(f"{step.reference}.fit"):
        detector.fit(rows, codes, **extra)
    return detector


def _takes_logits(method: Callable[..., object]) -> bool:
    return "logits" in inspect.signature(method).parameters


@contextlib.contextmanager
def _blaming(code: str) -> Iterator[None]:
    """Name the user's code in whatever it raises. Its `sys.exit` must not end the worker."""
    try:
        yield
    except (FarfieldError, MemoryError):
        raise
    except SystemExit as error:
        raise InputError(f"{code} called sys.exit({error.code!r}).") from error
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
        )
        scores[name] = {RIVAL_PART: model.add(step, name, entry.name)}
    return scores
