"""One model's training step alone, in this process, so that it can run under torchrun."""

import logging

from farfield.errors import require_known, require_posix
from farfield.flows.scheduler import Batch
from farfield.flows.state import Run
from farfield.flows.takeover import scan_own_inputs
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Screen
from farfield.steps.training import Train
from farfield.steps.training_process import train_here
from farfield.study import Study

log = logging.getLogger(__name__)


def train_alone(study: Study, model: str, device: str) -> None:
    """Train the model, unless it is trained. No other step runs but the `screen` that it may wait for."""
    require_posix("Training")
    require_known("model with `training:`", model, [entry.name for entry in study.models if entry.training])
    inputs, owner = scan_own_inputs(study, download=True)
    state = Run(inputs, [model], owner)
    state.check_models()
    ctx = RunContext(state.inputs.store, compute=Compute(device=device))
    with state.leased() as lease:
        for job in state.plan().todo:
            if isinstance(job.step, Screen):
                Batch([job]).run(ctx)
        graph = state.plan(fresh=True).graph
        for training in graph.jobs_of(Train):
            if training.model == model and training.key not in graph.done:
                train_here(training, ctx, log.info, lease.check)
