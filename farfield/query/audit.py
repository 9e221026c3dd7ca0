"""An audit's findings: a table with a row for each image and kind of issue, and what to make of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield.errors import abbreviate, pluralise
from farfield.steps.audit import CheckedLabels, Checks, Copies, SetChecks
from farfield.storage.store import Store
from farfield.study.sets import EmbeddingSet, StudySet

KINDS = {"label": "wrong labels", "duplicate": "near duplicates", "leak": "leaks", "outlier": "outliers"}
COLUMNS: dict[str, Any] = {
    "dataset": object,
    "sample": "Int64",
    "path": object,
    "issue": object,
    "score": float,
    "flagged": bool,
    "suggested_label": object,
    "other_dataset": object,
    "other_path": object,
    "other_sample": "Int64",
    "label": object,
    "group": "Int64",
}
_TRUST = (
    (0.85, "That is enough to trust most of its flags."),
    (0.7, "Expect a third or more of its flags to be hard images with the right label."),
    (
        0.0,
        "So many labels are wrong, or this backbone cannot tell the classes apart. Try a stronger one.",
    ),
)


@dataclass(frozen=True)
class Audit:
    """What is wrong in some sets.

    `issues` has `COLUMNS`. `samples` has the `dataset`, `sample`, `path`, `label` and `digest` of each row.
    """

    model: str
    issues: pd.DataFrame
    samples: pd.DataFrame
    agreement: float | None
    """The share of labels that the probe predicts, or None if no labels were checked."""
    notes: Sequence[str]

    @property
    def flagged(self) -> pd.DataFrame:
        return self.issues[self.issues["flagged"]]

    def counts(self) -> pd.DataFrame:
        """Count each set's flags of each kind. A kind that was not checked is missing."""
        counts = self.issues.groupby(["dataset", "issue"], sort=False)["flagged"].sum().unstack()
        counts = counts.reindex(index=self.samples["dataset"].unique(), columns=list(KINDS)).dropna(
            axis=1, how="all"
        )
        counts.insert(0, "rows", self.samples["dataset"].value_counts())
        return counts.astype("Int64").rename(columns=KINDS).rename_axis(index="data set", columns=None)

    def count_cells(self) -> list[list[str]]:
        """Lay out the counts as text, with a column for each set."""
        counts = self.counts().T
        rows = [
            [str(name), *("" if pd.isna(n) else f"{n:,}" for n in row)] for name, row in counts.iterrows()
        ]
        return [["", *counts.columns], *rows]

    @property
    def trust(self) -> str | None:
        """Say how far the label check can be trusted with this backbone."""
        if self.agreement is None:
            return None
        advice = next(text for least, text in _TRUST if self.agreement >= least)
        return f"A linear probe on {self.model} predicts {self.agreement:.0%} of the labels unseen. {advice}"


def read_audit(store: Store, model: str, checks: Checks, given: Mapping[str, StudySet]) -> Audit:
    """Put the stored checks into one table, by kind and then from the most suspect down."""
    samples = {name: _samples(store, name, item, given[name]) for name, item in checks.sets.items()}
    first = next(iter(samples))
    tables, start = [], 0
    labels = checks.labels.load(store) if checks.labels else None
    for name, item in checks.sets.items():
        own, strays = samples[name], item.strays.load(store)
        found = [
            _copy_rows("duplicate", own, own, item.duplicates.load(store)),
            own.assign(issue="outlier", score=strays.score, flagged=strays.is_stray),
        ]
        if item.leaks:
            found.append(_copy_rows("leak", own, samples[first], item.leaks.load(store)))
        if labels and labels.agreement is not None:
            found.append(_label_rows(own, labels, slice(start, start + len(own))))
        is_open = ~np.isin(np.arange(len(own)), item.embedded.confirmed)  # a review has settled the others
        tables += [rows.assign(flagged=rows["flagged"] & is_open[rows.index]) for rows in found]
        if given[name].copies:
            tables.append(_exact_leaks(name, given[name], given[first], samples[first]))
        start += len(own)
    issues = pd.concat([table.reindex(columns=list(COLUMNS)).astype(COLUMNS) for table in tables])
    texts = [name for name, kind in COLUMNS.items() if kind is object]
    issues[texts] = issues[texts].where(issues[texts].notna(), None)
    order = np.lexsort(
        [-issues["score"].to_numpy(float), pd.Index(KINDS).get_indexer(pd.Index(issues["issue"]))]
    )
    everything = pd.concat(samples.values(), ignore_index=True)
    notes = list(_omissions(everything, labels))
    for name, item in checks.sets.items():
        if skipped := item.embedded.index.load(store).skipped_count:
            notes.append(f"{name} has {pluralise(skipped, 'undecodable image')}, which the audit left out.")
    return Audit(
        model,
        issues.iloc[order].reset_index(drop=True),
        everything,
        labels.agreement if labels else None,
        notes,
    )


def _samples(store: Store, name: str, checks: SetChecks, given: StudySet) -> pd.DataFrame:
    """Tabulate a set's rows. Precomputed ones go by their numbers in the user's file, if they are in it."""
    index = checks.embedded.index.load(store)
    numbers = given.file.row_numbers if isinstance(given, EmbeddingSet) else np.arange(index.rows)
    columns = {"dataset": name, "path": None, "label": index.labels.per_row(), "digest": None}
    if index.samples is not None:
        columns |= {key: index.samples[key].to_numpy(object) for key in ("path", "digest")}
    return pd.DataFrame(columns, dtype=object).assign(sample=pd.Series(numbers, dtype="Int64"))


def _with_twins(own: pd.DataFrame, others: pd.DataFrame, twins: Array) -> pd.DataFrame:
    """Add the `other_` columns from the rows `twins` of `others`, where -1 is none."""
    found = others[["dataset", "path", "sample"]].reindex(twins).set_axis(own.index)
    return own.join(found.add_prefix("other_"))


def _copy_rows(kind: str, own: pd.DataFrame, others: pd.DataFrame, copies: Copies) -> pd.DataFrame:
    score = np.where(copies.twin >= 0, 1 - copies.distance, 0)
    rows = _with_twins(own, others, copies.twin).assign(issue=kind, score=score, flagged=copies.is_copy)
    return (
        rows if copies.group is None else rows.assign(group=np.where(copies.group >= 0, copies.group, np.nan))
    )


def _label_rows(own: pd.DataFrame, labels: CheckedLabels, span: slice) -> pd.DataFrame:
    suggested = np.array([*labels.classes, None], object)[labels.suggested[span]]
    score = np.nan_to_num(labels.wrong[span])
    rows = own.assign(issue="label", score=score, flagged=labels.flagged[span], suggested_label=suggested)
    return rows[own["label"].notna()]


def _exact_leaks(name: str, held_out: StudySet, train: StudySet, train_samples: pd.DataFrame) -> pd.DataFrame:
    """List the exact copies of train that reading left out of a set."""
    copies = pd.DataFrame(map(vars, held_out.copies), dtype=object)
    hashes = train.hashes
    if train_samples["digest"].iloc[0] is not None:  # these are without any image that cannot be decoded
        hashes = np.frombuffer(b"".join(digest[:8] for digest in train_samples["digest"]), np.uint64)
    distinct, firsts = np.unique(hashes, return_index=True)
    places = pd.Index(distinct).get_indexer(pd.Index(copies["hash"].to_numpy(np.uint64)))
    rows = _with_twins(copies, train_samples, np.where(places >= 0, firsts[places], -1))
    return rows.assign(dataset=name, issue="leak", score=1.0, flagged=True)


def _omissions(samples: pd.DataFrame, labels: CheckedLabels | None) -> Iterator[str]:
    """Say what could not be checked."""
    if labels is None:
        yield "There are no classes, so no labels were checked."
    elif labels.agreement is None:
        yield "No two classes have five distinct rows, so no labels were checked."
    elif small := sorted(set(labels.classes) - set(samples.loc[np.isfinite(labels.wrong), "label"])):
        yield f"Classes of under five distinct rows did not have their labels checked: {abbreviate(small)}."
    if samples["digest"].iloc[0] is None:
        yield "There are no pixels, so copies were found by their embeddings alone. That misses edited ones."
