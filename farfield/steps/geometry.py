"""The geometry of each set, and the analysis by direction."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN, VAL, VARIANTS, beta_name
from farfield.steps.base import Ref, RunContext, Step, unkeyed
from farfield.steps.datasets import RowIndex
from farfield.steps.fits import Fits, StoredFit, StoredMoments, load_whitening
from farfield.steps.outputs import Output, array, table
from farfield.steps.rows import Embedding, ModelGraph

if TYPE_CHECKING:
    import pandas as pd

    from farfield.geometry.moments import Moments


class GeometryTables(Output):
    small: bool
    """Whether N - K < 4d."""
    geometry: "pd.DataFrame" = table()
    spectra: "pd.DataFrame" = table()


class Geometry(Step[GeometryTables], name="geometry"):
    """Compute a set's spectra and their metrics. An OOD set has no `labels`, and so has `C` alone.

    Train reuses the sweep's `moments`, and alone gets the neighbour metrics.
    """

    labels: str | None
    rows: Ref[Embedding]
    moments: Ref[StoredMoments] | None
    index: Ref[RowIndex] | None = unkeyed()

    def run(self, ctx: RunContext) -> GeometryTables:
        import pandas as pd

        from farfield.geometry.dimension import dimension_metrics, sample_rows
        from farfield.geometry.spectra import spectra
        from farfield.geometry.summary import tabulate

        embedding, dimensions = ctx.load(self.rows), {}
        if self.moments:
            moments = ctx.load(self.moments).moments
            sample = sample_rows(embedding.rows)
            dimensions = dimension_metrics(
                embedding.values.take(sample), sampled=len(sample) < embedding.rows
            )
        else:
            moments = _sum_moments(embedding, ctx.load(self.index))
        by_matrix = spectra(moments) if self.index else {"C": spectra(moments)["C"]}
        eigenvalues = [
            (matrix, rank, value)
            for matrix, values in by_matrix.items()
            for rank, value in enumerate(values, 1)
        ]
        return GeometryTables(
            small=moments.is_small,
            geometry=tabulate(by_matrix, dimensions),
            spectra=pd.DataFrame(eigenvalues, columns=["matrix", "rank", "eigenvalue"]),
        )


def _sum_moments(embedding: Embedding, index: RowIndex | None) -> "Moments":
    from farfield.geometry.sweep import MomentSweep

    codes, classes = index.class_codes() if index else (np.zeros(embedding.rows, int), 1)
    sweep = MomentSweep([0.0], classes)
    for span, block in embedding.blocks():
        sweep.add(block, codes[span])
    (moments,) = sweep.results()
    return moments


def add_geometry(model: ModelGraph, fitted: Fits) -> None:
    for name, embedded in model.with_role("train", "val", "ood").items():
        labelled = embedded.info.role != "ood"
        step = Geometry(
            labels=embedded.labels.digest if labelled else None,
            rows=embedded.rows,
            moments=fitted.plain.moments if name == TRAIN else None,
            index=embedded.index if labelled else None,
        )
        model.add(step, name)


class DirectionScores(Output):
    sizes: Sequence[int]
    classes: int
    term: Array = array("detector", "rank")
    score: Array = array("size", "order", "detector", "sample")


class ScoreDirections(Step[DirectionScores], name="directions"):
    """Split a set's distances at beta = 0 by eigen-direction, and score it by the first and last few."""

    rows: Ref[Embedding]
    fit: Ref[StoredFit]
    moments: Ref[StoredMoments] = unkeyed()
    whitening: Ref[StoredFit] | None = unkeyed()
    cut: str | float = unkeyed()

    def run(self, ctx: RunContext) -> DirectionScores:
        from farfield.detectors.directions import ORDERS, Directions
        from farfield.detectors.gaussians import relative_cut

        embedding, moments = ctx.load(self.rows), ctx.load(self.moments).moments
        basis = Directions(moments, ctx.load(self.fit).shrinkage, cut=relative_cut(self.cut, moments.width))
        terms = np.zeros((len(VARIANTS), basis.rank))
        scores = np.empty((len(basis.sizes), len(ORDERS), len(VARIANTS), embedding.rows), np.float32)
        for span, block in embedding.blocks(load_whitening(self.whitening, ctx)):
            contributions = basis.analyse(block)
            terms += contributions.terms
            scores[..., span] = contributions.scores.transpose(2, 1, 3, 0).clip(-3e38, 3e38)
        return DirectionScores(
            sizes=basis.sizes.tolist(), classes=moments.classes, term=terms / embedding.rows, score=scores
        )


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
    if not model.with_role("ood"):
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
