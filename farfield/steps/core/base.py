"""What a step is: a frozen dataclass whose fields give its key, with a body and a typed output."""

import dataclasses
import functools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform, get_args, get_origin, overload

from farfield._utils.hashing import Json
from farfield.steps.core.outputs import Output
from farfield.steps.core.workers import Compute, InProcess, Workers
from farfield.storage.catalog import Catalog, Entry
from farfield.storage.records import Recipe
from farfield.storage.store import Store

Out = TypeVar("Out", bound=Output, covariant=True)
Loaded = TypeVar("Loaded", bound=Output)
SomeStep = TypeVar("SomeStep", bound="Step[Output]", covariant=True)


@dataclass(frozen=True)
class Ref(Generic[Out]):
    """A stored output's key and type. Only this travels to a worker, never the step that made it."""

    key: str
    output: type[Out]

    def load(self, store: Store) -> Out:
        return self.output.load(store.open(self.key))


def unkeyed() -> Any:
    """Declare a field that the step reads but that stays out of its key, such as a file's path."""
    return field(metadata={"keyed": False})


def unread() -> Any:
    """Declare a parent that enters the key but that the step does not read, so it need not be stored."""
    return field(metadata={"read": False})


def inline() -> Any:
    """Declare a mapping, each of whose items is a setting."""
    return field(metadata={"inline": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(unkeyed, unread, inline))
class Step(Generic[Out]):
    """One kind of stored result. Subclasses become frozen, keyword-only dataclasses.

    A field of type `Ref` is a parent, and a mapping of them gives the roles `field part`. Any other field is
    a setting. A parent of None stays out of the key, and so does a setting that has its default: so a new
    field with a default leaves old keys unchanged. Raise `version` when the result changes. Subclasses that
    give no `name` are variants of one stored step.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    output: ClassVar[type[Any]]

    exclusive: ClassVar[str | None] = None
    """A lock's name. Steps that share it run one at a time, since each fills the workers or their memory."""
    fills_a_machine: ClassVar[bool] = False
    """It uses all the cores of one machine, so its batches run one at a time except on a remote cluster."""
    expands_graph: ClassVar[bool] = False
    """Its output enters later keys, so the graph grows once it has run."""
    crosses_models: ClassVar[bool] = False
    """It compares whichever models have finished, so it runs after them."""
    takes_hours: ClassVar[bool] = False
    """It waits until all else that can run has."""
    per_beta: ClassVar[bool] = False
    """Its parts are betas."""
    cause_when_new: ClassVar[str] = "not computed yet"

    def __init_subclass__(cls, name: str | None = None, version: int = 1) -> None:
        super().__init_subclass__()
        if name:
            cls.name, cls.version = name, version
            (cls.output,) = get_args(cls.__dict__["__orig_bases__"][-1])
        dataclass(frozen=True, kw_only=True, eq=False)(cls)

    def run(self, ctx: "RunContext") -> Out:
        """Compute the output, on a worker."""
        raise NotImplementedError

    @classmethod
    def run_batch(cls, jobs: "Sequence[Job[Self]]", ctx: "RunContext") -> None:
        """Compute and save a batch. Override this to share work among its jobs, or to fan it out."""
        ctx.workers.call(_run_each, [job.step for job in jobs], ctx)

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        """Return a grouping key. Jobs of one class with equal keys go to `run_batch` together."""
        return model, dataset

    def check(self) -> None:
        """Raise `InputError` for a mistake that can be detected before any long work."""

    def cause_when_changed(self, old: Recipe) -> str | None:
        """Explain why this replaces the result of `old`, or return None to let `plan` compare the recipes."""
        return None

    def samples(self) -> int:
        """Count the samples of the data set that this step records, if it does. Workers are sized by them."""
        return 0

    def files(self) -> list[str]:
        """List some files that the step reads outside the store, to check that a cluster can see them."""
        return []

    def imports(self) -> list[str]:
        """List the slow modules that workers should import as they start."""
        return []

    @classmethod
    def entries(cls, catalog: Catalog) -> list[Entry]:
        """List a catalog's entries for this step."""
        return [entry for entry in catalog.entries if entry.step == cls.name]

    @functools.cached_property
    def recipe(self) -> Recipe:
        settings: dict[str, Json] = {}
        for item in _fields(type(self), parents=False):
            value = getattr(self, item.name)
            if item.metadata.get("inline"):
                settings |= value
            elif _is_keyed(item) and (item.default is MISSING or value != item.default):
                settings[item.name] = value
        parents = {role: ref.key for role, ref, item in self._refs() if _is_keyed(item)}
        return Recipe(self.name, self.version, settings, parents)

    @functools.cached_property
    def inputs(self) -> list[str]:
        """List the keys of all that the step reads from the store: its parents, and then unkeyed inputs."""
        refs = sorted(self._refs(), key=lambda entry: not _is_keyed(entry[2]))
        return [ref.key for _, ref, item in refs if item.metadata.get("read", True)]

    @property
    def ref(self) -> Ref[Out]:
        return Ref(self.recipe.key, self.output)

    def _refs(self) -> Iterator[tuple[str, Ref[Output], "dataclasses.Field[Any]"]]:
        for item in _fields(type(self), parents=True):
            value = getattr(self, item.name)
            if isinstance(value, Mapping):
                for part, ref in value.items():
                    words = part if isinstance(part, tuple) else (part,)
                    yield " ".join(map(str, (item.name, *words))), ref, item
            elif value is not None:
                yield item.name, value, item


def _is_keyed(item: "dataclasses.Field[Any]") -> bool:
    return bool(item.metadata.get("keyed", True))


def _fields(step: Any, *, parents: bool) -> list["dataclasses.Field[Any]"]:
    return [item for item in dataclasses.fields(step) if _holds_refs(item.type) == parents]


def _holds_refs(annotation: object) -> bool:
    return get_origin(annotation) is Ref or any(map(_holds_refs, get_args(annotation)))


def _run_each(steps: Sequence[Step[Output]], ctx: "RunContext") -> None:
    for step in steps:
        if not ctx.store.has(step.recipe.key):
            ctx.save(step, step.run(ctx))


@dataclass(frozen=True, eq=False)
class Job(Generic[SomeStep]):
    """A step under its display names. `part` tells apart several of one step, such as its betas."""

    step: SomeStep
    model: str | None
    dataset: str | None
    part: str | None

    @property
    def key(self) -> str:
        return self.step.recipe.key

    @property
    def slot(self) -> tuple[str, str | None, str | None, str | None]:
        """Return the job's catalog entry: its step, model, data set and part."""
        return self.step.name, self.model, self.dataset, self.part

    @property
    def title(self) -> str:
        return label(self.step.name, self.model, self.dataset)


AnyJob = Job[Step[Output]]


def label(step: str, model: str | None, dataset: str | None) -> str:
    """Name a step in a message, such as `embed resnet18 / val`."""
    return f"{step} {' / '.join(filter(None, (model, dataset)))}".strip()


@dataclass(frozen=True)
class RunContext:
    """The store, workers and options that a step runs with. `stop` is set when the run is interrupted."""

    store: Store
    workers: Workers = field(default_factory=InProcess)
    compute: Compute = field(default_factory=Compute)
    stop: threading.Event = field(default_factory=threading.Event)
    images_embedded: list[int] = field(default_factory=list)

    def __reduce__(self) -> tuple[object, ...]:
        """Send a worker only the store and the options. It runs any further tasks in its own process."""
        return RunContext, (self.store, InProcess(), self.compute)

    @overload
    def load(self, ref: Ref[Loaded]) -> Loaded: ...
    @overload
    def load(self, ref: Ref[Loaded] | None) -> Loaded | None: ...
    def load(self, ref: Ref[Loaded] | None) -> Loaded | None:
        return ref.load(self.store) if ref else None

    def save(self, step: Step[Output], output: Output) -> None:
        assert isinstance(output, step.output), f"{step.name} must give a {step.output.__name__}"
        output.save(self.store, step.recipe)
