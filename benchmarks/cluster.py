"""One model on two one-core Dask workers against one, and on more: `python -m benchmarks.cluster`.

Each worker is a process that is pinned to a core. The client and the schedulers use the same two cores. A
lone worker does the sweep in two tasks, like a run without a scheduler. It needs a quiet Linux machine.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from distributed import Client, LocalCluster, get_task_stream

import farfield
from benchmarks import baselines
from benchmarks.sweep import PHASES, SIZES, run_phases, scored_sets, stored_scores, study_of
from benchmarks.workload import BETAS, Workload
from farfield.flows.dask.allocator import keep_freed_memory
from farfield.flows.dask.cluster import DaskWorkers
from farfield.flows.study import open_study
from farfield.steps import fits, rivals, scores
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute, Task
from farfield.steps.spreading import task

IMAGENET = SIZES["full"]
SHAPE = IMAGENET.classes, IMAGENET.width
# For each size: the sweep's rows, and those of `knn`. A task's fixed cost weighs more the fewer rows it has,
# so `default` saves time by narrower rows and a smaller train set to search, more than by fewer rows.
WORKLOADS = {
    "quick": (Workload(12_000, 2_720, 64, 20), Workload(2_000, 2_720, 64, 20)),
    "default": (Workload(427_056, 45_333, 384, 500), Workload(25_623, 13_600)),
    "tenth": (SIZES["tenth"], SIZES["tenth"]),
    "full": (IMAGENET, dataclasses.replace(IMAGENET, scored=13_600)),
}
SWEEP = {name: PHASES[name] for name in ("fit", "score")}
SEARCH = {"knn": (rivals.FitRival, rivals.ScoreRival)}
NO_LIMIT = 100_000  # workers
NETWORK_RATE = 1.25e9  # bytes a second for each worker, or 10 Gbit/s


def pin(*cores):
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


@contextlib.contextmanager
def pinned_cluster(cores):
    options = {
        "threads_per_worker": 1,
        "memory_limit": 0,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        LocalCluster(n_workers=len(cores), **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for address, core in zip(client.nthreads(), cores, strict=True):
            client.run(pin, core, workers=[address])
        yield client


def run_on(client, study, phases):
    """Run these phases on a cluster. Returns each one's seconds."""
    compute = Compute(client.scheduler.address, sweep_device="numpy")
    return {name: seconds for name, seconds, _ in run_phases(study, compute, phases)}


def imported(workload, folder, client, **fields):
    """Write a workload, and import it into a store. Returns its files and its study."""
    files = workload.write(folder / "rows")
    study = study_of(files, folder) | {"detectors": ["knn"]} | fields
    run_on(client, study, {"import": PHASES["import"]})
    return files, study


def sweep_scores(study, files):
    return stored_scores(study, files, BETAS)


def knn_scores(study, files):
    results = farfield.open_store(study)
    return np.concatenate([results.scores("m", name, "knn") for name in scored_sets(files)])


def race(name, workload, phases, read_scores, clients, folder, runs):
    """Time the phases on each cluster in turn, and print the medians. Returns the serial seconds of a run."""
    files, base = imported(workload, folder, clients[1])
    study = base | {"store": f"{folder}/copy"}
    seconds, results, written, serial = {1: [], 2: []}, {}, {}, []
    for number in range(runs):
        for workers, client in clients.items():
            shutil.copytree(base["store"], study["store"], copy_function=os.link)
            with get_task_stream(client) as stream:
                seconds[workers].append(sum(run_on(client, study, phases).values()))
            if workers == 1:
                serial.append(seconds[1][-1] - busy_seconds(stream.data))
            if number == 0:
                results[workers] = read_scores(study, files)
                written[workers] = megabytes(study["store"]) - megabytes(base["store"])
            shutil.rmtree(study["store"])
    one, two = map(statistics.median, seconds.values())
    is_sweep = results[1].ndim > 1
    difference = (
        baselines.worst_error(results[2], results[1]) if is_sweep else np.abs(results[2] - results[1]).max()
    )
    print(f"{name}: {workload}")
    for workers, times in seconds.items():
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(
            f"  on {workers}: {statistics.median(times):.1f} s ({spread}), {written[workers]:.1f} MB written"
        )
    print(f"  {one / two:.2f} times as fast on 2. Largest difference of scores: {difference:.1e}")
    print(f"  serial, outside the tasks: {statistics.median(serial):.2f} s", flush=True)
    shutil.rmtree(folder)
    return statistics.median(serial)


def busy_seconds(tasks):
    analyses = (record for record in tasks if not str(record["key"]).startswith("wait"))
    spans = (span for record in analyses for span in record["startstops"])
    return sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")


def megabytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6


def multiply():
    matrix = np.ones((1024, 1024))
    return baselines.timed(lambda: [(matrix @ matrix).sum() for _ in range(12)])[1]


def machine_ceiling(clients):
    """Measure how much more two cores multiply than one. Hyperthreads of one core give far under 2."""
    rounds = [[max(client.run(multiply).values()) for client in clients.values()] for _ in range(3)]
    return statistics.median(2 * one / two for one, two in rounds)


def dask_seconds(client):
    """Measure the CPU time of the client and the scheduler for each task, which no worker can share."""
    nothing = [Task("nothing", int) for _ in range(500)]
    graph = DaskWorkers(client, 0, lambda: 2).run_graph
    began = time.process_time()
    list(graph([Task("all", max, nothing)]))
    return (time.process_time() - began) / len(nothing)


class Costs:
    """Times single tasks in this process, on one core, with the sizes that they have at ImageNet's."""

    def __init__(self, workload, folder, client):
        _, study = imported(workload, folder, client)
        run_on(client, study, {"fit": PHASES["fit"], "knn": rivals.FitRival})
        with open_study(study, Compute()) as opened:
            self._ctx, self._graph = RunContext(opened.run.store), opened.run.plan().graph
        self._workload = workload
        self._fits = [job.step for job in self._graph.jobs_of(fits.Fit)]
        self._scores = [job.step for job in self._graph.jobs_of(scores.Score) if job.dataset == "val"]
        self.summing, self.scoring, self.searching = map(
            functools.cache, (self._sum, self._score, self._search)
        )
        sums = self._time(fits._sum_block, self._fits[0].moments_step, [1.0], slice(0, 8192), self._ctx)[0][0]
        self.merging = min(self._time(fits._merge_sums, sums, sums)[1] for _ in range(3))
        fitting = fits._fit_sums, self._fits[0], workload.width, self._ctx, sums
        self.factorising = min(self._time(*fitting)[1] for _ in range(3))
        block = np.zeros((len(BETAS), 3, 50_000)), np.zeros(50_000, bool), BETAS.tolist()
        self.saving = self._time(scores._save_set, self._scores, 1, [slice(None)], self._ctx, block)[1]

    def _time(self, function, *arguments):
        return baselines.timed(task(function, *arguments).function)

    def _sum(self, rows):
        block = slice(0, min(rows, self._workload.train))
        seconds = self._time(fits._sum_block, self._fits[0].moments_step, BETAS.tolist(), block, self._ctx)[1]
        return seconds * rows / block.stop

    def _parts(self, kind, rows):
        """Take this many scored rows from all sets in proportion, repeating them if need be."""
        steps = {job.dataset: job.step for job in self._graph.jobs_of(kind)}
        copies = math.ceil(rows / self._workload.scored)
        share = rows / copies / self._workload.scored
        return {
            dataclasses.replace(step): slice(0, math.ceil(share * self._ctx.load(step.rows).rows))
            for step in steps.values()
            for _ in range(copies)
        }

    def _score(self, betas, rows):
        return self._time(
            scores._score_block, self._scores[:betas], self._parts(scores.Score, rows), self._ctx
        )[1]

    def _search(self, queries):
        parts, before = self._parts(rivals.ScoreBuiltIn, queries), psutil.Process().io_counters().read_chars
        seconds = self._time(rivals._search_block, parts, self._ctx)[1]
        read = psutil.Process().io_counters().read_chars - before
        self.reads_of_train = round(read / (4 * self._workload.width * self._workload.train))
        return seconds * IMAGENET.train / self._workload.train


def line(cost, small, large):
    """Return the fixed cost and the cost of a row, from a task's seconds at two sizes."""
    slope = (cost(large) - cost(small)) / (large - small)
    return cost(small) - slope * small, slope


def size(spans):
    return max(span.stop - span.start for span in spans)


def project(costs, for_a_task, serial):
    """Print the tasks' costs, and the critical path at ImageNet's size for several numbers of workers."""
    betas, (classes, width) = len(BETAS), SHAPE
    sum_bytes = 8 * width * (width + classes)  # of one beta's partial sums, and of its fit
    train_bytes, scored_bytes = 4 * width * IMAGENET.train, 4 * width * IMAGENET.scored
    sum_sizes = [size(fits.fitting_grid(betas, IMAGENET.train, SHAPE, count)[1]) for count in (100, 16)]
    lines = {
        "summing a block of train rows": line(costs.summing, *sum_sizes),
        "scoring a block at 21 betas": line(functools.partial(costs.scoring, betas), 3400, 13_600),
        "searching for a block of queries": line(costs.searching, 256, 2048),
    }
    print("One task at ImageNet's size, on one core:")
    for name, (fixed, slope) in lines.items():
        print(f"  {name}: {fixed:.1f} s, and {1000 * slope:.3f} s for each 1,000 rows")
    print(f"  merging two blocks' sums at one beta: {costs.merging:.3f} s")
    print(f"  factorising and saving one beta: {costs.factorising:.2f} s")
    print(f"  saving one set's scores: {costs.saving:.2f} s")
    print(f"  scheduling it: {1000 * for_a_task:.1f} ms", flush=True)
    summing, scoring, searching = lines.values()

    def searching_seconds(workers):
        blocks = rivals.query_blocks(IMAGENET.scored, 0, workers)
        seconds = math.ceil(len(blocks) / workers) * (searching[0] + searching[1] * size(blocks))
        return serial["knn"] + seconds, len(blocks)

    alone = serial["sweep"] + betas * costs.factorising + 6 * costs.saving
    alone += summing[0] + summing[1] * IMAGENET.train + scoring[0] + scoring[1] * IMAGENET.scored
    search_alone = searching_seconds(1)[0]
    print(f"Projected at ImageNet's size:\n  1 worker: the sweep {alone:.0f} s, knn {search_alone:.0f} s")
    for workers in (16, 100, NO_LIMIT):
        parts = fits.fitting_grid(betas, IMAGENET.train, SHAPE, workers)[1]
        groups, blocks = scores.scoring_grid(betas, IMAGENET.scored, SHAPE, workers)
        merged = fits._MERGED_AT_ONCE
        # Of the merges, a worker does its share or the longest chain. Each first fetches one beta's sums.
        merges = max(betas * len(parts) / workers, merged * math.log(len(parts), merged))
        fitting = costs.summing(size(parts)) + math.ceil(betas / workers) * costs.factorising
        fitting += merges * (costs.merging + sum_bytes / NETWORK_RATE)
        rounds = math.ceil(len(groups) * len(blocks) / workers)
        scoring_seconds = rounds * costs.scoring(size(groups), size(blocks)) + costs.saving / len(groups)
        tasks = len(parts) * (1 + betas * (1 + 1 / merged)) + betas + len(groups) * (len(blocks) + 6)
        sweep = serial["sweep"] + fitting + scoring_seconds + tasks * for_a_task
        sweep_read = train_bytes + len(groups) * scored_bytes + len(blocks) * betas * sum_bytes
        search, searches = searching_seconds(workers)
        print(f"  {'the limit' if workers == NO_LIMIT else f'{workers} workers'}:")
        print(
            f"    the sweep {sweep:.0f} s, {alone / sweep:.1f} times as fast. "
            f"It reads {sweep_read / 1e9:.0f} GB, "
            f"and sends at most {len(parts) * betas * sum_bytes / 1e9:.0f} GB between workers"
        )
        print(
            f"    knn {search:.0f} s, {search_alone / search:.0f} times as fast. "
            f"It reads {searches * costs.reads_of_train * train_bytes / 1e9:.0f} GB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=WORKLOADS, default="default")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--skip",
        nargs="*",
        default=[],
        choices=["projection", "knn"],
        help="without knn there is no projection",
    )
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    pin(*cores)
    keep_freed_memory()  # as in a worker, for the tasks that are timed here
    began = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        pinned_cluster(cores[:1]) as one,
        pinned_cluster(cores) as two,
    ):
        clients, folder = {1: one, 2: two}, Path(scratch)
        for workers, client in clients.items():  # so that the workers have imported all that they need
            _, study = imported(WORKLOADS["quick"][0], folder / f"warm-up-{workers}", client, betas=[0, 1])
            run_on(client, study, SWEEP | SEARCH)
        print(f"Two cores multiply matrices {machine_ceiling(clients):.2f} times as fast as one.", flush=True)
        sweep, search = WORKLOADS[options.size]
        serial = {
            "sweep": race("The sweep", sweep, SWEEP, sweep_scores, clients, folder / "sweep", options.runs)
        }
        if "knn" not in options.skip:
            serial["knn"] = race("knn", search, SEARCH, knn_scores, clients, folder / "knn", options.runs)
        if not options.skip:
            sixteenth = Workload(math.ceil(IMAGENET.train / 16), 13_600)
            project(Costs(sixteenth, folder / "costs", two), dask_seconds(two), serial)
    print(f"The benchmark took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
