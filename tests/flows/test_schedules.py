"""Served schedules under restarts, kills and neighbours, and who may use their servers. All on loopback."""

import json
import os
import re
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from farfield.flows.serve import Schedule
from services import alive, ask, post
from support import Study, cli, embedding_study, free_port, run_json, wait_for

NEVER = "0 0 29 2 *"
HELD = """
import time
from pathlib import Path

class Held:
    def fit(self, X, y):
        Path(__file__).with_name("began").touch()
        while Path(__file__).with_name("hold").exists():
            time.sleep(0.1)
    def score_samples(self, X):
        return X[:, 0]
"""


def project(folder):
    """Write a study that has the same name as every other here."""
    folder.mkdir()
    (folder / "held.py").write_text(HELD)
    return embedding_study(folder).edit(name="study", detectors=["held:Held"])


@dataclass
class Served:
    study: Study
    process: subprocess.Popen
    api: dict | None = None

    @property
    def log(self):
        return (self.study.folder / "log").read_text()

    def wait_for(self, condition):
        def met():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_for(met)

    def log_in(self):
        """Reach its own server in the way that it prints."""
        found = self.wait_for(lambda: re.search(r"go to (\S+) and log in with the text in (.+)", self.log))
        self.origin, self.password_file = found[1], Path(found[2])
        self.password = self.password_file.read_text().strip()
        self.api = {"PREFECT_API_URL": f"{self.origin.replace('//', f'//{self.password}@')}/api"}
        return self

    def deployment(self):
        """Wait until the study's only deployment has a schedule that is on."""

        def find():
            found = ask(self.api, "deployments")
            mine = [item for item in found if item["parameters"].get("study") == str(self.study.file)]
            assert len(mine) < 2
            return mine and not mine[0]["paused"] and mine[0]["schedules"][0]["active"] and mine[0]

        return self.wait_for(find)

    def trigger(self):
        return post(self.api, f"deployments/{self.deployment()['id']}/create_flow_run", {})["id"]

    def hold_a_run(self):
        (self.study.folder / "began").unlink(missing_ok=True)
        (self.study.folder / "hold").touch()
        run = self.trigger()
        self.wait_for((self.study.folder / "began").exists)
        return run

    def outcome(self, run):
        ended = ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]
        wanted = {"id": {"any_": [run]}, "state": {"type": {"any_": ended}}}
        return self.wait_for(lambda: ask(self.api, "flow_runs", flow_runs=wanted))[0]["state_type"]

    def family(self):
        return [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]

    def end(self, how):
        family = self.family()
        how()
        self.process.wait()
        wait_for(lambda: not alive(family), 30)


@pytest.fixture(scope="module")
def serve():
    processes = []

    def start(study, *options, env, api=None):
        command = "-m", "farfield", "serve", study.file, "--cron", NEVER, "--workers", 1, *options
        with (study.folder / "log").open("w") as log:
            variables = os.environ | env
            processes.append(
                subprocess.Popen([sys.executable, *map(str, command)], env=variables, stdout=log, stderr=log)
            )
        return Served(study, processes[-1], api)

    yield start
    for process in processes:
        process.kill()
        process.wait()


def leave_stuck_deployment(api, study):
    """Deploy under the study's bare name, paused, with a run that holds its only concurrency slot."""
    fields = {
        "name": "study",
        "flow_id": post(api, "flows/", {"name": "farfield-refresh"})["id"],
        "parameters": {"study": str(study.file)},
        "schedules": [{"schedule": {"cron": NEVER}, "active": True}],
        "concurrency_limit": 1,
        "concurrency_options": {"collision_strategy": "CANCEL_NEW"},
    }
    deployment = post(api, "deployments/", fields)["id"]
    run = post(api, f"deployments/{deployment}/create_flow_run", {})["id"]
    for state in ("PENDING", "RUNNING"):
        post(api, f"flow_runs/{run}/set_state", {"state": {"type": state}})
    post(api, f"deployments/{deployment}/pause_deployment", {})
    return deployment, run


def test_two_projects_keep_their_schedules_on_a_configured_server(api_with_password_in_url, serve, tmp_path):
    api, studies = api_with_password_in_url, [project(tmp_path / name) for name in ("birds", "scans")]
    deployment, stuck = leave_stuck_deployment(api, studies[0])
    birds = serve(studies[0], "--verbose", env=api, api=api)
    scans = serve(
        studies[1], "--verbose", "--timezone", "Europe/Paris", "--sweep-device", "cpu", env=api, api=api
    )
    assert scans.deployment()["schedules"][0]["schedule"]["timezone"] == "Europe/Paris"
    assert scans.deployment()["parameters"]["sweep_device"] == "cpu"
    assert birds.outcome(stuck) == "CRASHED"
    assert (birds.deployment()["id"], birds.deployment()["global_concurrency_limit"]) == (deployment, None)

    killed = birds.hold_a_run()
    assert birds.outcome(birds.trigger()) == "CANCELLED"  # runs never overlap
    (process,) = [member for member in birds.family() if "--multiprocessing-fork" in member.cmdline()]
    process.kill()
    assert birds.outcome(killed) == "CRASHED"

    interrupted = birds.hold_a_run()
    birds.end(birds.process.terminate)
    printed = birds.log
    (birds.study.folder / "hold").unlink()
    missed = [post(api, f"deployments/{deployment}/create_flow_run", {})["id"] for _ in range(3)]
    orphan = scans.hold_a_run()
    waiting = ask(api, "flow_runs", flow_runs={"id": {"any_": missed}})
    assert {run["state_type"] for run in waiting} == {"SCHEDULED"}  # the other runner took none
    scans.end(scans.family()[1].kill)  # a run does not outlive its runner

    birds = serve(birds.study, env=api, api=api)
    assert sorted(map(birds.outcome, missed)) == ["CANCELLED", "CANCELLED", "COMPLETED"]
    assert birds.outcome(interrupted) in ("CRASHED", "CANCELLED") and birds.deployment()["id"] == deployment
    assert len(birds.study.results().metrics())
    logs = ask(api, "logs", logs={"flow_run_id": {"any_": [killed, interrupted, orphan, *missed]}})
    printed += birds.log + scans.log + json.dumps(logs)
    assert logs and "Serving study" in printed and "sesame" not in printed
    birds.end(birds.process.kill)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return {"PREFECT_HOME": str(tmp_path_factory.mktemp("own") / "new/home")}


@pytest.fixture(scope="module")
def own(serve, home, tmp_path_factory):
    """A project that is served on farfield's own server."""
    study = project(tmp_path_factory.mktemp("own") / "birds")
    served = serve(study, "--port", free_port(), "--verbose", env=home).log_in()
    served.deployment()
    return served


def test_the_own_server_answers_only_to_its_password_and_origin(own):
    def status(**options):
        return httpx.post(f"{own.origin}/api/flows/filter", trust_env=False, **options).status_code

    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(f"{own.origin}/api/flows/filter", headers=headers, trust_env=False)
        return reply.headers.get("access-control-allow-origin")

    assert (status(), status(auth=("farfield", "wrong"))) == (401, 401)
    assert status(auth=tuple(own.password.split(":"))) == 200
    assert (allowed(own.origin), allowed("http://example.org")) == (own.origin, None)


@pytest.mark.parametrize("path", ["events/in", "events/out", "logs/out"])
def test_its_websockets_need_the_password_too(own, path):
    url = f"{own.origin.replace('http', 'ws')}/api/{path}"

    def greet(token):
        with connect(url, subprotocols=["prefect"], proxy=None) as socket:
            socket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(socket.recv(60))["type"]

    assert greet(own.password) == "auth_success"
    with pytest.raises(ConnectionClosed):
        greet(None)
    with pytest.raises(InvalidStatus), connect(url, proxy=None):
        pass


def test_its_password_and_database_are_the_owners_alone(own, home):
    folder, secret = Path(home["PREFECT_HOME"]), own.password.split(":")[1]
    private = [own.password_file, own.password_file.parent, folder, *folder.glob("prefect.db*")]
    assert [path for path in private if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert len(secret) >= 32 and secret not in own.log
    assert not any(secret in " ".join(process.cmdline()) for process in own.family())


def test_a_project_or_a_port_is_not_served_twice(own, tmp_path):
    (tmp_path / "link").symlink_to(own.study.folder)
    status, _, err = cli("serve", tmp_path / "link/study.yaml", "--cron", NEVER, "--port", free_port())
    assert status == 2 and "already being served" in err
    port = httpx.URL(own.origin).port
    status, _, err = cli("serve", project(tmp_path / "scans").file, "--cron", NEVER, "--port", port)
    assert status == 2 and f"Cannot listen on port {port}" in err and "--port" in err
    assert own.deployment()


def test_own_servers_keep_their_schedules_beside_a_run_and_after_a_kill(own, serve, home, tmp_path):
    study, port = project(tmp_path / "scans"), free_port()
    first = serve(study, "--port", port, env=home).log_in()
    interrupted, deployment = first.hold_a_run(), first.deployment()
    first.end(first.process.kill)
    (study.folder / "hold").unlink()

    second = serve(study, "--port", port, env=home).log_in()
    assert second.password == first.password and second.outcome(interrupted) == "CRASHED"
    assert second.deployment()["id"] == deployment["id"] != own.deployment()["id"]
    runs = [(served, served.trigger()) for served in (second, own)]
    assert run_json(embedding_study(tmp_path), "--workers", "1", env=home)[0]["computed"]
    for served, run in runs:
        assert served.outcome(run) == "COMPLETED" and len(served.study.results().metrics())
    # Tasks reach the server as events, over a websocket.
    assert own.wait_for(lambda: ask(own.api, "task_runs", flow_runs={"id": {"any_": [run]}}))
    assert own.password.split(":")[1] not in own.log
    second.end(second.process.kill)


def test_a_wrong_schedule_is_refused(arrays):
    assert cli("serve", arrays.file, "--cron", "at night")[0] == 2


def test_a_schedule_is_known_by_what_it_serves(tmp_path):
    def identity(**changes):
        paths = {name: str(tmp_path / name) for name in ("detector", "folder", "store")}
        return Schedule("monitor", "incoming", NEVER, "UTC", paths | changes).identity

    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("folder")
    assert identity() == identity(level=0.05, workers=2) == identity(folder=str(tmp_path / "link"))
    others = [identity(**{name: "other"}) for name in ("detector", "folder", "store", "name")]
    assert len({identity(), *others}) == 5
