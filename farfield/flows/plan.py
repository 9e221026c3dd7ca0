"""What a study needs, and which of it the store lacks."""

from collections.abc import Collection
from dataclasses import dataclass

from farfield.errors import require_known
from farfield.flows.graph import build_graph
from farfield.steps.core.base import AnyJob
from farfield.steps.core.graph import Graph
from farfield.steps.cross_model import add_comparisons
from farfield.study.inputs import StudyInputs


@dataclass(frozen=True)
class Plan:
    """`todo` holds the missing jobs of the chosen models that can still run, each key once."""

    graph: Graph
    todo: list[AnyJob]

    @property
    def runs_networks(self) -> bool:
        """Whether a network will run, now or once the graph has grown."""
        return any(job.step.exclusive == "network" or job.step.expands_graph for job in self.todo)


def make_plan(inputs: StudyInputs, models: Collection[str] = (), failed: Collection[str] = ()) -> Plan:
    """Lay out the whole study. `models`, if any, limits the work; `failed` keys are not tried again."""
    names = [model.name for model in inputs.study.models]
    for name in models:
        require_known("model", name, names)
    chosen: set[str | None] = {name for name in models or names if name not in inputs.faults}
    if not chosen.isdisjoint(inputs.networks):
        chosen.add(None)  # the steps of the image sets

    graph = build_graph(inputs)
    lost, todo = set(failed), dict[str, AnyJob]()
    for job in graph.jobs:
        if job.key in graph.done:
            continue
        if not lost.isdisjoint(job.step.inputs):
            lost.add(job.key)
        if job.key not in lost and job.model in chosen:
            todo.setdefault(job.key, job)

    add_comparisons(graph, inputs, available={*graph.done, *todo})
    for job in graph.jobs:
        if job.step.crosses_models and job.key not in graph.done and job.key not in lost:
            todo[job.key] = job
    return Plan(graph, list(todo.values()))
