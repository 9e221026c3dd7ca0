"""A study's `models:` entries."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield._utils.options import Location, Options, base_folder
from farfield.anchoring.options import Training
from farfield.features.data.options import EmbeddingFile, refuse_options
from farfield.features.networks.options import HUB_PREFIXES, INNER, Feature, PreprocessingOptions
from farfield.features.networks.sources import NAMED_SOURCES, Source, TimmSource
from farfield.study.yaml_text import as_scalar, typed

_EXTRACTION = {"layer", "pool", "precision"}
_OPTIONS_OF_KIND = {
    **{kind: {*source.options, *_EXTRACTION} for kind, source in NAMED_SOURCES.items()},
    "embeddings": set(),
    "training": {"revision", "decoding", *_EXTRACTION, *PreprocessingOptions.model_fields},
}
_TIMM_WEIGHT_KEYS = {"file", "url", "state_dict", "hf_hub_id", "hf_hub_filename"}


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"{name!r} cannot be a name, which must be visible text on one line")
    return name


Name = Annotated[str, Field(max_length=200), AfterValidator(_printable)]


def require_distinct(*groups: Any) -> None:
    """Raise `ValueError` if a data set's name is reserved, or occurs in two of these groups."""
    seen = {TRAIN, VAL, CALIBRATION}
    for name in (name for group in groups for name in group):
        if name in seen:
            why = "is reserved" if name in (TRAIN, VAL, CALIBRATION) else "is used twice"
            raise ValueError(f"the data set name {name!r} {why}. Choose another")
        seen.add(name)


def _check_timm_arguments(arguments: dict[str, Any], *, from_registry: bool) -> None:
    """Refuse timm's own ways to choose weights, since farfield could neither pin those nor notice an edit."""
    for name in ("pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path"):
        value = arguments.get(name)
        names_weights = isinstance(value, dict) and not _TIMM_WEIGHT_KEYS.isdisjoint(value)
        if value and (from_registry or names_weights or name == "checkpoint_path"):
            raise ValueError(
                f"the argument `{name}` is not applied here. Give local weights as `checkpoint:`, a tag or a "
                "repository in the `timm:` name, and preprocessing as `input_size:`, `mean:` and `std:`"
            )


class Embeddings(Options):
    """Precomputed embeddings, one file for each data set."""

    train: EmbeddingFile
    val: EmbeddingFile
    calibration: EmbeddingFile | None = None
    ood: dict[Name, EmbeddingFile] = Field(default_factory=dict)
    shifted: dict[Name, EmbeddingFile] = Field(default_factory=dict)

    @property
    def files(self) -> dict[str, EmbeddingFile]:
        """Return every set's file by the set's name."""
        calibration = {CALIBRATION: self.calibration} if self.calibration else {}
        return {TRAIN: self.train, VAL: self.val, **self.ood, **self.shifted, **calibration}

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        require_distinct(self.ood, self.shifted)
        return self


class Model(PreprocessingOptions):
    """A backbone: a timm name, or a mapping with one of timm, hf, factory, embeddings and training."""

    name: Name
    timm: str | None = None
    hf: str | None = None
    """A transformers model on Hugging Face, or a folder that `save_pretrained` wrote."""
    factory: str | None = None
    """`module:function`, which returns a torch module and its transform."""
    embeddings: Embeddings | None = None
    training: Training | None = None
    checkpoint: Location | None = None
    """A file of weights, in place of the published ones."""
    weights: str | None = None
    """Which entry of the checkpoint, such as `state_dict_ema`, or which prefix, such as `encoder_q`."""
    revision: str | None = None
    """The hub's branch, tag or commit. Without it, the first run pins whichever commit it finds."""
    pretrained: bool = True
    """False gives seeded random weights."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `timm.create_model` or the factory, or changes to an `hf` model's config."""
    layer: str | None = None
    """Embed the output of this submodule, such as `layer3` or `blocks.9`."""
    pool: Literal["avg", "max", "token"] | None = None
    """How positions become one row. With a `layer`, the default is `avg`."""
    precision: Literal["float32", "tf32", "float16", "bfloat16"] = "float32"
    """`tf32` lets a recent NVIDIA GPU round the inputs of products to 10 bits. Elsewhere it is float32."""
    decoding: Literal["exact", "fast"] = "exact"
    """`fast` decodes large JPEGs at a half, a quarter or an eighth of their size."""
    head_classes: list[str] | Location | None = None
    """The class of each logit, as a list or a file, where the checkpoint does not say."""
    fuse: bool | Name = False
    """Add the detector `fused`. A layer's name replaces the inner layer that farfield would choose."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value, "timm": value}
        if (
            isinstance(value, dict)
            and "name" not in value
            and (named := value.get("timm") or value.get("hf"))
        ):
            return {"name": named, **value}
        return value

    @field_validator("hf")
    @classmethod
    def _folder_or_repository(cls, name: str | None, info: ValidationInfo) -> str | None:
        folder = base_folder(info) / Path(name or "").expanduser()
        is_path = name and (name.startswith((".", "/", "~")) or (folder / "config.json").is_file())
        return str(folder.resolve()) if is_path else name

    @field_validator("arguments")
    @classmethod
    def _typed(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(typed(arguments))

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _OPTIONS_OF_KIND if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(
                f"a model needs exactly one of {', '.join(_OPTIONS_OF_KIND)}, but has "
                f"{' and '.join(kinds) or 'none'}"
            )
        if unused := self.model_fields_set - {
            "name",
            "head_classes",
            "fuse",
            *kinds,
            *_OPTIONS_OF_KIND[kinds[0]],
        }:
            raise ValueError(f"`{min(unused)}` has no meaning for a model with `{kinds[0]}`")
        if self.weights is not None and not self.checkpoint:
            raise ValueError("`weights` chooses an entry of a `checkpoint`. Give a file as `checkpoint`")
        return self

    @model_validator(mode="after")
    def _options_have_an_effect(self) -> Self:
        downloads = self.training.pretrained if self.training else self.pretrained and not self.checkpoint
        name = self.training.arch if self.training else self.timm or ""
        if not (downloads or name.startswith(HUB_PREFIXES)) or Path(self.hf or "").is_absolute():
            refuse_options(self, ["revision"], "for a model that takes nothing from the hub")
        if self.timm:
            _check_timm_arguments(
                self.arguments, from_registry=downloads and not name.startswith(HUB_PREFIXES)
            )
            if self.input_size and self.arguments.get("img_size", self.input_size) not in (
                self.input_size,
                [self.input_size] * 2,
            ):
                raise ValueError("`input_size` and the argument `img_size` differ. Keep `input_size` alone")
        return self

    @field_validator("fuse", mode="before")
    @classmethod
    def _flag_or_layer(cls, value: Any) -> Any:
        """Tell a boolean from a layer's name, which may be `1`. Both arrive from YAML as text."""
        flag = as_scalar(value) if isinstance(value, str) else value
        return flag if isinstance(flag, bool) else str(value) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _has_an_inner_layer(self) -> Self:
        if self.factory and self.fuse is True:
            raise ValueError(
                "farfield cannot tell the stages of a factory's network. Name a layer at about three "
                "quarters "
                "of its depth, as in `fuse: layer3`"
            )
        if self.embeddings and isinstance(self.fuse, str):
            raise ValueError("precomputed embeddings have no layers. `fuse: true` fuses their `md` and `rmd`")
        return self

    @property
    def inner_feature(self) -> Feature:
        """Return the inner layer that the fused detector uses."""
        return Feature(self.fuse, "avg") if isinstance(self.fuse, str) else INNER

    @property
    def feature(self) -> Feature:
        """Return the layer and pooling that give the embedding."""
        return Feature(self.layer, self.pool or ("avg" if self.layer else None))

    def source(self, folder: str) -> Source:
        """Describe how to load this network, or the one that its training starts from."""
        changes = self.model_dump(
            mode="json", include=set(PreprocessingOptions.model_fields), exclude_none=True
        )
        kind = next((kind for kind in NAMED_SOURCES if getattr(self, kind)), TimmSource.kind)
        name = self.training.arch if self.training else getattr(self, kind)
        pretrained = self.training.pretrained if self.training else self.pretrained
        return NAMED_SOURCES[kind](
            name,
            self.checkpoint,
            self.revision,
            pretrained,
            self.arguments,
            changes,
            self.precision,
            folder,
            weights=self.weights,
            decoding=self.decoding,
            returns_logits=bool(self.factory and self.head_classes),
        )
