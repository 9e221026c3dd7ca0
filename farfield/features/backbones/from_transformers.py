"""Vision models from transformers, with their own image processors."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from farfield.errors import InputError, abbreviate
from farfield.features.backbones.hub import pin
from farfield.features.backbones.network import Network
from farfield.features.backbones.sources import (
    Source,
)
from farfield.features.datasets.naming import imagenet_synsets

_SETTINGS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)


def load(source: Source) -> Network:
    try:
        import transformers
    except ImportError:
        raise InputError("`hf:` models need transformers. Install farfield with its `hf` extra.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    commit = None if Path(source.name).is_dir() else pin(source.name, source.revision, ["config.json"])

    def pretrained(kind: Any, **arguments: Any) -> Any:
        arguments |= {"revision": commit, "trust_remote_code": False}
        try:
            return kind.from_pretrained(source.name, local_files_only=True, **arguments)
        except OSError:
            return kind.from_pretrained(source.name, **arguments)

    config = pretrained(transformers.AutoConfig)
    saved_as = (config.architectures or [""])[0]
    classifies = saved_as.endswith("ForImageClassification")
    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    if saved_as == "CLIPVisionModelWithProjection":
        kind = transformers.CLIPVisionModelWithProjection
    model, report = pretrained(kind, output_loading_info=True, dtype=torch.float32)
    untrained = sorted(report["missing_keys"])
    if lacking := [name for name in untrained if "pooler" not in name]:
        raise InputError(
            f"{source.name} lacks weights that its architecture needs: {abbreviate(lacking, 3)}."
        )
    if untrained:
        model.pooler = None  # it would be random, so the class token stands in for it
    processor = pretrained(transformers.AutoImageProcessor)
    extra = _change_preprocessing(processor, model, source)
    head = [m for m in model.classifier.modules() if isinstance(m, nn.Linear)][-1] if classifies else None

    def run(images: Tensor) -> tuple[Tensor | None, Tensor]:
        if head is not None:
            return _classifier_input(model, head, images, extra)
        call = getattr(model, "get_image_features", model)  # CLIP's image tower, with its projection
        output = call(pixel_values=images, **extra)
        pooled = output.get("image_embeds", output.get("pooler_output"))
        return output.last_hidden_state, output.last_hidden_state[:, 0] if pooled is None else pooled

    def transform(image: Image.Image) -> Tensor:
        pixels: Tensor = processor(images=image, return_tensors="pt")["pixel_values"][0]
        return pixels

    names = list((config.id2label or {}).values()) if classifies else []
    is_imagenet = len(names) == 1000 and names[0].startswith("tench") and names[-1].startswith("toilet")
    tower = getattr(model, "vision_model", model).base_model
    has_token = any(name.endswith(("cls_token", "class_embedding")) for name, _ in tower.named_parameters())
    settings = json.loads(processor.to_json_string())
    return Network(
        module=model.eval(),
        run=run,
        transform=transform,
        architecture=config.model_type,
        preprocessing={name: settings[name] for name in _SETTINGS if settings.get(name) is not None},
        head=head,
        logits=lambda images: model(pixel_values=images, **extra).logits,
        head_classes=imagenet_synsets() if is_imagenet else names or None,
        revision=commit,
        prefix_tokens=has_token + getattr(config, "num_register_tokens", 0),
        save=lambda folder: (
            model.save_pretrained(folder),
            pretrained(transformers.AutoImageProcessor).save_pretrained(folder),
        ),
    )


def _classifier_input(
    model: Any, head: nn.Module, images: Tensor, extra: dict[str, bool]
) -> tuple[Tensor, Tensor]:
    seen: dict[str, Tensor] = {}
    with (
        head.register_forward_pre_hook(lambda _, inputs: seen.update(embedding=inputs[0])),
        model.base_model.register_forward_hook(lambda _, __, output: seen.update(last_map=output[0])),
    ):
        model(pixel_values=images, **extra)
    return seen["last_map"], seen["embedding"]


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
    if not size:
        return {}
    sizes = {name: value for name, value in dict(processor.size).items() if value}
    scale = size / min(sizes.values())
    if getattr(processor, "do_center_crop", False):
        scale = size / processor.crop_size["height"]
        processor.crop_size = type(processor.crop_size)(height=size, width=size)
    processor.size = type(processor.size)(**{name: round(value * scale) for name, value in sizes.items()})
    accepts = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if accepts else {}
