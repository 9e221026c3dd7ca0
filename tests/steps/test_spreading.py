"""One model's analysis, cut up for a cluster: its results, its tasks, and what it writes."""

import functools
import logging
import platform
import shutil
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import reference
from farfield.errors import InputError
from farfield.flows.dask.cluster import DaskWorkers
from farfield.flows.engines import in_this_thread
from farfield.flows.study import StudyRun
from farfield.geometry import devices
from farfield.steps import rivals, scores
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute, InProcess, Task
from farfield.steps.fits import fitting_grid
from farfield.steps.spreading import cluster_size
from farfield.storage.leases import job_lease
from support import Study, clustered_rows, embedding_study, junk_rows, python, wait_for

REMOTE = Compute(scheduler="tcp://127.0.0.1:1")  # nothing connects to it


@dataclass(frozen=True)
class Recording(InProcess):
    """Counts the tasks of its graphs, by name."""

    names: Counter = field(default_factory=Counter)

    def run_graph(self, tasks):
        seen, waiting = set(), list(tasks)
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += node.inputs
        self.names.update(node.name for node in seen)
        return super().run_graph(tasks)


def run_on(study, workers):
    opened, ctx = StudyRun(study.scan(), REMOTE), RunContext(study.store, workers, REMOTE)
    with job_lease(study.store) as lease:
        opened.run.complete(in_this_thread(ctx), ctx, lease)
    opened.raise_failures()


def write_study(folder, train, labels, val, ood, **fields):
    folder.mkdir(exist_ok=True)
    np.savez(folder / "train.npz", embedding=train, label=labels)
    np.savez(folder / "val.npz", embedding=val)
    np.savez(folder / "ood.npz", embedding=ood)
    files = {"train": "train.npz", "val": "val.npz", "ood": {"ood": "ood.npz"}}
    return Study(folder / "study.yaml").edit(
        store="store", models=[{"name": "m", "embeddings": files}], **fields
    )


def copy_of(study, folder):
    return Study(shutil.copytree(study.folder, folder) / "study.yaml")


def assert_same_results(study, local):
    assert study.store.keys() == local.store.keys()
    ours, theirs = study.results(), local.results()
    pd.testing.assert_frame_equal(ours.metrics(), theirs.metrics())
    for name in ("val", *local.fields["models"][0]["embeddings"]["ood"]):
        for detector in theirs.metrics().detector.unique():
            model = local.fields["models"][0]["name"]
            expected = theirs.scores(model, name, detector)
            np.testing.assert_allclose(ours.scores(model, name, detector), expected, rtol=1e-6, atol=1e-6)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scores, "_MIN_BLOCK_ROWS", 16)
    monkeypatch.setattr(scores, "_SCHEDULING_COST", 0)
    monkeypatch.setattr(rivals, "_MIN_QUERIES", 16)


@pytest.mark.parametrize(
    ("workers", "memory", "by_class"), [(2, 1 << 30, False), (19, 1 << 30, True), (3, 30_000, False)]
)
def test_spread_scores_match_the_formula(tmp_path, monkeypatch, small_blocks, workers, memory, by_class):
    monkeypatch.setattr(devices, "_HOST_BYTES", memory)
    betas = [-2, -1, -0.5, 0, 0.5, 1, 2, 3]
    train, labels, queries = reference.features("layernorm", 20_000, 24)
    if by_class:  # so that most blocks lack most classes
        train, labels = train[np.argsort(labels)], np.sort(labels)
    study = write_study(tmp_path, train, labels, queries[50:], queries[:50], betas=betas)
    run_on(study, cluster := Recording(workers))
    assert min(cluster.names["sum_block"], cluster.names["score_block"]) >= 0.8 * workers
    assert cluster.names["fit_sums"] >= len(betas) and bool(cluster.names["merge_sums"]) == (workers > 8)
    stored = np.concatenate([study.results().scores("m", name) for name in ("ood", "val")], 2)
    for index, beta in enumerate(betas):
        assert reference.worst_error(stored[:, index], reference.scores(train, labels, queries, beta)) < 1e-4


@pytest.mark.parametrize("whiten_first", [False, True])
def test_a_train_set_with_strays_gives_the_local_results(tmp_path, small_blocks, whiten_first):
    rows, labels = clustered_rows(2400)
    rows[100:2100:400] = junk_rows(5)
    sets = clustered_rows(90, 1)[0], clustered_rows(40, 2, spread=1.3)[0]
    local = write_study(
        tmp_path / "local", rows, labels, *sets, betas=[0, 1], shrinkage=0.01, whiten_first=whiten_first
    )
    study = copy_of(local, tmp_path / "spread")
    local.run()
    run_on(study, cluster := Recording(3))
    assert cluster.names["sum_block"] >= 3 * (4 if whiten_first else 2)  # with and without the strays
    assert_same_results(study, local)


def test_searches_with_given_logits_and_a_shrunk_fit_give_the_local_results(tmp_path, small_blocks):
    (tmp_path / "local").mkdir()
    local = embedding_study(tmp_path / "local", logits=True).edit(detectors=["knn", "nnguide"], shrinkage=0.1)
    study = copy_of(local, tmp_path / "spread")
    local.run()
    run_on(study, cluster := Recording(5))
    assert cluster.names["search_block"] == 2 * 5
    assert_same_results(study, local)


def test_a_small_train_set_is_shrunk_as_it_is_locally(tmp_path):
    sets = clustered_rows(90, 1)[0], clustered_rows(40, 2, spread=1.3)[0]
    local = write_study(tmp_path / "local", *clustered_rows(60), *sets, betas=[0, 1])
    study = copy_of(local, tmp_path / "spread")
    local.run()
    run_on(study, InProcess(4))
    assert_same_results(study, local)


def test_zero_rows_are_counted_once_and_the_bytes_written_do_not_grow(tmp_path, small_blocks, caplog):
    (rows, labels), val = clustered_rows(3000), clustered_rows(200, 1)[0]
    rows[[5, 1500, 2999]] = val[[0, 199]] = 0
    val[[0, 199], 0] = -0.0  # so that they are no copies of the train rows
    written = []
    for workers in (1, 10):
        study = write_study(tmp_path / str(workers), rows, labels, val, val[1:30] + 1, betas=[0, 1])
        caplog.clear()
        with caplog.at_level(logging.WARNING, "farfield"):
            run_on(study, InProcess(workers))
        files = [file for file in study.store.backend.list("artifacts") if "/c/" in file.path]
        written.append((sum(file.size for file in files), sorted(caplog.messages)))
    assert written[0] == written[1]
    assert any("3 zero rows in train" in message for message in written[1][1])


def test_one_machine_and_a_gpu_keep_an_analysis_whole():
    def size(**options):
        return cluster_size(RunContext(None, InProcess(8), Compute(**options)))

    remote = REMOTE.scheduler
    assert (size(), size(scheduler=remote, sweep_device="cuda"), size(scheduler=remote)) == (0, 0, 8)


@pytest.mark.parametrize("workers", [2, 16, 100])
def test_imagenet_gives_nearly_every_worker_as_many_tasks(workers):
    shape = 1000, 768
    grids = fitting_grid(21, 1_281_167, shape, workers), scores.scoring_grid(21, 136_000, shape, workers)
    counts = [len(groups) * len(blocks) for groups, blocks in grids]
    for count in (*counts, len(rivals.query_blocks(136_000, 1000, workers))):
        assert -count % workers <= 0.1 * workers


RUNS = Counter()
GATE = threading.Event()


def note(name, *inputs):
    RUNS[name] += 1
    if name == "held":
        assert GATE.wait(60)
    if name == "bad":
        raise InputError("A bad block.")
    return 1 + sum(inputs)


def test_a_lost_worker_costs_only_results_that_are_still_needed():
    def noted(name, *inputs):
        return Task(name, functools.partial(note, name), inputs)

    def holders():
        return {
            t.prefix.name: worker.address for t in [*scheduler.tasks.values()] for worker in t.who_has or ()
        }

    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        workers, scheduler = DaskWorkers(client, 0, lambda: 3), cluster.scheduler
        block = noted("block")
        results = workers.run_graph([noted("early", block), noted("late", block, noted("held"))])
        assert next(results) == (0, 2)
        wait_for(lambda: "early" not in holders())
        client.sync(scheduler.remove_worker, holders()["block"], stimulus_id="test")
        GATE.set()
        assert list(results) == [(1, 3)]
        assert (RUNS["block"], RUNS["early"], RUNS["late"]) == (2, 1, 1)

        with pytest.raises(InputError, match="A bad block"):
            list(workers.run_graph([noted("after", noted("bad"))]))
        wait_for(lambda: not scheduler.tasks)


PAGE_FAULTS = """
import resource
from farfield.flows.dask.allocator import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(200):
        bytearray(b"x") * (1 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(faults())
keep_freed_memory()
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's")
def test_a_worker_of_a_nanny_reuses_the_memory_of_its_temporaries():
    before, after = map(int, python(PAGE_FAULTS, env={"MALLOC_TRIM_THRESHOLD_": "65536"}).split())
    assert after < before / 10
