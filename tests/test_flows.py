"""Real Prefect servers, Dask schedulers, S3 services and signals, all on loopback."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest

from farfield.errors import StoreError
from farfield.storage.gc import collect
from farfield.storage.verify import verify
from packing import pack
from support import (
    ROOT,
    Study,
    cli,
    embedding_study,
    free_port,
    image_study,
    python,
    run_json,
    start,
    steps,
    wait_for,
    write_embeddings,
)


@contextlib.contextmanager
def service(*command, env=None, cwd=None):
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, command)],
        env=os.environ | (env or {}),
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.Error):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
        process.wait()


def answers(url):
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success
    time.sleep(0.3)
    return False


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


@pytest.fixture(scope="module")
def api():
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    quick = {
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with service("prefect", "server", "start", "--host", "127.0.0.1", "--port", port, env=quick):
        wait_for(lambda: answers(f"{url}/health"))
        yield {"PREFECT_API_URL": url}


def post(api, path, body):
    """A busy SQLite answers 503, which Prefect's own client retries too."""
    for _ in range(20):
        time.sleep(0.5)
        reply = httpx.post(f"{api['PREFECT_API_URL']}/{path}", json=body, trust_env=False, timeout=60)
        if reply.status_code != 503:
            break
    return reply.raise_for_status().json()


def ask(api, kind, **filters):
    return post(api, f"{kind}/filter", filters)


SCRIPT = """
import json, os, threading, time, numpy as np, psutil, farfield

addresses = set()
def watch():
    while True:
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            try:
                addresses.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
            except psutil.Error:
                pass
        time.sleep(0.3)
threading.Thread(target=watch, daemon=True).start()

rows = np.random.default_rng(0).normal(size=(150, 4))
far = {"embedding": 9 * rows[120:], "group": "far"}
sets = {"train": (rows[:90], np.arange(90) % 2), "val": rows[90:120], "ood": {"far": far}}
study = {"store": "store", "betas": [0, 1], "models": [{"name": "mine", "embeddings": sets}]}
first, second = farfield.run(study), farfield.run(study)
metrics, left = len(farfield.open_store(study).metrics()), len(psutil.Process().children())
print(json.dumps([len(first["computed"]), second["computed"], metrics, sorted(addresses), left]))
"""


def test_with_nothing_configured_a_script_runs_on_loopback_and_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)  # which has no __main__ guard
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PREFECT_HOME": str(tmp_path / "prefect")},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    computed, *rest = json.loads(done.stdout)
    assert computed > 10 and rest == [[], 6, ["127.0.0.1"], 0]
    assert not any(
        word in done.stderr for word in ("Flow run", "Task run", "distributed", "Traceback", "Warning")
    )


FLAKY = """
from pathlib import Path

class Flaky:
    def fit(self, X, y):
        if not (mark := Path(__file__).with_name("tried")).exists():
            mark.touch()
            raise ConnectionError("passing")
    def score_samples(self, X):
        return X[:, 0]
"""


def test_failures_retries_names_and_artifacts(tmp_path, api):
    study = embedding_study(tmp_path, models=2).edit(name="Shown Here", detectors=["flaky:Flaky"])
    (tmp_path / "flaky.py").write_text(FLAKY)
    np.savez(tmp_path / "m1-train.npz", embedding=np.full((9, 8), np.nan), label=np.arange(9) % 3)
    record, err = run_json(study, env=api, status=1)
    assert [(item["step"], item["model"]) for item in record["failed"]] == [("import", "m1")]
    assert "import m1 / train failed" in err and "Traceback" not in err
    assert set(study.results().metrics()["model"]) == {"m0"}
    (run,) = ask(api, "flow_runs", flow_runs={"name": {"like_": "Shown Here"}})
    assert run["state_type"] == "FAILED"

    def tasks():
        found = {
            task["name"]: task for task in ask(api, "task_runs", flow_runs={"id": {"any_": [run["id"]]}})
        }
        return found.get("selection", {}).get("state_type") == "COMPLETED" and found

    found = wait_for(tasks)
    assert (found["rival_score m0"]["run_count"], found["import m1 / train"]["run_count"]) == (2, 1)
    assert found["score m0 / near"]["state_type"] == "COMPLETED"
    (table,) = ask(api, "artifacts", artifacts={"key": {"any_": ["farfield-shown-here"]}})
    assert json.loads(table["data"])[0]["model"] == "m0"


def test_a_deployment_runs_on_schedule_and_rereads_the_study(tmp_path, api):
    study = embedding_study(tmp_path)
    env = api | {"FARFIELD_STUDY": str(study.file), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    for command in (["work-pool", "create", "farfield", "--type", "process"], ["deploy", "--all"]):
        subprocess.run(
            [sys.executable, "-m", "prefect", "--no-prompt", *command],
            cwd=ROOT,
            env=os.environ | env,
            check=True,
            capture_output=True,
        )
    deployments = {item["name"]: item for item in ask(api, "deployments")}
    assert set(deployments) == {"nightly", "on-demand", "weekly-verify"}
    nightly = deployments["nightly"]
    assert (
        nightly["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
        and nightly["schedules"][0]["schedule"]["timezone"]
    )

    def completed(deployment):
        runs = ask(
            api,
            "flow_runs",
            deployments={"id": {"any_": [deployment["id"]]}},
            flow_runs={"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}},
        )
        assert all(run["state_type"] == "COMPLETED" for run in runs), runs[0]["state"]
        return len(runs)

    def schedule_soon(deployment):
        """A schedule of one occurrence, since nobody can wait for the night."""
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + 10))
        rule = {"rrule": f"DTSTART:{when}\nRRULE:FREQ=DAILY;COUNT=1"}
        post(api, f"deployments/{deployment['id']}/schedules", [{"schedule": rule, "active": True}])
        post(api, f"deployments/{deployment['id']}/schedule", {})

    with service(
        "prefect",
        "worker",
        "start",
        "--pool",
        "farfield",
        "--type",
        "process",
        "--install-policy",
        "never",
        env=env,
        cwd=tmp_path,
    ):
        schedule_soon(nightly)
        wait_for(lambda: completed(nightly) == 1)
        before = study.store.keys()
        study.edit(models=[*study.fields["models"], write_embeddings(tmp_path, "added", 5)])
        schedule_soon(nightly), schedule_soon(deployments["weekly-verify"])
        wait_for(lambda: completed(nightly) == 2 and completed(deployments["weekly-verify"]))
    entries = study.results()._view.catalog.entries
    assert {entry.model for entry in entries if entry.key not in before} == {"added", None}
    assert study.store.keys() - before <= {entry.key for entry in entries}


def test_serve_deploys_runs_and_dies_whole(tmp_path, api):
    study = embedding_study(tmp_path).edit(name="served")
    assert cli("serve", study.file, "--cron", "at night")[0] == 2
    process = start(
        "serve",
        study.file,
        "--cron",
        "0 2 * * *",
        "--timezone",
        "Europe/Paris",
        env=api | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"},
    )
    try:
        (deployment,) = wait_for(lambda: ask(api, "deployments", deployments={"name": {"any_": ["served"]}}))
        assert deployment["schedules"][0]["schedule"]["timezone"] == "Europe/Paris"
        post(api, f"deployments/{deployment['id']}/create_flow_run", {})
        wait_for(lambda: list(tmp_path.glob("store/runs/*/*")))
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    process.communicate()
    wait_for(lambda: not alive(family), 20)
    assert len(study.results().metrics()) == 12


SLOW = """
import time, numpy, torch

class Slow(torch.nn.Module):
    def forward(self, images):
        with open(__file__ + ".log", "a") as log:
            log.write("." * len(images))
        time.sleep(0.004 * len(images))
        return images[:, :2, 0].flatten(1)

def build():
    return Slow(), lambda image: torch.tensor(numpy.array(image)) / 255
"""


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
    signals = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
    for number in signals:
        before, process = chunks(study), start("run", study.file, "--workers", "1", env=api)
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
    assert len((slow.folder / "slow_net.py.log").read_text()) <= 1338 + 1 + len(signals) * 64


def test_a_separate_scheduler_and_s3_give_the_local_result_though_a_worker_dies(slow, api, monkeypatch):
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
                service("distributed.cli.dask_worker", address, "--nthreads", 1, "--no-nanny", *quiet)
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

        refused = start("run", study.file, "--scheduler", address, "--sweep-device", "cuda", env=api)
        assert "has no cuda device" in refused.communicate(timeout=200)[1] and refused.returncode == 2
        process = start("run", study.file, "--scheduler", address, env=api)
        wait_for(
            lambda: len((slow.folder / "slow_net.py.log").read_text()) > 400 or process.poll() is not None
        )
        workers[0].kill()
        _, err = process.communicate(timeout=300)
        assert process.returncode == 0, err
        pd.testing.assert_frame_equal(study.results().metrics(), slow.results().metrics())
        assert not verify(study.store).damage and not collect(study.store, delete=True).artifacts
        written = b"".join(
            item.get()["Body"].read() for item in bucket.objects.all() if item.key.endswith(".json")
        )
        assert (
            "4711" not in err
            and b"dummy-" not in written
            and "dummy-" not in json.dumps(ask(api, "flow_runs"))
        )


def test_an_unfit_cluster_is_refused_rather_than_waited_for(arrays, monkeypatch):
    from distributed import LocalCluster

    from farfield.errors import InputError
    from farfield.flows import cluster, preflight
    from farfield.flows.launch import prepared
    from farfield.pipeline.jobs import Compute

    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 0.5)
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        prepared(arrays.file, ()) as state,
        state.leased() as lease,
        LocalCluster(n_workers=0, **options) as local,
    ):

        def refused(address, message):
            with (
                pytest.raises(InputError, match=message),
                cluster.open_workers(state, Compute(address), lease, verbose=False),
            ):
                pass

        refused(f"tcp://127.0.0.1:{free_port()}", "Cannot reach a Dask scheduler")
        refused(local.scheduler_address, "no workers")
        local.scale(1)
        local.wait_for_workers(1)
        (arrays.folder / "m0-far.npz").unlink()
        arrays.store.backend.delete(lease.path)
        refused(local.scheduler_address, r"(?s)does not see the store.*cannot read .*m0-far.npz")
    assert preflight._has_device("cpu")


def test_each_gpu_gets_one_worker():
    from farfield.flows.local_cluster import worker_environments
    from farfield.pipeline.jobs import Compute

    assert [
        env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(Compute(workers=4), ["2", "5"], 8)
    ] == ["2", "5", "", ""]
    assert {env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(Compute(device="cpu"), ["0"], 2)} == {
        ""
    }


def test_sweep_workers_do_not_import_torch(arrays):
    code = "import sys, support as s; s.Study(s.Path(sys.argv[1])).run(); print('torch' in sys.modules)"
    assert python(code, arrays.file, cwd=ROOT / "tests") == "False\n"


def test_three_runs_at_once_with_a_reader_and_gc(tmp_path, api):
    study = embedding_study(tmp_path, models=3)
    alone = Study(tmp_path / "alone.yaml").edit(**study.fields | {"store": "alone"})
    alone.run(), study.run(["m0"])
    expected, refusals = alone.results().metrics(), 0
    runs = [
        start("run", study.file, "--workers", "1", *chosen, env=api) for chosen in ([], [], ["--model", "m2"])
    ]
    while any(run.poll() is None for run in runs):
        found = study.results().metrics()
        assert len(found) == len(found.merge(expected)) >= 12
        try:
            collect(study.store, delete=True, embeddings=True)
        except StoreError:
            refusals += 1
        time.sleep(1)
    assert [(run.returncode, run.communicate()[1]) for run in runs if run.returncode] == []
    assert refusals and study.run()["computed"] == [] and not verify(study.store).damage
    pd.testing.assert_frame_equal(study.results().metrics(), expected)
