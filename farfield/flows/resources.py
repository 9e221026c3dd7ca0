"""What a plan can use: how many workers, and whether its analyses should run on a GPU."""

import dataclasses
import logging
import math

from farfield._utils.names import TRAIN
from farfield.flows.scheduler import MOST_AT_ONCE, group_into_batches
from farfield.flows.state import Run
from farfield.geometry.devices import has_fast_float64
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import InProcess
from farfield.steps.datasets import Screen
from farfield.steps.fits import Fit
from farfield.steps.rivals import FitRival

_IMAGES_FOR_A_WORKER = 256
_LARGE_SWEEP_ROWS = 200_000  # with fewer, the CPU is done before torch has loaded and found a GPU

log = logging.getLogger(__name__)


def usable_workers(state: Run, gpus: int) -> int:
    """The most workers that could be busy at once. An analysis needs one, whose threads use the cores."""
    plan = state.plan()
    batches = MOST_AT_ONCE if plan.graph.waiting else min(MOST_AT_ONCE, len(group_into_batches(plan.todo)))
    screens = any(isinstance(job.step, Screen) for job in plan.todo)
    if not screens and (gpus or not plan.runs_networks):
        return gpus + batches
    datasets = state.inputs.images.keys() if plan.graph.waiting else {job.dataset for job in plan.todo}
    images = sum(len(images.listing) for name, images in state.inputs.images.items() if name in datasets)
    return gpus + max(batches, math.ceil(images / _IMAGES_FOR_A_WORKER))


def has_large_sweep(state: Run) -> bool:
    """Whether a model will be fitted to so many train rows that it pays to look for a GPU."""
    inputs, plan = state.inputs, state.plan()
    models = {job.model for job in plan.todo if isinstance(job.step, Fit | FitRival)} | set(
        plan.graph.waiting
    )
    sizes = [sets[TRAIN].file.rows for model, sets in inputs.embeddings.items() if model in models]
    if TRAIN in inputs.images and not models.isdisjoint(inputs.networks):  # `embed` has no train set
        sizes.append(len(inputs.images[TRAIN].listing))
    return max(sizes, default=0) >= _LARGE_SWEEP_ROWS


def with_sweep_device(state: Run, ctx: RunContext) -> RunContext:
    """The context with the default `sweep_device`: the workers' GPU, if it is fast in float64."""
    if ctx.compute.sweep_device or ctx.compute.device == "cpu":
        return ctx
    may_have_gpu = has_large_sweep(state) if isinstance(ctx.workers, InProcess) else ctx.workers.gpus > 0
    if not may_have_gpu or not ctx.workers.call(has_fast_float64, gpu=True):
        return ctx
    log.info("The analysis runs on the GPU. `--sweep-device numpy` would keep it on the CPU.")
    return dataclasses.replace(ctx, compute=dataclasses.replace(ctx.compute, sweep_device="cuda"))
