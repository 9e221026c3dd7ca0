"""Sending something large to each worker once, for all of a client's tasks to use.

It travels as a worker plugin, which the scheduler also gives to workers that join later. A future would
draw the tasks to the workers that hold it, and Dask would drop and send again its other copies.
"""

import contextlib
import threading
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from distributed import Client, Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker

Value = TypeVar("Value")


@dataclass(frozen=True)
class Shared(Generic[Value]):
    """The name under which tasks find a value that `share` has sent."""

    name: str

    def use(self) -> AbstractContextManager[Value]:
        """Borrow the value, within a task. A worker's threads take turns."""
        holder: Any = get_worker().plugins[self.name]
        borrowed: AbstractContextManager[Value] = holder.use()
        return borrowed


def share(client: Client, open_value: Callable[[], AbstractContextManager[Value]]) -> Shared[Value]:
    """Send `open_value` to every worker. Each enters it at first use, and exits it when the client goes."""
    name = f"farfield-{uuid.uuid4().hex}"
    client.register_plugin(_Remover(name, client.id), name=name)
    client.register_plugin(_Holder(open_value), name=name)
    return Shared(name)


def worker_folder() -> str:
    """Return the running worker's scratch folder, which Dask purges after a worker has been killed."""
    return get_worker().local_directory


class _Holder(WorkerPlugin):
    """Keeps the value on a worker."""

    def __init__(self, open_value: Callable[[], AbstractContextManager[Any]]) -> None:
        self._open_value = open_value

    def setup(self, worker: Worker) -> None:
        self._lock, self._stack, self._value = threading.Lock(), contextlib.ExitStack(), None

    @contextlib.contextmanager
    def use(self) -> Any:
        with self._lock:
            if self._value is None:
                self._value = self._stack.enter_context(self._open_value())
            yield self._value

    def teardown(self, worker: Worker) -> None:
        threading.Thread(target=self._close).start()  # the event loop must not wait for a running task

    def _close(self) -> None:
        with self._lock:
            self._stack.close()
            self._value = None


class _Remover(SchedulerPlugin):
    """Takes the value off the cluster when its client disconnects, as it also does when it is killed."""

    def __init__(self, name: str, client: str) -> None:
        self._name, self._client = name, client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            scheduler.loop.add_callback(self._remove, scheduler)

    async def _remove(self, scheduler: Scheduler) -> None:
        if self._name in scheduler.plugins:
            scheduler.remove_plugin(self._name)
        if self._name in scheduler.worker_plugins:
            await scheduler.unregister_worker_plugin(None, self._name)
