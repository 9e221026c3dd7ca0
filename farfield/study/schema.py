"""The keys of a study file."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from farfield._utils.names import CORRUPTIONS, FEW_SHOT, FUSED, REVIEWED, TRIMMED, VARIANTS
from farfield._utils.options import Location, Options, base_folder
from farfield.detectors.registry import DEFAULT_RIVALS, RIVALS
from farfield.errors import suggestion
from farfield.features.data.options import Dataset, ReadingOptions, refuse_options
from farfield.study.models import Model, Name, require_distinct
from farfield.study.yaml_text import as_scalar, typed

MAX_BETAS = 1001
MAX_CANDIDATES = 100
_IMAGE_OPTIONS = (
    *("train", "val", "calibration", "ood", "shifted", "probes"),
    *("sensitivity", "on_error", "exif_rotation", "pixel_range"),
)
Beta = Annotated[float, Field(ge=-20, le=20)]


class OodSet(Dataset):
    """Images that a detector should reject."""

    group: str | None = None
    """A name such as `near` or `far` to report it under."""
    role: Literal["test", "tune", "learn"] = "test"
    """A `tune` set chooses beta and the arguments in a `grid`, and a `learn` set teaches `few_shot`.
    Neither enters an average."""


class ShiftedSet(Dataset):
    """Labelled images of the train classes under covariate shift."""

    corrupt: (
        Annotated[list[str], BeforeValidator(lambda v: list(CORRUPTIONS) if v == "all" else v)] | None
    ) = None
    """Corrupt the images, those of val if there is no `path`: `all`, or a list of kinds."""
    severities: Annotated[list[Annotated[int, Field(ge=1, le=5)]], Field(min_length=1)] = Field(
        [1, 2, 3, 4, 5]
    )
    strengths: Literal["farfield", "cifar-10-c"] = "farfield"
    """With `corrupt`: farfield's own, for any size, or the published ones for images of 32 by 32 pixels."""

    as_id: bool = True
    """False leaves it out of the full spectrum, so that no detector need score it."""

    @field_validator("corrupt")
    @classmethod
    def _known_kinds(cls, kinds: list[str] | None) -> list[str] | None:
        for kind in kinds or ():
            if kind not in CORRUPTIONS:
                raise ValueError(f"there is no corruption {kind!r}. {suggestion(kind, CORRUPTIONS)}")
        return kinds


class Probe(Options):
    """A linear probe on another task: fitted on `train`, and measured on each `test` set."""

    train: Dataset
    test: Annotated[dict[Name, Dataset], Field(min_length=1)]


class BetaRange(Options):
    """Betas from `start` to `stop`, both included."""

    start: Beta = -2
    stop: Beta = 3
    step: Annotated[float, Field(gt=0)] = 0.25

    def values(self) -> list[float]:
        count = math.floor((self.stop - self.start) / self.step + 1e-6) + 1
        if not 1 <= count <= MAX_BETAS:
            raise ValueError(f"this range has {max(count, 0):,} betas, and must have from 1 to {MAX_BETAS:,}")
        return [self.start + index * self.step for index in range(count)]


def describe_arguments(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


class DetectorEntry(Options):
    """A detector besides Mahalanobis: a built-in name, or `module:Class`."""

    name: Name
    detector: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for its class, such as `k`."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Values to try for some arguments. The tuning sets choose among their combinations."""
    needs: list[Literal["logits", "head"]] = Field(default_factory=list)
    """For your own class: `logits` are passed to its methods, and the `head` to its constructor."""
    timeout: Annotated[float, Field(gt=0)] | None = None
    """For your own class: the seconds after which it is stopped, for each model."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        value = {"detector": value} if isinstance(value, str) else value
        if isinstance(value, dict) and isinstance(value.get("detector"), str):
            return {"name": value["detector"].rpartition(":")[2], **value}
        return value

    @field_validator("detector")
    @classmethod
    def _known(cls, detector: str) -> str:
        if ":" not in detector and detector not in RIVALS:
            if detector == FUSED:
                raise ValueError("`fused` is not listed here. Give a model `fuse: true`")
            if detector == FEW_SHOT:
                raise ValueError(
                    "`few_shot` is not listed here. It runs with `reviews`, or a set with `role: learn`"
                )
            hint = "It always runs." if detector in VARIANTS else suggestion(detector, RIVALS)
            raise ValueError(f"{detector!r} is not a rival detector or a module:Class. {hint}")
        return detector

    @field_validator("arguments", "grid")
    @classmethod
    def _typed(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(typed(arguments))

    @model_validator(mode="after")
    def _check_plugin_options(self) -> Self:
        if self.timeout and not self.is_plugin:
            raise ValueError(f"`timeout` is for your own classes, and {self.detector} is built in")
        if self.needs and not self.is_plugin:
            raise ValueError(
                f"`needs` is for your own classes. {self.detector} gets what it needs without it"
            )
        return self

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if both := self.grid.keys() & self.arguments.keys():
            raise ValueError(f"`{min(both)}` is in both `arguments` and `grid`. Keep one")
        if (size := math.prod(map(len, self.grid.values()))) > MAX_CANDIDATES:
            raise ValueError(f"this grid has {size:,} combinations, and the limit is {MAX_CANDIDATES}")
        return self

    def candidates(self) -> list["DetectorEntry"]:
        """Make an entry for each distinct point of the grid, with a name such as `knn [k=10]`."""
        entries = {}
        for values in itertools.product(*self.grid.values()):
            point = dict(zip(self.grid, values, strict=True))
            name = f"{self.name} [{describe_arguments(point)}]"
            entries[name] = self.model_copy(
                update={"name": name, "arguments": self.arguments | point, "grid": {}}
            )
        return list(entries.values()) if self.grid else []

    @property
    def is_plugin(self) -> bool:
        return ":" in self.detector


class Study(ReadingOptions):
    """Models, data sets, and how to compare them."""

    name: Name = "study"
    """Studies that share a store need different names. The default is the file's stem."""
    store: Location = Field("./store", validate_default=True)
    """A folder or an `s3://` address."""
    keep_runs: Annotated[int, Field(ge=1)] | None = None
    """Older runs than so many keep their tables and lose their arrays. Without it, all is kept."""
    models: Annotated[list[Model], Field(min_length=1)]
    train: Dataset | None = None
    val: Dataset | None = None
    calibration: Dataset | None = None
    """ID images that only set the threshold of an exported detector."""
    ood: dict[Name, OodSet] = Field(default_factory=dict)
    shifted: dict[Name, ShiftedSet] = Field(default_factory=dict)
    probes: dict[Name, Probe] = Field(default_factory=dict)
    reviews: list[Location] = Field(default_factory=list)
    """A file of verdicts on images, or a list of files, in which a later verdict wins."""
    betas: Annotated[list[Beta], Field(max_length=MAX_BETAS)] = Field(
        default_factory=BetaRange, validate_default=True
    )
    """A list, or `start`, `stop` and `step`. 0 and 1 are always computed."""
    shrinkage: Literal["auto", "none"] | float = "auto"
    cut: Literal["sklearn"] | float = 1e-8
    """Eigenvalues under this share of the largest are dropped. `sklearn` means d times float64's epsilon."""
    whiten_first: bool = False
    metric: Literal["fpr95", "fpr95_openood"] = "fpr95"
    """The convention of FPR that selects beta."""
    detectors: list[DetectorEntry] = Field(default_factory=list)
    """Rivals to run, besides those that need only logits."""
    linear_probe: bool = False
    """Fit a linear head for models whose own does not know the classes, so that they too have logits."""
    sensitivity: bool = False
    """Measure the sensitivity curves, at 20,000 forward passes for each model."""

    _folder: str = PrivateAttr("")
    _file: str | None = PrivateAttr(None)
    _definition: dict[str, str] | None = PrivateAttr(None)

    @property
    def file(self) -> str | None:
        """Return the study file as it was named, or None for a mapping."""
        return self._file

    @property
    def definition(self) -> dict[str, str] | None:
        """Return a digest of each key of the study file, as it was written."""
        return self._definition

    @property
    def tuning_sets(self) -> set[str]:
        return self._ood_sets_with_role("tune")

    @property
    def learning_sets(self) -> set[str]:
        return self._ood_sets_with_role("learn")

    def _ood_sets_with_role(self, role: str) -> set[str]:
        given = [item for model in self.models if model.embeddings for item in model.embeddings.ood.items()]
        of_files = {name for name, file in given if file.role == role}
        return of_files | {name for name, images in self.ood.items() if images.role == role}

    @property
    def folder(self) -> str:
        return self._folder

    @property
    def rivals(self) -> list[DetectorEntry]:
        """Return the rival detectors that always run, and those that the study lists."""
        listed = {rival.name: rival for rival in self.detectors}
        return list(
            ({name: DetectorEntry(name=name, detector=name) for name in DEFAULT_RIVALS} | listed).values()
        )

    @property
    def fused(self) -> dict[str, str]:
        """Return the name and the kind of the fused detector, if any model has `fuse`."""
        return {FUSED: FUSED} if any(model.fuse for model in self.models) else {}

    @property
    def few_shot(self) -> dict[str, str]:
        """Return the name and the kind of the few-shot detector, if the study may have known outliers."""
        return {FEW_SHOT: FEW_SHOT} if self.reviews or self.learning_sets else {}

    @field_validator("reviews", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _as_list(cls, files: Any) -> Any:
        return [files] if isinstance(files, str | os.PathLike) else files

    @field_validator("betas", mode="before", json_schema_input_type=list[float] | BetaRange)
    @classmethod
    def _range(cls, betas: Any) -> Any:
        return BetaRange.model_validate(betas).values() if isinstance(betas, dict | BetaRange) else betas

    @field_validator("betas")
    @classmethod
    def _grid(cls, betas: list[float]) -> list[float]:
        return sorted({0.0, 1.0, *(round(beta, 6) + 0.0 for beta in betas)})

    @field_validator("shrinkage", "cut", mode="before")
    @classmethod
    def _keyword_or_fraction(cls, value: Any, info: ValidationInfo) -> Any:
        words = ("auto", "none") if info.field_name == "shrinkage" else ("sklearn",)
        value = as_scalar(value.lower()) if isinstance(value, str) else "none" if value is None else value
        is_fraction = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
        if value not in words and not (is_fraction and (info.field_name == "shrinkage" or 0 < value < 1)):
            raise ValueError(f"give {' or '.join(words)}, or a number between 0 and 1, not {value!r}")
        return "none" if value == 0 else value

    @model_validator(mode="after")
    def _check_consistency(self, info: ValidationInfo) -> Self:
        self._folder = str(base_folder(info))
        self._file, self._definition = ((info.context or {}).get(name) for name in ("file", "definition"))
        for model in self.models if any(entry.grid for entry in self.detectors) else ():
            if self.tuning_sets.isdisjoint(model.embeddings.ood if model.embeddings else self.ood):
                raise ValueError(f"a `grid` needs an OOD set with `role: tune`, and {model.name} has none")
        detectors = [*VARIANTS, *self.fused, *self.few_shot, *(rival.name for rival in self.detectors)]
        for kind, names in (("model", [model.name for model in self.models]), ("detector", detectors)):
            name, count = Counter(names).most_common(1)[0]
            if count > 1:
                raise ValueError(f"the {kind} name {name!r} is repeated. Give each a `name:` of its own")
        for name in detectors:
            if name.endswith(TRIMMED) and name.removesuffix(TRIMMED).split("_beta")[0] in [
                *detectors,
                *RIVALS,
            ]:
                raise ValueError(
                    f"{name!r} is the name of a detector without stray rows. Choose another `name:`"
                )
        require_distinct(self.ood, self.shifted, self.probes)
        for model in self.models:
            if model.embeddings:
                require_distinct(
                    {*self.ood, *model.embeddings.ood}, {*self.shifted, *model.embeddings.shifted}
                )
            elif not (self.train and self.val):
                hint = "" if not self.train else ". To split it off train, write `val: {hold_out: 0.2}`"
                raise ValueError(
                    f"the model {model.name!r} embeds images, so the study needs `train:` and `val:`{hint}"
                )
        if all(model.embeddings for model in self.models):
            refuse_options(self, _IMAGE_OPTIONS, "in a study whose models all have `embeddings`")
        splittable = {"val": self.val, "calibration": self.calibration}
        whole = {
            "train": self.train,
            **self.ood,
            **{name: probe.train for name, probe in self.probes.items()},
        }
        for name, probe in self.probes.items():
            splittable |= {f"{name}/{test}": dataset for test, dataset in probe.test.items()}
        for name, dataset in (splittable | whole | self.shifted).items():
            if dataset:
                _check_source(name, dataset, may_hold_out=name in splittable)
        return self

    @model_validator(mode="after")
    def _check_known_outliers(self) -> Self:
        if both := self.tuning_sets & self.learning_sets:
            raise ValueError(f"the OOD set {min(both)!r} has both the roles `tune` and `learn`. Keep one")
        names = [name for model in self.models if model.embeddings for name in model.embeddings.files]
        if self.reviews and REVIEWED in (*names, *self.ood, *self.shifted, *self.probes):
            raise ValueError(f"the data set name {REVIEWED!r} is reserved with `reviews`. Choose another")
        return self

    @model_validator(mode="after")
    def _unify_groups(self) -> Self:
        """Give groups that differ only in letter case or spacing the first of their spellings."""
        spellings: dict[str, str] = {}
        of_models = [model.embeddings.ood for model in self.models if model.embeddings]
        ood_sets: list[dict[str, Any]] = [self.ood, *of_models]
        for sets in ood_sets:
            for name, entry in sets.items():
                if entry.group:
                    group = spellings.setdefault(" ".join(entry.group.casefold().split()), entry.group)
                    sets[name] = entry.model_copy(update={"group": group})
        return self


def _check_source(name: str, dataset: Dataset, *, may_hold_out: bool) -> None:
    """Raise `ValueError` unless a set's images come from exactly one of a path, train and val."""
    if dataset.hold_out and (dataset.path or not may_hold_out):
        raise ValueError(
            f"{name} cannot have this `hold_out`. It goes on val, in place of a path, and splits train: "
            "`val: {hold_out: 0.2}`"
        )
    if not (dataset.path or dataset.hold_out or getattr(dataset, "corrupt", None)):
        raise ValueError(f"the data set {name} needs a `path`")
    if (dataset.group_column or dataset.group_pattern) and not dataset.hold_out:
        raise ValueError(f"{name} names groups, which have a meaning only with `hold_out`")
