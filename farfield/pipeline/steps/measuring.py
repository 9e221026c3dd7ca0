"""From stored scores to OOD metrics, their bootstrap replicates, and the ID-only beta."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield._utils.names import OOD_METRICS, VARIANTS
from farfield.detectors.id_only import id_only_beta
from farfield.evaluation.bootstrap import BOOTSTRAPPED, REPLICATES, Resampled, replicate_metrics
from farfield.evaluation.ood import ood_metrics
from farfield.pipeline.jobs import Job, Workshop
from farfield.pipeline.stored import Scored, read_scores
from farfield.storage.store import Store


def _scores(job: Job, store: Store, side: str) -> list[Scored]:
    """One side's scores, by detector and then by beta."""
    found = [
        row
        for role, key in job.inputs.items()
        if role.startswith(f"{side} ")
        for row in read_scores(store.open(key))
    ]
    return sorted(found, key=lambda row: (VARIANTS.index(row.detector), row.beta) if row.detector else (0, 0))


def metrics(job: Job, store: Store) -> None:
    """A rival's name is a display name, so its row has no `detector`."""
    pairs = zip(_scores(job, store, "id"), _scores(job, store, "ood"), strict=True)
    rows = [{"detector": a.detector, "beta": a.beta, **ood_metrics(a.values, b.values)} for a, b in pairs]
    table = pd.DataFrame(rows, columns=["detector", "beta", *OOD_METRICS])
    store.save(
        job.recipe, tables={"metrics": table.astype(dict.fromkeys(table, float) | {"detector": "string"})}
    )


def bootstrap(jobs: Sequence[Job], workshop: Workshop) -> None:
    """Sets that share their ID scores go together, since resampling those is much of the work."""
    together: dict[tuple[str, ...], list[Job]] = {}
    for job in jobs:
        together.setdefault(
            tuple(key for role, key in job.inputs.items() if role.startswith("id ")), []
        ).append(job)
    list(workshop.workers.map(_bootstrap, [(group, workshop.store) for group in together.values()]))


def _bootstrap(jobs: Sequence[Job], store: Store) -> None:
    inside, outside = _scores(jobs[0], store, "id"), [_scores(job, store, "ood") for job in jobs]
    replicates: Array = np.empty((len(jobs), len(inside), len(BOOTSTRAPPED), REPLICATES))
    for row, scored in enumerate(inside):
        resampled = Resampled.of(scored.values, is_id=True)
        for index, rows in enumerate(outside):
            replicates[index, row] = replicate_metrics(resampled, Resampled.of(rows[row].values, is_id=False))
    for job, values in zip(jobs, replicates, strict=True):
        store.save(job.recipe, arrays={"replicates": (("row", "metric", "replicate"), values)})


def id_only(job: Job, store: Store) -> None:
    scored = sorted(
        (store.open(key) for key in job.inputs.values()), key=lambda artifact: artifact.record["beta"]
    )
    scores = np.stack([artifact.array("score")[:] for artifact in scored], 1)
    store.save(job.recipe, record=id_only_beta(scores, [artifact.record["beta"] for artifact in scored]))
