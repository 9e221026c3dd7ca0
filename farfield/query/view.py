"""One published catalog, as a way to load the outputs of steps by name."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from farfield._utils.names import PLAIN, TRAIN, VAL, beta_name
from farfield.errors import NotComputedError, require_known
from farfield.steps.core.base import Loaded, Ref, Step, label
from farfield.steps.core.outputs import Output
from farfield.steps.datasets import Index, RowIndex
from farfield.steps.embedding.planner import Embed
from farfield.steps.fits import Fit, StoredFit
from farfield.steps.precomputed import Import
from farfield.steps.rivals import ScoreRival
from farfield.steps.rows import Embedding
from farfield.storage.catalog import Catalog, Entry
from farfield.storage.store import Store
from farfield.study.summary import StudySummary


@dataclass(frozen=True)
class View:
    """A run's catalog with its store. An output is named by its step, model, data set and part."""

    store: Store
    catalog: Catalog

    @functools.cached_property
    def summary(self) -> StudySummary:
        """Parse what the catalog recorded of the study: its models, data sets and settings."""
        return StudySummary.from_json(self.catalog.outline)

    @functools.cached_property
    def _by_slot(self) -> dict[tuple[str, str | None, str | None, str | None], Entry]:
        return {entry.slot: entry for entry in self.catalog.entries}

    def check_names(self, model: str | None = None, dataset: str | None = None) -> None:
        """Raise `UnknownNameError` unless the run has this model and this data set."""
        if model is not None:
            require_known("model", model, self.summary.models)
        if dataset is not None:
            require_known("data set", dataset, self.summary.datasets)

    def entry(
        self,
        step: type[Step[Output]],
        model: str | None = None,
        dataset: str | None = None,
        part: str | None = None,
    ) -> Entry | None:
        """Look up a step's entry in the catalog, whether or not the step is finished."""
        return self._by_slot.get((step.name, model, dataset, part))

    def find(
        self,
        step: type[Step[Loaded]],
        model: str | None = None,
        dataset: str | None = None,
        part: str | None = None,
    ) -> Loaded | None:
        """Load a step's output, or return None if it is not finished."""
        entry = self.entry(step, model, dataset, part)
        if entry is None or entry.key is None or entry.state != "done":
            return None
        return Ref[Loaded](entry.key, step.output).load(self.store)

    def load(
        self,
        step: type[Step[Loaded]],
        model: str | None = None,
        dataset: str | None = None,
        part: str | None = None,
    ) -> Loaded:
        """Load a step's output, or raise `NotComputedError` with the reason why there is none."""
        self.check_names(model, dataset)
        if output := self.find(step, model, dataset, part):
            return output
        entries = [entry for entry in self.catalog.entries if model in (None, entry.model)]
        if failure := next((entry for entry in entries if entry.state == "failed"), None):
            why = f"{label(*failure.slot[:3])} failed: {failure.error}"
        elif any(entry.state == "pending" for entry in entries):
            why = "it has not been computed yet. `farfield run` does that."
        else:
            why = "it does not apply to this model and data set."
        raise NotComputedError(f"There is no result for {label(step.name, model, dataset)}: {why}")

    def has_detector(self, model: str, name: str) -> bool:
        """Check that a model has `fused`, `few_shot` or a trimmed detector, and no rival of that name."""
        is_own = self.summary.kinds.get(name) == name or name in (self.summary.trimmed or ())
        return is_own and self.find(ScoreRival, model, VAL, name) is not None

    def has_embedding(self, model: str, dataset: str) -> bool:
        """Check that a model's embeddings of a data set are finished."""
        entry = self.entry(Import, model, dataset) or self.entry(Embed, model, dataset)
        return entry is not None and entry.state == "done"

    def embedding(self, model: str, dataset: str) -> Embedding:
        """Load a model's embeddings of a data set, whether they were computed or imported."""
        return self.load(Import if self.entry(Import, model, dataset) else Embed, model, dataset)

    def index(self, model: str, dataset: str) -> RowIndex:
        """Load the paths and labels of a data set. Precomputed models each have their own."""
        return self.load(Index, model if self.entry(Index, model, dataset) else None, dataset)

    def plain_fit(self, model: str) -> StoredFit:
        """Load the fit at beta = 0 on the rows as they are, without whitening."""
        return self.load(Fit, model, TRAIN, PLAIN if self.summary.whiten_first else beta_name(0))

    def each(self, step: type[Step[Loaded]], model: str | None = None) -> Iterator[tuple[Entry, Loaded]]:
        """Yield every finished output of a step with its entry, for one model or for all."""
        self.check_names(model)
        for entry in step.entries(self.catalog):
            if model in (None, entry.model) and (output := self.find(step, *entry.slot[1:])):
                yield entry, output

    def gather(
        self,
        step: type[Step[Loaded]],
        table: Callable[[Loaded], pd.DataFrame | None],
        columns: Sequence[str],
        model: str | None = None,
    ) -> pd.DataFrame:
        """Stack the `table` of each of a step's outputs, as `model`, `dataset` and then `columns`."""
        tables = [
            rows.assign(model=entry.model, dataset=entry.dataset)
            for entry, output in self.each(step, model)
            if (rows := table(output)) is not None
        ]
        return stacked(tables, ["model", "dataset", *columns])


def stacked(tables: Sequence[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    """Concatenate these columns of the tables. With no rows, the result still has the columns."""
    filled = [table for table in tables if len(table)]
    return (
        pd.concat(filled, ignore_index=True)[list(columns)] if filled else pd.DataFrame(columns=list(columns))
    )
