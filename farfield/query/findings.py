"""What the store knows to be wrong in a run's train and val sets, from the run itself and from an audit."""

from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import TRAIN, VAL
from farfield.query.view import View
from farfield.steps.audit import Checks, add_audit
from farfield.steps.core.base import Loaded, Ref
from farfield.steps.core.graph import Graph
from farfield.steps.datasets import RowIndex
from farfield.steps.rows import EmbeddedSet, Embedding
from farfield.steps.strays import FindStrays, FindTwins


@dataclass(frozen=True)
class FlaggedRows:
    """The rows of one set that one of the audit's checks flags, from the most suspect down."""

    kind: str
    dataset: str
    rows: Array


def is_audited(view: View, model: str) -> bool:
    """Check that the store has a whole audit of the run's train and val, with their labels and reviews."""
    checks = _checks(view, model)
    refs = [ref for own in checks.sets.values() for ref in (own.strays, own.duplicates, own.leaks)]
    return all(view.store.has(ref.key) for ref in (*refs, checks.labels) if ref)


def stored_findings(view: View, model: str) -> list[FlaggedRows]:
    """Collect an audit's findings, or else the run's, which are train's outliers and val's leaks."""
    audited = is_audited(view, model)

    def stored(ref: Ref[Loaded] | None) -> Loaded | None:
        return ref.load(view.store) if ref and audited else None

    checks, findings, start = _checks(view, model), [], 0
    labels = stored(checks.labels)
    for dataset, own in checks.sets.items():
        count = len(own.embedded.labels.codes)
        flags: dict[str, tuple[Array, Array]] = {}  # each kind's mask and suspicion
        if labels and labels.agreement is not None:
            flags["label"] = labels.flagged[start : start + count], labels.wrong[start : start + count]
        if duplicates := stored(own.duplicates):
            flags["duplicate"] = duplicates.is_copy, -duplicates.distance
        if leaks := stored(own.leaks):
            flags["leak"] = leaks.is_copy, -leaks.distance
        elif twins := view.find(FindTwins, model, dataset):
            flags["leak"] = twins.is_copy, -twins.distance[:, 0]
        if strays := stored(own.strays) or view.find(FindStrays, model, dataset):
            flags["outlier"] = strays.is_stray, strays.score
        for kind, (flagged, suspicion) in flags.items():
            rows = np.setdiff1d(np.flatnonzero(flagged), np.array(own.embedded.confirmed, int))
            findings.append(FlaggedRows(kind, dataset, rows[np.argsort(-suspicion[rows], kind="stable")]))
        start += count
    return findings


def _checks(view: View, model: str) -> Checks:
    """Work out the keys that an audit of this run's train and val would have."""
    sets = {}
    for dataset in (TRAIN, VAL):
        index, confirmed = view.index(model, dataset), (view.summary.confirmed or {}).get(model, {})
        sets[dataset] = EmbeddedSet(
            view.summary.datasets[dataset],
            Ref(view.embedding(model, dataset).artifact.key, Embedding),
            Ref(index.artifact.key, RowIndex),
            index.labels,
            tuple(confirmed.get(dataset, ())),
        )
    return add_audit(Graph(view.store, ()), model, sets, {})
