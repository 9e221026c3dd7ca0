"""A model in words, for `init`, `plan` and the report. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farfield.features.networks.options import Feature
from farfield.features.networks.sources import FactorySource, Source, TrainedSource

UNRESOLVED = "known after `resolve`"
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclass(frozen=True)
class ModelDescription:
    """What farfield understood of a model. `width` is None until the network is resolved."""

    weights: str
    preprocessing: str
    embedding: str
    width: int | None
    head: str

    def text(self, name: str) -> str:
        facts = {**vars(self), "width": self.width or UNRESOLVED}
        return "\n".join([name, *(f"  {fact:<15}{value}" for fact, value in facts.items())])


def describe_unresolved(source: Source, feature: Feature) -> ModelDescription:
    """What the study alone says of a network."""
    preprocessing = "the factory's transform" if isinstance(source, FactorySource) else "the model's own"
    if source.preprocessing:
        preprocessing += ", with " + ", ".join(
            f"{name} {value}" for name, value in source.preprocessing.items()
        )
    embedding = UNRESOLVED
    if feature.pool:
        embedding = f"{f'`{feature.layer}`' if feature.layer else 'the last map'}, pooled by {feature.pool}"
    return ModelDescription(describe_weights(source), preprocessing, embedding, None, UNRESOLVED)


def describe_weights(source: Source, entry: str | None = None, revision: str | None = None) -> str:
    """Where the weights come from. Files go by their names alone, since a store may move."""
    if isinstance(source, TrainedSource):
        return f"{source.name}, trained by farfield"
    if source.checkpoint:
        part = entry or source.weights
        return f"{f'`{part}` of ' if part else ''}{Path(source.checkpoint).name}, in {source.name}"
    if isinstance(source, FactorySource):
        return f"as {source.name} returns them"
    if not source.pretrained:
        return f"{source.name}, with seeded random weights"
    if Path(source.name).is_absolute():
        return f"the folder {Path(source.name).name}"
    return f"{source.name} from the hub" + (f", at commit {revision[:8]}" if revision else "")


def describe_preprocessing(settings: Mapping[str, Any]) -> str:
    """timm's or transformers' settings, or the digest of a factory's file, as a phrase."""
    if "source" in settings:
        return "the factory's transform"
    if "input_size" in settings:
        channels, height, width = settings["input_size"]
        return (
            f"{height} x {width}{' grey' if channels == 1 else ''}, {settings['interpolation']}, "
            f"{settings['crop_mode']} crop of {settings['crop_pct']:g}, "
            f"mean {_numbers(settings['mean'])}, std {_numbers(settings['std'])}"
        )
    steps = []
    if "size" in settings and settings.get("do_resize", True):
        steps.append(f"resize to {_size(settings['size'])}")
        steps += [_PILLOW_FILTERS[settings["resample"]]] if "resample" in settings else []
    if "crop_pct" in settings:
        steps.append(f"crop of {settings['crop_pct']:g}")
    if "crop_size" in settings and settings.get("do_center_crop"):
        steps.append(f"center crop to {_size(settings['crop_size'])}")
    if "image_mean" in settings and "image_std" in settings and settings.get("do_normalize", True):
        steps.append(f"mean {_numbers(settings['image_mean'])}, std {_numbers(settings['image_std'])}")
    return ", ".join(steps) or "the model's own processor"


def _size(size: Any) -> str:
    if not isinstance(size, Mapping):
        return str(size)
    if size.get("height") and size.get("width"):
        return f"{size['height']} x {size['width']}"
    return " and ".join(f"a {name.replace('_', ' ')} of {value}" for name, value in size.items() if value)


def _numbers(values: Any) -> str:
    return " ".join(f"{value:.4g}" for value in (values if isinstance(values, list | tuple) else [values]))
