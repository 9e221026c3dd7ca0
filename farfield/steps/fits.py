"""The first half of the beta sweep: train rows to moments, and moments to fitted Gaussians."""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from farfield._utils.arrays import Array, even_spans, squared_norms
from farfield._utils.names import PLAIN, TRAIN, beta_name
from farfield._utils.progress import Advance, tracking
from farfield.errors import pluralise
from farfield.geometry.devices import NUMPY, Device, fetch
from farfield.steps.analysis import LabelledRows, run_on_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed, unread
from farfield.steps.core.outputs import Output, array
from farfield.steps.core.workers import Task
from farfield.steps.datasets import RowIndex
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.spreading import cluster_size, row_blocks, task

if TYPE_CHECKING:
    from farfield.detectors.gaussians import Gaussians
    from farfield.geometry.moments import Moments
    from farfield.geometry.sweep import LabelledBlocks


# Centres are stored in float32 if they are this many and this short. Rounding then moves a distance by under
# 2e-5 * max(distance, 1).
_FLOAT32_MIN_ENTRIES = 1 << 20
_FLOAT32_MAX_LENGTH = 128
# A block's partial sums have a row for each class and column, at each beta. With fewer train rows than this
# for each of those, making and merging the sums would cost more than the rows do.
_MIN_ROWS_PER_SUM = 8
_MERGED_AT_ONCE = 8

PartialSums = tuple[Array, Array, Array, int]
"""The class counts, means and scatter of some train rows at one beta, and their number of zero rows."""

log = logging.getLogger(__name__)


class StoredMoments(Output):
    counts: Array = array("class")
    means: Array = array("class", "feature")
    scatter: Array = array("feature", "other_feature")

    @classmethod
    def of(cls, moments: "Moments") -> Self:
        return cls(counts=fetch(moments.counts), means=fetch(moments.means), scatter=fetch(moments.scatter))

    def on(self, device: Device) -> "Moments":
        """Load the moments onto a device."""
        from farfield.geometry.moments import Moments

        return Moments(device.put(self.counts), device.put(self.means), device.put(self.scatter))


class StoredFit(Output):
    """`Gaussians`, in two arrays.

    Of the d + 2 rows of `factors`, the first d hold `total_factor` with both axes reversed, on and above
    their diagonal. `within_factor` fills the rest of rows 1 to d, and the last row is the mean. `centres` is
    float32 where it is large and the tolerance allows. Release 0.1.0 stored three arrays for `factors`.
    """

    beta: float
    within_rank: int
    total_rank: int
    shrinkage: float
    factors: Array | None = array("row", "whitened", default=None)
    centres: Array = array("class", "whitened")

    @classmethod
    def of(cls, gaussians: "Gaussians") -> Self:
        """Pack a fit for storage."""
        fit = gaussians.moved(fetch)
        factors = np.zeros((len(fit.mean) + 2, len(fit.mean)))
        factors[:-2] = fit.total_factor[::-1, ::-1]
        factors[1:-1] += fit.within_factor
        factors[-1] = fit.mean
        as_float32 = (
            fit.centres.size >= _FLOAT32_MIN_ENTRIES
            and squared_norms(fit.centres).max() <= _FLOAT32_MAX_LENGTH**2
        )
        return cls(
            beta=fit.beta,
            within_rank=fit.within_rank,
            total_rank=fit.total_rank,
            shrinkage=fit.shrinkage,
            factors=factors,
            centres=fit.centres.astype(np.float32) if as_float32 else fit.centres,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the number of classes and the width, without reading the arrays."""
        return self.artifact.array("centres").shape

    @property
    def gaussians(self) -> "Gaussians":
        """Unpack the fit, all in float64."""
        return dataclasses.replace(
            self.compact_gaussians, centres=self.centres.astype(np.float64, copy=False)
        )

    @property
    def compact_gaussians(self) -> "Gaussians":
        """Unpack the fit, with its centres left in float32 if they are stored so."""
        from farfield.detectors.gaussians import Gaussians

        if self.factors is None:
            names = ("mean", "within_factor", "total_factor")
            mean, within, total = (self.artifact.array(name)[:] for name in names)
        else:
            mean = self.factors[-1].copy()
            within = np.tril(self.factors[1:-1])
            total = np.tril(self.factors[:-2][::-1, ::-1])
        ranks = self.within_rank, self.total_rank
        return Gaussians(self.beta, mean, within, total, self.centres, *ranks, self.shrinkage)


def load_whitening(whitening: Ref[StoredFit] | None, ctx: RunContext) -> "Gaussians | None":
    """Load the fit that whitens the rows under `whiten_first`, or return None without it."""
    return ctx.load(whitening).gaussians if whitening else None


class SumMoments(Step[StoredMoments], name="moments"):
    """Sum the class means and the scatter of the train rows, after the radial map at one beta.

    Only the moments at beta = 0 are stored, for the geometry and the directions. `Fit` normally saves them
    too, and `after` makes this step wait for it. So this step has work only if they were deleted afterwards.
    """

    per_beta = True

    beta: float
    labels: str
    rows: Ref[Embedding]
    whitening: Ref[StoredFit] | None
    index: Ref[RowIndex] = unkeyed()
    after: Ref[StoredFit] | None = unkeyed()

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:
            if not ctx.store.has(job.key):
                run_on_device(_sum_moments, job.step, ctx)

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.whitening

    def labelled_rows(self, ctx: RunContext, device: Device, part: slice | None = None) -> LabelledRows:
        whitening = load_whitening(self.whitening, ctx)
        return LabelledRows.open(ctx.load(self.rows), ctx.load(self.index), whitening, device, part)


def _sum_moments(step: SumMoments, ctx: RunContext, device: Device) -> None:
    ctx.save(step, StoredMoments.of(step.labelled_rows(ctx, device).moments(step.beta)))


class Fit(Step[StoredFit], name="fit"):
    """Fit the class and marginal Gaussians at one beta. One pass over the rows serves all betas."""

    fills_a_machine = True
    per_beta = True
    saves_moments: ClassVar[bool] = True

    beta: float
    shrinkage: str | float
    cut: str | float
    labels: str
    rows: Ref[Embedding]
    moments: Ref[StoredMoments] = unread()
    whitening: Ref[StoredFit] | None
    index: Ref[RowIndex] = unkeyed()

    @property
    def moments_step(self) -> SumMoments:
        """Build the step whose output is `moments`."""
        return SumMoments(
            beta=self.beta,
            labels=self.labels,
            rows=self.rows,
            whitening=self.whitening,
            index=self.index,
            after=self.ref,
        )

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.whitening

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        steps = [job.step for job in jobs]
        with tracking(jobs[0].title, len(jobs), "betas") as advance:
            if (workers := cluster_size(ctx)) > 1:
                intensities, zero_rows = _spread_fit(steps, workers, ctx, advance)
            else:
                intensities, zero_rows = run_on_device(_fit, steps, ctx)
                advance(len(jobs))
        warn_of_zero_rows(jobs[0], zero_rows)
        if cls is Fit and (shrunk := list(filter(None, intensities))) and jobs[0].step.shrinkage == "auto":
            log.info(
                "%s has under four train rows for each dimension, so its covariance is shrunk by "
                "%.2g to %.2g.",
                *(jobs[0].model, min(shrunk), max(shrunk)),
            )


def _fit(steps: Sequence[Fit], ctx: RunContext, device: Device) -> tuple[list[float], int]:
    """Fit and save each beta. Returns their shrinkage intensities, and the number of zero rows."""
    from farfield.geometry.sweep import map_moments

    train = steps[0].moments_step.labelled_rows(ctx, device)
    width = train.rows.embeddings[0].width

    def fit_at(index: int, moments: "Moments") -> float:
        return _save_fit(steps[index], moments, train, width, ctx)

    return map_moments(fit_at, train, [step.beta for step in steps], (train.classes, width), device)


def _save_fit(step: Fit, moments: "Moments", train: "LabelledBlocks", width: int, ctx: RunContext) -> float:
    """Fit one beta to its moments, save it, and return its shrinkage. `width` is the embedding's."""
    from farfield.detectors.gaussians import fit_gaussians, relative_cut, shrinkage_intensity

    if step.beta == 0 and step.saves_moments and not ctx.store.has(step.moments.key):
        ctx.save(step.moments_step, StoredMoments.of(moments))
    intensity = shrinkage_intensity(step.shrinkage, moments, step.beta, train)
    ctx.save(step, StoredFit.of(fit_gaussians(moments, step.beta, intensity, relative_cut(step.cut, width))))
    return intensity


def fitting_grid(
    betas: int, rows: int, shape: tuple[int, int], workers: int
) -> tuple[list[slice], list[slice]]:
    """Split a fit into groups of betas whose sums fit in memory, and blocks of rows for each group.

    `shape` holds the number of classes and the width.
    """
    classes, width = shape
    groups = even_spans(betas, NUMPY.memory // (8 * width * (classes + width)))
    blocks = workers // math.gcd(workers, len(groups))  # the fewest that give each worker as many tasks
    return groups, row_blocks(rows, blocks, _MIN_ROWS_PER_SUM * (classes + width), rows)


def _spread_fit(
    steps: Sequence[Fit], workers: int, ctx: RunContext, advance: Advance
) -> tuple[list[float], int]:
    """Do `_fit` on a cluster: sum each block of rows, then merge and fit each beta in tasks of its own."""
    first = steps[0]
    embedding, classes = ctx.load(first.rows), max(1, len(ctx.load(first.index).classes))
    groups, blocks = fitting_grid(len(steps), embedding.rows, (classes, embedding.width), workers)
    fits = []
    for group in groups:
        betas = [step.beta for step in steps[group]]
        sums = [task(_sum_block, first.moments_step, betas, block, ctx) for block in blocks]
        for index, step in enumerate(steps[group]):
            # Each beta is picked where its block's sums lie, so that only its share of them travels.
            parts = [Task("pick", operator.itemgetter(index), [of_block]) for of_block in sums]
            while len(parts) > _MERGED_AT_ONCE:
                merged = even_spans(len(parts), _MERGED_AT_ONCE)
                parts = [task(_merge_sums, inputs=parts[span]) for span in merged]
            fits.append(task(_fit_sums, step, embedding.width, ctx, inputs=parts))
    intensities, zero_rows = [0.0] * len(steps), 0
    for index, result in ctx.workers.run_graph(fits):
        intensities[index], zero_rows = result
        advance(1)
    return intensities, zero_rows


def _sum_block(step: SumMoments, betas: Sequence[float], block: slice, ctx: RunContext) -> list[PartialSums]:
    """Sum a block of the train rows at each beta."""
    from farfield.geometry.sweep import map_moments

    train = step.labelled_rows(ctx, NUMPY, block)
    shape = train.classes, train.rows.embeddings[0].width
    sums, zero_rows = map_moments(lambda _, at: (at.counts, at.means, at.scatter), train, betas, shape)
    return [(*at_beta, zero_rows) for at_beta in sums]


def _merge_sums(*parts: PartialSums) -> PartialSums:
    from farfield.geometry.moments import Moments

    merged = functools.reduce(Moments.merge, (Moments(*part[:3]) for part in parts))
    return merged.counts, merged.means, merged.scatter, sum(part[3] for part in parts)


def _fit_sums(step: Fit, width: int, ctx: RunContext, *parts: PartialSums) -> tuple[float, int]:
    """Merge one beta's sums, and fit and save it. Returns its shrinkage, and the number of zero rows."""
    from farfield.geometry.moments import Moments

    def train() -> Iterator[tuple[Array, Array]]:  # opened only for the shrinkage of a small train set
        return step.moments_step.labelled_rows(ctx, NUMPY)()

    counts, means, scatter, zero_rows = _merge_sums(*parts)
    return _save_fit(step, Moments(counts, means, scatter), train, width, ctx), zero_rows


def warn_of_zero_rows(job: Job[Step[Output]], count: int) -> None:
    if count:
        rows = pluralise(count, "zero row")
        log.warning("%s has %s in %s, which the radial map leaves at zero.", job.model, rows, job.dataset)


@dataclass(frozen=True)
class Fitted:
    """The fit at one beta, and its moments, which are stored only at beta = 0."""

    moments: Ref[StoredMoments]
    fit: Ref[StoredFit]


@dataclass(frozen=True)
class Fits:
    """A model's fits by the name of their beta. `plain` is at beta = 0, on the rows as they are."""

    by_beta: dict[str, Fitted]
    plain: Fitted
    whitening: Ref[StoredFit] | None


def fit_step(
    kind: type[Fit], model: ModelGraph, beta: float, whitening: Ref[StoredFit] | None, **own_fields: Any
) -> Fit:
    """Make the step that fits a model's train rows at one beta. `own_fields` are those that `kind` adds."""
    study, train = model.inputs.study, model.train
    labels, rows, index = train.labels.digest, train.rows, train.index
    moments = SumMoments(beta=beta, labels=labels, rows=rows, whitening=whitening, index=index, after=None)
    return kind(
        beta=beta,
        shrinkage=study.shrinkage,
        cut=study.cut,
        labels=labels,
        rows=rows,
        moments=moments.ref,
        whitening=whitening,
        index=index,
        **own_fields,
    )


def add_fits(model: ModelGraph) -> Fits:
    """Add a fit for each of the study's betas, and under `whiten_first` the one that whitens the rows."""
    study = model.inputs.study

    def add(beta: float, part: str, whitening: Ref[StoredFit] | None) -> Fitted:
        """Add the fit at one beta, and at beta = 0 the step for its moments too."""
        fit = fit_step(Fit, model, beta, whitening)
        model.add(fit, TRAIN, part)
        if beta == 0:
            model.add(fit.moments_step, TRAIN, part)
        return Fitted(fit.moments, fit.ref)

    plain = add(0.0, PLAIN if study.whiten_first else beta_name(0), None)
    whitening = plain.fit if study.whiten_first else None
    by_beta = {
        beta_name(beta): add(beta, beta_name(beta), whitening) if beta or whitening else plain
        for beta in study.betas
    }
    return Fits(by_beta, plain, whitening)
