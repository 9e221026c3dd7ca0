"""What an export holds of its detector: the card's fields and the arrays, from the run's stored fits."""

import functools
from typing import Any

from farfield._utils.arrays import Array
from farfield._utils.names import FEW_SHOT, FUSED, INNER_LAYER, LAST_LAYER, PLAIN, TRAIN, VAL, beta_name
from farfield.deploy.choosing import default_detector, origin_of
from farfield.deploy.folder import add_prefix
from farfield.detectors.recommendation import Candidate
from farfield.detectors.registry import RIVALS
from farfield.errors import InputError
from farfield.query.view import View
from farfield.steps.few_shot import FitProbe
from farfield.steps.fits import Fit, StoredFit
from farfield.steps.fused import FitLayer, FusedScales, fused_part
from farfield.steps.heads import Head
from farfield.steps.rivals import FitRival, LogitOffset, ScoreRival, blocks_with_logits
from farfield.steps.trimmed import Trim


def detector_contents(view: View, chosen: Candidate) -> tuple[dict[str, Any], dict[str, Array]]:
    """Collect the card's fields and the arrays. `few_shot` has those of its base, and the probe's arrays."""
    kind = view.summary.kinds.get(chosen.detector)
    if kind == FEW_SHOT:
        fields, arrays = detector_contents(view, default_detector(view, chosen.model))
        return fields, arrays | add_prefix("probe", vars(view.load(FitProbe, chosen.model).probe))
    return _fused(view, chosen) if kind == FUSED else _fitted(view, chosen)


def _fitted(view: View, chosen: Candidate) -> tuple[dict[str, Any], dict[str, Array]]:
    """Collect the card's fields and arrays. A rival gets the fit at beta 0 too, to name the nearest class."""
    fits: dict[str, StoredFit | None] = {"gaussians": view.plain_fit(chosen.model), "whitening": None}
    fields: dict[str, Any] = {"kind": chosen.detector, "arguments": {}}
    arrays: dict[str, Array] = {}
    origin = origin_of(view, chosen)
    if origin != chosen and origin.beta is not None:
        fields["kind"] = origin.detector
        fits = {
            "gaussians": view.load(Fit, chosen.model, TRAIN, chosen.detector),
            "whitening": view.find(Fit, chosen.model, TRAIN, f"{chosen.detector} {PLAIN}"),
        }
    elif chosen.beta is not None:
        fits = {
            "gaussians": view.load(Fit, chosen.model, TRAIN, beta_name(chosen.beta)),
            "whitening": view.find(Fit, chosen.model, TRAIN, PLAIN),
        }
    else:
        kind = view.summary.kinds[chosen.detector]
        needs, scores = RIVALS[kind].needs, view.load(ScoreRival, chosen.model, VAL, chosen.detector)
        fields = {"kind": kind, "arguments": scores.arguments}
        if needs.positive_logits:
            _refuse_inverted(view, chosen)
        if needs.logits:
            head = view.find(Head, chosen.model, None, chosen.detector) or view.load(Head, chosen.model)
            arrays |= add_prefix("head", {"weight": head.weight, "bias": head.bias, "columns": head.columns})
        if needs.fits_train:
            arrays |= add_prefix(
                "state", view.load(FitRival, chosen.model, TRAIN, chosen.detector).state or {}
            )
        if needs.searches_train:
            train = (
                view.embedding(chosen.model, TRAIN)
                if origin == chosen
                else view.load(Trim, chosen.model, TRAIN)
            )
            arrays["bank"] = train.values[:]
    for name, fit in fits.items():
        fields[name] = fit and fit.record()
        arrays |= add_prefix(name, vars(fit.gaussians)) if fit else {}
    return fields, arrays


def _refuse_inverted(view: View, chosen: Candidate) -> None:
    """Raise `InputError` if a run fitted a rival to negative top logits as they were."""
    from farfield.detectors.rivals.base import logit_offset

    if any(entry.model == chosen.model for entry in LogitOffset.entries(view.catalog)):
        return
    if logit_offset(blocks_with_logits(view.embedding(chosen.model, VAL), view.load(Head, chosen.model))):
        raise InputError(
            f"The top logits of {chosen.model} are negative, which inverted {chosen.detector} in this run. "
            "Run the study again."
        )


def _fused(view: View, chosen: Candidate) -> tuple[dict[str, Any], dict[str, Array]]:
    """Collect the card's fields and the arrays of a fused detector."""
    model, part = chosen.model, functools.partial(fused_part, chosen.detector)
    last = view.load(FitLayer, model, TRAIN, part(LAST_LAYER))
    fields: dict[str, Any] = {"kind": FUSED, "arguments": {}, "gaussians": last.scalars, "whitening": None}
    arrays = add_prefix("gaussians", last.matrices) | add_prefix(
        "fusion", vars(view.load(FusedScales, model, VAL, part(None)).fusion)
    )
    if inner := view.find(FitLayer, model, TRAIN, part(INNER_LAYER)):
        fields["inner"] = inner.scalars
        arrays |= add_prefix("inner", inner.matrices)
    return fields, arrays
