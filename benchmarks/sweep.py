"""The 21-beta sweep through the real pipeline, beside both baselines: `python -m benchmarks.sweep --help`."""

import argparse
import contextlib
import dataclasses
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import farfield
from benchmarks import baselines
from benchmarks.workload import BETAS, Workload
from farfield._utils.children import usable_cores
from farfield.flows.dask.cluster import open_context
from farfield.flows.engines import in_threads
from farfield.flows.scheduler import next_stage
from farfield.flows.study import open_study
from farfield.steps.core.base import Step
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Index
from farfield.steps.fits import Fit, SumMoments
from farfield.steps.precomputed import Import
from farfield.steps.scores import Score

SIZES = {
    "quick": Workload(60_000, 6_800, 256, 100),
    "tenth": Workload(128_117, 13_600),
    "full": Workload(),
    "wide": Workload(40_000, 2_720, width=2048),
    "many": Workload(105_000, 2_720, classes=21_000),
}
PHASES = {"import": (Index, Import), "fit": (SumMoments, Fit), "score": Score, "rest": Step}
CHECKED_BETAS = (-2.0, 3.0)  # the ends of the grid, where the fast paths are furthest from exact


@contextlib.contextmanager
def peak_memory():
    """Yields a list whose one item is the peak summed PSS of this process and all its children, in GB."""
    peak, stop = [0.0], threading.Event()

    def watch():
        while not stop.wait(0.5):
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                peak[0] = max(peak[0], sum(member.memory_full_info().pss for member in family) / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    stop.set()


def bytes_written():
    """What this process and its children have written to disk so far. Only Linux counts it."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(member.io_counters().write_bytes for member in family if hasattr(member, "io_counters"))


def run_phases(study, compute, phases, warm_up=None):
    """Run on Dask, one phase at a time. Yields each one's name, seconds and bytes written."""
    with (
        open_study(study, compute) as opened,
        open_context(opened.run) as (ctx, lease),
        in_threads(ctx) as engine,
    ):
        if warm_up:
            warm_up(ctx)
        for name, steps in phases.items():
            began, written = time.perf_counter(), bytes_written()
            while todo := [job for job in opened.run.plan(fresh=True).todo if isinstance(job.step, steps)]:
                opened.run.do_jobs(next_stage(todo), engine, lease)
            opened.raise_failures()
            yield name, time.perf_counter() - began, bytes_written() - written
        opened.run.publish(opened.run)


def study_of(files, folder):
    return {"store": f"{folder}/store", "shrinkage": "none", "models": [{"name": "m", "embeddings": files}]}


def scored_sets(files):
    return {"val": files["val"], **files["ood"]}


def stored_scores(study, files, betas):
    """Shape (3, betas, rows), for all scored sets end to end."""
    results = farfield.open_store(study)
    return np.concatenate([results.scores("m", name).sel(beta=list(betas)) for name in scored_sets(files)], 2)


def compare(files, study, ours, with_pytorch_ood):
    """Print the baselines' times beside our seconds, and check the stored scores against NumPy's."""
    rows, labels = np.load(files["train"]["path"]), np.load(files["train"]["labels"])
    queries = np.concatenate([np.load(file["path"]) for file in scored_sets(files).values()])
    stored = stored_scores(study, files, CHECKED_BETAS)
    fits, scorings, error = [], [], 0.0
    for index, beta in enumerate(CHECKED_BETAS):
        fit, fitting = baselines.timed(baselines.numpy_fit, rows, labels, beta)
        expected, scoring = baselines.timed(baselines.numpy_score, fit, queries, beta)
        fits.append(fitting), scorings.append(scoring)
        error = max(error, baselines.worst_error(stored[:, index], expected))
    careful = len(BETAS) * (min(fits) + min(scorings))
    print(
        f"careful NumPy: {careful:,.0f} s, the faster of 2 betas times 21. farfield is "
        f"{careful / ours:.1f} times as fast"
    )
    print(f"one direct fit: {min(fits):.1f} s")
    print(f"worst error on any sample at those betas: {error:.1e}")
    if error > 1e-4:
        raise SystemExit("The answers disagree.")
    if with_pytorch_ood:
        each, difference = baselines.pytorch_ood_seconds(rows, labels, queries, len(queries))
        print(
            f"pytorch-ood: {each * len(BETAS):,.0f} s, scaled from slices. farfield is "
            f"{each * len(BETAS) / ours:,.0f} times as fast"
        )
        print(f"pytorch-ood's float32 against NumPy on its slice: {difference:.1e}")
        if difference > 1e-2:
            raise SystemExit("The baselines disagree.")
    print(
        f"matrix products: {baselines.product_rate('f8'):.0f} GFLOP/s in float64, "
        f"{baselines.product_rate('f4'):.0f} in float32"
    )


def time_the_sweep(study, workers, skip):
    """Print the time of each phase, and return the seconds of fitting and scoring."""
    seconds, phases = {}, {name: steps for name, steps in PHASES.items() if name not in skip}
    for name, took, written in run_phases(study, Compute(workers=workers, sweep_device="numpy"), phases):
        seconds[name] = took
        print(f"{name}: {took:.1f} s, {written / 1e6:,.0f} MB written", flush=True)
    print(f"the sweep: {seconds['fit'] + seconds['score']:.1f} s")
    return seconds["fit"] + seconds["score"]


def time_a_whole_run(study, workers, engine, scratch):
    """Return the seconds of one call of `farfield.run`, on files whose digests it has not cached."""
    os.environ["FARFIELD_CACHE"] = f"{scratch}/cache"
    began = time.perf_counter()
    farfield.run(study, engine=engine, workers=workers, sweep_device="numpy")
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="quick")
    parser.add_argument("--spread", type=float, default=0.27, help="the deviation of log-norm")
    parser.add_argument(
        "--workers", type=int, default=usable_cores(), help="for fewer, run under taskset too"
    )
    parser.add_argument("--skip", nargs="*", default=[], choices=["rest", "baselines", "pytorch-ood"])
    parser.add_argument("--data", type=Path, help="keep the generated rows here, for the next time")
    parser.add_argument(
        "--whole",
        choices=["local", "prefect"],
        help="time a whole default run on this engine, not its phases",
    )
    options = parser.parse_args()
    workload = dataclasses.replace(SIZES[options.size], spread=options.spread)
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        files = workload.write((options.data or Path(scratch)) / f"{options.size}-{options.spread}")
        study = study_of(files, scratch)
        print(f"{workload}, with {options.workers} workers on {usable_cores()} cores", flush=True)
        began = time.perf_counter()
        with peak_memory() as peak:
            if options.whole:
                seconds = time_a_whole_run(study, options.workers, options.whole, scratch)
            else:
                seconds = time_the_sweep(study, options.workers, options.skip)
        print(
            f"all with start-up: {time.perf_counter() - began:.0f} s. Peak memory: {peak[0]:.2f} GB",
            flush=True,
        )
        if "baselines" not in options.skip:
            compare(files, study, seconds, "pytorch-ood" not in options.skip)


if __name__ == "__main__":
    main()
