"""timm's networks, from the hub or from a local checkpoint."""

import json
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config
from torch import Tensor, nn

from farfield.errors import InputError, suggestion
from farfield.features.backbones.checkpoints import load_weights, read_checkpoint
from farfield.features.backbones.hub import pin
from farfield.features.backbones.network import Network
from farfield.features.backbones.sources import (
    Source,
)

_HUB = ("hf-hub:", "hf_hub:")
_WEIGHT_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


def canonical_name(name: str, *, pretrained: bool) -> str:
    """Today's name of a timm model, or an error with a suggestion."""
    if name.startswith(_HUB):
        return name
    name = timm.models.get_deprecated_models().get(name, name)
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        known = timm.list_pretrained() if tag else timm.list_models()
        raise InputError(f"timm has no model {name!r}. {suggestion(name, known)}")
    if (tag or pretrained) and not timm.is_model_pretrained(name):
        tags = timm.list_pretrained(f"{architecture}.*")
        hint = suggestion(name, tags) if tags else "Give a `checkpoint:`."
        raise InputError(f"timm has no pretrained weights named {name!r}. {hint}")
    return name


def create(source: Source, **extra: Any) -> tuple[Any, str | None]:
    """The timm model, with the hub's weights if it is to have them, and their commit."""
    from_hub = source.pretrained and not source.checkpoint
    name, commit = canonical_name(source.name, pretrained=from_hub), None
    arguments = {**source.arguments, **extra}
    if name.startswith(_HUB):
        commit = pin(name[len(_HUB[0]) :], source.revision, ["config.json"])
        name = f"{name}@{commit}"
        config = timm.models.load_model_config_from_hf(name[len(_HUB[0]) :])[0]
    else:
        found = timm.get_pretrained_cfg(name, allow_unregistered=True)
        config = found.to_dict() if found else {}
        if from_hub and (repository := config.get("hf_hub_id")):
            files = (*_WEIGHT_FILES, *filter(None, [config.get("hf_hub_filename")]))
            commit = pin(repository, source.revision, files)
            arguments["pretrained_cfg_overlay"] = {"hf_hub_id": f"{repository}@{commit}"}
    if (size := source.preprocessing.get("input_size")) and config.get("fixed_input_size"):
        arguments["img_size"] = size
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(arguments.pop("seed", 0))  # random weights must be repeatable
        return timm.create_model(name, pretrained=from_hub, **arguments), commit


def load(source: Source) -> Network:
    model, commit = create(source)
    classes = None
    if source.checkpoint:
        weights = read_checkpoint(source.checkpoint)
        if (count := _class_count(model, weights)) != model.num_classes:
            model, _ = create(source, num_classes=count)
        load_weights(model, weights, source.checkpoint)
    elif source.pretrained and not source.name.startswith(_HUB) and (subset := infer_imagenet_subset(model)):
        classes = ImageNetInfo(subset).label_names()
    name = model.pretrained_cfg.get("architecture", source.name)
    return adapt(model, name, data_config(model, source.preprocessing), head_classes=classes, revision=commit)


def data_config(model: nn.Module, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's own evaluation preprocessing, with the study's changes."""
    config = resolve_data_config({}, model=model, use_test_size=changes.get("use_test_size", False))
    config |= {name: value for name, value in changes.items() if name in config}
    if size := changes.get("input_size"):
        config["input_size"] = (3, size, size)
    return dict(json.loads(json.dumps(config)))


def adapt(model: Any, architecture: str, config: Mapping[str, Any], **details: Any) -> Network:
    def run(images: Tensor) -> tuple[Tensor, Tensor]:
        last_map = model.forward_features(images)
        return last_map, model.forward_head(last_map, pre_logits=True)

    head = model.get_classifier()
    fields = {
        "module": model.eval(),
        "run": run,
        "transform": create_transform(**config),
        "architecture": architecture,
        "preprocessing": config,
        "head": head if isinstance(head, nn.Module) else None,  # a distilled network has two
        "logits": model,
        "prefix_tokens": getattr(model, "num_prefix_tokens", 0),
        "maps_are_channels_last": getattr(model, "output_fmt", None) == "NHWC",
    }
    return Network(**fields | details)


def _class_count(model: Any, weights: Mapping[str, Tensor]) -> int:
    """How many classes a checkpoint's own head has. 0 if it has none."""
    heads = model.get_classifier()
    head = heads[0] if isinstance(heads, tuple) else heads
    names = [name for name, module in model.named_modules() if module is head]
    declared = model.pretrained_cfg.get("classifier") or ()
    names += [declared] if isinstance(declared, str) else list(declared)
    matches = [key for key in weights for name in names if f".{key}".endswith(f".{name}.weight")]
    shallowest = min(matches, key=len, default=None)
    return len(weights[shallowest]) if shallowest else 0
