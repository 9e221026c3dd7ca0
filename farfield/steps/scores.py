"""The second half of the beta sweep: scoring each set by `md`, `rmd` and `mmd`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import VARIANTS
from farfield._utils.progress import tracking
from farfield.steps import fits
from farfield.steps.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.fits import Fits, StoredFit
from farfield.steps.outputs import Output, array
from farfield.steps.rows import Embedding, ModelGraph

_FLOAT32_FROM = 2 * 10**9  # multiplications for one beta, below which float32 saves nothing worth having


class Scored(NamedTuple):
    """One detector's scores of one set. A rival has no name here, and NaN for its beta."""

    detector: str | None
    beta: float
    values: Array


class Scores(Output):
    """Scores of one set, in any detector's own layout."""

    def by_detector(self) -> list[Scored]:
        """Those of the scores that mean something."""
        raise NotImplementedError


ScoresBySet = Mapping[str, Mapping[str, Ref[Scores]]]
"""One family of detectors' scores, by data set and then by part."""


class SweepScores(Scores):
    detectors: Sequence[str]
    beta: float
    classes: int
    score: Array = array("detector", "sample")

    def by_detector(self) -> list[Scored]:
        return [
            Scored(name, self.beta, values)
            for name, values in zip(self.detectors, self.score, strict=True)
            if name != "rmd" or self.classes > 1  # with one class, `rmd` is zero everywhere
        ]


class Score(Step[SweepScores], name="score"):
    """Score a set against the Gaussians of one beta."""

    per_beta = True

    fit: Ref[StoredFit]
    rows: Ref[Embedding]
    whitening: Ref[StoredFit] | None = unkeyed()

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Each task reads the rows once for a few betas."""
        from farfield.geometry.sweep import bytes_per_beta

        steps = [job.step for job in jobs]
        classes, width = ctx.load(steps[0].fit).centres.shape
        most = max(1, fits.SUMS_BYTES // (6 * bytes_per_beta(classes, width)))
        groups = fits.even_groups(steps, max(2 * ctx.workers.count, -(-len(steps) // most)))
        calls, zero_rows = [(group, ctx) for group in groups], 0
        with tracking(jobs[0].title, len(jobs), "betas") as advance:
            for number, zeros in ctx.workers.map(_score, calls, gpu=bool(ctx.compute.sweep_device)):
                advance(len(groups[number]))
                zero_rows += zeros
        fits.warn_of_zero_rows(jobs[0], zero_rows // len(groups))


def _score(steps: Sequence[Score], ctx: RunContext) -> int:
    """Score one set at several betas, and count its rows that are zero."""
    from farfield.detectors.scoring import Scorer
    from farfield.geometry.arithmetic import arithmetic_on
    from farfield.geometry.radial import row_norms

    embedding = ctx.load(steps[0].rows)
    gaussians = [ctx.load(step.fit).gaussians for step in steps]
    classes, width = gaussians[0].centres.shape
    float32 = embedding.rows * width * (width + classes) >= _FLOAT32_FROM
    scorers = [Scorer(fit, arithmetic_on(ctx.compute.sweep_device), float32=float32) for fit in gaussians]
    scores, zeros = np.empty((len(steps), len(VARIANTS), embedding.rows)), 0
    for span, block in embedding.blocks(fits.load_whitening(steps[0].whitening, ctx)):
        norms = row_norms(block)
        zeros += int(np.count_nonzero(norms == 0))
        for index, scorer in enumerate(scorers):
            scores[index, :, span] = scorer(block, norms).scores()
    for step, fit, values in zip(steps, gaussians, scores, strict=True):
        ctx.save(step, SweepScores(detectors=VARIANTS, beta=fit.beta, classes=classes, score=values))
    return zeros


def add_scores(model: ModelGraph, fitted: Fits) -> dict[str, dict[str, Ref[SweepScores]]]:
    """Add the scores of each set at each beta."""
    return {
        name: {
            beta: model.add(
                Score(fit=at_beta.fit, rows=embedded.rows, whitening=fitted.whitening), name, beta
            )
            for beta, at_beta in fitted.by_beta.items()
        }
        for name, embedded in model.scored_sets.items()
    }
