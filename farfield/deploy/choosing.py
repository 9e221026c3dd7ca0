"""Which detector to export, and which ID scores may set its threshold."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield._utils.names import CALIBRATION, FEW_SHOT, FUSED, TRAIN, VAL, VARIANTS, beta_name
from farfield.detectors.recommendation import Candidate, choose, halves
from farfield.errors import InputError, NotComputedError, pluralise, require_known
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.query import Results
from farfield.query.recommendation import fitted_strays
from farfield.query.view import View
from farfield.steps.metrics import Metrics
from farfield.steps.networks import Resolve
from farfield.steps.rivals import ScoreRival
from farfield.steps.rows import Embedding
from farfield.steps.safety import Accuracy
from farfield.steps.scores import Score, Scores
from farfield.steps.strays import FindStrays, FindTwins
from farfield.steps.tuning import Tune
from farfield.study.summary import TrimmedFrom

HALF_OF_VAL = "the half of val"
_IN_ONNX = "md, rmd, mmd, fused and few_shot"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """The ID samples that set a threshold. They had no part in the export's own choice of detector."""

    dataset: str
    rows: Array
    """Their numbers in that set, in ascending order."""
    scores: Array
    source: str
    """Where they come from, in words."""
    alternatives: Iterator[Array] | None
    """Every candidate's scores on them, if the caller may have chosen by the results on these samples."""


def choose_and_calibrate(
    results: Results, model: str | None, detector: str | None, beta: float | None, *, for_onnx: bool = False
) -> tuple[Candidate, Calibration]:
    """Choose the best detector among those asked for, and ID samples to set its threshold on."""
    view = results.view
    candidates = _candidates(results, model, detector, beta)
    everyone = _candidates(results, None, None, None) if len(results.metrics()) else candidates
    narrowed, several = len(candidates) < len(everyone), len(candidates) > 1
    if detector is None and beta is None:
        candidates = _without_strays(view, candidates)
    if for_onnx:
        candidates = _convertible(view, candidates)
    has_calibration_set = all(
        view.entry(Score, candidate.model, CALIBRATION, beta_name(0)) for candidate in candidates
    )
    tuned = any(view.entry(Tune, item.model, None, origin_of(view, item).detector) for item in candidates)
    # `fused` and `few_shot` too have used the half to choose on, for their scales.
    scaled = view.summary.kinds.get(candidates[0].detector) in (FUSED, FEW_SHOT)
    splits = (several or tuned or scaled) and not has_calibration_set

    @functools.lru_cache(maxsize=256)
    def stored(model: str, dataset: str, rival: str | None, beta: float | None) -> dict[str | None, Array]:
        scores = _find_scores(view, Candidate(model, rival or "md", beta), dataset)
        scores = scores or view.load(Score, model, dataset, "")  # which says why there are none
        return {scored.detector: scored.values for scored in scores.by_detector()}

    def scores_of(candidate: Candidate, dataset: str) -> Array:
        if candidate.beta is None:
            return stored(candidate.model, dataset, candidate.detector, None)[None]
        return stored(candidate.model, dataset, None, candidate.beta)[candidate.detector]

    def for_choosing(values: Array) -> Array:
        return values[halves(len(values))[0]] if splits else values

    def both_sides(candidate: Candidate) -> tuple[Array, Mapping[str, Array]]:
        sets = [
            name
            for name in view.summary.datasets_with_role("ood")
            if view.entry(Metrics, candidate.model, name)
        ]
        return for_choosing(scores_of(candidate, VAL)), {name: scores_of(candidate, name) for name in sets}

    chosen = candidates[0]
    if len(candidates) > 1 and any(both_sides(candidate)[1] for candidate in candidates):
        chosen = choose(
            candidates,
            both_sides,
            results.metric,
            FEW_SHOT if view.summary.kinds.get(FEW_SHOT) == FEW_SHOT else None,
        )
    elif len(candidates) > 1:
        judged = [view.find(Accuracy, candidate.model, VAL) for candidate in candidates]
        chosen = candidates[
            int(np.argmax([for_choosing(item.correct).mean() if item else -1 for item in judged]))
        ]

    dataset = CALIBRATION if has_calibration_set else VAL

    _warn_of_strays(view, chosen)
    scores = scores_of(chosen, dataset)
    rows = halves(len(scores))[1] if splits else np.arange(len(scores))
    _refuse_repeats(view, chosen.model, dataset, rows)
    is_copy = _near_copies(view, chosen.model, dataset, len(scores))[rows]
    rows = rows[~is_copy]
    if has_calibration_set:
        source = "the calibration set"
    elif scaled and not several:
        source = f"{HALF_OF_VAL} that did not set its scales"
    elif splits:
        source = f"{HALF_OF_VAL} that the choice did not see"
    else:
        source = "all of val"
    if is_copy.any():
        source += f", less {pluralise(int(is_copy.sum()), 'near copy')} of train"
    # Another model's val may have other rows. `after_choice` then takes its scores to be independent.
    on_val = (scores_of(candidate, VAL) for candidate in everyone)
    seen = (values[rows] if len(values) == len(scores) else values[:0] for values in on_val)
    alternatives = seen if narrowed and not has_calibration_set else None
    return chosen, Calibration(dataset, rows, scores[rows], source, alternatives)


def _candidates(
    results: Results, model: str | None, detector: str | None, beta: float | None
) -> list[Candidate]:
    """List the exportable detectors that have results and match what was asked for, in the study's order."""
    view, kinds = results.view, results.view.summary.kinds
    view.check_names(model)
    if detector is not None:
        require_known("detector", detector, [*VARIANTS, *kinds])
        if ":" in kinds.get(detector, ""):
            raise InputError(
                f"{detector} is your own class, whose state farfield cannot store without a pickle."
            )
    if beta is not None:
        require_known("beta", beta_name(beta), map(beta_name, view.summary.betas))
        if detector in kinds:
            raise InputError(f"{detector} has no beta. Leave it out.")
    metrics = results.metrics()
    metrics = metrics[metrics["model"] == model] if model else metrics
    if len(metrics):
        candidates = [
            Candidate(m, d, None if np.isnan(b) else b)
            for m, d, b in metrics[["model", "detector", "beta"]].drop_duplicates().itertuples(index=False)
        ]
        candidates = [
            c for c in candidates if detector in (None, c.detector) and ":" not in kinds.get(c.detector, "")
        ]
        candidates = [c for c in candidates if beta is None or c.beta == round(beta, 6)]
    else:
        names = [model] if model else list(results.ranking()["model"]) or results.models
        candidates = [_unmeasured_choice(view, name, detector, beta) for name in names]
        candidates = [c for c in candidates if _has_scores(view, c)]
    if not candidates:
        results.scores(model or results.models[0], VAL, detector)  # which says why, if it can
        raise InputError(
            f"The study has no results for {detector or 'any detector'}{f' on {model}' if model else ''}."
        )
    return sorted(candidates, key=lambda c: (results.models.index(c.model), c.beta is None, c.beta or 0))


def origin_of(view: View, candidate: Candidate) -> Candidate:
    """Return the detector that a trimmed one was made from. Any other is its own origin."""
    origin = (view.summary.trimmed or {}).get(candidate.detector)
    return Candidate(candidate.model, *origin) if origin else candidate


def _without_strays(view: View, candidates: list[Candidate]) -> list[Candidate]:
    """Keep the candidates that were not fitted on stray rows. Raise if a model's search for those failed."""
    kept = []
    for model, of_model in itertools.groupby(candidates, lambda candidate: candidate.model):
        if view.entry(FindStrays, model, TRAIN) and not view.find(FindStrays, model, TRAIN):
            continue
        kept += [candidate for candidate in of_model if not fitted_strays(view, model, candidate.detector)]
    if not kept:
        raise NotComputedError(
            f"No detector of {candidates[0].model} is known to be fitted without stray rows, as the run did "
            "not finish. Run the study again, or name a detector."
        )
    return kept


def _warn_of_strays(view: View, chosen: Candidate) -> None:
    if not view.entry(FindStrays, chosen.model, TRAIN):
        log.warning(
            "This run did not look for stray rows or near copies. Run the study again, and export again."
        )
    elif count := fitted_strays(view, chosen.model, chosen.detector):
        log.warning(
            "%s is fitted on all of train, as you asked. That has %s, and junk among them would make it "
            "accept similar junk. The default export leaves them out.",
            *(chosen.detector, pluralise(count, "stray row")),
        )


def _near_copies(view: View, model: str, dataset: str, rows: int) -> Array:
    """Return a mask of a set's near copies of train, which score too well to set a threshold."""
    if not view.entry(FindTwins, model, dataset):
        return np.zeros(rows, bool)
    return view.load(FindTwins, model, dataset).is_copy


def _convertible(view: View, candidates: list[Candidate]) -> list[Candidate]:
    """Keep the candidates that an ONNX file can hold."""
    on_networks = [item for item in candidates if view.entry(Resolve, item.model)]
    if not on_networks:
        raise InputError(
            f"{candidates[0].model} came as precomputed embeddings, so there is no network to convert "
            "to ONNX."
        )
    kinds = view.summary.kinds
    kept = [
        item
        for item in on_networks
        if item.beta is not None or kinds[item.detector] in (*VARIANTS, FUSED, FEW_SHOT)
    ]
    if not kept:
        raise InputError(f"{on_networks[0].detector} cannot be converted to ONNX. {_IN_ONNX} can.")
    if len(kept) < len(candidates):
        log.info("Choosing only among what ONNX can hold: %s, on models with a network.", _IN_ONNX)
    return kept


def default_detector(view: View, model: str) -> Candidate:
    """Return `fused` if the model has it, or else `md` at beta = 1. Either is trimmed if train has strays."""
    names = [TrimmedFrom(FUSED, None).trimmed_name, FUSED, TrimmedFrom("md", 1.0).trimmed_name]
    found = (Candidate(model, name, None) for name in names if view.has_detector(model, name))
    return next(found, Candidate(model, "md", 1.0))


def _unmeasured_choice(view: View, model: str, detector: str | None, beta: float | None) -> Candidate:
    """Choose without OOD sets: what was asked for, or else `few_shot`, or else the default detector."""
    if detector is None and beta is None:
        return (
            Candidate(model, FEW_SHOT, None)
            if view.has_detector(model, FEW_SHOT)
            else default_detector(view, model)
        )
    if detector and detector in view.summary.kinds:
        return Candidate(model, detector, None)
    return Candidate(model, detector or "md", 1.0 if beta is None else beta)


def _find_scores(view: View, candidate: Candidate, dataset: str) -> Scores | None:
    if candidate.beta is None:
        return view.find(ScoreRival, candidate.model, dataset, candidate.detector)
    return view.find(Score, candidate.model, dataset, beta_name(candidate.beta))


def _has_scores(view: View, candidate: Candidate) -> bool:
    scores = _find_scores(view, candidate, VAL)
    return scores is not None and any(
        row.detector in (None, candidate.detector) for row in scores.by_detector()
    )


def _refuse_repeats(view: View, model: str, dataset: str, rows: Array) -> None:
    """Raise `InputError` if any of the calibration rows is also a row that the detector has seen."""
    digests = _digests(view.embedding(model, dataset))[rows]
    for other in (TRAIN, VAL) if dataset == CALIBRATION else (TRAIN,):
        if repeats := int(np.count_nonzero(find_rows(digests, _digests(view.embedding(model, other))) >= 0)):
            raise InputError(
                f"{dataset} repeats {pluralise(repeats, 'sample')} of {other}, so a threshold set on it "
                f"would reject more ID than promised. Run the study again, which leaves them out."
            )


def _digests(embedding: Embedding) -> Array:
    """Return the digests of the images, or for precomputed embeddings those of the rows."""
    if embedding.digests:
        return embedding.digests[:]
    return as_digests([digest_bytes(row.tobytes()) for _, block in embedding.blocks() for row in block])
