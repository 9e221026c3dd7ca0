"""Check that a study gives the same tables on separate hosts as on one, also when a host fails in mid-run.

    micromamba create -y -p ~/seaweedfs -c conda-forge seaweedfs
    sudo .venv/bin/python scripts/separate_hosts.py ~/seaweedfs/bin/weed

The hosts are Linux namespaces: an S3 server, a Dask scheduler and two workers. Each has its own network and
/tmp, and sees the rest of the file system read-only. They and the bridge between them lie inside one more
namespace, which has no route out. The kernel removes them all when this script ends, even by kill -9.
"""

import argparse
import contextlib
import io
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUBNET = "10.77.0"
S3, SCHEDULER = f"http://{SUBNET}.2:8333", f"tcp://{SUBNET}.3:8786"
BUCKET = "farfield"
SETS = {"train": 2400, "val": 600, "odd": 600}
TABLES = ("metrics", "intervals", "geometry", "spectra")
TOLERANCE = 1e-4  # of scores, relative to their size or to 1
WAIT_SECONDS = 900


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def wait_for(what: str, condition: Callable[[], object], pause: float = 0.2) -> object:
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {WAIT_SECONDS} s in vain for {what}.")
        time.sleep(pause)
    return found


@dataclass(frozen=True)
class Host:
    """A host, whose namespaces the process `pid` keeps. Its link to the bridge has the host's name."""

    name: str
    address: str
    pid: int
    log: Path

    @classmethod
    def create(cls, name: str, number: int, folder: Path, programs: list[Path]) -> "Host":
        """Make a host. Those of the folders `programs` that its own /tmp would hide are lent to it."""
        own = folder / name
        own.mkdir()
        commands = [["hostname", name], ["mount", "-t", "tmpfs", "tmpfs", own]]
        for path in programs:
            if path.is_relative_to("/tmp"):
                lent = own / path.relative_to("/tmp")
                commands += [["mkdir", "-p", lent], ["mount", "--bind", "-o", "ro", path, lent]]
        outside = [path for path in programs if not path.is_relative_to("/tmp")]
        for mount in {mount_of(path) for path in (Path("/"), *outside)}:
            commands.append(["mount", "-o", "remount,bind,ro", mount])
        commands += [
            ["mount", "--rbind", own, "/tmp"],
            ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"],
            ["echo", "ready"],
            ["exec", "sleep", "infinity"],
        ]
        script = " && ".join(shlex.join(map(str, command)) for command in commands)
        keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", script], stdout=subprocess.PIPE
        )
        if not keeper.stdout.readline():
            raise SystemExit(f"Could not make the host {name}.")
        host = cls(name, f"{SUBNET}.{number}", keeper.pid, folder / f"{name}.log")
        run("ip", "link", "add", "name", name, "type", "veth", "peer", "name", "eth0", "netns", host.pid)
        run("ip", "link", "set", "dev", name, "master", "switch", "up")
        run(*host.command("ip", "address", "add", f"{host.address}/24", "dev", "eth0"))
        for device in ("lo", "eth0"):
            run(*host.command("ip", "link", "set", "dev", device, "up"))
        return host

    def command(self, *command: object) -> list[str]:
        enter = ["nsenter", "--target", self.pid, "--net", "--mount", "--uts"]
        return list(map(str, [*enter, "env", "-C", "/tmp", "HOME=/tmp", "TMPDIR=/tmp", *command]))

    def start(self, *command: object) -> subprocess.Popen:
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command(*command), stdout=log, stderr=log)

    def set_link(self, state: str) -> None:
        run("ip", "link", "set", "dev", self.name, state)


def mount_of(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_mount())


def start_s3(host: Host, weed: Path, folder: Path) -> None:
    """Start SeaweedFS, and upload the images to a new bucket."""
    import boto3
    import botocore.config
    import botocore.exceptions

    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "farfield", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    config = json.dumps({"identities": [user]}).encode()
    subprocess.run(host.command("tee", "s3.json"), input=config, stdout=subprocess.DEVNULL, check=True)
    options = ["-s3", "-s3.config=s3.json", "-master.volumeSizeLimitMB=128", "-volume.max=32"]
    server = host.start(weed, "server", "-dir=/tmp", f"-ip={host.address}", *options)
    s3 = boto3.client("s3", config=botocore.config.Config(retries={"total_max_attempts": 1}))

    def has_bucket() -> bool:
        if server.poll() is not None:
            raise SystemExit("SeaweedFS has stopped.")
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return bool(s3.create_bucket(Bucket=BUCKET))
        return False

    wait_for("the S3 server", has_bucket, 1)
    for name in SETS:
        boto3.client("s3").upload_file(str(folder / f"{name}.tar"), BUCKET, f"images/{name}.tar")


def write_images(folder: Path) -> None:
    """Write an archive of noisy pictures for each set. A picture's class gives its coarse pattern."""
    import numpy as np
    from PIL import Image

    generator = np.random.default_rng(0)
    patterns = generator.uniform(64, 192, (6, 4, 4, 3))
    for name, count in SETS.items():
        with tarfile.open(folder / f"{name}.tar", "w") as archive:
            for number in range(count):
                label = 4 + number % 2 if name == "odd" else number % 4
                coarse = patterns[label] + generator.normal(0, 40, (4, 4, 3))
                pixels = coarse.repeat(8, 0).repeat(8, 1) + generator.normal(0, 20, (32, 32, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(data := io.BytesIO(), "png")
                member = tarfile.TarInfo(f"class{label}/{number:04d}.png")
                member.size = data.tell()
                archive.addfile(member, io.BytesIO(data.getvalue()))


def start_study(folder: Path, name: str, *, remote: bool) -> tuple[Path, subprocess.Popen]:
    """Write the study with a new store, and start `farfield run` on it."""
    images, stores = (f"s3://{BUCKET}/images", f"s3://{BUCKET}") if remote else (folder, folder)
    study = {
        "store": f"{stores}/{name}",
        "train": f"{images}/train.tar",
        "val": f"{images}/val.tar",
        "ood": {"odd": f"{images}/odd.tar"},
        "models": [{"name": "tiny", "timm": "test_resnet", "pretrained": False, "input_size": 32}],
        "linear_probe": True,
        "detectors": ["energy", "knn", "nnguide"],
    }
    file = folder / f"{name}.yaml"
    file.write_text(json.dumps(study))
    where = ["--scheduler", SCHEDULER] if remote else ["--workers", "1"]
    command = [sys.executable, "-m", "farfield", "run", file, "--engine", "local", "--device", "cpu", *where]
    with (folder / f"run-{name}.log").open("wb") as log:
        return file, subprocess.Popen(command, stdout=log, stderr=log)


def compare(study: Path, local: Path) -> float:
    """Raise unless a study's store is sound and has the local run's tables. Returns the worst score error."""
    import numpy as np
    import pandas as pd

    import farfield

    subprocess.run(
        [sys.executable, "-m", "farfield", "store", "verify", study], check=True, stdout=subprocess.DEVNULL
    )
    ours, theirs = farfield.open_store(study), farfield.open_store(local)
    for table in TABLES:
        pd.testing.assert_frame_equal(
            getattr(ours, table)(), getattr(theirs, table)(), rtol=TOLERANCE, obj=table
        )
    worst = 0.0
    for dataset in ("val", "odd"):
        for detector in theirs.metrics().detector.unique():
            found, expected = (results.scores("tiny", dataset, detector).values for results in (ours, theirs))
            np.testing.assert_allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE, err_msg=detector)
            worst = max(worst, float((np.abs(found - expected) / np.maximum(np.abs(expected), 1)).max()))
    return worst


class Cluster:
    """A scheduler and its workers, each on a host of its own."""

    def __init__(self, scheduler: Host, hosts: list[Host]) -> None:
        from distributed import Client

        self._hosts = {f"tcp://{host.address}:9000": host for host in hosts}
        self._workers: dict[str, subprocess.Popen] = {}
        scheduler.start(sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", scheduler.address)
        self._client = Client(SCHEDULER, timeout=WAIT_SECONDS)

    def start_workers(self) -> None:
        """Start a worker on each host that the scheduler has none of."""
        for address in self._hosts.keys() - self._client.nthreads().keys():
            if old := self._workers.get(address):
                old.kill()
                old.wait()
            options = ["--listen-address", address, "--nthreads", 1, "--no-nanny", "--no-dashboard"]
            worker = [sys.executable, "-m", "distributed.cli.dask_worker", SCHEDULER, *options]
            self._workers[address] = self._hosts[address].start(*worker)
        self._client.wait_for_workers(len(self._hosts), timeout=WAIT_SECONDS)

    def kill_worker(self, task: str, study: subprocess.Popen) -> str:
        address = self._wait_for_task(task, study)
        self._workers[address].kill()
        return f"killed {self._hosts[address].name} during {task}"

    def cut_link(self, task: str, study: subprocess.Popen) -> str:
        """Cut a worker off until the scheduler has given it up, so that it comes back with stale work."""
        address = self._wait_for_task(task, study)
        host, began = self._hosts[address], time.monotonic()
        host.set_link("down")
        wait_for("the scheduler to drop the worker", lambda: address not in self._client.nthreads())
        host.set_link("up")
        return f"cut off {host.name} during {task}, for {time.monotonic() - began:.0f} s"

    def _wait_for_task(self, task: str, study: subprocess.Popen) -> str:
        """Wait until a worker has a task of this name, and return the worker's address."""

        def busy() -> str | None:
            if study.poll() is not None:
                raise SystemExit(f"The run ended before a worker had a task {task}.")
            processing = self._client.processing()
            return next((address for address, keys in processing.items() if task in str(keys)), None)

        return str(wait_for(f"a task {task}", busy, 0.02))


def check(options: argparse.Namespace) -> None:
    """Make the hosts, and run the study on them three times. This is the first process of its namespaces."""
    folder, weed = options.inside, options.weed.resolve()
    run("ip", "link", "set", "dev", "lo", "up")
    run("ip", "link", "add", "name", "switch", "type", "bridge")
    run("ip", "address", "add", f"{SUBNET}.1/24", "dev", "switch")
    run("ip", "link", "set", "dev", "switch", "up")
    programs = [ROOT, weed.parent, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()]
    names = ("storage", "scheduler", "worker1", "worker2")
    storage, scheduler, *workers = (
        Host.create(name, number, folder, programs) for number, name in enumerate(names, 2)
    )
    write_images(folder)
    for host in workers:
        run(*host.command("test", "!", "-e", folder, "-a", "!", "-w", ROOT))
    local, process = start_study(folder, "local", remote=False)
    start_s3(storage, weed, folder)
    cluster = Cluster(scheduler, workers)
    if process.wait():
        raise SystemExit("The local run failed.")
    print("local: done", flush=True)
    faults = {
        "plain": lambda _: "no fault",
        "kill": lambda study: cluster.kill_worker(options.kill_during, study),
        "cut": lambda study: cluster.cut_link(options.cut_during, study),
    }
    for name in options.runs:
        cluster.start_workers()
        began = time.monotonic()
        study, process = start_study(folder, name, remote=True)
        what = faults[name](process)
        if process.wait(WAIT_SECONDS):
            raise SystemExit(f"{name}: {what}. The run failed.")
        seconds = time.monotonic() - began
        worst = compare(study, local)
        print(f"{name}: {what}. {seconds:.0f} s, the same tables, scores within {worst:.0e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weed", type=Path, help="SeaweedFS's program")
    runs = ["plain", "kill", "cut"]
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs)
    parser.add_argument("--kill-during", default="fit_sums", metavar="TASK", help="a Dask task's name")
    parser.add_argument("--cut-during", default="score_block", metavar="TASK")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        if os.getpid() != 1:
            raise SystemExit("--inside is for the script's own use.")
        check(options)
        return
    if not options.weed.is_file():
        raise SystemExit(f"There is no program {options.weed}. See --help.")
    with tempfile.TemporaryDirectory(prefix="farfield-hosts-", dir="/tmp") as folder:
        environment = {  # nothing else is inherited, such as a proxy or real credentials
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "TMPDIR": folder,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": S3,
        }
        namespaces = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        script = [sys.executable, __file__, *sys.argv[1:], "--inside", folder]
        for number in (signal.SIGINT, signal.SIGTERM):  # so that the folder is removed then too
            signal.signal(number, lambda *_: sys.exit("Stopped."))
        status = subprocess.run(
            ["setpriv", "--pdeathsig", "KILL", *namespaces, *script], env=environment, check=False
        ).returncode
        if status:
            for log in sorted(Path(folder).glob("*.log")):
                print(f"\nThe end of {log.name}:", *log.read_text().splitlines()[-20:], sep="\n  ")
            raise SystemExit("The check failed. It needs Linux, root, iproute2 and util-linux.")


if __name__ == "__main__":
    main()
