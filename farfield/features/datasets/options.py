"""What a study says about one data set."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from farfield._utils.options import Location, Options


class ReadingOptions(Options):
    """Settings that a study can give once for all its data sets."""

    on_error: Literal["fail", "skip"] | None = None
    """What to do with an image that cannot be decoded. The default is `fail`."""
    exif_rotation: bool | None = None
    """Turn images upright by their EXIF tag. The default is true; benchmarks mostly ignore the tag."""
    label_space: Literal["imagenet-1k"] | None = None
    """Declares that integer labels are ImageNet's, so that they match WordNet ids and ImageNet heads."""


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
    labelled: bool = True
    """False ignores whatever labels the set has."""
    path_column: str | None = None
    """The column that holds the paths, or in Parquet the images."""
    label_column: str | None = None
    """The column, or the field of WebDataset's JSON files, that holds the labels."""
    where: dict[str, str] = Field(default_factory=dict)
    """Keep only a manifest's rows that have these values."""
    class_names: list[str] | Location | None = None
    """Names for integer labels: a list, or a file with one on each line."""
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

    @field_validator("group_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is not a regular expression: {error}") from None
        return pattern
