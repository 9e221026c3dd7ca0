"""timm's networks: from the hub, from a local checkpoint, or as farfield trained them."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config
from torch import Tensor, nn
from torchvision.transforms import Grayscale

from farfield.errors import InputError
from farfield.features.networks.checkpoints import load_weights, pin_commit, read_checkpoint, select_weights
from farfield.features.networks.description import (
    ModelDescription,
    describe_preprocessing,
    describe_unresolved,
    describe_weights,
    match_head,
)
from farfield.features.networks.network import Network
from farfield.features.networks.options import HUB_PREFIXES, Feature
from farfield.features.networks.sources import Source, TimmSource, TrainedSource
from farfield.features.networks.timm_names import canonical_name

_WEIGHT_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


def create(source: Source, **extra: Any) -> tuple[Any, str | None]:
    """Create the timm model, with the hub's weights if the source asks for them. Also return their commit."""
    from_hub = source.pretrained and not source.checkpoint
    name, commit = canonical_name(source.name, pretrained=from_hub), None
    arguments = {**source.arguments, **extra}
    if name.startswith(HUB_PREFIXES):
        commit = pin_commit(name[len(HUB_PREFIXES[0]) :], source.revision, ["config.json"])
        name = f"{name}@{commit}"
        config = timm.models.load_model_config_from_hf(name[len(HUB_PREFIXES[0]) :])[0]
    else:
        published = timm.get_pretrained_cfg(name, allow_unregistered=True)
        config = published.to_dict() if published else {}
        if from_hub and (repository := config.get("hf_hub_id")):
            files = (*_WEIGHT_FILES, *filter(None, [config.get("hf_hub_filename")]))
            commit = pin_commit(repository, source.revision, files)
            arguments["pretrained_cfg_overlay"] = {"hf_hub_id": f"{repository}@{commit}"}
    if (size := source.preprocessing.get("input_size")) and config.get("fixed_input_size"):
        arguments["img_size"] = size
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(arguments.pop("seed", 0))  # random weights must be repeatable
        try:
            return timm.create_model(name, pretrained=from_hub, **arguments), commit
        except TypeError as error:
            raise InputError(f"timm cannot build {source.name} with these `arguments`: {error}.") from error


def load(source: Source) -> Network:
    """Load the network of a `TimmSource` or a `TrainedSource`."""
    if isinstance(source, TrainedSource):
        return _load_trained(source)
    model, commit = create(source)
    name = model.pretrained_cfg.get("architecture", source.name)
    if source.checkpoint:
        return _load_checkpoint(source, model, name, commit)
    config = _for_channels(data_config(model, source.preprocessing), source.arguments.get("in_chans", 3))
    if not source.pretrained:
        return adapt(model, name, config, revision=commit)
    published = model.pretrained_cfg.get("num_classes", 1000)
    if model.num_classes not in (0, published, published - model.pretrained_cfg.get("label_offset", 0)):
        no_head = "`num_classes` replaces the pretrained head by a random one"
        return adapt(model, name, config, revision=commit, head=None, no_head=no_head)
    classes = None if source.name.startswith(HUB_PREFIXES) else imagenet_classes(model)
    return adapt(model, name, config, head_classes=classes, revision=commit)


def imagenet_classes(model: nn.Module) -> list[str] | None:
    """List the WordNet id of each logit, if the pretrained head has the size of an ImageNet subset."""
    subset = infer_imagenet_subset(model)
    return ImageNetInfo(subset).label_names() if subset else None


def _load_checkpoint(source: Source, model: Any, name: str, commit: str | None) -> Network:
    """Load a local file's weights, and rebuild the model for its numbers of classes and channels."""
    assert source.checkpoint
    checkpoint = read_checkpoint(source.checkpoint)
    heads = _head_names(model)
    weights = select_weights(checkpoint, model, source.weights, heads)
    head = next((weights.tensors[key] for head in heads if (key := f"{head}.weight") in weights.tensors), ())
    first_conv = weights.tensors.get(f"{model.pretrained_cfg.get('first_conv')}.weight")
    channels = source.arguments.get("in_chans", 3)
    changes = {} if len(head) == model.num_classes else {"num_classes": len(head)}
    if "in_chans" not in source.arguments and first_conv is not None and first_conv.shape[1:2] == (1,):
        channels = changes["in_chans"] = 1
    if changes:
        model, _ = create(source, **changes)
    config = _for_channels(data_config(model, source.preprocessing), channels)
    conflicts = _unused_settings(checkpoint.settings, source, model, name, config)
    try:
        notes = load_weights(model, weights, heads)
    except InputError as error:
        raise InputError(" ".join([str(error), *conflicts])) from None
    details = {"entry": weights.entry, "notes": notes, "conflicts": lambda: conflicts}
    return adapt(model, name, config, revision=commit, **details)


def data_config(model: nn.Module, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Look up the published weights' evaluation preprocessing, and apply the study's changes."""
    config = resolve_data_config({}, model=model, use_test_size=changes.get("use_test_size", False))
    config |= {name: value for name, value in changes.items() if name in config}
    if size := changes.get("input_size"):
        config["input_size"] = (3, size, size)
    return dict(json.loads(json.dumps(config)))


def _for_channels(config: dict[str, Any], channels: int) -> dict[str, Any]:
    """Adapt the preprocessing to a network with 1 input channel, and refuse all but 1 and 3."""
    if channels == 3:
        return config
    if channels != 1:
        raise InputError(
            f"This network takes {channels} channels, and farfield gives it 3, or 1 for grey. Use a "
            "`factory:` "
            "whose transform makes them."
        )
    grey = {name: [round(statistics.fmean(config[name]), 6)] for name in ("mean", "std")}
    return config | grey | {"input_size": [1, *config["input_size"][1:]]}


def _unused_settings(
    saved: Mapping[str, Any], source: Source, model: Any, architecture: str, config: Mapping[str, Any]
) -> list[str]:
    """Describe the checkpoint's training settings that are not in use, and that the study leaves open."""
    conflicts = []
    trained_as = str(saved.get("model"))
    trained_as = timm.models.get_deprecated_models().get(trained_as, trained_as).partition(".")[0]
    if trained_as != architecture and timm.is_model(trained_as):
        conflicts.append(f"The checkpoint was trained as `timm: {trained_as}`, not as {architecture}.")
    size = saved.get("input_size") or saved.get("img_size")
    trained_with = {
        name: saved.get(name) for name in ("mean", "std", "crop_pct", "crop_mode", "interpolation")
    }
    trained_with["input_size"] = size[-1] if isinstance(size, list | tuple) else size
    used = {**config, "input_size": config["input_size"][-1]}
    differing = {}
    for name, value in trained_with.items():
        value = json.loads(json.dumps(value, default=lambda _: None))
        if value and name not in source.preprocessing and value != used[name]:
            differing[name] = value * 3 if isinstance(value, list) and len(value) == 1 else value
    if differing:
        conflicts.append(
            f"The checkpoint was trained with `{_as_yaml(differing)}`, but timm's default is "
            f"`{_as_yaml({name: used[name] for name in differing})}`. Add the one that you want to the model."
        )
    arguments = dict(saved["model_kwargs"]) if isinstance(saved.get("model_kwargs"), Mapping) else {}
    poolings = [
        getattr(part, name, None) for part in model.modules() for name in ("pool_type", "global_pool")
    ]
    if isinstance(pooling := saved.get("gp"), str) and pooling and pooling not in poolings:
        arguments["global_pool"] = pooling
    if unset := {name: value for name, value in arguments.items() if name not in source.arguments}:
        conflicts.append(
            f"The checkpoint was trained with `arguments: {{{_as_yaml(unset)}}}`. Add that to the model, "
            "or the values that you want."
        )
    return conflicts


def _as_yaml(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}: {list(value) if isinstance(value, tuple) else value}" for name, value in settings.items()
    )


def adapt(model: Any, architecture: str, config: Mapping[str, Any], **details: Any) -> Network:
    """Wrap a timm model as a `Network`. `config` is its preprocessing, and `details` override fields."""

    def run(images: Tensor) -> tuple[Tensor, Tensor]:
        last_map = model.forward_features(images)
        return last_map, model.forward_head(last_map, pre_logits=True)

    transform = create_transform(**config)
    if config["input_size"][0] == 1:
        transform.transforms.insert(0, Grayscale())
    head = model.get_classifier()
    has_two_heads = not isinstance(head, nn.Module) and model.num_classes
    fields = {
        "module": model.eval(),
        "run": run,
        "transform": transform,
        "architecture": architecture,
        "preprocessing": config,
        "head": head if isinstance(head, nn.Module) and not isinstance(head, nn.Identity) else None,
        "no_head": "the network averages two classifiers"
        if has_two_heads
        else "its weights have no classifier",
        "logits": model,
        "prefix_tokens": getattr(model, "num_prefix_tokens", 0),
        "first_token_is_register": getattr(model, "cls_token", True) is None,
        "maps_are_channels_last": getattr(model, "output_fmt", None) == "NHWC",
    }
    return Network(**fields | details)


def _head_names(model: Any) -> list[str]:
    """List the names of the classifier's layers. A distilled network has two."""
    heads = model.get_classifier()
    heads = heads if isinstance(heads, tuple) else (heads,)
    names = [name for name, module in model.named_modules() if any(module is head for head in heads)]
    declared = model.pretrained_cfg.get("classifier") or ()
    return names + ([declared] if isinstance(declared, str) else list(declared))


def _load_trained(source: Source) -> Network:
    """Load a network that farfield trained, from the safetensors file in `source.checkpoint`."""
    from farfield.anchoring.anchored import Anchored
    from farfield.anchoring.architectures import load_trained

    assert source.checkpoint
    model, card = load_trained(source.checkpoint)
    inner = model.network if isinstance(model, Anchored) else model
    network = adapt(inner, card.architecture, card.preprocessing, head_classes=card.classes)
    if not isinstance(model, Anchored):
        return network
    return dataclasses.replace(network, module=model.eval(), logits=model, views=model.views, inner=inner)


def preview(name: str, train_classes: Sequence[str]) -> ModelDescription:
    """Describe a pretrained model from timm's own records, without downloading or allocating weights."""
    source = TimmSource(name)
    if name.startswith(HUB_PREFIXES):
        return describe_unresolved(source, Feature())
    with torch.device("meta"):
        model = timm.create_model(canonical_name(name, pretrained=True))
    network = adapt(model, name, data_config(model, {}))
    if network.head is None:
        head = f"none: {network.no_head}"
    elif len(train_classes) < 2:
        head = f"{model.num_classes:,} logits"
    else:
        head = match_head(model.num_classes, imagenet_classes(model) or (), train_classes).description
    return ModelDescription(
        describe_weights(source),
        describe_preprocessing(network.preprocessing),
        network.default_embedding,
        model.head_hidden_size,
        head,
    )
