"""The jobs of a study, as far as they can be known."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from farfield.features.datasets.listing import Labels
from farfield.pipeline.image_sets import Role
from farfield.pipeline.jobs import Job
from farfield.pipeline.table import STEPS
from farfield.storage.records import Recipe
from farfield.storage.store import Store


@dataclass
class Graph:
    """Jobs in an order in which they can run. `waiting` gives each model's jobs whose outputs key the
    rest."""

    store: Store
    done: Collection[str]
    jobs: list[Job] = field(default_factory=list)
    waiting: dict[str, list[Job]] = field(default_factory=dict)

    def add(
        self,
        step: str,
        model: str | None = None,
        dataset: str | None = None,
        part: str | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        parents: Mapping[str, Job | None] | None = None,
        reads: Mapping[str, Job | None] | None = None,
        context: Mapping[str, Any] | None = None,
        batch: tuple[Any, ...] | None = None,
    ) -> Job:
        """Add a job. Only `settings` and `parents` enter its key. By default its batch is its (model,
        dataset)."""
        parent_keys, read_keys = (
            {role: job.key for role, job in (jobs or {}).items() if job} for jobs in (parents, reads)
        )
        recipe = Recipe(step, STEPS[step].version, settings or {}, parent_keys)
        together = (step, *((model, dataset) if batch is None else batch))
        self.jobs.append(Job(recipe, model, dataset, part, parent_keys | read_keys, context or {}, together))
        return self.jobs[-1]

    def record(self, job: Job) -> Mapping[str, Any] | None:
        """What a job found out, if it has run."""
        return self.store.open(job.key).record if job.key in self.done else None


@dataclass(frozen=True)
class Embedded:
    """One model's embedding of one data set."""

    role: Role
    job: Job
    index: Job
    labels: Labels


@dataclass(frozen=True)
class Logits:
    """Where a model's logits come from, and each one's class if that is known.

    `resolve` holds the head's weights. Without it, the logits are stored beside the embeddings.
    """

    count: int
    classes: list[str] | None
    resolve: Job | None = None
    network: str | None = None
