"""Handing fine work to Dask, without ever waiting for workers that will not come."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Future, KilledWorker

from farfield.errors import ClusterLostError, FarfieldError, InputError, TransientError
from farfield.flows.dask.local_cluster import local_cluster
from farfield.flows.dask.preflight import check_cluster
from farfield.flows.state import Run
from farfield.steps.base import RunContext
from farfield.steps.workers import Arguments, Compute, Result, Workers
from farfield.storage.leases import Lease

CONNECT_SECONDS = 10
WORKER_SECONDS = 60


@dataclass(frozen=True)
class DaskWorkers(Workers):
    """The workers of a Dask cluster. While waiting it calls `check_alive`, which raises if none are left."""

    client: Client
    slots: int
    has_gpus: bool
    check_alive: Callable[[], None]
    stop: threading.Event = field(default_factory=threading.Event)

    @property
    def count(self) -> int:
        return self.slots

    def map(
        self,
        function: Callable[[*Arguments], Result],
        calls: Sequence[tuple[*Arguments]],
        *,
        gpu: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Only a few calls are in flight for each worker, so a failure stops the rest at once."""
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        flying: dict[Future[Result], int] = {}
        waiting = list(enumerate(calls))[::-1]
        resources = {"GPU": 1} if gpu and self.has_gpus else None
        try:
            while waiting or flying:
                while waiting and len(flying) < 2 * self.count:
                    number, call = waiting.pop()
                    # Wrapped, or Dask would walk through the arguments in search of futures and tasks.
                    future = self.client.submit(_Call(function, call), pure=False, resources=resources)
                    flying[future] = number
                    future.add_done_callback(finished.put)
                if self.stop.is_set():
                    raise FarfieldError("The run was stopped.")
                try:
                    future = finished.get(timeout=0.25)
                except queue.Empty:
                    self.check_alive()
                    continue
                yield flying.pop(future), _result(future)
        finally:
            for future in flying:
                future.release()


class _Call:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments, self.__name__ = function, arguments, function.__name__.strip("_")

    def __call__(self) -> Any:
        return self._function(*self._arguments)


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
def open_context(state: Run, compute: Compute, *, verbose: bool) -> Iterator[tuple[RunContext, Lease]]:
    """Take a lease on the store and open the workers, and yield what steps run with."""
    with (
        state.leased(remote=bool(compute.scheduler)) as lease,
        open_workers(state, compute, lease, verbose=verbose) as workers,
    ):
        yield RunContext(state.inputs.store, workers, compute, workers.stop), lease


@contextlib.contextmanager
def open_workers(state: Run, compute: Compute, lease: Lease, *, verbose: bool) -> Iterator[DaskWorkers]:
    """The workers of `compute.scheduler`, once they are known to be fit, or else a local cluster's."""
    with contextlib.ExitStack() as stack:
        if not verbose:
            chatter = logging.getLogger("distributed")
            stack.callback(chatter.setLevel, chatter.level)
            chatter.setLevel(logging.CRITICAL + 1)
        if compute.scheduler:
            client = stack.enter_context(_connect(compute.scheduler))
            count, gpus = check_cluster(client, state, compute, lease, WORKER_SECONDS)
            check_alive = _watcher(client, needs_gpu=bool(gpus))
        else:
            loaders = {module for job in state.plan().todo for module in job.step.imports()}
            address, count, gpus, check_alive = stack.enter_context(
                local_cluster(compute, loaders, verbose=verbose)
            )
            if not gpus and "cuda" in (compute.device, compute.sweep_device):
                raise InputError("CUDA was asked for, but this machine shows no GPU. Try --device auto.")
            client = stack.enter_context(_connect(address))
        yield DaskWorkers(client, count, bool(gpus), check_alive)


def _connect(address: str) -> Client:
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Give it as tcp://HOST:PORT."
        ) from None


def _watcher(client: Client, *, needs_gpu: bool) -> Callable[[], None]:
    last_seen = last_asked = time.monotonic()

    def check_alive() -> None:
        nonlocal last_seen, last_asked
        if (now := time.monotonic()) - last_asked > 5:
            last_seen += max(0, now - last_asked - 6)  # time in which nobody was waiting does not count
            last_asked = now
            with contextlib.suppress(Exception):  # a scheduler that is gone has no workers either
                workers = (
                    client.scheduler_info(n_workers=-1)["workers"].values()
                    if client.status == "running"
                    else ()
                )
                if any(worker["resources"].get("GPU") or not needs_gpu for worker in workers):
                    last_seen = now
        if last_asked - last_seen > WORKER_SECONDS:
            raise ClusterLostError(
                f"The cluster has had no fit worker for {WORKER_SECONDS} s. Run again when it has: "
                "finished work is kept."
            )

    return check_alive
