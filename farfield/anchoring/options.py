"""What a study says about training a network. This module does not import torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from farfield._utils.options import Options

Share = Annotated[float, Field(ge=0, lt=1)]

RECIPES: dict[str, dict[str, Any]] = {
    "cifar": {
        "epochs": 200,
        "batch_size": 128,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "weight_decay": 5e-4,
        "schedule": "steps",
        "warmup": 0.0,
    },
    "imagenet": {
        "epochs": 300,
        "batch_size": 1024,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "weight_decay": 0.05,
        "schedule": "cosine",
        "warmup": 0.06,
    },
}
_UNUSED_BY_ANCHORING = {"none": ("alpha", "masking", "anchors"), "plain": ("alpha", "masking"), "ram": ()}
_EXTRA_ANCHORED_EPOCHS = 20
_FINE_TUNING_SLOWDOWN = 10
_MIN_BATCH_SIZE, _MIN_STEPS_PER_EPOCH = 16, 32


class Training(Options):
    """A network to train on the study's train set. Settings that are left out come from the recipe."""

    arch: str
    """A timm name, or `resnet18-cifar`, `wrn-40-2` or `small`."""
    pretrained: bool = False
    anchoring: Literal["none", "plain", "ram"] = "none"
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.2
    """With `ram`: the share of batches, or of samples, whose anchor is masked."""
    masking: Literal["batch", "sample"] = "batch"
    anchors: Annotated[int, Field(ge=1, le=100)] = 1
    """How many train images are kept as the anchors of inference."""
    label_noise: Share = 0.0
    """The share of labels that are flipped to another class."""
    seed: Annotated[int, Field(ge=0)] = 0
    recipe: Literal["cifar", "imagenet"] = "cifar"
    epochs: Annotated[int, Field(ge=1)] | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """Over all processes together."""
    optimizer: Literal["sgd", "adamw"] | None = None
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    schedule: Literal["steps", "cosine"] | None = None
    """`steps` multiplies the rate by 0.2 after 30%, 60% and 80% of the training."""
    warmup: Share | None = None
    """The share of the training over which the rate rises from 0."""

    @model_validator(mode="after")
    def _options_have_an_effect(self) -> Self:
        for name in _UNUSED_BY_ANCHORING[self.anchoring]:
            if getattr(self, name) != Training.model_fields[name].default:
                raise ValueError(f"`{name}:` has no meaning with `anchoring: {self.anchoring}`. Remove it")
        return self

    def settings(self, images: int | None = None) -> dict[str, Any]:
        """Return every setting that has an effect, with the recipe's defaults for `images` train images."""
        defaults = dict(RECIPES[self.recipe])
        if images is not None:  # the recipe's batch would leave a small set a step or two an epoch
            defaults["batch_size"] = min(
                defaults["batch_size"], max(_MIN_BATCH_SIZE, images // _MIN_STEPS_PER_EPOCH)
            )
        if self.recipe == "imagenet" and self.anchoring != "none":
            defaults["epochs"] += _EXTRA_ANCHORED_EPOCHS
        if self.pretrained:
            defaults["learning_rate"] /= _FINE_TUNING_SLOWDOWN
        return defaults | self.model_dump(
            exclude_none=True, exclude=set(_UNUSED_BY_ANCHORING[self.anchoring])
        )
