"""Checking that someone else's cluster can do a run, before it is given any work."""

import contextlib
import importlib.metadata
import logging
import uuid
from collections.abc import Iterator
from pathlib import Path

from distributed import Client, Event

from farfield.errors import InputError, abbreviate, explain
from farfield.features.data.streams import open_raw
from farfield.flows.run import Run
from farfield.storage.leases import Lease
from farfield.storage.store import Store

_CHECK_SECONDS = 300
log = logging.getLogger(__name__)


def check_cluster(client: Client, run: Run, lease: Lease, timeout: float) -> int:
    """Wait for a worker, check that the cluster can do the run, and count the GPUs that it will use."""
    with _holding_a_worker(client, timeout):
        return _check(client, run, lease)


@contextlib.contextmanager
def _holding_a_worker(client: Client, timeout: float) -> Iterator[None]:
    """Keep a task waiting, since an adaptive cluster starts and keeps workers only while it has tasks."""
    checked = Event(f"farfield-{uuid.uuid4().hex}", client)
    placeholder = client.submit(Event.wait, checked, _CHECK_SECONDS, pure=False)
    try:
        if not client.nthreads():
            log.info("Waiting up to %g s for the cluster to start a worker.", timeout)
        try:
            client.wait_for_workers(1, timeout=timeout)
        except TimeoutError:
            address = client.scheduler_info()["address"]
            raise InputError(f"The scheduler at {address} has had no workers for {timeout:g} s.") from None
        yield
    finally:
        checked.set()
        placeholder.release()


def _check(client: Client, run: Run, lease: Lease) -> int:
    def installed() -> str | None:  # nested, so that it travels by value to where farfield may be missing
        import importlib.metadata

        try:
            __import__("farfield")
            return importlib.metadata.version("farfield")
        except ImportError:
            return None

    compute, ours = run.compute, importlib.metadata.version("farfield")
    versions = {"the scheduler": client.run_on_scheduler(installed), **client.run(installed)}
    problems = [
        f"{host} has {f'farfield {reply}' if reply else 'no farfield'}; install {ours}"
        for host, reply in versions.items()
        if reply != ours
    ]
    workers = client.scheduler_info(n_workers=-1)["workers"]
    with_gpu = [address for address, worker in workers.items() if worker["resources"].get("GPU")]
    if not problems:
        needs = client.run(_access_problems, run.store, lease.path, _files(run))
        problems = [f"{host} {problem}" for host, reply in needs.items() for problem in reply]
        for device in {compute.device, compute.sweep_device} & {"cuda", "mps"}:
            able = client.run(_has_device, device, workers=with_gpu or None)
            problems += [f"{host} has no {device} device" for host, has in able.items() if not has]
    if problems:
        raise InputError(
            f"The cluster at {compute.scheduler} cannot do this run:\n  " + abbreviate(problems, 10, "\n  ")
        )
    return len(with_gpu) if compute.device != "cpu" or compute.sweep_device == "cuda" else 0


def _files(run: Run) -> list[str]:
    """List a few files of each input that the workers will read."""
    return list(dict.fromkeys(file for job in run.plan().todo for file in job.step.files()))


def _access_problems(store: Store, lease: str, files: list[str]) -> list[str]:
    """Say, on a worker, which of the store and the files it cannot read."""
    try:  # this run's lease proves that it is the same store, and not merely one at the same path
        problems = [] if store.backend.exists(lease) else [f"does not see the store {store.location}"]
    except Exception as error:
        problems = [f"cannot reach the store: {explain(error)}"]
    for file in files:
        try:
            if not Path(file).is_dir():
                open_raw(file).close()
        except Exception:
            return [*problems, f"cannot read {file}; the data must have the same path on every machine"]
    return problems


def _has_device(device: str) -> bool:
    from farfield.features.extraction.devices import choose_device

    try:
        choose_device(device)
    except InputError:
        return False
    return True
