"""The end of the graph: the jobs that compare models.

Display names must stay out of keys, so these jobs number their parents, in an order that the keys decide.
The roles are `id_only M`, `geometry M`, `accuracy M`, `metrics M D R` and `bootstrap M D R`, for model M,
OOD set D and rival R. Rival 0 is the Mahalanobis family.
"""

from collections.abc import Collection

from farfield._utils.names import TRAIN, VAL
from farfield.pipeline.graph import Graph
from farfield.pipeline.jobs import Job
from farfield.pipeline.survey import Survey

_OF_A_MODEL = {"id_only": None, "geometry": TRAIN, "accuracy": VAL}
_OF_A_SET = ("metrics", "bootstrap")

Own = dict[tuple[str, str | None, str | None], Job]
"""One model's jobs, by step, data set and part."""


def compare_models(graph: Graph, survey: Survey, available: Collection[str]) -> list[Job]:
    """Add the cross-model jobs, over the models whose results are among the `available` keys."""
    models = _finished(graph, survey, available)
    if not models:
        return []
    measured = {(dataset, part) for own in models for step, dataset, part in own if step == "metrics"}

    def keys(dataset: str | None, part: str | None) -> list[str]:
        return [job.key if (job := own.get(("metrics", dataset, part))) else "" for own in models]

    datasets = sorted({dataset for dataset, _ in measured if dataset}, key=lambda name: keys(name, None))
    rivals = sorted(
        {part for _, part in measured if part}, key=lambda name: [keys(d, name) for d in datasets]
    )
    parents: dict[str, Job | None] = {}
    for m, own in enumerate(models):
        parents |= {f"{step} {m}": own.get((step, dataset, None)) for step, dataset in _OF_A_MODEL.items()}
        for d, dataset in enumerate(datasets):
            for r, part in enumerate([None, *rivals]):
                parents |= {f"{step} {m} {d} {r}": own.get((step, dataset, part)) for step in _OF_A_SET}
    settings = {"metric": survey.study.metric}
    added = [graph.add("selection", settings=settings, parents=parents)]
    if datasets and len(models) >= 3:
        measures = {role: job for role, job in parents.items() if not role.startswith("bootstrap")}
        added.append(graph.add("correlation", settings=settings, parents=measures))
    return added


def _finished(graph: Graph, survey: Survey, available: Collection[str]) -> list[Own]:
    """A user's own detector is never recommended, so neither it nor its failure counts here."""
    by_model: dict[str | None, Own] = {}
    for job in graph.jobs:
        if (job.step, job.dataset) in _OF_A_MODEL.items() or (
            job.step in _OF_A_SET and job.part not in survey.plugins
        ):
            by_model.setdefault(job.model, {})[job.step, job.dataset, job.part] = job
    # Two names for the same embeddings are one model, or the regression would test on its training rows.
    distinct: dict[str, Own] = {}
    for own in by_model.values():
        if all(job.key in available for job in own.values()):
            distinct.setdefault(own["id_only", None, None].key, {}).update(own)
    return [distinct[key] for key in sorted(distinct)]
