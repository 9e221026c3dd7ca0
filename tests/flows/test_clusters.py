"""Real Dask schedulers, S3 services, signals and runs side by side, all on loopback."""

import contextlib
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from farfield.errors import StoreError
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.verify import verify
from packing import pack
from services import alive, answers, ask, service
from support import (
    Study,
    cli,
    embedding_study,
    free_port,
    image_study,
    start,
    steps,
    wait_for,
)

SLOW = """
import os, time, numpy, torch

class Slow(torch.nn.Module):
    def forward(self, images):
        with open(__file__ + ".log", "a") as log:
            log.write("." * len(images))
        time.sleep(float(os.environ.get("SECONDS_PER_IMAGE", 0)) * len(images))
        return images[:, :2, 0].flatten(1)

def build():
    return Slow(), lambda image: torch.tensor(numpy.array(image)) / 255
"""
SLOWLY = {"SECONDS_PER_IMAGE": "0.004"}  # for the processes that are to be stopped midway


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """A study of 23 blocks, with the results of an uninterrupted run."""
    study = image_study(tmp_path_factory.mktemp("slow"), train=440)
    (study.folder / "slow_net.py").write_text(SLOW)
    study.edit(models=[{"name": "slow", "factory": "slow_net:build"}]).run()
    return study


def variant(slow, name, **changes):
    (slow.folder / "slow_net.py.log").write_text("")
    return Study(slow.folder / f"{name}.yaml").edit(**slow.fields | {"store": name} | changes)


def chunks(study):
    return len(list(Path(study.store.location).glob("artifacts/*/shared/arrays.zarr/embedding/c/*/0")))


def test_kills_and_interrupts_lose_at_most_the_blocks_in_flight(slow, api):
    study, generator = variant(slow, "killed"), random.Random(0)
    signals = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
    for number in signals:
        before, process = chunks(study), start("run", study.file, "--workers", "1", env=api | SLOWLY)
        wait_for(lambda before=before: chunks(study) > before)
        time.sleep(generator.uniform(0, 0.3))
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        _, err = process.communicate(timeout=30)
        wait_for(lambda family=family: not alive(family), 20)
        if number != signal.SIGKILL:
            assert (
                process.returncode == 128 + number
                and "run the same command again" in err
                and "Traceback" not in err
            )
        assert not verify(study.store).damage
    assert "embed" in steps(study.run())
    pd.testing.assert_frame_equal(study.results().metrics(), slow.results().metrics())
    np.testing.assert_allclose(
        study.results().scores("slow", "val"), slow.results().scores("slow", "val"), atol=1e-6
    )
    images, block = 1338, 64
    checks = 2 * 9 + 4 * (len(signals) + 1)  # a new factory is checked twice, and probed twice in each run
    assert len((slow.folder / "slow_net.py.log").read_text()) <= images + checks + len(signals) * block


def test_a_separate_scheduler_and_s3_give_the_local_result_though_a_worker_dies(
    slow, api_with_password_in_url, monkeypatch
):
    api = api_with_password_in_url
    s3_port, port = free_port(), free_port()
    aws = {
        "AWS_ACCESS_KEY_ID": "dummy-id-4711",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-4711",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
    }
    for name, value in aws.items():
        monkeypatch.setenv(name, value)
    address, quiet = (
        f"tcp://127.0.0.1:{port}",
        ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(service("moto.server", "-H", "127.0.0.1", "-p", s3_port))
        stack.enter_context(service("distributed.cli.dask_scheduler", "--port", port, *quiet))
        workers = [
            stack.enter_context(
                service(
                    "distributed.cli.dask_worker", address, "--nthreads", 1, "--no-nanny", *quiet, env=SLOWLY
                )
            )
            for _ in range(2)
        ]
        wait_for(lambda: answers(aws["AWS_ENDPOINT_URL"]))
        import boto3

        bucket = boto3.resource("s3").create_bucket(Bucket="shared")
        bucket.upload_file(pack(slow.folder / "data/val", "parquet"), "data/val.parquet")
        bucket.upload_file(pack(slow.folder / "data/odd", "tar"), "data/odd/a.tar")
        study = variant(
            slow,
            "remote",
            store="s3://shared/my store",
            val="s3://shared/data/val.parquet",
            ood={"odd": "s3://shared/data/odd"},
        )

        status, _, err = cli(
            "run", study.file, "--scheduler", address, "--sweep-device", "cuda", "--engine", "local"
        )
        assert status == 2 and "has no cuda device" in err
        process = start("run", study.file, "--scheduler", address, "--verbose", env=api)
        printed = stack.enter_context(ThreadPoolExecutor(1)).submit(process.communicate, timeout=400)
        wait_for(
            lambda: len((slow.folder / "slow_net.py.log").read_text()) > 400 or process.poll() is not None
        )
        workers[0].kill()
        _, err = printed.result()
        assert process.returncode == 0, err
        pd.testing.assert_frame_equal(study.results().metrics(), slow.results().metrics())
        assert not verify(study.store).damage and not collect(study.store, delete=True).artifacts
        written = b"".join(
            item.get()["Body"].read() for item in bucket.objects.all() if item.key.endswith(".json")
        )
        assert "Flow run" in err and "dummy-" not in err and "sesame" not in err
        assert b"dummy-" not in written
        (run,) = ask(api, "flow_runs", flow_runs={"name": {"like_": "remote"}})
        assert "dummy-" not in json.dumps(run)


def test_an_unfit_cluster_is_refused_rather_than_waited_for(arrays, monkeypatch):
    from distributed import LocalCluster

    from farfield.errors import InputError
    from farfield.flows.dask import cluster
    from farfield.flows.study import open_study
    from farfield.steps.core.workers import Compute
    from farfield.storage.leases import job_lease

    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 0.5)
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        open_study(arrays.file, Compute()) as opened,
        job_lease(arrays.store) as lease,
        LocalCluster(n_workers=0, **options) as local,
    ):

        def refused(address, message):
            opened.run.compute = Compute(address)
            with pytest.raises(InputError, match=message), cluster.open_workers(opened.run, lease):
                pass

        refused(f"tcp://127.0.0.1:{free_port()}", "Cannot reach a Dask scheduler")
        refused(local.scheduler_address, "no workers")
        local.scale(1)
        local.wait_for_workers(1)
        (arrays.folder / "m0-far.npz").unlink()
        arrays.store.backend.delete(lease.path)
        refused(local.scheduler_address, r"(?s)does not see the store.*cannot read .*m0-far.npz")
    assert cluster._has_device("cpu")


def test_three_runs_at_once_with_a_reader_and_gc(tmp_path):
    study = embedding_study(tmp_path, models=3)
    alone = Study(tmp_path / "alone.yaml").edit(**study.fields | {"store": "alone"})
    alone.run(), study.run(["m0"])
    expected, refusals = alone.results().metrics(), 0
    runs = [start("run", study.file, "--engine", "local", *chosen) for chosen in ([], [], ["--model", "m2"])]
    while any(run.poll() is None for run in runs):
        found = study.results().metrics()
        assert len(found) == len(found.merge(expected)) >= 12
        try:
            collect(study.store, delete=True, embeddings=True)
        except StoreError:
            refusals += 1
        time.sleep(0.1)
    assert [(run.returncode, run.communicate()[1]) for run in runs if run.returncode] == []
    assert refusals and study.run()["computed"] == [] and not verify(study.store).damage
    pd.testing.assert_frame_equal(study.results().metrics(), expected)
