"""The beta sweep: train rows to moments, moments to fitted Gaussians, and those to scores."""

import functools
import logging
import uuid
from collections.abc import Iterator, Sequence

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.names import VARIANTS
from farfield._utils.progress import tracking
from farfield.detectors.gaussians import Gaussians, fit_gaussians, relative_cut, shrinkage_intensity
from farfield.detectors.scoring import Scorer
from farfield.errors import pluralise
from farfield.geometry.arithmetic import arithmetic_on
from farfield.geometry.moments import Moments
from farfield.geometry.radial import row_norms
from farfield.geometry.sweep import MomentSweep, bytes_per_beta
from farfield.pipeline.jobs import Job, Workshop, label
from farfield.pipeline.stored import blocks, class_codes, read_gaussians, read_moments
from farfield.storage import scratch
from farfield.storage.store import Store

SUMS_BYTES = 600 << 20  # for each worker. Betas that do not fit are taken in groups, with a read for each
BLOCK_BYTES = 256 << 20  # mixing shells into betas costs the same for any block, so blocks are large
PART_ROWS = 20_000  # fewer are not worth a second worker
_FLOAT32_FROM = 2 * 10**9  # multiplications for one beta, below which float32 saves nothing worth having

log = logging.getLogger(__name__)


def whitening_of(job: Job, store: Store) -> Gaussians | None:
    return read_gaussians(job.open(store, "whitening")) if "whitening" in job.inputs else None


def moments(jobs: Sequence[Job], workshop: Workshop) -> None:
    """Each worker sums its own part of the rows for all betas at once, and the parts are then merged."""
    store, device = workshop.store, workshop.compute.sweep_device
    rows = jobs[0].open(store, "rows").array("embedding")
    classes = max(1, len(jobs[0].open(store, "index").record["classes"]))
    most = max(1, SUMS_BYTES // bytes_per_beta(classes, rows.shape[1]))
    groups = _even_groups(jobs, -(-len(jobs) // most))
    count = int(np.clip(len(rows) // PART_ROWS, 1, workshop.workers.count))
    # With several groups there are enough tasks already, and whole ones need no merging.
    count = 1 if len(groups) >= 2 * count else count
    chunk = rows.layout.chunk_rows
    parts = list(spans(len(rows), -(-rows.layout.blocks // count) * chunk))
    attempt = uuid.uuid4().hex if len(parts) > 1 else None
    calls = [
        (group, store, part, attempt and f"{attempt}-{n}", device)
        for group in groups
        for n, part in enumerate(parts)
    ]
    zero_rows = 0
    try:
        with tracking(label(*jobs[0].slot[:3]), len(rows) * len(groups), "rows") as advance:
            for number, zeros in workshop.workers.map(_sum_part, calls, gpu=device is not None):
                advance(calls[number][2].stop - calls[number][2].start)
                zero_rows += zeros
        if attempt:
            names = [f"{attempt}-{n}" for n in range(len(parts))]
            list(workshop.workers.map(_merge_parts, [(job, store, names) for job in jobs]))
    finally:
        if attempt:
            scratch.discard(store, attempt)
    _warn_of_zeros(jobs[0], zero_rows // len(groups))


def _even_groups(jobs: Sequence[Job], count: int) -> list[Sequence[Job]]:
    return [jobs[start::count] for start in range(min(count, len(jobs)))]


def _warn_of_zeros(job: Job, count: int) -> None:
    if count:
        log.warning(
            "%s has %s in %s, which the radial map leaves at zero.",
            job.model,
            pluralise(count, "zero row"),
            job.dataset,
        )


def _sum_part(jobs: Sequence[Job], store: Store, part: slice, name: str | None, device: str | None) -> int:
    codes, classes = class_codes(jobs[0].open(store, "index"))
    sweep = MomentSweep([job.settings["beta"] for job in jobs], classes, arithmetic_on(device))
    rows = jobs[0].open(store, "rows").array("embedding")
    for span, block in blocks(rows, whitening_of(jobs[0], store), part, BLOCK_BYTES):
        sweep.add(block, codes[span])
        del block  # before the next is read
    for job, found in zip(jobs, sweep.results(), strict=True):
        if name:
            scratch.leave(store, f"{name}-{job.key}", vars(found))
        else:
            _save_moments(job, store, found)
    return sweep.zero_rows


def _merge_parts(job: Job, store: Store, names: Sequence[str]) -> None:
    parts = (Moments(**scratch.fetch(store, f"{name}-{job.key}")) for name in names)
    _save_moments(job, store, functools.reduce(Moments.merge, parts))


def _save_moments(job: Job, store: Store, found: Moments) -> None:
    dimensions = {
        "counts": ("class",),
        "means": ("class", "feature"),
        "scatter": ("feature", "other_feature"),
    }
    store.save(job.recipe, arrays={name: (names, getattr(found, name)) for name, names in dimensions.items()})


def fit(jobs: Sequence[Job], workshop: Workshop) -> None:
    shrunk = []
    with tracking(label(*jobs[0].slot[:3]), len(jobs), "betas") as advance:
        for _, intensity in workshop.workers.map(_fit, [(job, workshop.store) for job in jobs]):
            advance(1)
            shrunk += [intensity] * (intensity > 0)
    if shrunk and jobs[0].settings["shrinkage"] == "auto":
        log.info(
            "%s has few train rows for its width (N - K < 4d), so Ledoit-Wolf shrinkage applies, at "
            "%.2g to %.2g.",
            *(jobs[0].model, min(shrunk), max(shrunk)),
        )


def _fit(job: Job, store: Store) -> float:
    def train_blocks() -> Iterator[tuple[Array, Array]]:
        codes, _ = class_codes(job.open(store, "index"))
        rows = job.open(store, "rows").array("embedding")
        return ((block, codes[span]) for span, block in blocks(rows, whitening_of(job, store)))

    found, beta = read_moments(job.open(store, "moments")), job.settings["beta"]
    intensity = shrinkage_intensity(job.settings["shrinkage"], found, beta, train_blocks)
    fitted = vars(fit_gaussians(found, beta, intensity, relative_cut(job.settings["cut"], found.width)))
    dimensions = {
        "mean": ("feature",),
        "within_factor": ("feature", "whitened"),
        "total_factor": ("feature", "whitened"),
        "centres": ("class", "whitened"),
    }
    store.save(
        job.recipe,
        record={name: value for name, value in fitted.items() if name not in dimensions},
        arrays={name: (names, fitted[name]) for name, names in dimensions.items()},
    )
    return intensity


def score(jobs: Sequence[Job], workshop: Workshop) -> None:
    """Each task reads the rows once for a few betas."""
    store, device = workshop.store, workshop.compute.sweep_device
    classes, width = jobs[0].open(store, "fit").array("centres").shape
    most = max(1, SUMS_BYTES // (6 * bytes_per_beta(classes, width)))
    groups = _even_groups(jobs, max(2 * workshop.workers.count, -(-len(jobs) // most)))
    calls, zero_rows = [(group, store, device) for group in groups], 0
    with tracking(label(*jobs[0].slot[:3]), len(jobs), "betas") as advance:
        for number, zeros in workshop.workers.map(_score, calls, gpu=device is not None):
            advance(len(groups[number]))
            zero_rows += zeros
    _warn_of_zeros(jobs[0], zero_rows // len(groups))


def _score(jobs: Sequence[Job], store: Store, device: str | None) -> int:
    rows = jobs[0].open(store, "rows").array("embedding")
    fits = [read_gaussians(job.open(store, "fit")) for job in jobs]
    classes, width = fits[0].centres.shape
    float32 = len(rows) * width * (width + classes) >= _FLOAT32_FROM
    scorers = [Scorer(found, arithmetic_on(device), float32=float32) for found in fits]
    scores, zeros = np.empty((len(jobs), len(VARIANTS), len(rows))), 0
    for span, block in blocks(rows, whitening_of(jobs[0], store)):
        norms = row_norms(block)
        zeros += int(np.count_nonzero(norms == 0))
        for index, scorer in enumerate(scorers):
            scores[index, :, span] = scorer(block, norms).scores()
    for job, found, values in zip(jobs, fits, scores, strict=True):
        record = {"detectors": VARIANTS, "beta": found.beta, "classes": classes}
        store.save(job.recipe, record=record, arrays={"score": (("detector", "sample"), values)})
    return zeros
