"""The default cluster: a scheduler in this process, and workers as child processes.

Dask's own `LocalCluster` workers re-import the user's script, change this process's thread settings, and
survive its kill -9.
"""

import contextlib
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

import dask.config
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from farfield._utils import children
from farfield.errors import ClusterLostError
from farfield.flows.dask.accelerators import NO_GPU
from farfield.flows.dask.worker_process import CONFIG, generate_security, key_environment
from farfield.steps.core.workers import Compute

_WORKER_BYTES = 3 << 29
_MAX_WORKERS = 16
_MAX_DEATHS = 30
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def worker_environments(
    compute: Compute, gpus: Sequence[dict[str, str]], cores: int, usable: int = _MAX_WORKERS
) -> list[dict[str, str]]:
    """Make an environment for each GPU's worker, and then for CPU workers, up to `usable` in all."""
    count = compute.workers or max(
        len(gpus), min(cores, usable, _MAX_WORKERS, max(1, MEMORY_LIMIT // _WORKER_BYTES))
    )
    gpus = gpus[:count]
    # A GPU's worker decodes images while the others mostly wait, so it may use more threads.
    shares = [(gpu, cores // len(gpus)) for gpu in gpus] + [(NO_GPU, cores // count)] * (count - len(gpus))
    return [
        {
            **children.KEEP_FREED_MEMORY,
            **dict.fromkeys(_THREADS, str(max(1, threads))),
            **gpu,
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        for gpu, threads in shares
    ]


@contextlib.contextmanager
def local_cluster(
    compute: Compute,
    gpus: Sequence[dict[str, str]],
    modules: Collection[str],
    usable: int = _MAX_WORKERS,
) -> Iterator[tuple[Client, int, Callable[[], int]]]:
    """Yield a client, the number of GPUs, and a function that replaces and counts workers.

    The workers that run networks (the GPUs', or else all) import `modules` as they start, which would
    otherwise hold up each one's first task.
    """
    environments = worker_environments(compute, gpus, children.usable_cores(), usable)
    has_gpu = [number < len(gpus) for number in range(len(environments))]
    lock, processes, deaths = threading.Lock(), dict[int, "subprocess.Popen[bytes]"](), 0
    with tempfile.TemporaryFile() as output, _start_scheduler(verbose=compute.verbose) as cluster:

        def revive() -> int:
            """Start the workers that are not running, and return how many there are in all."""
            nonlocal deaths
            with lock:
                for number, environment in enumerate(environments):
                    if number in processes and processes[number].poll() is None:
                        continue
                    if (deaths := deaths + (number in processes)) > _MAX_DEATHS:
                        raise ClusterLostError("The local workers keep dying. Run with --verbose to see why.")
                    processes[number] = children.spawn(
                        "farfield.flows.dask.worker_process",
                        cluster.scheduler_address,
                        str(int(has_gpu[number])),
                        *(modules if has_gpu[number] or not any(has_gpu) else ()),
                        env=environment | key_environment(cluster.security),
                        output=None if compute.verbose else output,
                    )
            return len(has_gpu)

        try:
            revive()
            with Client(cluster.scheduler_address, security=cluster.security, set_as_default=False) as client:
                yield client, sum(has_gpu), revive
        finally:
            with lock:
                environments.clear()
                for process in processes.values():
                    children.stop(process)


def _start_scheduler(*, verbose: bool) -> LocalCluster:
    """Start a scheduler with no workers, which admits only those who hold its new key."""
    with dask.config.set(CONFIG):
        cluster = LocalCluster(
            n_workers=0,
            processes=False,
            protocol="tls",
            security=generate_security(),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=0 if verbose else 100,
        )
    assert cluster.scheduler is not None
    cluster.scheduler.loop.add_callback(cluster.scheduler.http_server.stop)
    return cluster
