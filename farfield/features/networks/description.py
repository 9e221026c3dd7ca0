"""Describing a model, and matching its logits to the train classes. This module does not import torch."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farfield.errors import abbreviate, pluralise
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import FactorySource, Source, TrainedSource

UNRESOLVED = "known after the first run"
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

_MAX_CLASSES_LISTED = 12
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ModelDescription:
    """A model's weights, preprocessing and embedding, in words.

    `width` is None until the network is resolved.
    """

    weights: str
    preprocessing: str
    embedding: str
    width: int | None
    head: str

    def text(self, name: str) -> str:
        """Format the description under the model's name, with one fact on each line."""
        facts = {**vars(self), "width": self.width or UNRESOLVED}
        return "\n".join([name, *(f"  {fact:<15}{value}" for fact, value in facts.items())])


def describe_unresolved(source: Source, feature: Feature) -> ModelDescription:
    """Describe a network from the study alone, before it has been loaded."""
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
    """Say where the weights come from. Files go by their names alone, since a store may move."""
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
    """Put timm's or transformers' preprocessing settings, or a factory's, into a phrase."""
    if "source" in settings:
        return "the factory's transform"
    settings = settings.get("data_config", settings)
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


@dataclass(frozen=True)
class HeadMatch:
    """The index of each train class's logit, or None if some class has none, and the same in words."""

    columns: list[int] | None
    description: str
    is_surprising: bool = False
    """Whether the head may well have been meant for these classes, so that a note is due."""


def match_head(count: int, logit_classes: Sequence[str], train_classes: Sequence[str]) -> HeadMatch:
    """Match logits to train classes by name. `logit_classes` names the `count` logits, or is empty."""
    logits = pluralise(count, "logit")
    column = {name: index for index, name in enumerate(logit_classes)}
    missing = [name for name in train_classes if name not in column]
    if not missing:
        columns = [column[name] for name in train_classes]
        uses = Counter(logit_classes)
        if repeated := [name for name in train_classes if uses[name] > 1]:
            description = (
                f"not used, since several of its {logits} share the name of a train class: "
                f"{abbreviate(repeated, 3)}. Tell them apart with `head_classes:`"
            )
            return HeadMatch(None, description, is_surprising=True)
        share = "all" if count == len(columns) else f"{len(columns):,}"
        return HeadMatch(columns, f"{logits}, {share} of them train classes")
    if len(missing) < len(train_classes):
        return HeadMatch(
            None,
            f"not used, since its {logits} lack {len(missing):,} of the {len(train_classes):,} train "
            "classes: "
            f"{abbreviate(missing, 3)}. Rename those, leave them out with `classes:`, or set "
            "`linear_probe: true`",
            is_surprising=True,
        )
    if logit_classes:
        description = f"not used, since its {logits} name other classes: {abbreviate(logit_classes, 3)}"
    else:
        description = f"not used, since nothing names the classes of its {logits}"
    if count != len(train_classes):
        return HeadMatch(None, description + ("" if logit_classes else ". `head_classes:` does"))
    return HeadMatch(
        None, f"{description}. Train has as many: {_head_classes_hint(train_classes)}", is_surprising=True
    )


def _head_classes_hint(train_classes: Sequence[str]) -> str:
    """Say how to name the logits with `head_classes:`."""
    if len(train_classes) <= _MAX_CLASSES_LISTED:
        listed = json.dumps(list(train_classes), ensure_ascii=False)
        return f"if the logits are in this order, add `head_classes: {listed}`"
    advice = "list them in the order of the logits, in a file given as `head_classes:`"
    if len(train_classes) == _IMAGENET_CLASSES:
        return f"{advice}, or for ImageNet set `label_space: imagenet-1k`"
    return advice
