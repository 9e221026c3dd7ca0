"""The network behind a model of a run, for embedding new images as the run's own were."""

import dataclasses
import functools
from typing import TYPE_CHECKING

from farfield._utils.names import INNER_LAYER, TRAIN, VAL
from farfield.errors import InputError
from farfield.features.backbone import Backbone, stored_decoding
from farfield.features.networks.sources import TrainedSource
from farfield.query.view import View
from farfield.steps.networks import Resolve
from farfield.steps.training import Train

if TYPE_CHECKING:
    from farfield.query.results import Results


def backbone_of(results: "Results", model: str, *, with_inner_layer: bool) -> Backbone | None:
    """Describe a model's network, with the absolute paths of its files. Precomputed embeddings have none."""
    view = results.view
    if not view.entry(Resolve, model):
        return None
    resolved, val = view.load(Resolve, model), view.summary.datasets[VAL]
    source, read_weights = resolved.source, None
    if isinstance(source, TrainedSource):
        read_weights = functools.partial(_trained_weights, view, model)
    elif source.checkpoint or not resolved.name:  # the store knows local files by digest alone
        study = results.definition
        entry = next((entry for entry in study.models if entry.name == model), None) if study else None
        if study is None or entry is None:
            raise InputError(
                f"{model} was loaded from local files, which only its study file names. Give that, "
                "not the store."
            )
        local = entry.source(study.folder)
        folder = local.folder if entry.factory else None
        source = dataclasses.replace(source, name=local.name, checkpoint=local.checkpoint, folder=folder)
    backbone = resolved.backbone(source, stored_decoding(val.exif_rotation, val.pixel_range), read_weights)
    if with_inner_layer:
        return backbone.replace(
            features=(resolved.feature, view.load(Resolve, model, None, INNER_LAYER).feature)
        )
    return backbone


def _trained_weights(view: View, model: str) -> bytes:
    return view.load(Train, model, TRAIN).weights
