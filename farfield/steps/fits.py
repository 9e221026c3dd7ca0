"""The first half of the beta sweep: train rows to moments, and moments to fitted Gaussians."""

import functools
import logging
import uuid
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.names import PLAIN, TRAIN, beta_name
from farfield._utils.progress import tracking
from farfield.errors import pluralise
from farfield.steps.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.datasets import RowIndex
from farfield.steps.outputs import Output, array
from farfield.steps.rows import Embedding, ModelGraph
from farfield.storage import scratch

if TYPE_CHECKING:
    from farfield.detectors.gaussians import Gaussians
    from farfield.geometry.moments import Moments

SUMS_BYTES = 600 << 20  # for each worker. Betas that do not fit are taken in groups, with a read for each
BLOCK_BYTES = 256 << 20  # mixing shells into betas costs the same for any block, so blocks are large
PART_ROWS = 20_000  # fewer are not worth a second worker

Item = TypeVar("Item")
log = logging.getLogger(__name__)


class StoredMoments(Output):
    counts: Array = array("class")
    means: Array = array("class", "feature")
    scatter: Array = array("feature", "other_feature")

    @property
    def moments(self) -> "Moments":
        from farfield.geometry.moments import Moments

        return Moments(self.counts, self.means, self.scatter)


class StoredFit(Output):
    """The fields of `Gaussians`."""

    beta: float
    within_rank: int
    total_rank: int
    shrinkage: float
    mean: Array = array("feature")
    within_factor: Array = array("feature", "whitened")
    total_factor: Array = array("feature", "whitened")
    centres: Array = array("class", "whitened")

    @property
    def gaussians(self) -> "Gaussians":
        from farfield.detectors.gaussians import Gaussians

        arrays = self.mean, self.within_factor, self.total_factor, self.centres
        return Gaussians(self.beta, *arrays, self.within_rank, self.total_rank, self.shrinkage)


def load_whitening(whitening: Ref[StoredFit] | None, ctx: RunContext) -> "Gaussians | None":
    return ctx.load(whitening).gaussians if whitening else None


class SumMoments(Step[StoredMoments], name="moments"):
    """Sum the class means and the scatter of the train rows, after the radial map at one beta."""

    exclusive = "moments"
    per_beta = True

    beta: float
    labels: str
    rows: Ref[Embedding]
    whitening: Ref[StoredFit] | None
    index: Ref[RowIndex] = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.whitening

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Each worker sums its own part of the rows for all betas at once, and the parts are then merged."""
        from farfield.geometry.sweep import bytes_per_beta

        steps = [job.step for job in jobs]
        rows = ctx.load(steps[0].rows).values
        classes = max(1, len(ctx.load(steps[0].index).classes))
        most = max(1, SUMS_BYTES // bytes_per_beta(classes, rows.shape[1]))
        groups = even_groups(steps, -(-len(steps) // most))
        count = int(np.clip(len(rows) // PART_ROWS, 1, ctx.workers.count))
        if len(groups) >= 2 * count:  # there are enough tasks already, and whole ones need no merging
            count = 1
        parts = list(spans(len(rows), -(-rows.layout.blocks // count) * rows.layout.chunk_rows))
        attempt = uuid.uuid4().hex
        names = [f"{attempt}-{number}" if len(parts) > 1 else None for number in range(len(parts))]
        calls = [
            (group, part, name, ctx) for group in groups for part, name in zip(parts, names, strict=True)
        ]
        zero_rows = 0
        try:
            with tracking(jobs[0].title, len(rows) * len(groups), "rows") as advance:
                for number, zeros in ctx.workers.map(_sum_part, calls, gpu=bool(ctx.compute.sweep_device)):
                    advance(calls[number][1].stop - calls[number][1].start)
                    zero_rows += zeros
            if len(parts) > 1:
                list(ctx.workers.map(_merge_parts, [(step, names, ctx) for step in steps]))
        finally:
            if len(parts) > 1:
                scratch.discard(ctx.store, attempt)
        warn_of_zero_rows(jobs[0], zero_rows // len(groups))


def even_groups(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    return [items[start::count] for start in range(min(count, len(items)))]


def warn_of_zero_rows(job: Job[Step[Output]], count: int) -> None:
    if count:
        rows = pluralise(count, "zero row")
        log.warning("%s has %s in %s, which the radial map leaves at zero.", job.model, rows, job.dataset)


def _sum_part(steps: Sequence[SumMoments], part: slice, name: str | None, ctx: RunContext) -> int:
    """Sum some rows, and count those that are zero. With a `name`, the sums are left to be merged."""
    from farfield.geometry.arithmetic import arithmetic_on
    from farfield.geometry.sweep import MomentSweep

    first = steps[0]
    codes, classes = ctx.load(first.index).class_codes()
    sweep = MomentSweep([step.beta for step in steps], classes, arithmetic_on(ctx.compute.sweep_device))
    for span, block in ctx.load(first.rows).blocks(load_whitening(first.whitening, ctx), part, BLOCK_BYTES):
        sweep.add(block, codes[span])
        del block  # before the next is read
    for step, moments in zip(steps, sweep.results(), strict=True):
        if name:
            scratch.leave(ctx.store, f"{name}-{step.recipe.key}", vars(moments))
        else:
            _save_moments(step, moments, ctx)
    return sweep.zero_rows


def _merge_parts(step: SumMoments, names: Sequence[str | None], ctx: RunContext) -> None:
    from farfield.geometry.moments import Moments

    parts = (Moments(**scratch.fetch(ctx.store, f"{name}-{step.recipe.key}")) for name in names)
    _save_moments(step, functools.reduce(Moments.merge, parts), ctx)


def _save_moments(step: SumMoments, moments: "Moments", ctx: RunContext) -> None:
    ctx.save(step, StoredMoments(counts=moments.counts, means=moments.means, scatter=moments.scatter))


class Fit(Step[StoredFit], name="fit"):
    """Fit the class and marginal Gaussians at one beta."""

    per_beta = True

    beta: float
    shrinkage: str | float
    cut: str | float
    labels: str
    rows: Ref[Embedding]
    moments: Ref[StoredMoments]
    whitening: Ref[StoredFit] | None
    index: Ref[RowIndex] = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.whitening

    def run(self, ctx: RunContext) -> StoredFit:
        from farfield.detectors.gaussians import fit_gaussians, relative_cut, shrinkage_intensity

        def train_blocks() -> Iterator[tuple[Array, Array]]:
            codes, _ = ctx.load(self.index).class_codes()
            blocks = ctx.load(self.rows).blocks(load_whitening(self.whitening, ctx))
            return ((block, codes[span]) for span, block in blocks)

        moments = ctx.load(self.moments).moments
        intensity = shrinkage_intensity(self.shrinkage, moments, self.beta, train_blocks)
        return StoredFit(
            **vars(fit_gaussians(moments, self.beta, intensity, relative_cut(self.cut, moments.width)))
        )

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        intensities = []
        with tracking(jobs[0].title, len(jobs), "betas") as advance:
            for _, intensity in ctx.workers.map(_fit, [(job.step, ctx) for job in jobs]):
                advance(1)
                intensities.append(intensity)
        if (shrunk := list(filter(None, intensities))) and jobs[0].step.shrinkage == "auto":
            log.info(
                "%s has few train rows for its width (N - K < 4d), so Ledoit-Wolf shrinkage applies, at "
                "%.2g to %.2g.",
                *(jobs[0].model, min(shrunk), max(shrunk)),
            )


def _fit(step: Fit, ctx: RunContext) -> float:
    ctx.save(step, fit := step.run(ctx))
    return fit.shrinkage


@dataclass(frozen=True)
class Fitted:
    """The moments and the fit at one beta."""

    moments: Ref[StoredMoments]
    fit: Ref[StoredFit]


@dataclass(frozen=True)
class Fits:
    """A model's fits by the name of their beta. `plain` is at beta = 0, on the rows as they are."""

    by_beta: dict[str, Fitted]
    plain: Fitted
    whitening: Ref[StoredFit] | None


def add_fits(model: ModelGraph) -> Fits:
    study, train = model.inputs.study, model.train

    def add(beta: float, part: str, whitening: Ref[StoredFit] | None) -> Fitted:
        labels, rows, index = train.labels.digest, train.rows, train.index
        moments = model.add(
            SumMoments(beta=beta, labels=labels, rows=rows, whitening=whitening, index=index), TRAIN, part
        )
        fit = Fit(
            beta=beta,
            shrinkage=study.shrinkage,
            cut=study.cut,
            labels=labels,
            rows=rows,
            moments=moments,
            whitening=whitening,
            index=index,
        )
        return Fitted(moments, model.add(fit, TRAIN, part))

    plain = add(0.0, PLAIN if study.whiten_first else beta_name(0), None)
    whitening = plain.fit if study.whiten_first else None
    by_beta = {
        beta_name(beta): add(beta, beta_name(beta), whitening) if beta or whitening else plain
        for beta in study.betas
    }
    return Fits(by_beta, plain, whitening)
