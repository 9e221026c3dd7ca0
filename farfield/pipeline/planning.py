"""What a study needs, and which of it the store lacks."""

from collections.abc import Collection
from dataclasses import dataclass

from farfield.errors import require_known
from farfield.pipeline.analysis_graph import Analysis
from farfield.pipeline.comparison_graph import compare_models
from farfield.pipeline.embedding_graph import embed_images, import_embeddings, index_images
from farfield.pipeline.graph import Graph
from farfield.pipeline.jobs import Job
from farfield.pipeline.survey import Survey

CROSS_MODEL = ("selection", "correlation")
GATES = ("screen", "train", "resolve")
"""The steps whose outputs enter other keys, so that the graph grows once they have run."""


@dataclass(frozen=True)
class Plan:
    """`todo` holds the missing jobs of the chosen models that can still run, each key once."""

    graph: Graph
    todo: list[Job]


def make_plan(survey: Survey, models: Collection[str] = (), failed: Collection[str] = ()) -> Plan:
    """Lay out the whole study. `models`, if any, limits the work; `failed` keys are not tried again."""
    names = [model.name for model in survey.study.models]
    for name in models:
        require_known("model", name, names)
    graph = Graph(survey.store, survey.store.keys())
    indexed, unscreened = index_images(graph, survey)
    for model in survey.study.models:
        if model.name in survey.faults:
            continue
        found = (
            import_embeddings(graph, survey, model)
            if model.embeddings
            else embed_images(graph, survey, model, indexed, unscreened)
        )
        if found:
            Analysis(graph, survey, model.name, found[0]).add_all(found[1])

    chosen = set(models or names) - set(survey.faults)
    uses_images = bool(chosen & set(survey.networks))
    lost, todo = set(failed), dict[str, Job]()
    for job in graph.jobs:
        if job.key not in graph.done:
            if not lost.isdisjoint(job.inputs.values()):
                lost.add(job.key)
            if job.key not in lost and (job.model in chosen or (job.model is None and uses_images)):
                todo.setdefault(job.key, job)

    for job in compare_models(graph, survey, {*graph.done, *todo}):
        if job.key not in graph.done and job.key not in lost:
            todo[job.key] = job
    return Plan(graph, list(todo.values()))
