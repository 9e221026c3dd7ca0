"""The form that every image set is read into, and the report of how it was read."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import DIGEST_BYTES, digest_bytes
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.labels import Labels, objects
from farfield.features.data.names import valid_text
from farfield.features.data.options import DEFAULT_DECODING, Decoding

_EXAMPLES = 3
_PER_ROW = ("paths", "labels", "files", "places", "digests", "groups", "inner_paths")


@dataclass(frozen=True)
class LeftOut:
    """Files, lines, rows, columns, arrays or folders that are not used, all for one reason.

    `warn` means that the user probably wanted them used, so they also become a warning.
    """

    unit: str
    count: int
    reason: str
    examples: tuple[str, ...]
    warn: bool = False

    def __str__(self) -> str:
        examples = [*self.examples, "..."] if self.count > len(self.examples) else self.examples
        return f"{pluralise(self.count, self.unit)}, {self.reason}: {', '.join(examples)}"


@dataclass(frozen=True)
class LabelWarning:
    """A reason to distrust the labels. If it is `fatal`, a set whose labels are used is refused."""

    text: str
    fatal: bool = False


@dataclass(frozen=True)
class ReadReport:
    """How a set was read: its format, the source of its labels, what was left out, and warnings.

    `label_files` counts the files that gave labels. `label_warnings` matter only if the labels are used.
    """

    format: str = ""
    labels_from: str | None = None
    label_files: int = 0
    left_out: tuple[LeftOut, ...] = ()
    label_warnings: tuple[LabelWarning, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def joined(cls, parts: Sequence["ReadReport"]) -> "ReadReport":
        """Combine the reports of the files of one set."""
        sources = list(dict.fromkeys(part.labels_from for part in parts if part.labels_from))
        whole = cls(
            parts[0].format,
            abbreviate(sources, _EXAMPLES) or None,
            sum(part.label_files for part in parts),
            label_warnings=tuple(dict.fromkeys(warning for part in parts for warning in part.label_warnings)),
            warnings=tuple(dict.fromkeys(text for part in parts for text in part.warnings)),
        )
        return whole._merge_left_out(item for part in parts for item in part.left_out)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ReadReport":
        """Rebuild a report from `dataclasses.asdict`, as the cache holds it."""
        return cls(
            fields["format"],
            fields["labels_from"],
            fields["label_files"],
            tuple(LeftOut(**item | {"examples": tuple(item["examples"])}) for item in fields["left_out"]),
            tuple(LabelWarning(**warning) for warning in fields["label_warnings"]),
            tuple(fields["warnings"]),
        )

    def replace(self, **changes: Any) -> "ReadReport":
        return dataclasses.replace(self, **changes)

    def with_left_out(
        self, unit: str, names: Sequence[str] | Array, reason: str, *, warn: bool = False
    ) -> "ReadReport":
        if not len(names):
            return self
        examples = tuple(valid_text(name)[:100] for name in names[:_EXAMPLES])
        return self._merge_left_out([LeftOut(unit, len(names), reason, examples, warn)])

    def with_label_warning(self, text: str, *, fatal: bool = False) -> "ReadReport":
        return self.replace(label_warnings=(*self.label_warnings, LabelWarning(valid_text(text), fatal)))

    def with_warning(self, text: str) -> "ReadReport":
        return self.replace(warnings=(*self.warnings, valid_text(text)))

    def check_labels(self, *, labels_are_used: bool) -> "ReadReport":
        """Raise `InputError` if the labels are ambiguous. If they are not used, drop the label warnings."""
        if not labels_are_used:
            return self.replace(label_warnings=())
        for warning in self.label_warnings:
            if warning.fatal:
                raise InputError(warning.text)
        return self

    @property
    def notes(self) -> tuple[str, ...]:
        """Return the text of every warning."""
        dropped = [f"Left out {item}." for item in self.left_out if item.warn]
        return (*dropped, *self.warnings, *(warning.text for warning in self.label_warnings))

    def _merge_left_out(self, items: Iterable[LeftOut]) -> "ReadReport":
        """Add left-out items, merging those that have the same unit and reason."""
        merged: dict[tuple[str, str], LeftOut] = {}
        for item in (*self.left_out, *items):
            if earlier := merged.get((item.unit, item.reason)):
                examples = tuple(dict.fromkeys(earlier.examples + item.examples))[:_EXAMPLES]
                # Every part of a set has the same columns and arrays, which count once.
                repeats = item.unit in ("column", "array")
                count = max(earlier.count, item.count) if repeats else earlier.count + item.count
                item = dataclasses.replace(earlier, count=count, examples=examples)
            merged[item.unit, item.reason] = item
        return self.replace(left_out=tuple(merged.values()))


@dataclass(frozen=True)
class Listing:
    """An ordered set of N images: their names and labels, where their bytes lie, and their digests.

    Row i lies in `files[i]`. By `storage`, it is the whole file, the byte range `places[i]` (offset and
    size), or the zip member or Parquet row numbered `places[i, 0]`.

    A format fills `labels` with raw text. `read_dataset` replaces that by class names, and fills in the
    `digests` (N, 16) of whole files, which are zero until then.
    """

    storage: Literal["files", "ranges", "zip", "parquet"]
    paths: Array
    labels: Array
    files: Array
    places: Array
    digests: Array
    groups: Array | None = None
    """Each row's value in `group_column`."""
    detail: Any = None
    """The Parquet column of the images, or the shape and channel order of raw pixels."""
    decoding: Decoding = DEFAULT_DECODING
    corruption: tuple[str, int] | None = None
    """The kind and severity of a corruption to apply after decoding."""
    member: str | None = None
    """The array of an `.npz` file that holds raw pixels."""
    report: ReadReport = field(default_factory=ReadReport)
    inner_paths: Array | None = None
    """The paths as their containers give them, if `paths` had to be lengthened to tell rows apart."""
    label_lines: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The file and the line in which each raw label of a table first occurs, for error messages."""

    @classmethod
    def of_files(
        cls,
        paths: Sequence[str],
        labels: Sequence[str | None],
        files: Sequence[str],
        report: ReadReport | None = None,
    ) -> "Listing":
        """List images that are whole files, without opening them."""
        places, digests = np.zeros((len(paths), 0), np.int64), np.zeros((len(paths), DIGEST_BYTES), np.uint8)
        columns = objects(paths), objects(labels), objects(files)
        return cls("files", *columns, places, digests, report=report or ReadReport())

    @classmethod
    def joined(cls, parts: Sequence["Listing"]) -> "Listing":
        """Concatenate the listings of the files of one set."""
        rows: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in _PER_ROW
            if getattr(parts[0], name) is not None
        }
        lines = {label: line for part in reversed(parts) for label, line in part.label_lines.items()}
        report = ReadReport.joined([part.report for part in parts])
        return parts[0].replace(**rows, report=report, label_lines=lines)

    def followed_by_cached(self, other: "Listing") -> "Listing":
        """Append images whose rows are cached. They have no file, so they may come from any storage."""
        places = np.zeros((len(other), self.places.shape[1]), np.int64)
        cached = other.replace(files=objects([""] * len(other)), places=places, report=ReadReport())
        return Listing.joined([self.replace(groups=None, inner_paths=None), cached])

    def __len__(self) -> int:
        return len(self.paths)

    def replace(self, **changes: Any) -> "Listing":
        changed = dataclasses.replace(self, **changes)
        if "labels" not in changes and "classes" in vars(self):
            vars(changed)["classes"] = self.classes  # keep the cached value, which costs a pass over all rows
        return changed

    def with_classes(self, classes: Labels) -> "Listing":
        """Replace the labels by ones that are encoded already."""
        changed = self.replace(labels=classes.per_row(), label_lines={})
        vars(changed)["classes"] = classes
        return changed

    def take(self, rows: Array | slice) -> "Listing":
        """Select rows by their numbers, a mask or a slice."""
        return self.replace(
            **{name: value[rows] for name in _PER_ROW if (value := getattr(self, name)) is not None}
        )

    def keep(self, mask: Array, reason: str) -> "Listing":
        """Select the rows of a mask, and report the others as left out for this reason."""
        report = self.report.with_left_out("image", self.paths[~mask], reason)
        return self.take(mask).replace(report=report)

    def describe(self, row: int) -> str:
        """Name an image for a message."""
        if self.storage == "files":
            return str(self.files[row])
        return f"{self.own_paths[row]} in {self.files[row]}"

    def location(self, row: int) -> str:
        """Return an image's whole path: its file, or its container's path and then its own."""
        file = self.files[row]
        return valid_text(file if self.storage == "files" or not file else f"{file}/{self.paths[row]}")

    @property
    def own_paths(self) -> Array:
        """Return the paths without a container's prefix or `#2`. Seeded samples and splits go by these."""
        return self.paths if self.inner_paths is None else self.inner_paths

    @property
    def notes(self) -> tuple[str, ...]:
        """Return the warnings about this set."""
        return self.report.notes

    @property
    def hashes(self) -> Array:
        """Return the first 64 bits (N,) of the digests, which sort ten times as fast as all 128."""
        return self.digests.view(np.uint64)[:, 0]

    @functools.cached_property
    def classes(self) -> Labels:
        return Labels.of(self.labels)

    @functools.cached_property
    def content(self) -> str:
        """Hash the images' bytes in their order, without their paths and labels."""
        return digest_bytes(self.digests.tobytes()).hex()

    @functools.cached_property
    def naming(self) -> str:
        """Hash the paths in their order."""
        return digest_bytes("\0".join(self.paths).encode(errors="surrogateescape")).hex()
