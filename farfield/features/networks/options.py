"""A model's preprocessing, and which of its activations are the embedding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from farfield._utils.hashing import JsonObject, keyed_fields
from farfield._utils.options import Options

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
"""How a timm name starts if it is a repository on Hugging Face."""


class PreprocessingOptions(Options):
    """Changes to a checkpoint's own preprocessing."""

    input_size: Annotated[int, Field(ge=8, le=4096)] | None = None
    """The side, in pixels, of the square that the network sees."""
    crop_pct: Annotated[float, Field(gt=0, le=1.5)] | None = None
    """The share of the resized image's shorter side that the crop keeps."""
    crop_mode: Literal["center", "squash", "border"] | None = None
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos"] | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(None, min_length=3, max_length=3)
    use_test_size: bool | None = None
    """Use timm's larger test-time size where a checkpoint has one, as NINCO and Mahalanobis++ do."""


@dataclass(frozen=True)
class Feature:
    """Which activations are the embedding. The default is the input of the classifier.

    A study sets `layer` and `pool`. `resolve` sets the other fields, and only where it measures something
    else than the network's defaults. So a corrected feature has a key of its own, and the others keep theirs.
    """

    layer: str | None = None
    pool: Literal["avg", "max", "token"] | None = None
    input_of: str | None = None
    """The linear layer whose input is the embedding, in place of the network's output."""
    channel_axis: int | None = None
    prefix_tokens: int | None = None
    """How many class, distillation and register tokens come before the patches."""
    suffix_tokens: int = 0

    @staticmethod
    def from_json(settings: Mapping[str, Any]) -> "Feature":
        return Feature(**settings)

    def settings(self) -> JsonObject:
        """Return the fields that enter an embedding's key."""
        return keyed_fields(self, always=("layer", "pool"))


INNER = Feature("(inner)", "avg")
"""Asks `resolve` for the mean of the layer at about three quarters of the depth, whatever its name."""
