"""Jobs, and what a step is given to do them with."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from farfield.storage.records import Recipe
from farfield.storage.store import Artifact, Store

Result = TypeVar("Result")
Slot = tuple[str, str | None, str | None, str | None]


@dataclass(frozen=True, eq=False)
class Job:
    """One artifact that a study needs, under its display names.

    `inputs` holds the recipe's parents, and artifacts that are read without entering the key because their
    content does. `context` holds what else must stay out of the key, such as where files lie. Jobs with the
    same `batch` are done in one pass.
    """

    recipe: Recipe
    model: str | None
    dataset: str | None
    part: str | None
    inputs: Mapping[str, str]
    context: Mapping[str, Any]
    batch: tuple[Any, ...]

    @property
    def key(self) -> str:
        return self.recipe.key

    @property
    def step(self) -> str:
        return self.recipe.step

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.recipe.settings

    @property
    def slot(self) -> Slot:
        return self.step, self.model, self.dataset, self.part

    def open(self, store: Store, role: str) -> Artifact:
        return store.open(self.inputs[role])


def label(step: str, model: str | None, dataset: str | None) -> str:
    """`embed resnet18 / val`."""
    return f"{step} {' / '.join(filter(None, (model, dataset)))}".strip()


class Workers(Protocol):
    """Where the fine work runs."""

    @property
    def count(self) -> int: ...

    def map(
        self, function: Callable[..., Result], calls: Sequence[tuple[Any, ...]], *, gpu: bool = False
    ) -> Iterator[tuple[int, Result]]:
        """Each call's index and result, as it finishes. `gpu` prefers workers that have one."""


@dataclass(frozen=True)
class InProcess:
    """Workers that are this process, for calling steps without Dask."""

    count: int = 1

    def map(
        self, function: Callable[..., Result], calls: Sequence[tuple[Any, ...]], *, gpu: bool = False
    ) -> Iterator[tuple[int, Result]]:
        return ((index, function(*call)) for index, call in enumerate(calls))


@dataclass(frozen=True)
class Compute:
    """Where to compute. None of it changes a key.

    `device` runs the networks. `sweep_device` is a torch device for the sweep's products, or None for NumPy.
    """

    scheduler: str | None = None
    workers: int | None = None
    device: str = "auto"
    sweep_device: str | None = None


@dataclass(frozen=True)
class Workshop:
    """What a step works with. `stop` is set when the run is interrupted."""

    store: Store
    workers: Workers = field(default_factory=InProcess)
    compute: Compute = Compute()
    stop: threading.Event = field(default_factory=threading.Event)
    embedded: list[int] = field(default_factory=list)

    def call(self, function: Callable[..., Result], *arguments: Any, gpu: bool = False) -> Result:
        return next(self.workers.map(function, [arguments], gpu=gpu))[1]
