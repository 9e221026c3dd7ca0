"""Credentials, adaptive clusters, container limits, other accelerators, and Windows."""

import os
import socket
import threading
from unittest import mock

import pytest
from distributed import Client, LocalCluster

import farfield
from farfield._utils import children
from farfield.errors import InputError
from farfield.flows.dask import accelerators, cluster, local_cluster
from farfield.flows.dask.accelerators import TorchDevices
from farfield.steps.core.workers import Compute
from services import refusing_server
from support import cli, start

LOOPBACK = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def test_wrong_credentials_get_one_line(arrays):
    with refusing_server(401) as (address, _):
        process = start("run", arrays.file, "--workers", "1", env={"PREFECT_API_URL": f"{address}/api"})
        _, err = process.communicate(timeout=200)
    assert process.returncode == 2 and "refused the credentials (401)" in err and err.count("\n") == 1


def test_no_other_process_can_take_the_port_before_the_server_has_started(tmp_path, monkeypatch):
    from farfield.flows.prefect import server

    held = []
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.setattr(children, "stop", mock.Mock())
    monkeypatch.setattr(children, "spawn", lambda *_, pass_fds, **__: held.append(os.dup(*pass_fds)))
    with (
        server.prefect_api(),
        socket.socket(fileno=held[0]) as inherited,
        pytest.raises(OSError, match="in use"),
    ):
        socket.create_server(inherited.getsockname())


def test_an_adaptive_cluster_scales_up_from_no_workers(arrays):
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as adaptive:
        adaptive.adapt(minimum=0, maximum=2, interval="200ms")
        record = farfield.run(arrays.file, engine="local", scheduler=adaptive.scheduler_address, quiet=True)
    assert record["computed"] and len(arrays.results().metrics()) == 12


def _worker_name():
    from distributed import get_worker

    threading.Event().wait(0.05)
    return get_worker().name


def test_workers_that_join_late_get_work(monkeypatch):
    monkeypatch.setattr(cluster, "_ASK_SECONDS", 0)
    with LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as growing, Client(growing) as client:
        workers = cluster.DaskWorkers(client, 0, cluster._Watcher(client, 60, needs_gpu=False))
        assert workers.count == 1
        growing.scale(4)
        client.wait_for_workers(4)
        assert workers.count == 4 and len({name for _, name in workers.map(_worker_name, [()] * 24)}) == 4


def test_a_containers_limits_bound_the_workers(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert children.usable_cores() == 1
    monkeypatch.setattr(local_cluster, "MEMORY_LIMIT", 4 << 30)
    assert len(local_cluster.worker_environments(Compute(), [], 64)) == 2


MIG = "GPU 0: A100\n  MIG 3g.20gb Device 0: (UUID: MIG-a)\n  MIG 3g.20gb Device 1: (UUID: MIG-b)\n"


@pytest.mark.parametrize(
    ("devices", "listing", "variables", "expected"),
    [
        (("cuda", 2), "GPU 0: H100\nGPU 1: H100\n", {}, ["0", "1"]),
        (("cuda", 2), "", {"CUDA_VISIBLE_DEVICES": "5,3"}, ["5", "3"]),
        (("cuda", 1), MIG, {}, ["MIG-a", "MIG-b"]),
        (("cuda", 1), MIG, {"CUDA_VISIBLE_DEVICES": "MIG-b"}, ["MIG-b"]),
        (("rocm", 2), "", {"HIP_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
        ((None, 0), "GPU 0: H100\n", {}, []),
    ],
)
def test_each_gpu_that_torch_can_use_gets_a_worker(
    monkeypatch, caplog, devices, listing, variables, expected
):
    for name in accelerators.NO_GPU:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(accelerators, "_ask_torch", lambda: TorchDevices(*devices))
    monkeypatch.setattr(accelerators, "_nvidia_listing", lambda: listing)
    environments = local_cluster.worker_environments(Compute(workers=3), accelerators.find_gpus(), 8)
    assert [item["CUDA_VISIBLE_DEVICES"] for item in environments] == expected + [""] * (3 - len(expected))
    assert ("This build of torch is for the CPU" in caplog.text) == (not expected)


def test_the_child_reports_what_torch_sees():
    import torch

    assert accelerators._ask_torch().count == (torch.cuda.device_count() or torch.backends.mps.is_available())


@pytest.mark.parametrize("command", [["run"], ["serve", "--cron", "0 2 * * *"], ["train", "--model", "m0"]])
def test_windows_is_told_at_once_what_to_use(arrays, monkeypatch, command):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    status, _, err = cli(command[0], arrays.file, *command[1:])
    assert status == 2 and "Use WSL 2" in err and not (arrays.folder / "store").exists()
    with pytest.raises(InputError, match="Windows"):
        farfield.run(arrays.file)
