"""Describing each model for `plan`, with its notes, from the study and from stored records alone."""

from farfield._utils.names import TRAIN
from farfield.features.networks.description import (
    ModelDescription,
    describe_preprocessing,
    describe_unresolved,
    describe_weights,
)
from farfield.features.networks.sources import TrainedSource
from farfield.steps.core.graph import Graph
from farfield.steps.heads import match_logits
from farfield.steps.networks import ResolvedNetwork
from farfield.steps.rows import ROWS, ModelGraph
from farfield.study import Model
from farfield.study.inputs import StudyInputs


def describe_waiting(graph: Graph, inputs: StudyInputs, model: Model) -> None:
    """Describe a model from its study entry alone, while its network is not yet trained or resolved."""
    source, _ = inputs.networks[model.name]
    if model.training:
        source = TrainedSource(source.name, preprocessing=source.preprocessing)
    graph.descriptions.setdefault(model.name, describe_unresolved(source, model.feature))


def describe_model(model: ModelGraph) -> None:
    """Record a model's weights, preprocessing, embedding and head, with notes on what was assumed."""
    resolved = model.resolved
    head, head_deserves_note = _describe_head(model)
    notes = [*resolved.notes] if resolved else []
    if head_deserves_note:
        notes.append(f"its head: {head}.")
    model.graph.notes += [f"{model.name}: {note}" for note in notes]
    if resolved is None:
        width = model.inputs.embeddings[model.name][TRAIN].file.widths[ROWS]
        description = ModelDescription("none", "none", "precomputed", width, head)
    else:
        description = ModelDescription(
            _describe_weights(model, resolved),
            describe_preprocessing(resolved.identity.preprocessing),
            resolved.embedding or "",
            resolved.width,
            head,
        )
    model.graph.descriptions[model.name] = description


def _describe_weights(model: ModelGraph, resolved: ResolvedNetwork) -> str:
    source, _ = model.inputs.networks[model.name]
    if resolved.identity.kind == TrainedSource.kind:
        source = resolved.source
    digest = resolved.identity.weights[:8]
    return f"{describe_weights(source, resolved.entry, resolved.revision)} (digest {digest})"


def _describe_head(model: ModelGraph) -> tuple[str, bool]:
    """Describe the head, or why there is none. Also return whether that is likely to surprise the user."""
    study = model.inputs.study
    names_given = model.name in model.inputs.head_classes
    if len(model.train.labels.names) < 2:
        return "not used, since train has no classes", False
    probe = ". A linear probe stands in" if study.linear_probe else ""
    if model.logits is None:
        reason = model.resolved.no_head if model.resolved else "not every set has logits of one width"
        unused = ", so `head_classes` is not used" if names_given else ""
        return f"none{unused}: {reason}{probe}", names_given
    match = match_logits(model, model.logits)
    if match.columns is not None:
        return match.description, match.is_surprising
    if model.resolved is None:
        return match.description + probe, True  # logits were saved to be used
    source, _ = model.inputs.networks[model.name]
    is_random = not source.pretrained and not source.checkpoint
    return match.description + probe, names_given or (match.is_surprising and not is_random)
