"""One published catalog, as a way to look artifacts up by name."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from farfield._utils.names import PLAIN, beta_name
from farfield.errors import NotComputedError, require_known
from farfield.pipeline.jobs import label
from farfield.storage.catalog import Catalog, Entry
from farfield.storage.store import Artifact, Store


@dataclass(frozen=True)
class View:
    store: Store
    catalog: Catalog

    @property
    def outline(self) -> Any:
        return self.catalog.outline

    @functools.cached_property
    def _by_slot(self) -> dict[tuple[str, str | None, str | None, str | None], Entry]:
        return {entry.slot: entry for entry in self.catalog.entries}

    def datasets(self, *roles: str) -> list[str]:
        return [
            name for name, about in self.outline["datasets"].items() if about["role"] in roles or not roles
        ]

    def check_names(self, model: str | None = None, dataset: str | None = None) -> None:
        if model is not None:
            require_known("model", model, self.outline["models"])
        if dataset is not None:
            require_known("data set", dataset, self.outline["datasets"])

    def entry(
        self, step: str, model: str | None = None, dataset: str | None = None, part: str | None = None
    ) -> Entry | None:
        return self._by_slot.get((step, model, dataset, part))

    def find(
        self, step: str, model: str | None = None, dataset: str | None = None, part: str | None = None
    ) -> Artifact | None:
        entry = self.entry(step, model, dataset, part)
        return self.store.open(entry.key) if entry and entry.key and entry.state == "done" else None

    def get(
        self, step: str, model: str | None = None, dataset: str | None = None, part: str | None = None
    ) -> Artifact:
        """The artifact, or an error that says why there is none."""
        self.check_names(model, dataset)
        if artifact := self.find(step, model, dataset, part):
            return artifact
        own = [entry for entry in self.catalog.entries if model in (None, entry.model)]
        failure = next((e for e in own if e.state == "failed"), None)
        if failure:
            why = f"{label(*failure.slot[:3])} failed: {failure.error}"
        elif any(entry.state == "pending" for entry in own):
            why = "it has not been computed yet. `farfield run` does that."
        else:
            why = "it does not apply to this model and data set."
        raise NotComputedError(f"There is no result for {label(step, model, dataset)}: {why}")

    def embedding(self, model: str, dataset: str) -> Artifact:
        return self.get("import" if self.entry("import", model, dataset) else "embed", model, dataset)

    def index(self, model: str, dataset: str) -> Artifact:
        return self.get("index", model if self.entry("index", model, dataset) else None, dataset)

    def plain_fit(self, model: str) -> Artifact:
        """The fit at beta = 0 on the rows as they are."""
        return self.get("fit", model, "train", PLAIN if self.outline["whiten_first"] else beta_name(0))

    def each(self, step: str, model: str | None = None) -> Iterator[tuple[Entry, Artifact]]:
        """Every finished artifact of a step."""
        self.check_names(model)
        for entry in self.catalog.entries:
            if entry.step == step and entry.state == "done" and entry.key and model in (None, entry.model):
                yield entry, self.store.open(entry.key)

    def gather(self, step: str, table: str, columns: Sequence[str], model: str | None = None) -> pd.DataFrame:
        """A step's tables, one below another, after their `model` and `dataset`."""
        tables = [
            artifact.table(table).assign(model=entry.model, dataset=entry.dataset)
            for entry, artifact in self.each(step, model)
            if f"{table}.parquet" in artifact.manifest.files
        ]
        return stacked(tables, ["model", "dataset", *columns])


def stacked(tables: Sequence[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    """These columns of all the tables, also if there are none."""
    filled = [table for table in tables if len(table)]
    return (
        pd.concat(filled, ignore_index=True)[list(columns)] if filled else pd.DataFrame(columns=list(columns))
    )
