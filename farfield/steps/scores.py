"""The second half of the beta sweep: scoring each set by `md`, `rmd` and `mmd`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from farfield._utils.arrays import Array, equal_spans, even_spans
from farfield._utils.names import VARIANTS
from farfield._utils.progress import tracking
from farfield.geometry.devices import NUMPY, Device, fetch, in_threads
from farfield.steps.analysis import DeviceRows, run_on_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, label, unkeyed
from farfield.steps.core.outputs import Output, array
from farfield.steps.fits import Fits, StoredFit, load_whitening, warn_of_zero_rows
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.spreading import cluster_size, end_to_end, overlaps, row_blocks, task

# The costs that decide how scoring is cut up, in units of scoring one row at one beta.
_PREPARING_COST = 5  # of reading and preparing one fit, for each column
_SHARED_COST = 3  # of what a row's betas share
_SCHEDULING_COST = 30  # of a task, to the scheduler
_MIN_BLOCK_ROWS = 512
_MAX_BLOCK_ROWS = 1 << 17
_SAVING_THREADS = 4

ScoredBlock = tuple[Array, Array, list[float]]
"""Scores (betas, variants, n), a mask (n,) of the zero rows, and the betas."""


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
                steps = [[job.step for job in of_set] for of_set in sets]
                if (workers := cluster_size(ctx)) > 1:
                    zero_rows = _spread_score(steps, workers, ctx)
                else:
                    zero_rows = run_on_device(_score, steps, ctx)
                for of_set, count in zip(sets, zero_rows, strict=True):
                    warn_of_zero_rows(of_set[0], count)
                advance(len(sets))


def _score(sets: Sequence[Sequence[Score]], ctx: RunContext, device: Device) -> list[int]:
    """Score sets at the same betas, as many betas at once as fit in memory. Count each set's zero rows."""
    rows = _open_rows([steps[0] for steps in sets], (), ctx, device)
    shape = ctx.load(sets[0][0].fit).shape
    for group in even_spans(len(sets[0]), _betas_in_memory(len(rows), shape, device)):
        scores, is_zero, betas = _score_rows(sets[0][group], rows, ctx)
        outputs = [
            output
            for steps, span in zip(sets, rows.spans(), strict=True)
            for output in _outputs(steps[group], betas, shape[0], scores[..., span])
        ]
        in_threads(lambda output: ctx.save(*output), outputs, device.threads)
        del scores, outputs  # before the next are computed
    return [int(is_zero[span].sum()) for span in rows.spans()]


def _open_rows(sets: Sequence[Score], parts: Sequence[slice], ctx: RunContext, device: Device) -> DeviceRows:
    embeddings = [ctx.load(step.rows) for step in sets]
    whitening = load_whitening(sets[0].whitening, ctx)
    return DeviceRows(embeddings, device, device.memory // 4, whitening, reuses_memory=True, parts=parts)


def _betas_in_memory(rows: int, shape: tuple[int, ...], device: Device) -> int:
    """Count the betas whose fits, and scores of this many rows, a device can hold at once."""
    from farfield.detectors.sweep import scoring_bytes

    return device.memory // (scoring_bytes(*shape) + 8 * len(VARIANTS) * rows)


def _score_rows(steps: Sequence[Score], rows: DeviceRows, ctx: RunContext) -> ScoredBlock:
    """Score rows by the fits of these steps."""
    from farfield.detectors.sweep import SAMPLE_ROWS, SweepScorer

    fits = in_threads(lambda step: ctx.load(step.fit).compact_gaussians, steps, rows.device.threads)
    scorer = SweepScorer(fits, rows.sample(SAMPLE_ROWS), len(rows), rows.device)
    scores = np.empty((len(fits), len(VARIANTS), len(rows)))
    is_zero = np.empty(len(rows), bool)
    for span, block in rows:
        is_zero[span] = ~fetch(block.any(1))
        for at_beta, distances in zip(scores, scorer(block), strict=True):
            at_beta[:, span] = distances.scores()
        del block  # before the next is read
    return scores, is_zero, [fit.beta for fit in fits]


def _outputs(
    steps: Sequence[Score], betas: Sequence[float], classes: int, scores: Array
) -> list[tuple[Score, SweepScores]]:
    """Pair each step of one set with its output, from the set's scores (betas, variants, n)."""
    return [
        (step, SweepScores(detectors=VARIANTS, beta=beta, classes=classes, score=at_beta))
        for step, beta, at_beta in zip(steps, betas, scores, strict=True)
    ]


def scoring_grid(
    betas: int, rows: int, shape: tuple[int, ...], workers: int
) -> tuple[list[slice], list[slice]]:
    """Split scoring into groups of betas and blocks of rows, in the way that should end soonest.

    Each block prepares its group's fits again, and each group repeats the work that a row's betas share.
    `shape` holds the number of classes and the width.
    """

    def duration(grid: tuple[list[slice], list[slice]]) -> float:
        groups, blocks = map(len, grid)
        own_betas, own_rows = math.ceil(betas / groups), rows / blocks
        one_task = own_betas * (_PREPARING_COST * shape[1] + own_rows) + _SHARED_COST * own_rows
        return math.ceil(groups * blocks / workers) * one_task + _SCHEDULING_COST * groups * blocks

    fewest = len(even_spans(betas, _betas_in_memory(rows, shape, NUMPY)))
    grids = [
        (equal_spans(betas, groups), row_blocks(rows, blocks, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS))
        for groups in range(fewest, betas + 1)
        for used in (workers >> halvings for halvings in range(workers.bit_length()))
        for blocks in (max(1, used // groups), used // math.gcd(used, groups))
    ]
    return min(grids, key=duration)


def _spread_score(sets: Sequence[Sequence[Score]], workers: int, ctx: RunContext) -> list[int]:
    """Do `_score` on a cluster: score each block of rows, then gather and save each set."""
    set_spans = end_to_end([ctx.load(steps[0].rows).rows for steps in sets])
    shape = ctx.load(sets[0][0].fit).shape
    groups, blocks = scoring_grid(len(sets[0]), set_spans[-1].stop, shape, workers)
    saves = []
    for group in groups:
        scored = []
        for block in blocks:
            parts = {sets[index][0]: part for index, part in overlaps(set_spans, block).items()}
            scored.append(task(_score_block, sets[0][group], parts, ctx))
        for steps, span in zip(sets, set_spans, strict=True):
            found = overlaps(blocks, span)
            inputs = [scored[index] for index in found]
            saves.append(task(_save_set, steps[group], shape[0], list(found.values()), ctx, inputs=inputs))
    zero_rows = dict(ctx.workers.run_graph(saves))
    return [zero_rows[index] for index in range(len(sets))]


def _score_block(steps: Sequence[Score], parts: Mapping[Score, slice], ctx: RunContext) -> ScoredBlock:
    """Score a slice of each set in `parts`, end to end, by the fits of `steps`."""
    return _score_rows(steps, _open_rows(list(parts), list(parts.values()), ctx, NUMPY), ctx)


def _save_set(
    steps: Sequence[Score], classes: int, parts: Sequence[slice], ctx: RunContext, *blocks: ScoredBlock
) -> int:
    """Save one set's scores, which are the slice `parts[i]` of each block i, and count its zero rows."""
    pieces = list(zip(blocks, parts, strict=True))
    scores = np.concatenate([scores[..., part] for (scores, _, _), part in pieces], axis=2)
    outputs = _outputs(steps, blocks[0][2], classes, scores)
    in_threads(lambda output: ctx.save(*output), outputs, _SAVING_THREADS)
    return sum(int(is_zero[part].sum()) for (_, is_zero, _), part in pieces)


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
