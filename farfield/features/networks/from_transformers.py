"""Vision models from transformers, with their own image processors."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn

from farfield.errors import InputError, abbreviate, suggestion
from farfield.features.data.labels import imagenet_synsets
from farfield.features.networks.checkpoints import pin_commit, refuse_placeholder, unused_note
from farfield.features.networks.conflicts import ADAPTER_FILE, MERGE_ADAPTER, unapplied_options
from farfield.features.networks.network import Network, ProcessorTransform
from farfield.features.networks.sources import Source

_SETTINGS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
    "data_config",  # of a timm network
)
_TIMM_CLASSIFIER = "TimmWrapperForImageClassification"


def load(source: Source) -> Network:
    """Load a model and its image processor, from the hub or from a folder that `save_pretrained` wrote."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    commit = None if Path(source.name).is_dir() else pin_commit(source.name, source.revision, ["config.json"])
    if commit is None:
        _check_folder(Path(source.name))

    def pretrained(kind: Any, **arguments: Any) -> Any:
        arguments |= {"revision": commit, "trust_remote_code": False}
        try:
            return kind.from_pretrained(source.name, local_files_only=True, **arguments)
        except OSError:
            return kind.from_pretrained(source.name, **arguments)

    config = pretrained(transformers.AutoConfig)
    _change_config(config, source)
    saved_as = (config.architectures or [""])[0]
    classifies = saved_as.endswith("ForImageClassification")
    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    if saved_as == "CLIPVisionModelWithProjection":
        kind = transformers.CLIPVisionModelWithProjection
    model, report = pretrained(
        kind, config=config, output_loading_info=True, ignore_mismatched_sizes=True, dtype=torch.float32
    )
    notes = _check_loading(model, report, source.name)
    processor = pretrained(transformers.AutoImageProcessor, config=config)
    _check_processor(processor, source.name, commit)
    extra = _change_preprocessing(processor, model, source)
    is_grey = getattr(config, "num_channels", 3) == 1
    head = _last_linear(getattr(model, "classifier", model)) if classifies else None

    def outputs(images: Tensor) -> tuple[Any, Tensor | None]:
        """Return the base model's output, and the model's own embedding if it has one."""
        if head is not None:
            return _classifier_input(model, head, images, extra)
        call = getattr(model, "get_image_features", model)  # CLIP's image tower, with its projection
        output = call(pixel_values=images, **extra)
        return output, output.get("image_embeds", output.get("pooler_output"))

    def run(images: Tensor) -> tuple[Tensor | None, Tensor]:
        output, pooled = outputs(images)
        last_map = output.last_hidden_state if head is None else output[0]
        embedding = last_map[:, 0] if pooled is None else pooled
        if (token := getattr(output, "cls_token_value", None)) is not None:
            last_map = torch.cat([token, last_map.flatten(2).mT], 1)
        return last_map, embedding

    def conflicts() -> Iterator[str]:
        yield from unapplied_options(source.preprocessing, settings)
        if transformers.utils.find_adapter_config_file(source.name, revision=commit):
            yield f"{source.name} holds an adapter beside its network. {MERGE_ADAPTER}"

    def save(folder: str) -> None:
        model.save_pretrained(folder)
        pretrained(transformers.AutoImageProcessor, config=config).save_pretrained(folder)

    tower = getattr(model, "vision_model", model).base_model
    has_token = any(name.endswith(("cls_token", "class_embedding")) for name, _ in tower.named_parameters())
    settings = json.loads(processor.to_json_string())
    network = Network(
        module=model.eval(),
        run=run,
        transform=ProcessorTransform(processor, is_grey),
        architecture=config.model_type,
        preprocessing={name: settings[name] for name in _SETTINGS if settings.get(name) is not None},
        head=head,
        logits=lambda images: model(pixel_values=images, **extra).logits,
        head_classes=_class_names(config.id2label or {}) if classifies else None,
        revision=commit,
        prefix_tokens=has_token + getattr(config, "num_register_tokens", 0),
        save=save,
        saved_tensors=lambda: revert_weight_conversion(model, model.state_dict()),
        has_pooled_output=lambda images: outputs(images[:1])[1] is not None,
        default_embedding="the classifier's input" if head else "the model's pooled output",
        no_head=f"{saved_as or 'the model'} is not a plain image classifier",
        notes=notes,
        conflicts=lambda: list(conflicts()),
        has_separate_class_token=has_token and config.model_type == "cvt",
    )
    return _with_timms_forward(network, model.timm_model) if saved_as == _TIMM_CLASSIFIER else network


def _with_timms_forward(network: Network, model: Any) -> Network:
    """Read a wrapped timm classifier through timm, since its wrapper returns only the logits."""
    from farfield.features.networks.from_timm import adapt

    inner = adapt(model, network.architecture, network.preprocessing["data_config"])
    names = ("run", "head", "no_head", "default_embedding", "has_pooled_output")
    layout = ("prefix_tokens", "first_token_is_register", "maps_are_channels_last")
    return dataclasses.replace(network, **{name: getattr(inner, name) for name in (*names, *layout)})


def _check_folder(folder: Path) -> None:
    """Refuse a folder that lacks a config or a processor, or holds placeholders for its weights."""
    from transformers.utils import is_timm_local_checkpoint

    if not (folder / "config.json").is_file():
        if (folder / ADAPTER_FILE).is_file():
            raise InputError(f"{folder} holds an adapter, and no network. {MERGE_ADAPTER}")
        raise InputError(f"{folder} has no config.json, so it is not a folder that `save_pretrained` wrote.")
    if not any(folder.glob("*processor_config.json")) and not is_timm_local_checkpoint(str(folder)):
        raise InputError(f"{folder} has no image processor. Save it there too, with its `save_pretrained`.")
    for file in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        refuse_placeholder(file)


def _check_processor(processor: Any, name: str, commit: str | None) -> None:
    """Refuse the model type's usual processor, which transformers gives for a name that it does not know.

    It is right if the saved name is its own in transformers 4, which ends in `FeatureExtractor`.
    """
    from transformers.models.auto.image_processing_auto import get_image_processor_config

    loaded = type(processor).__name__
    saved = get_image_processor_config(name, revision=commit, local_files_only=True).get(
        "image_processor_type"
    )
    if saved and not loaded.startswith(
        re.sub("(FeatureExtractor|ImageProcessor).*", "ImageProcessor", saved)
    ):
        raise InputError(
            f"The image processor of {name} is a {saved}, which transformers does not have. Set "
            "`image_processor_type` in its preprocessor_config.json to a current name, or use a `factory:`."
        )


def _change_config(config: Any, source: Source) -> None:
    """Apply the study's `arguments` to the model's config."""
    for name, value in source.arguments.items():
        if not hasattr(config, name):
            raise InputError(
                f"The config of {source.name} has no {name!r}. {suggestion(name, config.to_dict())}"
            )
        try:
            setattr(config, name, float(value) if isinstance(getattr(config, name), float) else value)
        except (TypeError, ValueError, StrictDataclassError):
            raise InputError(f"The config of {source.name} does not take {value!r} for {name!r}.") from None


def _check_loading(model: Any, report: Mapping[str, Any], name: str) -> list[str]:
    """Refuse a model with weights left random, and return notes on what was left out."""
    missing = sorted(report["missing_keys"])
    lacking = [key for key in missing if "pooler" not in key] + sorted(
        key for key, *_ in report["mismatched_keys"]
    )
    if lacking:
        raise InputError(
            f"{name} lacks weights that its architecture needs, or has them in another shape: "
            f"{abbreviate(lacking, 3)}."
        )
    if missing:
        model.pooler = None  # it would be random, so the class token stands in for it
    if unused := sorted(report["unexpected_keys"]):
        return [unused_note(unused)]
    return []


def _last_linear(module: nn.Module) -> nn.Linear | None:
    return next((layer for layer in reversed(list(module.modules())) if isinstance(layer, nn.Linear)), None)


def _class_names(id2label: Mapping[Any, str]) -> list[str] | None:
    """List the class of each logit. A config may hold them in text order: 0, 1, 10, 11, 2."""
    by_number = {int(number): str(name) for number, name in id2label.items()}
    if sorted(by_number) != list(range(len(by_number))):
        return None
    names = [by_number[number] for number in range(len(by_number))]
    if len(names) == 1000 and names[0].startswith("tench") and names[-1].startswith("toilet"):
        return imagenet_synsets()
    return names or None


def _classifier_input(
    model: Any, head: nn.Module, images: Tensor, extra: dict[str, bool]
) -> tuple[Any, Tensor]:
    """Run a classifier, and return its base model's output and the input (N, d) of its head."""
    seen: dict[str, Any] = {}
    with (
        head.register_forward_pre_hook(lambda _, inputs: seen.update(embedding=inputs[0])),
        model.base_model.register_forward_hook(lambda _, __, output: seen.update(output=output)),
    ):
        model(pixel_values=images, **extra)
    return seen["output"], seen["embedding"]


def _change_preprocessing(processor: Any, model: Any, source: Source) -> dict[str, bool]:
    """Apply the study's changes, and return the arguments that the model then needs."""
    changes = dict(source.preprocessing)
    for ours, theirs in (("mean", "image_mean"), ("std", "image_std")):
        if ours in changes:
            setattr(processor, theirs, tuple(changes.pop(ours)))
    size = changes.pop("input_size", None)
    if changes:
        raise InputError(
            f"`{next(iter(changes))}:` is for timm models. An `hf:` model takes input_size, mean and std."
        )
    if not size or not getattr(processor, "size", None):
        return {}
    sizes = {name: value for name, value in dict(processor.size).items() if value}
    scale = size / min(sizes.values())
    if getattr(processor, "do_center_crop", False):
        scale = size / processor.crop_size["height"]
        processor.crop_size = type(processor.crop_size)(height=size, width=size)
    processor.size = type(processor.size)(**{name: round(value * scale) for name, value in sizes.items()})
    accepts = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if accepts else {}
