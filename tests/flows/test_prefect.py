"""Real Prefect servers, workers and schedules, all on loopback."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
from prefect.workers.process import ProcessWorker

import farfield
from services import ask, post, refusing_server, service
from support import (
    ROOT,
    embedding_study,
    image_study,
    run_json,
    start,
    wait_for,
    write_embeddings,
    write_images,
)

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

labels = np.arange(150) % 2
rows = np.random.default_rng(0).normal(size=(150, 16)) + 6 * np.eye(16)[labels]
far = {"embedding": 9 * rows[120:], "group": "far"}
sets = {"train": (rows[:90], labels[:90]), "val": rows[90:120], "ood": {"far": far}}
study = {"store": "store", "betas": [0, 1], "models": [{"name": "mine", "embeddings": sets}]}
first, second = farfield.run(study), farfield.run(study)
metrics = len(farfield.open_store(study).metrics().dropna(subset="beta"))
left = len(psutil.Process().children())
print(json.dumps([len(first["computed"]), second["computed"], metrics, sorted(addresses), left]))
"""


def test_an_unconfigured_script_runs_on_loopback_past_a_proxy_and_leaves_nothing(tmp_path, prefect_home):
    (tmp_path / "script.py").write_text(SCRIPT)  # which has no __main__ guard
    with refusing_server(502) as (proxy, asked):
        variables = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), proxy)
        done = subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env=os.environ | variables | {"NO_PROXY": "", "no_proxy": ""},
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert (done.returncode, asked) == (0, []), done.stderr
    computed, *rest = json.loads(done.stdout)
    assert computed > 10 and rest == [[], 6, ["127.0.0.1"], 0]
    for word in ("Flow run", "Task run", "distributed", "Traceback", "Warning"):
        assert word not in done.stderr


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
    record, err = run_json(study, "--workers", "1", env=api, status=1)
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
    assert found["score m0"]["state_type"] == "COMPLETED"
    (table,) = ask(api, "artifacts", artifacts={"key": {"any_": ["farfield-shown-here"]}})
    assert json.loads(table["data"])[0]["model"] == "m0"


def test_a_deployment_runs_on_schedule_and_rereads_the_study(tmp_path, api):
    study = embedding_study(tmp_path)
    env = api | {"FARFIELD_STUDY": str(study.file)}
    template = ProcessWorker.get_default_base_job_template()
    post(api, "work_pools/", {"name": "farfield", "type": "process", "base_job_template": template})
    deploy = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
    subprocess.run(deploy, cwd=ROOT, env=os.environ | env, check=True, capture_output=True)
    in_pool = ask(api, "deployments", work_pools={"name": {"any_": ["farfield"]}})
    deployments = {item["name"]: item for item in in_pool}
    assert set(deployments) == {"nightly", "on-demand", "weekly-verify", "monitor"}
    assert [schedule["active"] for schedule in deployments["monitor"]["schedules"]] == [False]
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
        now = datetime.now(UTC)
        rule = {"rrule": f"DTSTART:{now + timedelta(seconds=3):%Y%m%dT%H%M%SZ}\nRRULE:FREQ=DAILY;COUNT=1"}
        post(api, f"deployments/{deployment['id']}/schedules", [{"schedule": rule, "active": True}])
        post(api, f"deployments/{deployment['id']}/schedule", {"start_time": now.isoformat()})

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
    entries = study.results().view.catalog.entries
    assert {entry.model for entry in entries if entry.key not in before} == {"added", None}
    assert study.store.keys() - before <= {entry.key for entry in entries}


def test_a_served_monitor_emits_an_event_for_each_new_alarm(tmp_path, api):
    study = image_study(tmp_path, train=30, val=20)
    study.run()
    farfield.export(study.file, tmp_path / "detector", detector="md", beta=1, accept=0.9)
    write_images(tmp_path / "new/earlier", 8, 100, ["fern", "moss"])
    assert farfield.monitor(tmp_path / "detector", tmp_path / "new", tmp_path / "store").alarms
    write_images(tmp_path / "new/odd", 8, 200, ["fern", "moss"])
    write_images(tmp_path / "new/usual", 5, 200)
    arguments = "detector", "new", "--cron", "0 2 1 1 *", "-o", "page.html", "--workers", "1"
    process = start("monitor", *arguments, env=api, cwd=tmp_path)
    try:
        (deployment,) = wait_for(lambda: ask(api, "deployments", deployments={"name": {"like_": "new-"}}))
        run = post(api, f"deployments/{deployment['id']}/create_flow_run", {})
        ended = {"id": {"any_": [run["id"]]}, "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
        (run,) = wait_for(lambda: ask(api, "flow_runs", flow_runs=ended))
        assert run["state_type"] == "COMPLETED", run["state"]
        alarms = {"event": {"name": ["farfield.monitor.alarm"]}}
        (event,) = wait_for(lambda: ask(api, "events", filter=alarms)["events"], 60)
    finally:
        process.kill()
    process.communicate()
    assert event["resource"]["prefect.resource.name"] == str(tmp_path / "new")
    assert event["payload"]["message"].startswith("odd: 16 of 16 images flagged")
    assert f"prefect.flow-run.{run['id']}" in [item["prefect.resource.id"] for item in event["related"]]
    assert "2 alarms in 3 batches" in (tmp_path / "page.html").read_text()
