"""What was understood of each data set. `init` and `plan` print it, and a run's catalog keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass

from farfield.errors import pluralise
from farfield.features.data.accounting import Account

_NAMES_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How one data set was read. `model` is given for precomputed embeddings. The field names are stored."""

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
        cls, dataset: str, samples: int, names: Sequence[str], account: Account, model: str | None = None
    ) -> "Reading":
        return cls(
            dataset=dataset,
            model=model,
            format=account.format,
            samples=samples,
            classes=len(names),
            class_names=list(names[:_NAMES_SHOWN]),
            labels_from=account.labels_from if names else None,
            left_out=[str(item) for item in account.left_out],
        )

    def text(self) -> str:
        title = f"{self.dataset} of {self.model}" if self.model else self.dataset
        count = pluralise(self.samples, "row" if self.model else "image")
        lines = [f"{title}: {count} without labels", f"format: {self.format}"]
        if self.classes:
            names = ", ".join(self.class_names) + ", ..." * (self.classes > len(self.class_names))
            lines[0] = f"{title}: {count} in {pluralise(self.classes, 'class')} ({names})"
            lines[1] += f"; labels: {self.labels_from}"
        return "\n  ".join([*lines, *(f"left out: {item}" for item in self.left_out)])
