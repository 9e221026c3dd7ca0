"""The sweep through the pipeline: its results on any device, and what it sends, reads and writes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from gpu_stand_in import strict_torch

import farfield
import reference
from farfield.detectors.gaussians import Gaussians
from farfield.geometry import devices
from farfield.steps import analysis, fits
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute, InProcess
from farfield.steps.datasets import Index
from farfield.steps.fits import Fit, StoredFit, SumMoments
from farfield.steps.precomputed import Import
from farfield.steps.scores import Score
from farfield.storage.local import LocalBackend
from farfield.storage.store import manifest_path
from support import Study, complete, do_only, steps

BETAS = [-2, -1, -0.5, 0, 0.5, 1, 2, 3]
SWEEP = (Fit, SumMoments, Score)


def write_study(folder, count=7000, width=24, **fields):
    """A study with two scored sets, and its train rows, labels and scored rows."""
    folder.mkdir(exist_ok=True)
    train, labels, queries = reference.features("layernorm", count, width)
    np.savez(folder / "train.npz", embedding=train, label=labels)
    np.savez(folder / "val.npz", embedding=queries[50:])
    np.savez(folder / "ood.npz", embedding=queries[:50])  # some are train rows, which val would lose
    files = {"train": "train.npz", "val": "val.npz", "ood": {"ood": "ood.npz"}}
    fields = {"store": "store", "models": [{"name": "m", "embeddings": files}], "betas": BETAS, **fields}
    return Study(folder / "study.yaml").edit(**fields), train, labels, queries


def run_only(kinds, study, workers=1, sweep_device=None):
    do_only(kinds, study, RunContext(study.store, InProcess(workers), Compute(sweep_device=sweep_device)))


def import_rows(study):
    run_only((Index, Import), study)


@pytest.mark.parametrize(("cores", "memory"), [(3, 1 << 30), (1, 20_000)])
def test_scores_agree_whatever_the_threads_and_memory(tmp_path, monkeypatch, cores, memory):
    monkeypatch.setattr(analysis, "usable_cores", lambda: cores)
    monkeypatch.setattr(devices, "_HOST_BYTES", memory)
    study, train, labels, queries = write_study(tmp_path)
    study.run()
    stored = np.concatenate([study.results().scores("m", name) for name in ("ood", "val")], 2)
    for index, beta in enumerate(BETAS):
        assert reference.worst_error(stored[:, index], reference.scores(train, labels, queries, beta)) < 1e-4


@pytest.mark.parametrize(
    "fields", [{"whiten_first": True}, {"linear_probe": True, "detectors": ["knn", "vim", "energy"]}], ids=str
)
def test_a_whole_run_on_a_device_gives_numpys_tables(tmp_path, fields):
    on_host, *_ = write_study(tmp_path / "host", 900, betas=[0, 1.5], **fields)
    on_device = Study(shutil.copytree(on_host.folder, tmp_path / "device") / "study.yaml")
    on_host.run()
    with strict_torch() as traffic:
        farfield.run(on_device.file, engine="local", workers=1, sweep_device="cpu", quiet=True)
    assert traffic.sent > 900 * 24 * 4
    by_direction = [] if "whiten_first" in fields else ["ablation", "separation"]  # white rows have no axes
    for table in ("metrics", "geometry", "spectra", *by_direction):
        tables = [getattr(study.results(), table)() for study in (on_device, on_host)]
        pd.testing.assert_frame_equal(*tables, rtol=1e-6, obj=table)


@pytest.mark.parametrize("memory", [1 << 30, 8 << 20], ids=["one block", "several"])
def test_a_sweep_sends_the_rows_to_the_device_once(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(devices, "_HOST_BYTES", memory)
    study, train, _, queries = write_study(tmp_path, 30_000, 64, betas=None)
    import_rows(study)
    with strict_torch() as traffic:
        run_only(SWEEP, study, sweep_device="cpu")
    assert 1 <= traffic.sent / (train.nbytes + queries.nbytes) <= 1.5


def test_bytes_read_and_written_do_not_grow_with_the_workers(tmp_path, monkeypatch):
    moved = {}

    def counting(name, size):
        method = getattr(LocalBackend, name)

        def counted(backend, path, *data):
            result = method(backend, path, *data)
            if not path.startswith("leases"):
                moved[workers].append(size(data, result))
            return result

        monkeypatch.setattr(LocalBackend, name, counted)

    studies = {count: write_study(tmp_path / str(count), 45_000, 8)[0] for count in (2, 16)}
    for study in studies.values():
        import_rows(study)
    counting("create", lambda data, _: len(data[0]))
    counting("replace", lambda data, _: len(data[0]))
    counting("read", lambda _, result: len(result or b""))
    for workers, study in studies.items():
        moved[workers] = []
        monkeypatch.setattr(analysis, "usable_cores", lambda cores=workers: cores)
        run_only(SWEEP, study, workers)
    assert len(moved[16]) == len(moved[2])
    assert sum(moved[16]) == pytest.approx(sum(moved[2]), rel=0.01)


def test_only_the_moments_at_zero_are_kept_and_they_come_back_if_lost(tmp_path):
    study, *_ = write_study(tmp_path, 900, 64, betas=[0, 1])
    study.run()
    catalog = study.results().view.catalog
    (moments,) = SumMoments.entries(catalog)
    assert moments.part == "0"
    assert study.store.keys() == {entry.key for entry in catalog.entries}
    files = study.store.backend.list(f"artifacts/{Fit.entries(catalog)[0].key}")
    assert len(files) == 5 and sum(file.size for file in files) < 1.2 * 8 * 64 * 64

    scatter = study.store.open(moments.key).array("scatter")[:]
    study.store.backend.delete(manifest_path(moments.key))
    assert steps(complete(study.scan())) == {"moments"}
    np.testing.assert_allclose(study.store.open(moments.key).array("scatter")[:], scatter, atol=1e-9)


@pytest.mark.parametrize(("length", "dtype"), [(10, np.float32), (1000, np.float64)])
def test_centres_are_rounded_only_where_the_tolerance_allows(monkeypatch, length, dtype):
    monkeypatch.setattr(fits, "_FLOAT32_MIN_ENTRIES", 1)
    mean, within, total, centres = np.random.default_rng(0).normal(size=(4, 5, 5))
    fit = Gaussians(0.5, mean[0], np.tril(within), np.tril(total), centres * length, 5, 5, 0.0)
    stored = StoredFit.of(fit)
    assert stored.centres.dtype == dtype
    for name, value in vars(fit).items():
        np.testing.assert_allclose(getattr(stored.gaussians, name), value, rtol=1e-7 * (name == "centres"))
