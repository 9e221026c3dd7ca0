"""The second half of the beta sweep: scoring each set by `md`, `rmd` and `mmd`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from farfield._utils.arrays import Array, even_spans
from farfield._utils.names import VARIANTS
from farfield._utils.progress import tracking
from farfield.geometry.devices import Device, fetch, in_threads
from farfield.steps.analysis import DeviceRows, run_on_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, label, unkeyed
from farfield.steps.core.outputs import Output, array
from farfield.steps.fits import Fits, StoredFit, load_whitening, warn_of_zero_rows
from farfield.steps.rows import Embedding, ModelGraph


class Scored(NamedTuple):
    """One detector's scores of one set. A rival has no name here, and NaN for its beta."""

    detector: str | None
    beta: float
    values: Array


class Scores(Output):
    """Scores of one set, in any detector's own layout."""

    def by_detector(self) -> list[Scored]:
        """List the scores of each detector that is defined for this model."""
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

    fills_a_machine = True
    per_beta = True

    fit: Ref[StoredFit]
    rows: Ref[Embedding]
    whitening: Ref[StoredFit] | None = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Score together the sets that lack the same betas, so that each fit is read and prepared once."""
        by_set: dict[Ref[Embedding], list[Job[Self]]] = {}
        for job in jobs:
            by_set.setdefault(job.step.rows, []).append(job)
        together: dict[Hashable, list[list[Job[Self]]]] = {}
        for of_set in by_set.values():
            together.setdefault(tuple(job.step.fit for job in of_set), []).append(of_set)
        with tracking(label(cls.name, jobs[0].model, None), len(by_set), "sets") as advance:
            for sets in together.values():
                zero_rows = run_on_device(_score, [[job.step for job in of_set] for of_set in sets], ctx)
                for of_set, count in zip(sets, zero_rows, strict=True):
                    warn_of_zero_rows(of_set[0], count)
                advance(len(sets))


def _score(sets: Sequence[Sequence[Score]], ctx: RunContext, device: Device) -> list[int]:
    """Score sets at the same betas, as many betas at once as fit in memory. Count each set's zero rows."""
    from farfield.detectors.sweep import scoring_bytes

    first = sets[0][0]
    embeddings = [ctx.load(steps[0].rows) for steps in sets]
    whitening = load_whitening(first.whitening, ctx)
    rows = DeviceRows(embeddings, device, device.memory // 4, whitening, reuses_memory=True)
    classes, width = ctx.load(first.fit).shape
    bytes_per_beta = scoring_bytes(classes, width) + 8 * len(VARIANTS) * len(rows)
    for betas in even_spans(len(sets[0]), device.memory // bytes_per_beta):
        is_zero = _score_betas([steps[betas] for steps in sets], rows, ctx)
    return [int(is_zero[span].sum()) for span in rows.spans()]


def _score_betas(sets: Sequence[Sequence[Score]], rows: DeviceRows, ctx: RunContext) -> Array:
    """Score and save each set at a few betas, and return a mask (N,) of the zero rows."""
    from farfield.detectors.sweep import SAMPLE_ROWS, SweepScorer

    threads = rows.device.threads
    fits = in_threads(lambda step: ctx.load(step.fit).compact_gaussians, sets[0], threads)
    scorer = SweepScorer(fits, rows.sample(SAMPLE_ROWS), len(rows), rows.device)
    scores = np.empty((len(fits), len(VARIANTS), len(rows)))
    is_zero = np.empty(len(rows), bool)
    for span, block in rows:
        is_zero[span] = ~fetch(block.any(1))
        for at_beta, distances in zip(scores, scorer(block), strict=True):
            at_beta[:, span] = distances.scores()
        del block  # before the next is read

    classes = len(fits[0].centres)
    outputs = [
        (step, SweepScores(detectors=VARIANTS, beta=fit.beta, classes=classes, score=at_beta[:, span]))
        for steps, span in zip(sets, rows.spans(), strict=True)
        for step, fit, at_beta in zip(steps, fits, scores, strict=True)
    ]
    in_threads(lambda output: ctx.save(*output), outputs, threads)
    return is_zero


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
