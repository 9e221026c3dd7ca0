"""The detector `few_shot`: a probe that learns from the known outliers, added to the default detector."""

from collections.abc import Mapping

import numpy as np

from farfield._utils.arrays import Array, require_finite
from farfield._utils.names import FEW_SHOT, VAL
from farfield.detectors.outlier_probe import MAX_TRAIN_ROWS, OutlierProbe, fit_direction
from farfield.steps.core.base import Ref, RunContext, Step
from farfield.steps.core.outputs import Output, array
from farfield.steps.rivals import RIVAL_PART, RivalScores, ScoreRival
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.scores import Scores, ScoresBySet
from farfield.steps.trimmed import DefaultDetector


class StoredProbe(Output):
    """The fields of `OutlierProbe`, and how many outliers taught it."""

    outliers: int
    direction: Array = array("feature")
    medians: Array = array("term")
    weights: Array = array("term")

    @property
    def probe(self) -> OutlierProbe:
        return OutlierProbe(self.direction, self.medians, self.weights)


class FitProbe(Step[StoredProbe], name="few_shot_fit"):
    """Fit the probe, and set its scales on the half of val that does not calibrate an export."""

    cause_when_new = "there are known outliers"

    train: Ref[Embedding]
    outliers: Mapping[int, Ref[Embedding]]
    val: Ref[Embedding]
    base: Ref[Scores]
    """The default detector's scores of val."""

    def run(self, ctx: RunContext) -> StoredProbe:
        from farfield.detectors.recommendation import halves

        outliers = np.concatenate([_sample(ctx.load(ref)) for ref in self.outliers.values()])
        direction = fit_direction(_sample(ctx.load(self.train)), outliers)
        val = ctx.load(self.val)
        choosing, _ = halves(val.rows)
        probe = OutlierProbe.of(direction, val.values.take(choosing), _base_scores(self.base, ctx)[choosing])
        return StoredProbe(outliers=len(outliers), **vars(probe))


class ScoreFewShot(ScoreRival):
    """Score a set by `few_shot`. It is stored as a rival's score, so the same queries read it."""

    cause_when_new = "there are known outliers"

    detector: str
    probe: Ref[StoredProbe]
    base: Ref[Scores]

    def run(self, ctx: RunContext) -> RivalScores:
        probe, base = ctx.load(self.probe).probe, _base_scores(self.base, ctx)
        scores = np.concatenate(
            [probe.scores(block, base[span]) for span, block in ctx.load(self.rows).blocks()]
        )
        require_finite(scores, "The few-shot score")
        return RivalScores(score=scores)


def _sample(embedding: Embedding) -> Array:
    from farfield.geometry.dimension import sample_rows

    return embedding.values.take(sample_rows(embedding.rows, MAX_TRAIN_ROWS))


def _base_scores(scores: Ref[Scores], ctx: RunContext) -> Array:
    """Load a rival's scores, or of the sweep's those of `md`."""
    return next(row.values for row in ctx.load(scores).by_detector() if row.detector in (None, "md"))


def add_few_shot(model: ModelGraph, base: DefaultDetector | None) -> dict[str, ScoresBySet]:
    """Add `few_shot` if the model has known outliers, once its default detector is known."""
    known = sorted((item.rows for item in model.with_role("learn").values()), key=lambda rows: rows.key)
    if not known or base is None:
        return {}
    fit = FitProbe(
        train=base.train, outliers=dict(enumerate(known)), val=model.val.rows, base=base.scores[VAL]
    )
    probe, scores = model.add(fit), {}
    for name, embedded in model.scored_sets.items():
        step = ScoreFewShot(
            detector=FEW_SHOT, arguments={}, rows=embedded.rows, probe=probe, base=base.scores[name]
        )
        scores[name] = {RIVAL_PART: model.add(step, name, FEW_SHOT)}
    return {FEW_SHOT: scores}
