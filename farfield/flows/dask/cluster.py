"""Handing tasks to Dask, after checking that its workers can do them, and never waiting in vain."""

import contextlib
import functools
import importlib.metadata
import itertools
import logging
import math
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import Client, Event, Future, KilledWorker

from farfield.errors import ClusterLostError, FarfieldError, InputError, TransientError, abbreviate, explain
from farfield.features.data.files import open_raw
from farfield.flows.dask.accelerators import find_gpus
from farfield.flows.dask.allocator import keep_freed_memory
from farfield.flows.dask.local_cluster import local_cluster
from farfield.flows.resources import has_large_sweep, usable_workers, with_sweep_device
from farfield.flows.run import Plan, Run
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Arguments, Compute, Result, Task, Workers
from farfield.storage.leases import Lease, job_lease
from farfield.storage.store import Store

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
WORKER_SECONDS = 60
QUEUED_WORKER_SECONDS = 3600
_ASK_SECONDS = 2
_CHECK_SECONDS = 300
_ORDERED_CALLS_PER_THREAD = 4  # so that the other workers go on while one call is slow


@dataclass(frozen=True)
class DaskWorkers(Workers):
    """The workers of a Dask cluster. `watch` counts their threads, and raises if none are left."""

    client: Client
    gpu_slots: int
    watch: Callable[[], int]
    stop: threading.Event = field(default_factory=threading.Event)

    @property
    def count(self) -> int:
        return self.watch()

    @property
    def gpus(self) -> int:
        return self.gpu_slots

    def map(
        self,
        function: Callable[[*Arguments], Result],
        calls: Sequence[tuple[*Arguments]],
        *,
        gpu: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Submit only a few calls for each worker at a time, so that a failure stops the rest at once."""
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        pending: dict[Future[Result], int] = {}
        waiting = list(enumerate(calls))[::-1]
        try:
            while waiting or pending:
                max_pending = 2 * self.watch()  # asked each time, since workers come and go
                while waiting and len(pending) < max_pending:
                    number, call = waiting.pop()
                    future = self._submit(function, call, gpu)
                    pending[future] = number
                    future.add_done_callback(finished.put)
                yield from self._take_finished(finished, pending)
        finally:
            for future in pending:
                future.release()

    def run_graph(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Submit the whole graph. Dask moves results between workers, and computes lost ones again."""
        graph: dict[Any, Any] = {}

        @functools.cache
        def add(task: Task) -> tuple[str, int]:
            # Each key is a group of its own. Dask deals out a large group regardless of where its inputs lie.
            key = f"{task.name}-{uuid.uuid4().hex}", 0
            graph[key] = (_Call(task.function, ()), *map(add, task.inputs))
            return key

        keys = list(map(add, tasks))
        futures = self.client.get(graph, keys, sync=False, fifo_timeout="0 ms")  # earlier graphs go first
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        pending = {future: number for number, future in enumerate(futures)}
        try:
            for future in futures:
                future.add_done_callback(finished.put)
            while pending:
                self.watch()
                yield from self._take_finished(finished, pending)
        finally:
            for future in pending:
                future.release()

    def _take_finished(
        self, finished: "queue.SimpleQueue[Future[Result]]", pending: "dict[Future[Result], int]"
    ) -> Iterator[tuple[int, Result]]:
        """Wait briefly for a call to finish. If one does, remove it from `pending` and yield its result."""
        if self.stop.is_set():
            raise FarfieldError("The run was stopped.")
        try:
            future = finished.get(timeout=0.25)
        except queue.Empty:
            return
        result = _result(future)
        future.release()  # or Dask would compute it again if its worker died
        yield pending.pop(future), result

    def map_in_order(
        self,
        function: Callable[[*Arguments], Result],
        calls: Iterable[tuple[*Arguments]],
        *,
        gpu: bool = False,
    ) -> Generator[Result, None, None]:
        """Yield each call's result, or raise its error, in order. `calls` is read only a little ahead."""
        pending: deque[Future[Result]] = deque()
        waiting = iter(calls)
        try:
            while True:
                room = max(0, _ORDERED_CALLS_PER_THREAD * self.watch() - len(pending))
                pending.extend(self._submit(function, call, gpu) for call in itertools.islice(waiting, room))
                if not pending:
                    return
                finished = threading.Event()
                pending[0].add_done_callback(functools.partial(_set, finished))
                while not finished.wait(0.25):
                    self.watch()
                yield _result(pending.popleft())
        finally:
            for future in pending:
                future.release()

    def _submit(self, function: Callable[..., Result], call: tuple[Any, ...], gpu: bool) -> "Future[Result]":
        resources = {"GPU": 1} if gpu and self.gpus else None
        # Wrapped, or Dask would walk through the arguments in search of futures and tasks.
        future: Future[Result] = self.client.submit(_Call(function, call), pure=False, resources=resources)
        return future


def _set(event: threading.Event, _future: object) -> None:
    event.set()


class _Call:
    """A function with its arguments, hidden from Dask."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments
        self.__name__ = getattr(function, "__name__", "call").strip("_")

    def __call__(self, *inputs: Any) -> Any:
        keep_freed_memory()
        return self._function(*self._arguments, *inputs)


def _result(future: "Future[Result]") -> Result:
    try:
        return future.result()  # type: ignore[no-any-return,unused-ignore]
    except KilledWorker:
        raise FarfieldError(
            "Each worker that took this task died, perhaps for lack of memory. Try fewer --workers."
        ) from None
    except CancelledError:
        raise TransientError("The Dask scheduler dropped a task, or the connection to it was lost.") from None


@contextlib.contextmanager
def open_context(run: Run) -> Iterator[tuple[RunContext, Lease]]:
    """Take a lease on the store, start the workers, and yield the steps' `RunContext` with the lease."""
    with (
        job_lease(run.store, remote=bool(run.compute.scheduler)) as lease,
        open_workers(run, lease) as workers,
    ):
        yield with_sweep_device(run.plan(), RunContext(run.store, workers, run.compute, workers.stop)), lease


@contextlib.contextmanager
def open_workers(run: Run, lease: Lease) -> Iterator[DaskWorkers]:
    """Connect to the run's scheduler and check its workers, or else start a local cluster."""
    compute, plan = run.compute, run.plan()
    if compute.scheduler:
        problems = functools.partial(_access_problems, run.store, lease.path, _files(run))
        with remote_workers(compute, problems) as workers:
            yield workers
        return
    devices = find_gpus() if _wants_gpu(plan, compute) else []
    if not devices and "cuda" in (compute.device, compute.sweep_device):
        raise InputError("CUDA was asked for, but torch finds no GPU here. Try --device auto.")
    modules = {module for job in plan.todo for module in job.step.imports()}
    usable = usable_workers(plan, len(devices))
    with _dask_logging(compute), local_cluster(compute, devices, modules, usable) as (client, gpus, watch):
        yield DaskWorkers(client, gpus, watch)


@contextlib.contextmanager
def remote_workers(compute: Compute, find_problems: Callable[[], list[str]]) -> Iterator[DaskWorkers]:
    """Connect to a scheduler, wait for a worker, and check the cluster. Each worker runs `find_problems`."""
    assert compute.scheduler
    with _dask_logging(compute), _connect(compute.scheduler) as client:
        timeout = _worker_timeout(client)
        with _holding_a_worker(client, timeout):
            gpus = _check(client, compute, find_problems)
        yield DaskWorkers(client, gpus, _Watcher(client, timeout, needs_gpu=bool(gpus)))


@contextlib.contextmanager
def _dask_logging(compute: Compute) -> Iterator[None]:
    """Silence Dask's log, unless the run is verbose."""
    with contextlib.ExitStack() as stack:
        if not compute.verbose:
            dask_log = logging.getLogger("distributed")
            stack.callback(dask_log.setLevel, dask_log.level)
            dask_log.setLevel(logging.CRITICAL + 1)
        yield


def _wants_gpu(plan: Plan, compute: Compute) -> bool:
    """Return whether a GPU would have work. Finding one takes as long as importing torch."""
    asked = "cuda" in (compute.device, compute.sweep_device)
    sweeps = compute.sweep_device is None and has_large_sweep(plan)
    return asked or (compute.device != "cpu" and (plan.runs_networks or sweeps))


def _worker_timeout(client: Client) -> float:
    """Choose the seconds to wait for a worker. A cluster manager such as dask-jobqueue may queue for one."""
    manager = client.get_metadata(["cluster-manager-info"], default={}).get("type", "LocalCluster")
    return WORKER_SECONDS if manager.endswith("LocalCluster") else QUEUED_WORKER_SECONDS


def _connect(address: str) -> Client:
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Give it as tcp://HOST:PORT."
        ) from None


class _Watcher:
    """Counts the threads of someone else's cluster, and raises once it has had no usable worker too long."""

    def __init__(self, client: Client, timeout: float, *, needs_gpu: bool) -> None:
        self._client, self._timeout, self._needs_gpu = client, timeout, needs_gpu
        self._lock = threading.Lock()
        self._asked_at = -math.inf
        self._waited = 0.0
        self._threads = 1

    def __call__(self) -> int:
        with self._lock:
            if (elapsed := time.monotonic() - self._asked_at) > _ASK_SECONDS:
                self._asked_at = time.monotonic()
                workers = self._workers()
                self._threads = max(1, sum(threads for threads, _ in workers))
                fit = any(has_gpu or not self._needs_gpu for _, has_gpu in workers)
                # Time in which no step was waiting does not count.
                self._waited = 0 if fit else self._waited + min(elapsed, 2 * _ASK_SECONDS)
        if self._waited > self._timeout:
            raise ClusterLostError(
                f"The cluster has had no fit worker for {self._timeout:g} s. Run again when it has: "
                "finished work is kept."
            )
        return self._threads

    def _workers(self) -> list[tuple[int, bool]]:
        """List each worker's number of threads, and whether it has a GPU."""
        with contextlib.suppress(Exception):  # a scheduler that is gone has no workers either
            if self._client.status == "running":
                workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
                return [(worker["nthreads"], bool(worker["resources"].get("GPU"))) for worker in workers]
        return []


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


def _check(client: Client, compute: Compute, find_problems: Callable[[], list[str]]) -> int:
    """Check that the cluster can do the work, and count the GPUs that it will use."""

    def installed() -> str | None:  # nested, so that it travels by value to where farfield may be missing
        import importlib.metadata

        try:
            __import__("farfield")
            return importlib.metadata.version("farfield")
        except ImportError:
            return None

    ours = importlib.metadata.version("farfield")
    versions = {"the scheduler": client.run_on_scheduler(installed), **client.run(installed)}
    problems = [
        f"{host} has {f'farfield {reply}' if reply else 'no farfield'}; install {ours}"
        for host, reply in versions.items()
        if reply != ours
    ]
    workers = client.scheduler_info(n_workers=-1)["workers"]
    with_gpu = [address for address, worker in workers.items() if worker["resources"].get("GPU")]
    if not problems:
        needs = client.run(find_problems)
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
    return problems + file_problems(files)


def file_problems(files: Sequence[str]) -> list[str]:
    """Name, on a worker, the first of these files that it cannot read."""
    for file in files:
        try:
            if not Path(file).is_dir():
                open_raw(file).close()
        except Exception:
            return [f"cannot read {file}; the data must have the same path on every machine"]
    return []


def _has_device(device: str) -> bool:
    from farfield.features.extraction.devices import choose_device

    try:
        choose_device(device)
    except InputError:
        return False
    return True
