"""What every run checks: stray rows in train, and near copies of train in the held-out ID sets."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.notes import MINOR, SERIOUS
from farfield.auditing.copies import COPY_DISTANCE, nearest_in_stream, nearest_rows, usual_square
from farfield.auditing.rows import Blocks, Sketch
from farfield.auditing.strays import FENCE, stray_scores
from farfield.errors import abbreviate, pluralise
from farfield.geometry.devices import Device
from farfield.steps.analysis import run_on_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array
from farfield.steps.datasets import RowIndex, codes_among
from farfield.steps.rows import EmbeddedSet, Embedding, ModelGraph

_SERIOUS_SHARE = 0.05  # of a held-out set that repeats train


def blocks_of(*embeddings: Embedding) -> Blocks:
    """Return a function that yields the rows of these embeddings, end to end."""
    return lambda: (block for embedding in embeddings for _, block in embedding.blocks())


class Strays(Output):
    count: int
    score: Array = array("sample")

    @property
    def is_stray(self) -> Array:
        return self.score > FENCE


class FindStrays(Step[Strays], name="strays"):
    """Score how far each row of a set lies from the train rows. The set may be train itself."""

    cause_when_new = "the default export leaves out stray rows"

    labels: list[str]
    train: Ref[Embedding]
    rows: Ref[Embedding]
    confirmed: Sequence[int] = ()
    """The rows that a review has marked `in`, which are no strays."""
    train_index: Ref[RowIndex] = unkeyed()
    index: Ref[RowIndex] = unkeyed()

    @classmethod
    def of(cls, train: EmbeddedSet, scored: EmbeddedSet) -> Self:
        return cls(
            labels=[train.labels.digest, scored.labels.digest],
            train=train.rows,
            rows=scored.rows,
            confirmed=scored.confirmed,
            train_index=train.index,
            index=scored.index,
        )

    def run(self, ctx: RunContext) -> Strays:
        train, own = ctx.load(self.train_index).labels, ctx.load(self.index).labels
        # Rows without a label form a class of their own in train, and have none in another set.
        train_codes = np.unique(train.codes, return_inverse=True)[1]
        if self.index == self.train_index:
            codes = train_codes
        else:
            codes = (
                codes_among(own, train.names) if train.names and own.names else np.full(len(own.codes), -1)
            )
        score = stray_scores(
            blocks_of(ctx.load(self.train)), train_codes, blocks_of(ctx.load(self.rows)), codes
        )
        score, confirmed = score.astype(np.float32), list(self.confirmed)
        score[confirmed] = score[confirmed].clip(max=FENCE)
        return Strays(count=int(np.count_nonzero(score > FENCE)), score=score)


class Twins(Output):
    """Each row's nearest rows. `count` says how many are near copies by their embeddings alone."""

    count: int
    unit: float
    """The squared distance that counts as 1."""
    distance: Array = array("sample", "rank")
    twin: Array = array("sample", "rank")

    @property
    def is_copy(self) -> Array:
        return self.distance[:, 0] < COPY_DISTANCE


class FindTwins(Step[Twins], name="twins"):
    """Find each row's nearest rows `among` another set, or without one, in its own."""

    cause_when_new = "an export is not calibrated on near copies of train"
    fills_a_machine = True

    rows: Ref[Embedding]
    among: Ref[Embedding] | None

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:
            run_on_device(_find_twins, job.step, ctx)


def _find_twins(step: FindTwins, ctx: RunContext, device: Device) -> None:
    own, *among = sketches([ctx.load(ref) for ref in (step.rows, step.among) if ref])
    queries = own.whole()
    if among:
        squares, twin, unit = nearest_in_stream(queries, among[0], device.threads)
    else:
        (squares, twin), unit = nearest_rows(queries, None, device.threads), usual_square(queries)
    count = int(np.count_nonzero(squares[:, 0] / unit < COPY_DISTANCE))
    ctx.save(step, Twins(count=count, unit=unit, distance=squares / unit, twin=twin))


def sketches(embeddings: Sequence[Embedding]) -> list[Sketch]:
    """Sketch some sets, all projected alike if together they are large."""
    total = sum(embedding.rows for embedding in embeddings)
    return [Sketch.of(blocks_of(item), (item.rows, item.width), total) for item in embeddings]


def add_leak_checks(model: ModelGraph) -> None:
    """Add the search for near copies of train in val and in any calibration set."""
    for name, embedded in model.with_role("val", "calibration").items():
        model.add(FindTwins(rows=embedded.rows, among=model.train.rows), name)


def record_confirmed(model: ModelGraph) -> None:
    """Record the rows that reviews marked `in`, by which the report finds the audit of these sets."""
    audited = model.with_role("train", "val")
    if confirmed := {name: list(item.confirmed) for name, item in audited.items() if item.confirmed}:
        model.graph.confirmed[model.name] = confirmed


def note_copies_and_strays(graph: Graph) -> None:
    """Add a note on each set with near copies of train, and one on train's strays, for all models at once."""
    for dataset, found in _counts(graph, graph.jobs_of(FindTwins)).items():
        rank = SERIOUS if any(count >= _SERIOUS_SHARE * rows for _, count, rows in found) else MINOR
        graph.notes.append(
            f"{rank}{dataset} has {_how_many(found, 'near copy')} of train, {_among(found)}. They flatter "
            "the metrics, and an export is not calibrated on them. `farfield audit` shows those of val."
        )
    for found in _counts(graph, graph.jobs_of(FindStrays)).values():
        graph.notes.append(
            f"train has {_how_many(found, 'stray row')}, far from all classes, {_among(found)}. So that junk "
            "cannot blind it, the default export is fitted without them "
            f"({abbreviate(list(graph.trimmed))}). `farfield audit` shows them."
        )


_Counts = list[tuple[str, int, int]]
"""Each model that found any, how many it found, and among how many rows."""


def _counts(graph: Graph, jobs: Iterable[Job[FindTwins] | Job[FindStrays]]) -> dict[str | None, _Counts]:
    by_set: dict[str | None, _Counts] = {}
    for job in jobs:
        found = graph.finished(job.step.ref)
        if isinstance(found, Twins | Strays) and found.count and (rows := graph.finished(job.step.rows)):
            by_set.setdefault(job.dataset, []).append((str(job.model), found.count, rows.rows))
    return by_set


def _how_many(found: _Counts, noun: str) -> str:
    counts = [count for _, count, _ in found]
    least, most = min(counts), max(counts)
    return pluralise(most, noun) if least == most else f"{least:,} to {pluralise(most, noun)}"


def _among(found: _Counts) -> str:
    models, _, rows = zip(*found, strict=True)
    return f"among {max(rows):,} rows, according to {abbreviate(models)}"
