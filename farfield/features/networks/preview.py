"""Describing a timm model from its architecture alone, without downloading or allocating its weights."""

from collections.abc import Sequence

import timm
import torch

from farfield.features.networks import from_timm
from farfield.features.networks.description import (
    ModelDescription,
    describe_preprocessing,
    describe_unresolved,
    describe_weights,
)
from farfield.features.networks.head_classes import match_head
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TimmSource
from farfield.features.networks.timm_names import HUB_PREFIXES, canonical_name


def preview(name: str, train_classes: Sequence[str]) -> ModelDescription:
    """What timm declares of a pretrained model. `resolve` checks it in the first run."""
    source = TimmSource(name)
    if name.startswith(HUB_PREFIXES):
        return describe_unresolved(source, Feature())
    with torch.device("meta"):
        model = timm.create_model(canonical_name(name, pretrained=True))
    network = from_timm.adapt(model, name, from_timm.data_config(model, {}))
    if network.head is None:
        head = f"none: {network.no_head}"
    elif len(train_classes) < 2:
        head = f"{model.num_classes:,} logits"
    else:
        head = match_head(
            model.num_classes, from_timm.imagenet_classes(model) or (), train_classes
        ).description
    return ModelDescription(
        describe_weights(source),
        describe_preprocessing(network.preprocessing),
        network.default_embedding,
        model.head_hidden_size,
        head,
    )
