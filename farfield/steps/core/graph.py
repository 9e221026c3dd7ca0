"""The jobs of a study, as far as they can be known. `flows/graph.py` fills it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeVar, cast

from farfield.features.networks.description import ModelDescription
from farfield.steps.core.base import AnyJob, Job, Loaded, Ref, Step
from farfield.steps.core.outputs import Output
from farfield.storage.store import Store
from farfield.study.summary import TrimmedFrom

Kind = TypeVar("Kind", bound=Step[Output])


@dataclass
class Graph:
    """Jobs in an order in which they can run. `done` holds the keys that the store has."""

    store: Store
    done: Collection[str]
    jobs: list[AnyJob] = field(default_factory=list)
    waiting: dict[str, list[Ref[Output]]] = field(default_factory=dict)
    """For each model whose later jobs are not known yet, the outputs that their keys depend on."""
    descriptions: dict[str, ModelDescription] = field(default_factory=dict)
    trimmed: dict[str, TrimmedFrom] = field(default_factory=dict)
    """What each detector that is fitted without the strays was made from, by its name."""
    confirmed: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """The rows that reviews marked `in`, by model and set."""
    notes: list[str] = field(default_factory=list)
    """What was assumed about the models, or left out of them."""

    def add(
        self,
        step: Step[Loaded],
        model: str | None = None,
        dataset: str | None = None,
        part: str | None = None,
    ) -> Ref[Loaded]:
        self.jobs.append(Job(step, model, dataset, part))
        return step.ref

    def finished(self, ref: Ref[Loaded]) -> Loaded | None:
        """Load a job's output, or return None if it has not run."""
        return ref.load(self.store) if ref.key in self.done else None

    def jobs_of(self, kind: type[Kind]) -> Iterator[Job[Kind]]:
        return (cast(Job[Kind], job) for job in self.jobs if isinstance(job.step, kind))
