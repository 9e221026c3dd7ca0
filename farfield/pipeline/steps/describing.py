"""Geometry, and the analysis by direction."""

import numpy as np
import pandas as pd

from farfield._utils.names import VARIANTS
from farfield.detectors.directions import ORDERS, Directions
from farfield.detectors.gaussians import relative_cut
from farfield.evaluation.ood import false_positive_rates
from farfield.geometry.dimension import dimension_metrics, sample_rows
from farfield.geometry.spectra import spectra
from farfield.geometry.summary import tabulate
from farfield.geometry.sweep import MomentSweep
from farfield.pipeline.jobs import Job
from farfield.pipeline.steps.sweep import whitening_of
from farfield.pipeline.stored import blocks, class_codes, read_moments
from farfield.storage.store import Store


def geometry(job: Job, store: Store) -> None:
    """Train reuses the sweep's moments, and alone gets the neighbour metrics."""
    rows, dimensions = job.open(store, "rows").array("embedding"), {}
    if "moments" in job.inputs:
        moments = read_moments(job.open(store, "moments"))
        sample = sample_rows(len(rows))
        dimensions = dimension_metrics(rows.take(sample), sampled=len(sample) < len(rows))
    else:
        codes, classes = (
            class_codes(job.open(store, "index")) if "index" in job.inputs else (np.zeros(len(rows), int), 1)
        )
        sweep = MomentSweep([0.0], classes)
        for span, block in blocks(rows):
            sweep.add(block, codes[span])
        (moments,) = sweep.results()
    found = spectra(moments) if "index" in job.inputs else {"C": spectra(moments)["C"]}
    eigenvalues = [
        (matrix, rank, value) for matrix, values in found.items() for rank, value in enumerate(values, 1)
    ]
    tables = {
        "geometry": tabulate(found, dimensions),
        "spectra": pd.DataFrame(eigenvalues, columns=["matrix", "rank", "eigenvalue"]),
    }
    store.save(job.recipe, record={"small": moments.is_small}, tables=tables)


def directions(job: Job, store: Store) -> None:
    fit, moments = job.open(store, "fit"), read_moments(job.open(store, "moments"))
    cut = relative_cut(fit.manifest.recipe.settings["cut"], moments.width)
    basis, rows = (
        Directions(moments, fit.record["shrinkage"], cut=cut),
        job.open(store, "rows").array("embedding"),
    )
    terms = np.zeros((len(VARIANTS), basis.rank))
    scores = np.empty((len(basis.sizes), len(ORDERS), len(VARIANTS), len(rows)), np.float32)
    for span, block in blocks(rows, whitening_of(job, store)):
        found = basis.analyse(block)
        terms += found.terms
        scores[..., span] = found.scores.transpose(2, 1, 3, 0).clip(-3e38, 3e38)
    store.save(
        job.recipe,
        record={"sizes": basis.sizes.tolist(), "classes": moments.classes},
        arrays={
            "term": (("detector", "rank"), terms / len(rows)),
            "score": (("size", "order", "detector", "sample"), scores),
        },
    )


def ablation(job: Job, store: Store) -> None:
    inside, outside = job.open(store, "id"), job.open(store, "ood")
    variants = [
        (at, name) for at, name in enumerate(VARIANTS) if name != "rmd" or inside.record["classes"] > 1
    ]
    gaps = outside.array("term")[:] - inside.array("term")[:]
    separation = [(name, rank, gap) for at, name in variants for rank, gap in enumerate(gaps[at], 1)]
    id_scores, ood_scores = inside.array("score")[:], outside.array("score")[:]
    rates = [
        {"detector": name, "order": order, "directions": size}
        | false_positive_rates(id_scores[step, side, at], ood_scores[step, side, at])
        for at, name in variants
        for side, order in enumerate(ORDERS)
        for step, size in enumerate(inside.record["sizes"])
    ]
    tables = {
        "separation": pd.DataFrame(separation, columns=["detector", "rank", "separation"]),
        "ablation": pd.DataFrame(rates),
    }
    store.save(job.recipe, tables=tables)
