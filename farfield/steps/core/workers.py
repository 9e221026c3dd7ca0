"""Where a run computes: its options, and the workers that steps hand tasks to."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

from farfield.errors import InputError, require_known

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class Compute:
    """The options of a run that say where and how to compute. None of them changes a key.

    `device` runs the networks. `sweep_device` runs the analysis: `numpy`, or a torch device. A run turns
    None into `cuda` if its workers have a suitable GPU, and otherwise None means NumPy.
    """

    scheduler: str | None = None
    workers: int | None = None
    device: str = "auto"
    sweep_device: str | None = None
    compile: bool = False
    """Whether networks run under `torch.compile`."""
    engine: str = "local"
    """`local`; `prefect`, for a flow of its own; or `tasks`, within the Prefect flow that is running."""
    verbose: bool = False

    def __post_init__(self) -> None:
        require_known("device", self.device, ("auto", "cpu", "cuda", "mps"))
        require_known("sweep device", self.sweep_device or "cpu", ("numpy", "cpu", "cuda"))
        if self.workers is not None and (self.workers < 1 or self.scheduler):
            raise InputError(
                "`workers` is the size of the local cluster: at least 1, and not with a scheduler."
            )

    @property
    def analyses_on_gpu(self) -> bool:
        return self.sweep_device == "cuda"


@dataclass(frozen=True, eq=False)
class Task:
    """A node of a task graph. `function` is called with the results of `inputs`, which stay on the workers.

    Results should be arrays, or tuples or lists of them, since Dask places tasks by the sizes that it sees.
    """

    name: str
    function: Callable[..., Any]
    inputs: Sequence["Task"] = ()


class Workers:
    """Runs functions. Its `count` says how many can run at once."""

    @property
    def count(self) -> int:
        raise NotImplementedError

    @property
    def gpus(self) -> int:
        """Count the workers that are known to have a GPU."""
        return 0

    def map(
        self,
        function: Callable[[*Arguments], Result],
        calls: Sequence[tuple[*Arguments]],
        *,
        gpu: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Yield each call's index and result as it finishes. `gpu` prefers workers that have one."""
        raise NotImplementedError

    def call(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments, gpu: bool = False
    ) -> Result:
        ((_, result),) = self.map(function, [arguments], gpu=gpu)
        return result

    def run_graph(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Run these tasks and their inputs, each once. Yield each one's index and result as it finishes."""
        raise NotImplementedError


@dataclass(frozen=True)
class InProcess(Workers):
    """Runs functions in this process, one after another. Steps still cut their work into `count` parts."""

    count: int = 1

    def map(
        self,
        function: Callable[[*Arguments], Result],
        calls: Sequence[tuple[*Arguments]],
        *,
        gpu: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        return ((index, function(*call)) for index, call in enumerate(calls))

    def run_graph(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        @functools.cache
        def result(task: Task) -> Any:
            return task.function(*map(result, task.inputs))

        return enumerate(map(result, tasks))
