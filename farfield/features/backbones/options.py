"""What a study says about a network, and what `resolve` learns about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from farfield.options import Options

Kind = Literal["timm", "hf", "factory", "trained"]
_LOADERS = {
    "timm": "from_timm",
    "hf": "from_transformers",
    "factory": "from_factory",
    "trained": "from_training",
}


class Preprocessing(Options):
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
    """Which activations are the embedding. The default is the input of the classifier."""

    layer: str | None = None
    pool: Literal["avg", "max", "token"] | None = None


@dataclass(frozen=True)
class Source:
    """How to load a network. `folder` is where a factory's module is sought first."""

    kind: Kind
    name: str
    checkpoint: str | None = None
    revision: str | None = None
    pretrained: bool = True
    arguments: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "float32"
    folder: str | None = None

    @property
    def loader(self) -> str:
        """The module that loads this kind of network. Importing it brings in torch."""
        return f"{__package__}.{_LOADERS[self.kind]}"
