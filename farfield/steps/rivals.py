"""Fitting and scoring the built-in rivals."""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, require_finite
from farfield._utils.hashing import JsonObject
from farfield._utils.names import TRAIN
from farfield._utils.progress import tracking
from farfield.detectors.registry import RIVALS
from farfield.steps.base import Job, Ref, RunContext, Step, label, unkeyed
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import StoredHead
from farfield.steps.outputs import Output, array, arrays, setting
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.scores import Scored, Scores, ScoresBySet
from farfield.study.schema import DetectorEntry

if TYPE_CHECKING:
    from farfield.detectors.rivals import Rival

RIVAL_PART = "rival"  # where the sweep has a beta


class RivalState(Output):
    """What a rival learnt, or why it is not defined for this model."""

    state: dict[str, Array] | None = arrays(default=None)
    skipped: str | None = None


class FitRival(Step[RivalState], name="rival_fit"):
    """Fit a built-in rival to the train rows."""

    cause_when_new = "new detector"

    detector: str
    arguments: JsonObject
    labels: str
    rows: Ref[Embedding]
    head: Ref[StoredHead] | None
    index: Ref[RowIndex] = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, part

    def run(self, ctx: RunContext) -> RivalState:
        from farfield.detectors.rivals import NotApplicableError

        head = ctx.load(self.head)
        rival = _unfitted(self.detector, self.arguments, head)
        rows, (codes, _) = ctx.load(self.rows), ctx.load(self.index).class_codes()
        logits_from = head if rival.needs.train_logits else None
        try:
            return RivalState(state=rival.learn(lambda: blocks_with_logits(rows, logits_from), codes))
        except NotApplicableError as error:
            return RivalState(skipped=str(error))


def _unfitted(detector: str, arguments: JsonObject, head: StoredHead | None) -> "Rival":
    from farfield.detectors.rivals import make_rival

    return make_rival(detector, arguments, head.linear if head else None)


def blocks_with_logits(embedding: Embedding, head: StoredHead | None) -> Iterator[tuple[Array, Array | None]]:
    from farfield.detectors.rivals import NotApplicableError

    if head is None:
        return ((block, None) for _, block in embedding.blocks())
    if not head.linear and embedding.logits is None:
        raise NotApplicableError("it needs the logits of the train set too.")
    return ((block, logits) for _, block, logits in head.blocks(embedding))


class RivalScores(Scores):
    score: Array | None = array("sample", default=None)
    skipped: str | None = None
    arguments: JsonObject = setting()

    def by_detector(self) -> list[Scored]:
        return [] if self.score is None else [Scored(None, np.nan, self.score)]


class ScoreRival(Step[RivalScores], name="rival_score"):
    """Score a set by a detector other than Mahalanobis."""

    cause_when_new = "new detector"

    arguments: JsonObject
    rows: Ref[Embedding]


class ScoreBuiltIn(ScoreRival):
    detector: str
    head: Ref[StoredHead] | None
    fit: Ref[RivalState] | None
    train: Ref[Embedding] | None

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.head, self.fit  # those that need no fit share each set's logits

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        if (fit := ctx.load(jobs[0].step.fit)) and fit.skipped:
            for job in jobs:
                ctx.save(job.step, RivalScores(skipped=fit.skipped))
            return
        by_set: dict[Ref[Embedding], list[Job[Self]]] = {}
        for job in jobs:
            by_set.setdefault(job.step.rows, []).append(job)
        with tracking(label(cls.name, jobs[0].model, None), len(by_set), "sets") as advance:
            for _ in ctx.workers.map(_score_built_in, [(group, ctx) for group in by_set.values()]):
                advance(1)


def _score_built_in(jobs: Sequence[Job[ScoreBuiltIn]], ctx: RunContext) -> None:
    """Score one set by detectors that share a head, so that its logits are computed once."""
    first = jobs[0].step
    head, fit, train = ctx.load(first.head), ctx.load(first.fit), ctx.load(first.train)
    state, bank = (fit and fit.state) or {}, train.values if train else None
    rivals = [_unfitted(job.step.detector, job.step.arguments, head).restore(state, bank) for job in jobs]
    if all(rival.needs.head for rival in rivals):
        head = None  # they compute the logits themselves
    parts = [
        [rival.score_samples(*block) for rival in rivals]
        for block in blocks_with_logits(ctx.load(first.rows), head)
    ]
    for job, scores in zip(jobs, zip(*parts, strict=True), strict=True):
        save_scores(job, np.concatenate(scores), ctx)


def save_scores(job: Job[ScoreRival], scores: Array, ctx: RunContext) -> None:
    require_finite(scores, f"The {job.part} score of {job.dataset}")
    ctx.save(job.step, RivalScores(score=scores))


def add_rivals(
    model: ModelGraph, entries: Sequence[DetectorEntry], head: Ref[StoredHead] | None
) -> dict[str, ScoresBySet]:
    """Add the scores of each rival that has what it needs, and return them by the rival's name."""
    scores = {}
    for rival in entries:
        if rival.is_plugin:
            continue
        if not RIVALS[rival.detector].needs.logits:
            scores[rival.name] = _add_built_in(model, rival, None)
        elif head:
            scores[rival.name] = _add_built_in(model, rival, head)
    return scores


def _add_built_in(model: ModelGraph, rival: DetectorEntry, head: Ref[StoredHead] | None) -> ScoresBySet:
    train, fit = model.train, None
    if RIVALS[rival.detector].needs.train:
        fitting = FitRival(
            detector=rival.detector,
            arguments=rival.arguments,
            labels=train.labels.digest,
            rows=train.rows,
            head=head,
            index=train.index,
        )
        fit = model.add(fitting, TRAIN, rival.name)
    scores = {}
    for name, embedded in model.scored_sets.items():
        step = ScoreBuiltIn(
            detector=rival.detector,
            arguments=rival.arguments,
            rows=embedded.rows,
            head=head,
            fit=fit,
            train=train.rows if fit else None,
        )
        scores[name] = {RIVAL_PART: model.add(step, name, rival.name)}
    return scores
