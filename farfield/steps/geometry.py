"""The geometry of each set, and the analysis by direction."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN, VAL, VARIANTS, beta_name
from farfield.geometry.devices import Device, DeviceArray
from farfield.steps.analysis import DeviceRows, LabelledRows, run_on_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.outputs import Output, array, table
from farfield.steps.datasets import RowIndex
from farfield.steps.fits import Fits, StoredFit, StoredMoments, load_whitening
from farfield.steps.rows import Embedding, ModelGraph

if TYPE_CHECKING:
    import pandas as pd

    from farfield.detectors.directions import Directions
    from farfield.geometry.moments import Moments


class GeometryTables(Output):
    small: bool
    """Whether N - K < 4d."""
    geometry: "pd.DataFrame" = table()
    spectra: "pd.DataFrame" = table()


class Geometry(Step[GeometryTables], name="geometry"):
    """Compute a set's spectra and their metrics. An OOD set has no `labels`, and so has `C` alone."""

    labels: str | None
    rows: Ref[Embedding]
    index: Ref[RowIndex] | None = unkeyed()

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:
            run_on_device(_describe, job.step, ctx)

    def measure(self, ctx: RunContext, device: Device) -> tuple["Moments", dict[str, float]]:
        """Return the set's moments and its `dimension_metrics`, which are empty for all sets but train."""
        return LabelledRows.open(ctx.load(self.rows), ctx.load(self.index), None, device).moments(0), {}


class TrainGeometry(Geometry):
    """Compute the train set's geometry from the sweep's `moments`, with the intrinsic dimension too."""

    version = 2  # rows that differ by rounding count once
    fills_a_machine = True

    moments: Ref[StoredMoments]

    def measure(self, ctx: RunContext, device: Device) -> tuple["Moments", dict[str, float]]:
        from farfield.geometry.dimension import dimension_metrics, sample_rows

        embedding = ctx.load(self.rows)
        sample = sample_rows(embedding.rows)
        rows = embedding.values.take(sample)
        dimensions = dimension_metrics(rows, sampled=len(sample) < embedding.rows, device=device)
        return ctx.load(self.moments).on(device), dimensions


def _describe(step: Geometry, ctx: RunContext, device: Device) -> None:
    """Compute and save one set's tables."""
    import pandas as pd

    from farfield.geometry.spectra import spectra, tabulate

    moments, dimensions = step.measure(ctx, device)
    by_matrix = spectra(moments) if step.index else {"C": spectra(moments)["C"]}
    eigenvalues = [
        (matrix, rank, value) for matrix, values in by_matrix.items() for rank, value in enumerate(values, 1)
    ]
    tables = GeometryTables(
        small=moments.is_small,
        geometry=tabulate(by_matrix, dimensions),
        spectra=pd.DataFrame(eigenvalues, columns=["matrix", "rank", "eigenvalue"]),
    )
    ctx.save(step, tables)


def add_geometry(model: ModelGraph, fitted: Fits) -> None:
    """Add the geometry of train, val and each OOD set."""
    train, val = model.train, model.val
    moments = fitted.plain.moments
    model.add(
        TrainGeometry(labels=train.labels.digest, rows=train.rows, moments=moments, index=train.index), TRAIN
    )
    model.add(Geometry(labels=val.labels.digest, rows=val.rows, index=val.index), VAL)
    for name, embedded in model.with_role("ood").items():
        model.add(Geometry(labels=None, rows=embedded.rows, index=None), name)


class DirectionScores(Output):
    sizes: Sequence[int]
    classes: int
    term: Array = array("detector", "rank")
    score: Array = array("size", "order", "detector", "sample")


class ScoreDirections(Step[DirectionScores], name="directions"):
    """Split a set's distances at beta = 0 by eigen-direction, and score it by the first and last few."""

    fills_a_machine = True

    rows: Ref[Embedding]
    fit: Ref[StoredFit]
    moments: Ref[StoredMoments] = unkeyed()
    whitening: Ref[StoredFit] | None = unkeyed()
    cut: str | float = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        run_on_device(_score_directions, [job.step for job in jobs], ctx)


def _score_directions(steps: Sequence[ScoreDirections], ctx: RunContext, device: Device) -> None:
    """Analyse and save one model's sets, which share the eigenbases."""
    from farfield.detectors.directions import Directions
    from farfield.detectors.gaussians import relative_cut

    first = steps[0]
    moments = ctx.load(first.moments).on(device)
    basis = Directions(moments, ctx.load(first.fit).shrinkage, cut=relative_cut(first.cut, moments.width))
    whitening = load_whitening(first.whitening, ctx)
    for step in steps:
        rows = DeviceRows([ctx.load(step.rows)], device, device.memory // 8, whitening)
        term, score = _analyse_directions(basis, rows)
        ctx.save(
            step, DirectionScores(sizes=basis.sizes.tolist(), classes=moments.classes, term=term, score=score)
        )


def _analyse_directions(basis: "Directions", rows: DeviceRows) -> tuple[Array, Array]:
    """Return each direction's mean term (3, rank), and the scores (sizes, orders, 3, N)."""
    from farfield.detectors.directions import ORDERS

    terms = np.zeros((len(VARIANTS), basis.rank))
    scores = np.empty((len(basis.sizes), len(ORDERS), len(VARIANTS), len(rows)), np.float32)

    def analyse(part: tuple[DeviceArray, Array]) -> Array:
        values, out = part
        contributions = basis.analyse(values)
        out[...] = contributions.scores.transpose(2, 1, 3, 0).clip(-3e38, 3e38)
        return contributions.terms

    for span, block in rows:
        parts = [
            (block[part], scores[..., span][..., part]) for part in rows.device.split_rows(len(block), 4096)
        ]
        terms += sum(rows.device.map(analyse, parts))
    return terms / len(rows), scores


class AblationTables(Output):
    separation: "pd.DataFrame" = table()
    ablation: "pd.DataFrame" = table()


class Ablation(Step[AblationTables], name="ablation"):
    """Compare an OOD set with val, direction by direction."""

    id: Ref[DirectionScores]
    ood: Ref[DirectionScores]

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model

    def run(self, ctx: RunContext) -> AblationTables:
        import pandas as pd

        from farfield.detectors.directions import ORDERS
        from farfield.evaluation.ood import false_positive_rates

        val, ood = ctx.load(self.id), ctx.load(self.ood)
        variants = [(at, name) for at, name in enumerate(VARIANTS) if name != "rmd" or val.classes > 1]
        gaps = ood.term - val.term
        separation = [(name, rank, gap) for at, name in variants for rank, gap in enumerate(gaps[at], 1)]
        rates = [
            {"detector": name, "order": order, "directions": size}
            | false_positive_rates(val.score[step, side, at], ood.score[step, side, at])
            for at, name in variants
            for side, order in enumerate(ORDERS)
            for step, size in enumerate(val.sizes)
        ]
        return AblationTables(
            separation=pd.DataFrame(separation, columns=["detector", "rank", "separation"]),
            ablation=pd.DataFrame(rates),
        )


def add_ablations(model: ModelGraph, fitted: Fits) -> None:
    """Add the analysis by direction of val and each OOD set, and each OOD set's comparison with val.

    Whitened rows have the same variance in most directions, so rounding would decide their order.
    """
    if not model.with_role("ood") or model.inputs.study.whiten_first:
        return
    at_zero, cut = fitted.by_beta[beta_name(0)], model.inputs.study.cut
    directions = {}
    for name, embedded in model.with_role("val", "ood").items():
        step = ScoreDirections(
            rows=embedded.rows, fit=at_zero.fit, moments=at_zero.moments, whitening=fitted.whitening, cut=cut
        )
        directions[name] = model.add(step, name)
    for name in model.with_role("ood"):
        model.add(Ablation(id=directions[VAL], ood=directions[name]), name)
