"""How many workers a plan gets, and where its analyses run."""

from types import SimpleNamespace

import torch

from farfield.flows import resources
from farfield.flows.dask import cluster, local_cluster
from farfield.flows.graph import plan_study
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute
from farfield.storage.store import manifest_path


def pretend_gpu(monkeypatch, capability=None, architecture=None):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", architecture and "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture)
    )


def test_a_large_sweep_goes_to_a_fast_gpu_unless_told_otherwise(arrays, monkeypatch):
    plan = plan_study(arrays.scan())

    def chosen(**options):
        ctx = RunContext(arrays.store, compute=Compute(**options))
        return resources.with_sweep_device(plan, ctx).compute.sweep_device

    pretend_gpu(monkeypatch, (9, 0))
    assert chosen() is None and not cluster._wants_gpu(plan, Compute())
    monkeypatch.setattr(resources, "_LARGE_SWEEP_ROWS", 90)
    assert chosen() == "cuda" and cluster._wants_gpu(plan, Compute())
    assert (chosen(device="cpu"), chosen(sweep_device="numpy")) == (None, "numpy")
    pretend_gpu(monkeypatch, (8, 6))
    assert chosen() is None


def test_only_the_workers_that_the_plan_can_use_are_started(arrays, monkeypatch):
    def started(**options):
        usable = resources.usable_workers(plan_study(arrays.scan()), 0)
        return len(local_cluster.worker_environments(Compute(**options), [], 64, usable))

    monkeypatch.setattr(local_cluster, "MEMORY_LIMIT", 1 << 40)
    assert started() == 8
    arrays.run()
    entry = next(entry for entry in arrays.results().view.catalog.entries if entry.step == "metrics")
    arrays.store.backend.delete(manifest_path(entry.key))
    assert (started(), started(workers=5)) == (1, 5)


def test_many_images_get_many_workers_unless_a_gpu_embeds_them(images, monkeypatch):
    monkeypatch.setattr(resources, "_IMAGES_FOR_A_WORKER", 1)
    plan = plan_study(images.scan())
    count = sum(len(image_set.listing) for image_set in images.scan().images.values())
    assert resources.usable_workers(plan, 0) == count > 9
    assert resources.usable_workers(plan, 1) == 9
