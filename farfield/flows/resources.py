"""What a plan's jobs can use: a cluster at all, how many workers, and a GPU for the analysis."""

import dataclasses
import logging
import math

from farfield._utils.names import TRAIN
from farfield.flows.run import Plan
from farfield.flows.scheduler import MAX_RUNNING_GROUPS, group_jobs
from farfield.geometry.devices import has_fast_float64
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import InProcess
from farfield.steps.datasets import Screen
from farfield.steps.fits import Fit
from farfield.steps.rivals import FitRival

# A Dask cluster takes some seconds to start, which work below these sizes would not win back.
_FEW_ROWS = 50_000
_FEW_IMAGES = 1_000
_IMAGES_FOR_A_WORKER = 256
_LARGE_SWEEP_ROWS = 200_000  # with fewer, the CPU is done before torch has loaded and found a GPU

log = logging.getLogger(__name__)


def is_small(plan: Plan) -> bool:
    """Return whether the work would be done here before a cluster had started."""
    rows, images = sum(_set_sizes(plan).values()), sum(_image_counts(plan).values())
    return rows < _FEW_ROWS and (images < _FEW_IMAGES or not plan.runs_networks)


def usable_workers(plan: Plan, gpus: int) -> int:
    """Count the workers that could be busy at once. An analysis needs one, whose threads use the cores."""
    groups = MAX_RUNNING_GROUPS if plan.graph.waiting else min(MAX_RUNNING_GROUPS, len(group_jobs(plan.todo)))
    screens = any(isinstance(job.step, Screen) for job in plan.todo)
    if not screens and (gpus or not plan.runs_networks):
        return gpus + groups
    counts = _image_counts(plan)
    datasets = counts.keys() if plan.graph.waiting else {job.dataset for job in plan.todo}
    images = sum(counts.get(dataset, 0) for dataset in datasets)
    return gpus + max(groups, math.ceil(images / _IMAGES_FOR_A_WORKER))


def has_large_sweep(plan: Plan) -> bool:
    """Return whether a model will be fitted to so many train rows that it pays to look for a GPU."""
    models = {*plan.graph.waiting, *(job.model for job in plan.todo if isinstance(job.step, Fit | FitRival))}
    sizes = _set_sizes(plan)
    train_rows = (sizes.get((model, TRAIN)) or sizes.get((None, TRAIN), 0) for model in models)
    return max(train_rows, default=0) >= _LARGE_SWEEP_ROWS


def with_sweep_device(plan: Plan, ctx: RunContext) -> RunContext:
    """Fill in the context's default `sweep_device`: the workers' GPU, if it is fast in float64."""
    if ctx.compute.sweep_device or ctx.compute.device == "cpu":
        return ctx
    may_have_gpu = has_large_sweep(plan) if isinstance(ctx.workers, InProcess) else ctx.workers.gpus > 0
    if not may_have_gpu or not ctx.workers.call(has_fast_float64, gpu=True):
        return ctx
    log.info("The analysis runs on the GPU. `--sweep-device numpy` would keep it on the CPU.")
    return dataclasses.replace(ctx, compute=dataclasses.replace(ctx.compute, sweep_device="cuda"))


def _set_sizes(plan: Plan) -> dict[tuple[str | None, str | None], int]:
    """Count each set's samples, by model and data set. Images belong to no model, unlike precomputed rows."""
    return {(job.model, job.dataset): size for job in plan.graph.jobs if (size := job.step.samples())}


def _image_counts(plan: Plan) -> dict[str | None, int]:
    return {dataset: size for (model, dataset), size in _set_sizes(plan).items() if model is None}
