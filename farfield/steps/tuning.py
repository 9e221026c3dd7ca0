"""Choosing beta and a rival's arguments on the tuning sets, which enter no average."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.names import VAL
from farfield.steps.core.base import Ref, RunContext, Step
from farfield.steps.core.outputs import Output, table
from farfield.steps.heads import StoredHead
from farfield.steps.plugin_detectors import add_plugins
from farfield.steps.rivals import add_rivals
from farfield.steps.rows import ModelGraph
from farfield.steps.scores import Scores, ScoresBySet
from farfield.study.schema import DetectorEntry

if TYPE_CHECKING:
    import pandas as pd


class Tuning(Output):
    best: int | None
    """The number of a rival's chosen candidate, or None if the rival is not defined for this model."""
    betas: Mapping[str, float]
    """Each Mahalanobis variant's chosen beta."""
    trials: "pd.DataFrame" = table()
    """Each candidate's mean figures on the tuning sets."""


class Tune(Step[Tuning], name="tune"):
    """Choose the candidate of lowest mean FPR on the tuning sets. A candidate is a beta, or a grid's point.

    It sees only one half of val, so that the other half can still set a threshold.
    """

    metric: str
    id: Mapping[int, Ref[Scores]]
    ood: Mapping[tuple[int, int], Ref[Scores]]
    """By the numbers of the tuning set and of the candidate."""

    def run(self, ctx: RunContext) -> Tuning:
        import pandas as pd

        from farfield.detectors.recommendation import halves
        from farfield.detectors.selectors import best_rows
        from farfield.evaluation.ood import ood_metrics

        rows = []
        for (_, candidate), ref in self.ood.items():
            for val, ood in zip(
                ctx.load(self.id[candidate]).by_detector(), ctx.load(ref).by_detector(), strict=True
            ):
                choosing = halves(len(val.values))[0] if len(val.values) > 1 else [0]
                figures = ood_metrics(val.values[choosing], ood.values)
                rows.append((candidate, val.detector or "", val.beta, figures["auroc"], figures[self.metric]))
        trials = pd.DataFrame(rows, columns=["candidate", "detector", "beta", "auroc", self.metric])
        if not rows:
            return Tuning(best=None, betas={}, trials=trials.assign(chosen=False))
        trials = trials.groupby(["detector", "candidate"], as_index=False).mean()
        best = best_rows(trials, ["detector"], self.metric)
        betas = {name: float(beta) for name, beta in zip(best["detector"], best["beta"], strict=True) if name}
        return Tuning(
            best=None if betas else int(best["candidate"].iloc[0]),
            betas=betas,
            trials=trials.assign(chosen=np.isin(trials.index, best.index)),
        )


def _add_tune(
    model: ModelGraph, scores: Mapping[str, Sequence[Ref[Scores]]], part: str | None
) -> Ref[Tuning]:
    """Add a `Tune` over each set's candidates in `scores`. Tuning sets are ordered by key, not by name."""
    sets = sorted((scores[name] for name in model.with_role("tune")), key=lambda refs: refs[0].key)
    ood = {(number, candidate): ref for number, refs in enumerate(sets) for candidate, ref in enumerate(refs)}
    return model.add(
        Tune(metric=model.inputs.study.metric, id=dict(enumerate(scores[VAL])), ood=ood), part=part
    )


def add_beta_tuning(model: ModelGraph, scores: ScoresBySet) -> None:
    """Add the choice of beta on the tuning sets, if the study has any."""
    if model.with_role("tune"):
        _add_tune(model, {name: list(by_beta.values()) for name, by_beta in scores.items()}, None)


def add_grid_search(model: ModelGraph, head: Ref[StoredHead] | None) -> list[DetectorEntry]:
    """Add the search of each `grid`, and return the study's detectors with their arguments settled.

    One whose search has not run yet is left out. The next plan has it.
    """
    tuning_only = dataclasses.replace(model, sets=model.with_role("train", "val", "tune"))
    settled = []
    for entry in model.inputs.study.rivals:
        if not entry.grid:
            settled.append(entry)
            continue
        candidates = entry.candidates()
        by_candidate = add_rivals(tuning_only, candidates, head) | add_plugins(tuning_only, candidates, head)
        if not by_candidate:
            continue  # it needs logits, and the model has none
        scores = {
            name: [ref for by_set in by_candidate.values() for ref in by_set[name].values()]
            for name in tuning_only.scored_sets
        }
        if tuning := model.graph.finished(_add_tune(model, scores, entry.name)):
            settled.append(candidates[tuning.best or 0].model_copy(update={"name": entry.name}))
    return settled
