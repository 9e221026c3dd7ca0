"""What a catalog says of its study: the models, data sets and settings, without any path."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from farfield._utils.hashing import Json, JsonObject
from farfield._utils.names import CIFAR_STRENGTHS, TRIMMED, beta_name
from farfield.errors import pluralise
from farfield.features.data.listing import ReadReport

Role = Literal["train", "val", "calibration", "ood", "tune", "learn", "shifted", "probe_train", "probe_test"]
_NAMES_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How one data set was read, as `init` and `plan` print it. The field names are stored.

    `model` is given for precomputed embeddings.
    """

    dataset: str
    model: str | None = None
    format: str
    samples: int
    classes: int
    class_names: Sequence[str]
    """The first few."""
    labels_from: str | None
    left_out: Sequence[str]

    @classmethod
    def of(
        cls, dataset: str, samples: int, names: Sequence[str], report: ReadReport, model: str | None = None
    ) -> "Reading":
        return cls(
            dataset=dataset,
            model=model,
            format=report.format,
            samples=samples,
            classes=len(names),
            class_names=list(names[:_NAMES_SHOWN]),
            labels_from=report.labels_from if names else None,
            left_out=[str(item) for item in report.left_out],
        )

    def text(self) -> str:
        """Describe the set in a few lines."""
        title = f"{self.dataset} of {self.model}" if self.model else self.dataset
        count = pluralise(self.samples, "row" if self.model else "image")
        lines = [f"{title}: {count} without labels", f"format: {self.format}"]
        if self.classes:
            names = ", ".join(self.class_names)
            if self.classes > len(self.class_names):
                names += ", ..."
            lines[0] = f"{title}: {count} in {pluralise(self.classes, 'class')} ({names})"
            lines[1] += f"; labels: {self.labels_from}"
        return "\n  ".join([*lines, *(f"left out: {item}" for item in self.left_out)])


@dataclass(frozen=True)
class DatasetInfo:
    """A data set's part in a study. The field names are stored."""

    role: Role
    exif_rotation: bool | None = None
    group: str | None = None
    family: str | None = None
    """The study's entry that a shifted set or a probe's set belongs to."""
    corruption: str | None = None
    severity: int | None = None
    derived: bool | None = None
    """Whether farfield made the corruption itself."""
    pixel_range: Sequence[float] | None = None

    @property
    def family_title(self) -> str | None:
        """Name the family, and for derived corruptions say whose strengths they have."""
        if not self.derived:
            return self.family
        is_published = (self.corruption or "").startswith(CIFAR_STRENGTHS)
        origin = "strengths of CIFAR-10-C" if is_published else "farfield's corruptions"
        return f"{self.family} ({origin})"

    def to_json(self) -> dict[str, Json]:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return fields | {"group": self.group} if self.role == "ood" else fields


class TrimmedFrom(NamedTuple):
    """The detector that a trimmed one repeats without the stray rows. Only md, rmd and mmd have a beta."""

    detector: str
    beta: float | None

    @property
    def trimmed_name(self) -> str:
        """Name the trimmed detector, as in `md_trimmed` at beta = 1, or `rmd_beta2_trimmed`."""
        beta = "" if self.beta is None or self.beta == 1 else f"_beta{beta_name(self.beta)}"
        return f"{self.detector}{beta}{TRIMMED}"


@dataclass(frozen=True, kw_only=True)
class StudySummary:
    """A study as one run saw it. The field names are stored, so a new field needs a default."""

    models: Sequence[str]
    training: Mapping[str, JsonObject]
    """The settings of each model that is trained here."""
    datasets: Mapping[str, DatasetInfo]
    detectors: Mapping[str, str]
    """Each rival's kind, by its name in the study."""
    notes: Sequence[str]
    betas: Sequence[float]
    metric: str
    shrinkage: str | float
    cut: str | float
    whiten_first: bool
    definition: Mapping[str, str] | None = None
    """A digest of each key of the study file, to notice that it has changed since."""
    grids: Mapping[str, Sequence[str]] | None = None
    """For each tuned rival, its candidates in words."""
    readings: Sequence[Reading] = ()
    reviews: str | None = None
    """A digest of the verdicts, to notice that they have changed since."""
    trimmed: Mapping[str, TrimmedFrom] | None = None
    """The detectors that were fitted without the strays, by their names."""
    confirmed: Mapping[str, Mapping[str, Sequence[int]]] | None = None
    """The rows of train and val that reviews marked `in`, by model and set. An audit is keyed by them."""

    @property
    def kinds(self) -> dict[str, str]:
        """Return the kind of each detector that has no beta, the trimmed ones included, by its name."""
        origins = (self.trimmed or {}).items()
        return {**self.detectors, **{name: self.detectors.get(of, of) for name, (of, _) in origins}}

    def to_json(self) -> dict[str, Json]:
        """Serialise the fields that differ from their defaults, so that a new field republishes nothing."""
        fields = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }
        if self.readings:
            fields["readings"] = [vars(reading) for reading in self.readings]
        return fields | {"datasets": {name: info.to_json() for name, info in self.datasets.items()}}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        datasets = {name: DatasetInfo(**info) for name, info in fields["datasets"].items()}
        readings = tuple(Reading(**reading) for reading in fields.get("readings", ()))
        trimmed = {name: TrimmedFrom(*origin) for name, origin in fields.get("trimmed", {}).items()} or None
        return cls(**{**fields, "datasets": datasets, "readings": readings, "trimmed": trimmed})

    def datasets_with_role(self, *roles: Role) -> list[str]:
        return [name for name, info in self.datasets.items() if info.role in roles]
