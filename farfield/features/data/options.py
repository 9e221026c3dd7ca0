"""What a study says about one data set."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from farfield._utils.options import Location, Options
from farfield.errors import InputError


@dataclass(frozen=True)
class Decoding:
    """How a file's pixels become the RGB image that networks see. `ReadingOptions` explains the fields."""

    exif_rotation: bool = True
    pixel_range: tuple[float, float] | None = None


DEFAULT_DECODING = Decoding()

LABEL_OPTIONS = ("labels", "labels_from", "label_column", "class_names", "label_space", "classes")


class ReadingOptions(Options):
    """Settings that a study can give once for all its data sets."""

    on_error: Literal["fail", "skip"] | None = None
    """What to do with an image that cannot be decoded. The default is `fail`."""
    exif_rotation: bool | None = None
    """Turn images upright by their EXIF tag. The default is true; benchmarks mostly ignore the tag."""
    label_space: Literal["imagenet-1k"] | None = None
    """Declares that integer labels are ImageNet's, so that they match WordNet ids and ImageNet heads."""
    pixel_range: tuple[float, float] | None = None
    """The values that are black and white in 16-bit and float images, such as [0, 4095] for 12 bits."""

    @field_validator("pixel_range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("give the lowest value and then the highest, as in [0, 4095]")
        return bounds

    def decoding(self, default: Decoding = DEFAULT_DECODING) -> Decoding:
        """Return the decoding that these options ask for, with `default` for what they leave open."""
        exif_rotation = default.exif_rotation if self.exif_rotation is None else self.exif_rotation
        return Decoding(exif_rotation, self.pixel_range or default.pixel_range)


class Dataset(ReadingOptions):
    """An image set: a path, or a mapping with `path` and options."""

    path: Location | None = None
    """A folder, list, manifest, archive, shard pattern or array, or `torchvision:NAME/SPLIT`."""
    root: Location | None = None
    """Where a list's paths start. The default is the list's own folder."""
    subfolder: str | None = None
    """The part of an archive to read."""
    labels: Location | None = None
    """The label file of an image array, if it does not have the usual name."""
    array: str | None = None
    """The array of an `.npz` file that holds the images."""
    exclude: list[str] = Field(default_factory=list)
    """Leave out the images whose paths match these patterns, such as `*_mask.png`."""
    labels_from: Literal["top_folder", "parent_folder", "folder_path", "label_files"] | None = None
    """Where the labels are, if that is ambiguous: in each image's top folder, the folder that holds it, or
    its whole folder path; or in a metadata file or a file beside each image. `label_files`
    also confirms labels of a list, table or array that look alike."""
    labelled: bool = True
    """False ignores whatever labels the set has."""
    path_column: str | None = None
    """The column that holds the paths, in Parquet the images, or the image's field in WebDataset."""
    label_column: str | None = None
    """The column, array, or field of the JSON files beside the images, that holds the labels."""
    where: dict[str, str] = Field(default_factory=dict)
    """Keep only a manifest's rows that have these values."""
    class_names: list[str] | Location | None = None
    """Names for integer labels: a list, or a text or JSON file."""
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    """Keep only these classes."""
    limit_per_class: Annotated[int, Field(gt=0)] | None = None
    """Keep a seeded sample of at most so many images in each class."""
    hold_out: Annotated[float, Field(gt=0, lt=1)] | None = None
    """In place of `path`, for `val` and `calibration`: take this share of each class out of `train`."""
    group_column: str | None = None
    """With `hold_out`: a column of the train manifest whose rows stay together, such as a patient."""
    group_pattern: str | None = None
    """With `hold_out`: a regular expression. Paths in which it matches the same text stay together."""
    seed: int = 0

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @field_validator("where", mode="before")
    @classmethod
    def _booleans_as_text(cls, where: Any) -> Any:
        if not isinstance(where, dict):
            return where
        return {name: str(value) if isinstance(value, bool) else value for name, value in where.items()}

    @field_validator("exclude", mode="before")
    @classmethod
    def _as_list(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @field_validator("group_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is not a regular expression: {error}") from None
        return pattern

    @property
    def subfolder_prefix(self) -> str:
        """Return what the paths within `subfolder` start with, or an empty string if none is set."""
        return self.subfolder.replace("\\", "/").strip("/") + "/" if self.subfolder else ""

    def refuse_conflicts(self) -> None:
        """Raise `InputError` for an option that the other options leave without effect."""
        if not self.labelled:
            refuse_options(self, LABEL_OPTIONS, "with `labelled: false`")
        if self.labels_from not in (None, "label_files"):
            refuse_options(self, ["label_column"], f"with `labels_from: {self.labels_from}`")
        if not (self.limit_per_class or self.hold_out):
            refuse_options(self, ["seed"], "without `limit_per_class` or `hold_out`")
        if self.group_column:
            refuse_options(self, ["group_pattern"], "with `group_column`")


class EmbeddingFile(Options):
    """A file with `embedding` (N, d), and optionally `label` (N) and `logits` (N, K)."""

    path: Location
    """A file, a zarr folder, or parts that are named by their folder or by a pattern."""
    labels: Location | None = None
    """A file of labels, for embeddings in a bare array: an array, or text with one on each line."""
    array: str | None = None
    """The array or column that holds the embeddings, if several could."""
    label_column: str | None = None
    """The array or column that holds the labels, if it has no usual name."""
    labels_from: Literal["label_files"] | None = None
    """Confirms the labels as they are written, even those that differ only in letter case."""
    labelled: bool = True
    """False ignores whatever labels the file has."""
    group: str | None = None
    """For an OOD set: a name such as `near` or `far` to report it under."""
    role: Literal["test", "tune", "learn"] = "test"
    """For an OOD set: `tune` makes it choose settings, and `learn` teach `few_shot`. Neither is measured."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


def refuse_options(options: Options, names: Iterable[str], context: str) -> None:
    """Raise `InputError` if one of these options differs from its default. `context` says why it must not."""
    fields = type(options).model_fields
    for name in names:
        if name in fields and getattr(options, name) != fields[name].get_default(call_default_factory=True):
            raise InputError(f"`{name}:` has no meaning {context}. Remove it.")
