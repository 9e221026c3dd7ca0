"""Adding the steps that compare models, over those that have finished."""

from collections.abc import Collection
from dataclasses import dataclass, field

from farfield._utils.names import TRAIN, VAL
from farfield.steps.comparison import Correlation, Selection
from farfield.steps.core.base import Ref
from farfield.steps.core.graph import Graph
from farfield.steps.geometry import Geometry, GeometryTables
from farfield.steps.metrics import Bootstrap, IdOnly, IdOnlyBetas, Metrics, MetricsTable, Replicates
from farfield.steps.recommendation import Recommend
from farfield.steps.safety import Accuracy, Predictions
from farfield.study.inputs import StudyInputs


@dataclass
class _ModelResults:
    """What is compared of one model. Metrics go by OOD set and rival, with "" for the Mahalanobis family."""

    id_only: Ref[IdOnlyBetas]
    geometry: Ref[GeometryTables]
    accuracy: Ref[Predictions] | None
    measured: dict[tuple[str, str], tuple[Ref[MetricsTable], Ref[Replicates]]] = field(default_factory=dict)


def add_comparisons(graph: Graph, inputs: StudyInputs, available: Collection[str]) -> None:
    """Add the cross-model steps, over the models whose results are among the `available` keys."""
    if not (models := _finished_models(graph, inputs, available)):
        return

    def keys(dataset: str, rival: str) -> list[str]:
        return [pair[0].key if (pair := model.measured.get((dataset, rival))) else "" for model in models]

    measured = {case for model in models for case in model.measured}
    datasets = sorted({dataset for dataset, _ in measured}, key=lambda name: keys(name, ""))
    rivals = sorted(
        {rival for _, rival in measured if rival}, key=lambda name: [keys(d, name) for d in datasets]
    )
    cases = {
        (m, d, r): model.measured[dataset, rival]
        for m, model in enumerate(models)
        for d, dataset in enumerate(datasets)
        for r, rival in enumerate(["", *rivals])
        if (dataset, rival) in model.measured
    }
    metric = inputs.study.metric
    id_only = {m: model.id_only for m, model in enumerate(models)}
    geometry = {m: model.geometry for m, model in enumerate(models)}
    accuracy = {m: model.accuracy for m, model in enumerate(models) if model.accuracy}
    metrics = {case: pair[0] for case, pair in cases.items()}
    bootstrap = {case: pair[1] for case, pair in cases.items()}
    graph.add(Selection(id_only, geometry, accuracy, metrics, metric=metric, bootstrap=bootstrap))
    graph.add(Recommend(id_only, geometry, accuracy, metrics, metric=metric, bootstrap=bootstrap))
    if datasets and len(models) >= 3:
        graph.add(Correlation(id_only, geometry, accuracy, metrics, metric=metric))


def _finished_models(graph: Graph, inputs: StudyInputs, available: Collection[str]) -> list[_ModelResults]:
    """The distinct models that are complete. Plug-ins are never recommended, so they are left out."""
    geometry = {job.model: job.step.ref for job in graph.jobs_of(Geometry) if job.dataset == TRAIN}
    accuracy = {job.model: job.step.ref for job in graph.jobs_of(Accuracy) if job.dataset == VAL}
    models = {
        job.model: _ModelResults(job.step.ref, geometry[job.model], accuracy.get(job.model))
        for job in graph.jobs_of(IdOnly)
    }
    for job, bootstrap in zip(graph.jobs_of(Metrics), graph.jobs_of(Bootstrap), strict=True):
        if job.part not in inputs.plugins:
            models[job.model].measured[job.dataset or "", job.part or ""] = job.step.ref, bootstrap.step.ref
    # Two names for the same embeddings are one model, or the regression would test on its training rows.
    distinct: dict[str, _ModelResults] = {}
    for model in models.values():
        refs = [
            model.id_only,
            model.geometry,
            model.accuracy,
            *(ref for pair in model.measured.values() for ref in pair),
        ]
        if all(ref.key in available for ref in refs if ref):
            same = distinct.setdefault(model.id_only.key, model)
            same.measured |= model.measured
            same.accuracy = model.accuracy or same.accuracy
    return [distinct[key] for key in sorted(distinct)]
