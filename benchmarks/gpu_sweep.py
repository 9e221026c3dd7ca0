"""The sweep phase of `benchmarks.gpu`: from the store to stored scores, beside plain float64 torch."""

import numpy as np
import torch

from benchmarks import baselines
from benchmarks.sweep import PHASES, run_phases, scored_sets, stored_scores, study_of
from benchmarks.workload import BETAS, Workload
from farfield.steps.core.workers import Compute

SMALL = Workload(20_000, 2_720, 128, 50)


def start_torch(device):
    """Load torch and its solvers, which neither side's time includes."""
    square = torch.eye(256, dtype=torch.float64, device=device)
    torch.linalg.eigh(square @ square)
    torch.linalg.cholesky(square)


def run(folder, device, small, say):
    workload = SMALL if small else Workload()
    files = workload.write(folder / "embeddings")
    say(f"sweep: generated {workload}")

    start_torch(device)
    queries = [file["path"] for file in scored_sets(files).values()]
    train = files["train"]
    expected, plain = baselines.timed(
        baselines.torch_sweep, train["path"], train["labels"], queries, BETAS, device
    )
    torch.cuda.empty_cache()
    say(f"sweep: plain float64 torch on {device}, from .npy files to scores in memory, {plain:.1f} s")

    study, seconds = study_of(files, folder / "sweep"), {}
    phases = {name: steps for name, steps in PHASES.items() if name != "rest"}

    def warm_up(ctx):
        ctx.workers.call(start_torch, device, gpu=True)

    compute = Compute(workers=1 if small else None, sweep_device=device)
    for name, took, written in run_phases(study, compute, phases, warm_up):
        seconds[name] = took
        say(f"sweep: farfield's {name}, {took:.1f} s, {written / 1e6:,.0f} MB written")
    ours = seconds["fit"] + seconds["score"]
    stored = stored_scores(study, files, BETAS)
    error = np.max(
        [baselines.worst_error(stored[:, index], expected[:, index]) for index in range(len(BETAS))]
    )
    say(f"sweep: farfield, {ours:.1f} s, is {plain / ours:.2f} times as fast. Worst error {error:.1e}")
    if not error <= 1e-4:
        raise SystemExit("The answers disagree.")
