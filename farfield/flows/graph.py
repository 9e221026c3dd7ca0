"""The whole pipeline. Each `add_` function stands beside the steps that it adds, in `farfield.steps`."""

from collections.abc import Collection

from farfield._utils.names import FUSED, VAL
from farfield.errors import require_known
from farfield.flows.run import Plan, distinct, missing_jobs
from farfield.steps.comparison import add_comparisons
from farfield.steps.core.graph import Graph
from farfield.steps.datasets import IndexedSets, add_indexes
from farfield.steps.descriptions import describe_model, describe_waiting
from farfield.steps.embedding.models import add_network_model
from farfield.steps.few_shot import add_few_shot
from farfield.steps.fits import add_fits
from farfield.steps.fused import add_fused_scores, with_inner_layer
from farfield.steps.geometry import add_ablations, add_geometry
from farfield.steps.heads import add_head
from farfield.steps.metrics import IdOnly, add_metrics
from farfield.steps.plugin_detectors import add_plugins
from farfield.steps.precomputed import add_imports
from farfield.steps.reviews import add_review_record
from farfield.steps.rivals import add_rivals
from farfield.steps.rows import ModelGraph
from farfield.steps.safety import add_accuracy, add_probes, add_sensitivity
from farfield.steps.scores import add_scores
from farfield.steps.strays import add_leak_checks, note_copies_and_strays, record_confirmed
from farfield.steps.trimmed import add_trimmed
from farfield.steps.tuning import add_beta_tuning, add_grid_search
from farfield.study import Model
from farfield.study.inputs import StudyInputs


def plan_study(inputs: StudyInputs, models: Collection[str] = (), failed: Collection[str] = ()) -> Plan:
    """Lay out the whole study. `models`, if any, limits the work, and `failed` keys are not tried again."""
    names = [model.name for model in inputs.study.models]
    for name in models:
        require_known("model", name, names)
    chosen: set[str | None] = {name for name in models or names if name not in inputs.faults}
    if not chosen.isdisjoint(inputs.networks):
        chosen.add(None)  # the steps of the image sets
    graph = build_graph(inputs)
    todo = [job for job in missing_jobs(graph, failed) if job.model in chosen]
    add_comparisons(graph, inputs, available={*graph.done, *(job.key for job in todo)})
    todo += [job for job in missing_jobs(graph, failed) if job.step.crosses_models]
    return Plan(graph, distinct(todo))


def build_graph(inputs: StudyInputs) -> Graph:
    """Lay out each model's own jobs."""
    graph = Graph(inputs.store, inputs.store.keys())
    indexed = add_indexes(graph, inputs.images)  # screen -> index
    add_review_record(graph, inputs)
    for model in inputs.study.models:
        if model.name in inputs.faults:
            continue
        if embedded := add_model(graph, inputs, model, indexed):
            add_analysis(embedded)
        elif not model.embeddings:
            describe_waiting(graph, inputs, model)
    note_copies_and_strays(graph)
    return graph


def add_model(graph: Graph, inputs: StudyInputs, model: Model, indexed: IndexedSets) -> ModelGraph | None:
    """Add the steps that give a model's rows. Return None while their keys are not known."""
    if model.embeddings:
        return add_imports(graph, inputs, model.name)  # index, import
    return add_network_model(graph, inputs, model, indexed)  # train -> resolve -> embed


def add_analysis(model: ModelGraph) -> None:
    """Add all that is computed from one model's embeddings."""
    describe_model(model)
    record_confirmed(model)
    fits = add_fits(model)  # moments -> fit, at each beta
    scores = add_scores(model, fits)  # md, rmd and mmd of each set
    add_metrics(model, scores)  # metrics, bootstrap
    add_beta_tuning(model, scores)

    head = add_head(model)
    entries = add_grid_search(model, head)  # tune, on the tuning sets
    rivals = add_rivals(model, entries, head)  # rival_fit -> rival_score
    plugins, fused = add_plugins(model, entries, head), {}
    if layered := with_inner_layer(model):  # resolve -> embed the inner layer
        fused[FUSED] = add_fused_scores(layered)  # fused_fit -> fused_scales -> rival_score
    # strays -> shortlist -> trim -> fit -> rival_score
    trimmed, default = add_trimmed(layered or model, scores, rivals | fused, entries, head)
    few_shot = add_few_shot(model, default)  # few_shot_fit -> rival_score
    for name, rival_scores in (rivals | plugins | fused | trimmed | few_shot).items():
        add_metrics(model, rival_scores, name)
    add_leak_checks(model)  # twins

    add_accuracy(model, fits, head)
    add_sensitivity(model, head)
    add_geometry(model, fits)
    add_ablations(model, fits)  # directions -> ablation
    model.add(IdOnly(id=scores[VAL]))
    add_probes(model)  # head -> probe
