"""The fused detector: a fit for each layer, scales from half of val, and the scores."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from farfield._utils.arrays import Array, require_finite
from farfield._utils.hashing import JsonObject
from farfield._utils.names import FUSED, INNER_LAYER, LAST_LAYER, TRAIN, VAL
from farfield._utils.notes import MINOR
from farfield.steps.core.base import Ref, RunContext, Step, unkeyed
from farfield.steps.core.outputs import Output, array, arrays
from farfield.steps.datasets import RowIndex
from farfield.steps.embedding.planner import add_inner_embeddings
from farfield.steps.rivals import RIVAL_PART, RivalScores, ScoreRival
from farfield.steps.rows import Embedding, ModelGraph
from farfield.steps.scores import ScoresBySet

if TYPE_CHECKING:
    from farfield.detectors.fusion import Fusion
    from farfield.detectors.gaussians import Gaussians


class LayerFit(Output):
    """The fields of `Gaussians`, with none of them rounded."""

    scalars: JsonObject
    matrices: dict[str, Array] = arrays()

    @property
    def gaussians(self) -> "Gaussians":
        from farfield.detectors.gaussians import Gaussians

        fields: dict[str, Any] = {**self.scalars, **self.matrices}
        return Gaussians(**fields)


LayerFits = Mapping[str, Ref[LayerFit]]
"""Each layer's fit, the last layer first."""


class FitLayer(Step[LayerFit], name="fused_fit"):
    """Fit one layer's Gaussians at beta = 1.

    The sweep's fit cannot be reused. It may be whitened, and the small error of the shell method would be
    magnified where `rmd` is divided by its spread.
    """

    cause_when_new = "new detector"

    shrinkage: str | float
    cut: str | float
    labels: str
    rows: Ref[Embedding]
    index: Ref[RowIndex] = unkeyed()

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, part

    def run(self, ctx: RunContext) -> LayerFit:
        from farfield.detectors.fusion import BETA
        from farfield.detectors.gaussians import fit_at

        codes, classes = ctx.load(self.index).class_codes()

        def train_blocks() -> Iterator[tuple[Array, Array]]:
            return ((block, codes[span]) for span, block in ctx.load(self.rows).blocks())

        fields = vars(fit_at(BETA, train_blocks, classes, self.shrinkage, self.cut))
        matrices = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        scalars = {name: value for name, value in fields.items() if name not in matrices}
        return LayerFit(scalars=scalars, matrices=matrices)


class StoredScales(Output):
    medians: Array = array("layer", "distance")
    weights: Array = array("layer", "distance")

    @property
    def fusion(self) -> "Fusion":
        from farfield.detectors.fusion import Fusion

        return Fusion(self.medians, self.weights)


class FusedScales(Step[StoredScales], name="fused_scales"):
    """Set the scales on the half of val that an export chooses on, so that the other can calibrate it."""

    cause_when_new = "new detector"

    fits: LayerFits
    rows: Ref[Embedding]
    inner: Ref[Embedding] | None

    def run(self, ctx: RunContext) -> StoredScales:
        from farfield.detectors.fusion import Fusion
        from farfield.detectors.recommendation import halves

        layers = _distances(self.fits, self.rows, self.inner, ctx)
        choosing, _ = halves(len(layers[0]))
        fusion = Fusion.of([distances[choosing] for distances in layers])
        return StoredScales(medians=fusion.medians, weights=fusion.weights)


class ScoreFused(ScoreRival):
    """Score a set by the fused detector. It is stored as a rival's score, so the same queries read it."""

    detector: str
    inner: Ref[Embedding] | None
    fits: LayerFits
    scales: Ref[StoredScales]

    def run(self, ctx: RunContext) -> RivalScores:
        scores = ctx.load(self.scales).fusion.scores(_distances(self.fits, self.rows, self.inner, ctx))
        require_finite(scores, "The fused score")
        return RivalScores(score=scores)


def _distances(
    fits: LayerFits, rows: Ref[Embedding], inner: Ref[Embedding] | None, ctx: RunContext
) -> list[Array]:
    """Compute one set's `md` and `rmd` distances (N, 2) for each layer."""
    from farfield.detectors.fusion import layer_distances

    layers = []
    for fit, embedding in zip(fits.values(), filter(None, (rows, inner)), strict=True):
        gaussians = ctx.load(fit).gaussians
        blocks = ctx.load(embedding).blocks()
        layers.append(np.concatenate([layer_distances(gaussians, block) for _, block in blocks]))
    return layers


def with_inner_layer(model: ModelGraph) -> ModelGraph | None:
    """Give a model's sets their inner layer. Return None without `fuse`, or until that is resolved."""
    entry = next(entry for entry in model.inputs.study.models if entry.name == model.name)
    if not entry.fuse:
        return None
    if not model.resolved:
        model.graph.notes.append(
            f"{MINOR}{model.name}: precomputed embeddings have no inner layer, so `fused` uses one layer."
        )
        return model
    if (inner := add_inner_embeddings(model, entry.inner_feature)) is None:
        return None
    sets = {name: dataclasses.replace(item, inner=inner.get(name)) for name, item in model.sets.items()}
    return dataclasses.replace(model, sets=sets)


def fused_part(detector: str, part: str | None) -> str | None:
    """Name a part of `fused` in the catalog, or that of its trimmed fit."""
    return part if detector == FUSED else f"{detector} {part or ''}".strip()


def add_fused_scores(model: ModelGraph, detector: str = FUSED) -> ScoresBySet:
    """Add the fits, scales and scores of the fused detector, under a name."""
    study, train, fits = model.inputs.study, model.train, {}
    for layer, rows in {LAST_LAYER: train.rows, INNER_LAYER: train.inner}.items():
        if rows:
            fit = FitLayer(
                shrinkage=study.shrinkage,
                cut=study.cut,
                labels=train.labels.digest,
                rows=rows,
                index=train.index,
            )
            fits[layer] = model.add(fit, TRAIN, fused_part(detector, layer))
    scaling = FusedScales(fits=fits, rows=model.val.rows, inner=model.val.inner)
    scales = model.add(scaling, VAL, fused_part(detector, None))
    scores = {}
    for name, embedded in model.scored_sets.items():
        step = ScoreFused(
            detector=FUSED, arguments={}, rows=embedded.rows, inner=embedded.inner, fits=fits, scales=scales
        )
        scores[name] = {RIVAL_PART: model.add(step, name, detector)}
    return scores
