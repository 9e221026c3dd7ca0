"""The process that fits a user's detector and scores with it. Its exit, crash or hang harms nothing else."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from farfield._utils import children
from farfield._utils.arrays import Array
from farfield._utils.plugins import load_plugin
from farfield.detectors.rivals import NotApplicableError
from farfield.errors import PASSING_FAULTS, FarfieldError, InputError, TransientError, explain
from farfield.steps.core.base import Job, RunContext
from farfield.steps.plugin_detectors import ScorePlugin
from farfield.steps.rivals import RivalScores, blocks_with_logits, save_scores


def _fit_and_score(jobs: Sequence[Job[ScorePlugin]], ctx: RunContext) -> None:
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
    """Name the user's code in whatever it raises."""
    try:
        yield
    except NotApplicableError:
        raise
    except SystemExit as error:
        raise InputError(f"{code} called sys.exit({error.code!r}).") from error
    except PASSING_FAULTS as error:
        raise TransientError(f"{code} failed with {explain(error).rstrip('.')}.") from error
    except Exception as error:
        lacks = [name for name in ("logits", "head") if f"'{name}'" in str(error) and "missing" in str(error)]
        hint = f" To pass it, give its entry `needs: [{lacks[0]}]`." if lacks else ""
        raise InputError(f"{code} failed with {explain(error).rstrip('.')}.{hint}") from error


def _main() -> None:
    """Do the jobs that the parent sends, and send back None or the error."""
    parent = children.parent_connection()
    jobs, ctx = parent.recv()
    try:
        _fit_and_score(jobs, ctx)
        parent.send(None)
    except Exception as error:
        parent.send(error if isinstance(error, FarfieldError) else FarfieldError(explain(error)))


if __name__ == "__main__":
    _main()
