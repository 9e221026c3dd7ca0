"""Fitting and scoring the rival detectors, and users' own."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, require_finite
from farfield._utils.plugins import load_plugin
from farfield._utils.progress import tracking
from farfield.detectors.rivals import NotApplicableError, Rival, make_rival
from farfield.errors import InputError
from farfield.pipeline.jobs import Job, Workshop, label
from farfield.pipeline.stored import Head, blocks, read_labels, read_state
from farfield.storage.store import Artifact, Store


def _unfitted(job: Job, store: Store) -> tuple[Rival, Head | None]:
    head = Head.read(job.open(store, "head")) if "head" in job.inputs else None
    return make_rival(
        job.settings["detector"], job.settings["arguments"], head.linear if head else None
    ), head


def _with_logits(rows: Artifact, head: Head | None) -> Iterator[tuple[Array, Any]]:
    if head is None:
        return ((block, None) for _, block in blocks(rows.array("embedding")))
    if not head.linear and not rows.has_array("logits"):
        raise NotApplicableError("it needs the logits of the train set too.")
    return ((block, logits) for _, block, logits in head.blocks(rows))


def fit(job: Job, store: Store) -> None:
    """A detector that is not defined for this model is skipped, and the reason is kept."""
    rival, head = _unfitted(job, store)
    try:
        state = rival.learn(lambda: _with_logits(job.open(store, "rows"), head))
    except NotApplicableError as error:
        store.save(job.recipe, record={"skipped": str(error)})
        return
    arrays = {
        name: (tuple(f"{name}_{axis}" for axis in range(values.ndim)), values)
        for name, values in state.items()
    }
    store.save(job.recipe, record={"state": list(state)}, arrays=arrays)


def score(jobs: Sequence[Job], workshop: Workshop) -> None:
    store = workshop.store
    if ":" in jobs[0].context["detector"]:
        workshop.call(_score_plugin, jobs, store)
        return
    if "fit" in jobs[0].inputs and (reason := jobs[0].open(store, "fit").record.get("skipped")):
        for job in jobs:
            store.save(job.recipe, record={"skipped": reason})
        return
    by_set: dict[str, list[Job]] = {}
    for job in jobs:
        by_set.setdefault(job.inputs["rows"], []).append(job)
    with tracking(label("rival_score", jobs[0].model, None), len(by_set), "sets") as advance:
        for _ in workshop.workers.map(_score, [(group, store) for group in by_set.values()]):
            advance(1)


def _score(jobs: Sequence[Job], store: Store) -> None:
    """Score one set by detectors that share a head, so that its logits are computed once."""
    rivals = []
    for job in jobs:
        rival, head = _unfitted(job, store)
        fitted = "fit" in job.inputs
        rivals.append(
            rival.restore(read_state(job.open(store, "fit")), job.open(store, "train").array("embedding"))
            if fitted
            else rival.restore({})
        )
    parts = [
        [rival.score_samples(*block) for rival in rivals]
        for block in _with_logits(jobs[0].open(store, "rows"), head)
    ]
    for job, scores in zip(jobs, zip(*parts, strict=True), strict=True):
        _save(job, store, np.concatenate(scores))


def _score_plugin(jobs: Sequence[Job], store: Store) -> None:
    first = jobs[0]
    kind = load_plugin(first.context["detector"], first.context["folder"], first.settings["detector"][1])
    detector, labels = kind(**first.settings["arguments"]), read_labels(first.open(store, "index"))
    detector.fit(first.open(store, "train").array("embedding")[:], labels.codes.clip(0))
    for job in jobs:
        rows = job.open(store, "rows").array("embedding")
        scores = np.concatenate(
            [np.atleast_1d(np.asarray(detector.score_samples(block), float)) for _, block in blocks(rows)]
        )
        if scores.shape != (len(rows),):
            raise InputError(
                f"{job.part}.score_samples must give one number for each row, but gave the shape "
                f"{scores.shape}."
            )
        _save(job, store, scores)


def _save(job: Job, store: Store, scores: Array) -> None:
    require_finite(scores, f"The {job.part} score of {job.dataset}")
    store.save(job.recipe, arrays={"score": (("sample",), scores)})
