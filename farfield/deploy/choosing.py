"""Which detector to export, and which ID scores may set its threshold."""

import functools
from collections.abc import Mapping

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield._utils.names import CALIBRATION, TRAIN, VAL, VARIANTS, beta_name
from farfield.detectors.calibrating import Candidate, choose, halves
from farfield.detectors.recommendation import most_accurate
from farfield.errors import InputError, pluralise, require_known
from farfield.features.fingerprints import as_digests, find_rows
from farfield.pipeline.stored import blocks, read_scores
from farfield.query import Results
from farfield.query.view import View
from farfield.storage.store import Artifact


def choose_and_calibrate(
    results: Results, model: str | None, detector: str | None, beta: float | None
) -> tuple[Candidate, Array, str]:
    """The best candidate that fits what was asked, ID scores that had no part in choosing it, and their
    source."""
    view = results._view
    candidates = _candidates(results, model, detector, beta)
    own_set = all(view.entry("score", found.model, CALIBRATION, beta_name(0)) for found in candidates)
    splits = len(candidates) > 1 and not own_set

    @functools.lru_cache(maxsize=256)
    def stored(model: str, dataset: str, step: str, part: str) -> dict[str | None, Array]:
        return {
            scored.detector: scored.values for scored in read_scores(view.get(step, model, dataset, part))
        }

    def scores_of(found: Candidate, dataset: str) -> Array:
        if found.beta is None:
            return stored(found.model, dataset, "rival_score", found.detector)[None]
        return stored(found.model, dataset, "score", beta_name(found.beta))[found.detector]

    def for_choosing(values: Array) -> Array:
        return values[halves(len(values))[0]] if splits else values

    def both_sides(found: Candidate) -> tuple[Array, Mapping[str, Array]]:
        sets = [name for name in view.datasets("ood") if view.entry("metrics", found.model, name)]
        return for_choosing(scores_of(found, VAL)), {name: scores_of(found, name) for name in sets}

    chosen = candidates[0]
    if len(candidates) > 1 and any(both_sides(found)[1] for found in candidates):
        chosen = choose(candidates, both_sides, results.metric)
    elif len(candidates) > 1:
        ranking = (
            results.ranking().set_index("model").loc[[found.model for found in candidates]].reset_index()
        )
        judged = [view.find("accuracy", name, VAL) for name in ranking["model"]]
        ranking["accuracy"] = [
            for_choosing(found.array("correct")[:]).mean() if found else np.nan for found in judged
        ]
        chosen = next(found for found in candidates if found.model == most_accurate(ranking))

    dataset = CALIBRATION if own_set else VAL
    scores = scores_of(chosen, dataset)
    rows = halves(len(scores))[1] if splits else np.arange(len(scores))
    _refuse_repeats(view, chosen.model, dataset, rows)
    source = (
        "the calibration set"
        if own_set
        else "the half of val that the choice did not see"
        if splits
        else "all of val"
    )
    return chosen, scores[rows], source


def _candidates(
    results: Results, model: str | None, detector: str | None, beta: float | None
) -> list[Candidate]:
    view, kinds = results._view, results._view.outline["detectors"]
    view.check_names(model)
    if detector is not None:
        require_known("detector", detector, [*VARIANTS, *kinds])
        if ":" in kinds.get(detector, ""):
            raise InputError(
                f"{detector} is your own class, whose state farfield cannot store without a pickle."
            )
    if beta is not None:
        require_known("beta", beta_name(beta), map(beta_name, view.outline["betas"]))
        if detector in kinds:
            raise InputError(f"{detector} has no beta. Leave it out.")
    metrics = results.metrics()
    metrics = metrics[metrics["model"] == model] if model else metrics
    if len(metrics):
        found = [
            Candidate(m, d, None if np.isnan(b) else b)
            for m, d, b in metrics[["model", "detector", "beta"]].drop_duplicates().itertuples(index=False)
        ]
        found = [c for c in found if detector in (None, c.detector) and ":" not in kinds.get(c.detector, "")]
        found = [c for c in found if beta is None or c.beta == round(beta, 6)]
    else:
        names = [model] if model else list(results.ranking()["model"]) or results.models
        found = [
            Candidate(name, detector or "md", None if detector in kinds else 1.0 if beta is None else beta)
            for name in names
        ]
        found = [c for c in found if _has_scores(view, c)]
    if not found:
        results.scores(model or results.models[0], VAL, detector)  # which says why, if it can
        raise InputError(
            f"The study has no results for {detector or 'any detector'}{f' on {model}' if model else ''}."
        )
    return sorted(found, key=lambda c: (results.models.index(c.model), c.beta is None, c.beta or 0))


def _has_scores(view: View, found: Candidate) -> bool:
    slot = ("rival_score", found.detector) if found.beta is None else ("score", beta_name(found.beta))
    artifact = view.find(slot[0], found.model, VAL, slot[1])
    return artifact is not None and any(
        scored.detector in (None, found.detector) for scored in read_scores(artifact)
    )


def _refuse_repeats(view: View, model: str, dataset: str, rows: Array) -> None:
    own = _digests(view.embedding(model, dataset))[rows]
    for other in (TRAIN, VAL) if dataset == CALIBRATION else (TRAIN,):
        if repeats := int(np.count_nonzero(find_rows(own, _digests(view.embedding(model, other))) >= 0)):
            raise InputError(
                f"{dataset} repeats {pluralise(repeats, 'sample')} of {other}, so a threshold set on it "
                f"would reject more ID than promised. Remove them from {dataset}, and run again."
            )


def _digests(embedded: Artifact) -> Array:
    """Those of the images, or for precomputed embeddings of the rows."""
    if embedded.has_array("digest"):
        return embedded.array("digest")[:]
    return as_digests(
        [digest_bytes(row.tobytes()) for _, block in blocks(embedded.array("embedding")) for row in block]
    )
