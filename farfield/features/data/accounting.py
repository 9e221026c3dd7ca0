"""The account that a reader gives of a data set: what it understood, what it left out, and what it doubts."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from farfield._utils.arrays import Array
from farfield.errors import InputError, abbreviate, pluralise

_EXAMPLES = 3


def valid_text(name: str) -> str:
    """A file name as text that JSON and Parquet can hold. Bytes that are not UTF-8 become U+FFFD."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="replace")


@dataclass(frozen=True)
class LeftOut:
    """Files, lines, rows, columns, arrays or folders that are not used, all for one reason.

    With `warn`, their owner probably meant them to be used, so they also become a note of the run.
    """

    unit: str
    count: int
    reason: str
    examples: tuple[str, ...]
    warn: bool = False

    def __str__(self) -> str:
        examples = ", ".join(self.examples) + ", ..." * (self.count > len(self.examples))
        return f"{pluralise(self.count, self.unit)}, {self.reason}: {examples}"


@dataclass(frozen=True)
class Doubt:
    """A reason to distrust the labels. If it is `fatal`, a set whose labels are used is refused."""

    text: str
    fatal: bool = False


@dataclass(frozen=True)
class Account:
    """How a set was read. `label_files` counts the files that were used for their labels."""

    format: str = ""
    labels_from: str | None = None
    label_files: int = 0
    left_out: tuple[LeftOut, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    assumptions: tuple[str, ...] = ()

    @classmethod
    def joined(cls, parts: Sequence["Account"]) -> "Account":
        """The account of a set that comes in several files."""
        sources = list(dict.fromkeys(part.labels_from for part in parts if part.labels_from))
        whole = cls(
            parts[0].format,
            abbreviate(sources, _EXAMPLES) or None,
            sum(part.label_files for part in parts),
            doubts=tuple(dict.fromkeys(doubt for part in parts for doubt in part.doubts)),
            assumptions=tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
        )
        return whole._with(item for part in parts for item in part.left_out)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Account":
        """The inverse of `dataclasses.asdict`, for the cache."""
        return cls(
            fields["format"],
            fields["labels_from"],
            fields["label_files"],
            tuple(LeftOut(**item | {"examples": tuple(item["examples"])}) for item in fields["left_out"]),
            tuple(Doubt(**doubt) for doubt in fields["doubts"]),
            tuple(fields["assumptions"]),
        )

    def replace(self, **changes: Any) -> "Account":
        return dataclasses.replace(self, **changes)

    def leaving_out(
        self, unit: str, names: Sequence[str] | Array, reason: str, *, warn: bool = False
    ) -> "Account":
        if not len(names):
            return self
        examples = tuple(valid_text(name)[:100] for name in names[:_EXAMPLES])
        return self._with([LeftOut(unit, len(names), reason, examples, warn)])

    def doubting(self, text: str, *, fatal: bool = False) -> "Account":
        return self.replace(doubts=(*self.doubts, Doubt(valid_text(text), fatal)))

    def assuming(self, text: str) -> "Account":
        return self.replace(assumptions=(*self.assumptions, valid_text(text)))

    def settled(self, *, labels_are_used: bool) -> "Account":
        """Raise a fatal doubt if the labels are used, and forget every doubt if they are not."""
        if not labels_are_used:
            return self.replace(doubts=())
        for doubt in self.doubts:
            if doubt.fatal:
                raise InputError(doubt.text)
        return self

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should be warned of."""
        dropped = [f"Left out {item}." for item in self.left_out if item.warn]
        return (*dropped, *self.assumptions, *(doubt.text for doubt in self.doubts))

    def _with(self, items: Iterable[LeftOut]) -> "Account":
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
