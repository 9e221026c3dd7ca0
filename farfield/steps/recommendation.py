"""Recommending one backbone, detector and beta."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.arrays import Array
from farfield.steps.comparison import Advice, Case, Compared
from farfield.steps.core.base import Ref, RunContext, Step
from farfield.steps.core.outputs import Output
from farfield.steps.metrics import Replicates

if TYPE_CHECKING:
    import pandas as pd


class Recommended(Output):
    chosen: Advice | None = None
    """The choice, if there are OOD sets."""
    unproven: Advice | None = None
    """A beta with a lower mean FPR, which the evidence does not tell from the choice."""
    most_accurate: Sequence[str] | None = None
    """Without OOD sets: the models that tie for the highest accuracy."""


class Recommend(Compared, Step[Recommended], name="recommend"):
    """Choose the detector to use, and estimate its FPR on sets that had no part in the choice."""

    crosses_models = True

    metric: str
    bootstrap: Mapping[Case, Ref[Replicates]]

    def run(self, ctx: RunContext) -> Recommended:
        from farfield.detectors.recommendation import comparable, recommend
        from farfield.evaluation.bootstrap import BOOTSTRAPPED, interval

        metrics = comparable(self.load_metrics(ctx))
        if not len(metrics):
            accuracy = {
                ref.key: ctx.load(self.accuracy[number]).accuracy if number in self.accuracy else -1
                for number, ref in self.id_only.items()
            }
            return Recommended(
                most_accurate=[key for key in accuracy if accuracy[key] == max(accuracy.values())]
            )

        replicates = np.concatenate([ctx.load(ref).replicates for ref in self.bootstrap.values()])
        replicates = replicates[metrics["row"], BOOTSTRAPPED.index(self.metric)]
        choice = recommend(metrics, self.metric, replicates.__getitem__)
        chosen = self._describe(metrics, choice.rows)
        chosen["fpr"] = float(metrics[self.metric].iloc[choice.held_out].mean())
        chosen["interval"] = interval(replicates[choice.held_out].mean(0))
        unproven = None if choice.unproven is None else self._describe(metrics, choice.unproven)
        return Recommended(chosen=chosen, unproven=unproven)

    def _describe(self, metrics: "pd.DataFrame", positions: Array) -> Advice:
        rows = metrics.take(positions)
        model, detector, beta = rows[["model", "detector", "beta"]].iloc[0]
        return Advice(
            model=model,
            detector=None if np.isnan(beta) else detector,
            beta=None if np.isnan(beta) else float(beta),
            sources=rows["source"].tolist(),
            in_sample=float(rows[self.metric].mean()),
        )
