"""What was understood of each data set. `init` and `plan` print it, and a run's catalog keeps it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farfield.errors import pluralise
from farfield.features.datasets.accounting import Account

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

    def lines(self) -> Iterator[str]:
        title = f"{self.dataset} of {self.model}" if self.model else self.dataset
        count = pluralise(self.samples, "row" if self.model else "image")
        if self.classes:
            names = ", ".join(self.class_names) + ", ..." * (self.classes > len(self.class_names))
            yield f"{title}: {count} in {pluralise(self.classes, 'class')} ({names})"
            yield f"  format: {self.format}; labels: {self.labels_from}"
        else:
            yield f"{title}: {count} without labels"
            yield f"  format: {self.format}"
        for item in self.left_out:
            yield f"  left out: {item}"
