"""From stored scores to OOD metrics, their bootstrap replicates, and the beta that ID data suggests."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import OOD_METRICS, VAL, VARIANTS
from farfield.steps.core.base import Job, Ref, RunContext, Step
from farfield.steps.core.outputs import Output, array, table
from farfield.steps.datasets import Index
from farfield.steps.rows import ModelGraph
from farfield.steps.scores import Scored, Scores, ScoresBySet, SweepScores
from farfield.storage.packs import tables_of
from farfield.storage.store import Artifact

if TYPE_CHECKING:
    import pandas as pd


def _load_scores(refs: Mapping[str, Ref[Scores]], ctx: RunContext) -> list[Scored]:
    """Load one set's scores, sorted by detector and then by beta."""
    rows = [row for ref in refs.values() for row in ctx.load(ref).by_detector()]
    return sorted(rows, key=lambda row: (VARIANTS.index(row.detector), row.beta) if row.detector else (0, 0))


class MetricsTable(Output):
    metrics: "pd.DataFrame" = table()
    """A rival's name is a display name, so its row has no `detector`."""


class Metrics(Step[MetricsTable], name="metrics"):
    """Measure how well one rival, or each Mahalanobis variant at each beta, tells an OOD set from val."""

    id: Mapping[str, Ref[Scores]]
    ood: Mapping[str, Ref[Scores]]

    def run(self, ctx: RunContext) -> MetricsTable:
        import pandas as pd

        from farfield.evaluation.ood import ood_metrics

        rows = [
            {"detector": id_row.detector, "beta": id_row.beta, **ood_metrics(id_row.values, ood_row.values)}
            for id_row, ood_row in zip(_load_scores(self.id, ctx), _load_scores(self.ood, ctx), strict=True)
        ]
        types = {"detector": "string", **dict.fromkeys(["beta", *OOD_METRICS], "float64")}
        return MetricsTable(metrics=pd.DataFrame(rows, columns=list(types)).astype(types))


class Replicates(Output):
    replicates: Array = array("row", "metric", "replicate")
    quantiles: "pd.DataFrame | None" = table(default=None)
    """What a thinned run keeps in place of the replicates."""

    def interval(self) -> Array:
        """Return the ends of each 95% interval, with the shape (2, rows, metrics) and the low ends first."""
        if self.quantiles is None:
            return np.quantile(self.replicates, [0.025, 0.975], axis=2)
        return np.stack(np.split(self.quantiles.to_numpy(), 2))

    def quantile_table(self) -> "pd.DataFrame":
        """Tabulate the intervals, with a column for each metric: all low ends, then all high ends."""
        import pandas as pd

        return pd.DataFrame(np.concatenate(self.interval())).rename(columns=str)


class Bootstrap(Step[Replicates], name="bootstrap"):
    """Compute the bootstrap replicates of each row of `Metrics`."""

    id: Mapping[str, Ref[Scores]]
    ood: Mapping[str, Ref[Scores]]

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Make one task of the sets that share ID scores, since resampling those is much of the work."""
        together: dict[Hashable, list[Self]] = {}
        for job in jobs:
            together.setdefault(tuple(job.step.id.values()), []).append(job.step)
        list(ctx.workers.map(_bootstrap, [(steps, ctx) for steps in together.values()]))


def _bootstrap(steps: Sequence[Bootstrap], ctx: RunContext) -> None:
    from farfield.evaluation.ood import BOOTSTRAPPED, REPLICATES, Resampled, replicate_metrics

    id_scores = _load_scores(steps[0].id, ctx)
    ood_scores = [_load_scores(step.ood, ctx) for step in steps]
    replicates = np.empty((len(steps), len(id_scores), len(BOOTSTRAPPED), REPLICATES))
    for row, scored in enumerate(id_scores):
        resampled = Resampled.of(scored.values, is_id=True)
        for index, of_set in enumerate(ood_scores):
            replicates[index, row] = replicate_metrics(
                resampled, Resampled.of(of_set[row].values, is_id=False)
            )
    for step, values in zip(steps, replicates, strict=True):
        ctx.save(step, Replicates(replicates=values))


def add_metrics(model: ModelGraph, scores: ScoresBySet, rival: str | None = None) -> None:
    """Add the metrics and their replicates on each OOD set, for a `rival` or for the Mahalanobis sweep."""
    for name in model.with_role("ood"):
        model.add(Metrics(id=scores[VAL], ood=scores[name]), name, rival)
        model.add(Bootstrap(id=scores[VAL], ood=scores[name]), name, rival)


class IdOnlyBetas(Output):
    md: float
    rmd: float
    mmd: float

    @property
    def by_detector(self) -> dict[str, float]:
        return {"md": self.md, "rmd": self.rmd, "mmd": self.mmd}


class IdOnly(Step[IdOnlyBetas], name="id_only"):
    """Choose each variant's beta from the scores of val alone."""

    id: Mapping[str, Ref[SweepScores]]

    def run(self, ctx: RunContext) -> IdOnlyBetas:
        from farfield.detectors.selectors import id_only_beta

        sweep = sorted((ctx.load(ref) for ref in self.id.values()), key=lambda scores: scores.beta)
        stacked = np.stack([scores.score for scores in sweep], 1)
        return IdOnlyBetas(**id_only_beta(stacked, [scores.beta for scores in sweep]))


def kept_files(artifact: Artifact) -> dict[str, bytes]:
    """Return the files that a thinned run keeps of any step's output.

    These are its tables, less those with a row for each image. Of bootstrap replicates, only the quantiles
    stay.
    """
    step = artifact.manifest.recipe.step
    if step == Bootstrap.name:
        return {"quantiles.parquet": Replicates.load(artifact).quantile_table().to_parquet(index=False)}
    return tables_of(artifact, without=["samples"] if step == Index.name else [])
