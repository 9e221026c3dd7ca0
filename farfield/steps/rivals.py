"""Fitting and scoring the built-in rivals."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, even_spans, require_finite
from farfield._utils.hashing import JsonObject
from farfield._utils.names import TRAIN, VAL
from farfield._utils.notes import MINOR
from farfield._utils.progress import tracking
from farfield.detectors.registry import RIVALS, NotApplicableError
from farfield.geometry.devices import NUMPY, Device, DeviceArray, as_float64, tile_rows
from farfield.steps.analysis import DeviceRows, sweep_device
from farfield.steps.core.base import Job, Ref, RunContext, Step, label, unkeyed
from farfield.steps.core.outputs import Output, array, arrays, setting
from farfield.steps.datasets import RowIndex
from farfield.steps.heads import GivenLogits, StoredHead
from farfield.steps.rows import BLOCK_BYTES, LOGITS, Embedding, ModelGraph
from farfield.steps.scores import Scored, Scores, ScoresBySet
from farfield.steps.spreading import cluster_size, end_to_end, overlaps, row_blocks, task
from farfield.storage.records import Recipe
from farfield.study.schema import DetectorEntry

if TYPE_CHECKING:
    from farfield.detectors.rivals import Rival
    from farfield.detectors.rivals.base import Blocks

RIVAL_PART = "rival"  # the `part` of a rival's scores. The sweep's parts are its betas
# On a cluster, each block of queries reads all the train rows, and holds its own rows and logits.
_MIN_QUERIES = 256
_MAX_QUERIES = 8192
_MAX_LOGITS = 1 << 24


class StoredOffset(Output):
    offset: float


class LogitOffset(Step[StoredOffset], name="logit_offset"):
    """Find the constant to take from a head's logits, for the rivals that need its top logits positive."""

    cause_when_new = "vim, nnguide and neco need the sign of the top logits"

    rows: Ref[Embedding]
    head: Ref[StoredHead]

    def run(self, ctx: RunContext) -> StoredOffset:
        from farfield.detectors.rivals.base import logit_offset

        return StoredOffset(offset=logit_offset(blocks_with_logits(ctx.load(self.rows), ctx.load(self.head))))


class RivalState(Output):
    """A rival detector's fitted state, or the reason why it is undefined for this model."""

    state: dict[str, Array] | None = arrays(default=None)
    skipped: str | None = None


class FitRival(Step[RivalState], name="rival_fit"):
    """Fit a built-in rival to the train rows."""

    cause_when_new = "new detector"

    detector: str
    arguments: JsonObject
    labels: str
    rows: Ref[Embedding]
    head: Ref[StoredHead] | None
    index: Ref[RowIndex] = unkeyed()
    offset: float = 0.0
    """What is taken from every logit. It is planned as 0 until `measured_offset` has run."""
    measured_offset: Ref[StoredOffset] | None = unkeyed()

    def cause_when_changed(self, old: Recipe) -> str | None:
        if old.parents == self.recipe.parents and self.offset and "offset" not in old.settings:
            return "the head's top logits are negative, which had inverted this detector"
        return None

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, part

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        list(ctx.workers.map(_fit_rival, [(job.step, ctx) for job in jobs], gpu=ctx.compute.analyses_on_gpu))


def _fit_rival(step: FitRival, ctx: RunContext) -> None:
    if (measured := ctx.load(step.measured_offset)) and measured.offset != step.offset:
        # The next plan replaces this fit by one with the offset.
        ctx.save(step, RivalState(skipped="the head's top logits are negative."))
        return
    head = ctx.load(step.head)
    rival = _unfitted(step.detector, step.arguments, head)
    codes, _ = ctx.load(step.index).class_codes()
    with sweep_device(ctx) as device:
        # An offset that was found on val, for lack of train logits, must not enter the fit.
        needs_logits = rival.needs.train_logits or step.offset
        blocks = device_blocks(ctx.load(step.rows), head if needs_logits else None, device)
        try:
            state = RivalState(state=rival.learn_with_offset(blocks, codes, step.offset))
        except NotApplicableError as error:
            state = RivalState(skipped=str(error))
    ctx.save(step, state)


def _unfitted(detector: str, arguments: JsonObject, head: StoredHead | None) -> "Rival":
    from farfield.detectors.rivals import make_rival

    return make_rival(detector, arguments, head.linear if head else None)


def device_blocks(
    embedding: Embedding, head: StoredHead | None, device: Device, rows_wanted: slice | None = None
) -> "Blocks":
    """Return a function that yields an embedding's rows on a device, in tiles, with any head's logits."""
    wanted = rows_wanted or slice(0, embedding.rows)
    rows = DeviceRows([embedding], device, device.memory if device.name else BLOCK_BYTES, parts=[wanted])
    linear = (
        [device.put(values.astype(np.float64)) for values in head.linear] if head and head.linear else None
    )
    columns = embedding.width + (4 * len(head.classes) if head else 0)

    def logits_of(tile: DeviceArray, span: slice) -> DeviceArray | None:
        if head is None:
            return None
        if linear:
            return as_float64(tile) @ linear[0].T + linear[1]
        if embedding.logits is None:
            raise NotApplicableError("it needs the logits of the train set too.")
        return as_float64(device.put(embedding.logits[span][:, head.columns]))

    def blocks() -> Iterator[tuple[DeviceArray, DeviceArray | None]]:
        for span, block in rows:
            chunk = embedding.values.layout.chunk_rows
            max_rows = tile_rows(columns, like=block, min_rows=chunk, host_entries=BLOCK_BYTES // 4)
            first = wanted.start + span.start
            for part in even_spans(len(block), max_rows):
                yield block[part], logits_of(block[part], slice(first + part.start, first + part.stop))

    return blocks


def blocks_with_logits(embedding: Embedding, head: StoredHead | None) -> Iterable[tuple[Array, Array | None]]:
    """Iterate once over an embedding's rows (n, d) in NumPy, with the logits (n, K) of any head."""
    return device_blocks(embedding, head, NUMPY)()


class RivalScores(Scores):
    score: Array | None = array("sample", default=None)
    skipped: str | None = None
    arguments: JsonObject = setting()

    def by_detector(self) -> list[Scored]:
        return [] if self.score is None else [Scored(None, np.nan, self.score)]


class ScoreRival(Step[RivalScores], name="rival_score"):
    """Score a set by a detector other than Mahalanobis."""

    cause_when_new = "new detector"

    arguments: JsonObject
    rows: Ref[Embedding]


class ScoreBuiltIn(ScoreRival):
    """Score a set by one of the rivals in the registry."""

    detector: str
    head: Ref[StoredHead] | None
    fit: Ref[RivalState] | None
    train: Ref[Embedding] | None

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return model, self.head, self.fit  # those that need no fit share each set's logits

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        if (fit := ctx.load(jobs[0].step.fit)) and fit.skipped:
            for job in jobs:
                ctx.save(job.step, RivalScores(skipped=fit.skipped))
            return
        if RIVALS[jobs[0].step.detector].needs.searches_train and (workers := cluster_size(ctx)):
            _spread_search(jobs, workers, ctx)
            return
        by_set: dict[Ref[Embedding], list[Job[Self]]] = {}
        for job in jobs:
            by_set.setdefault(job.step.rows, []).append(job)
        # A GPU takes all sets in one task, so that the train rows are sent once.
        on_gpu = ctx.compute.analyses_on_gpu
        tasks = [list(by_set.values())] if on_gpu else [[of_set] for of_set in by_set.values()]
        with tracking(label(cls.name, jobs[0].model, None), len(by_set), "sets") as advance:
            for number, _ in ctx.workers.map(_score_built_in, [(sets, ctx) for sets in tasks], gpu=on_gpu):
                advance(len(tasks[number]))


def _score_built_in(sets: Sequence[Sequence[Job[ScoreBuiltIn]]], ctx: RunContext) -> None:
    """Score sets by detectors that share a head, so that each set's logits are computed once."""
    first = sets[0][0].step
    head, fit, train = ctx.load(first.head), ctx.load(first.fit), ctx.load(first.train)
    state, bank = (fit and fit.state) or {}, train.values if train else None
    steps = {job.part: job.step for jobs in sets for job in jobs}
    rivals = {name: _unfitted(step.detector, step.arguments, head) for name, step in steps.items()}
    if all(rival.needs.head for rival in rivals.values()):
        head = None  # they compute the logits themselves
    with sweep_device(ctx) as device:
        scorers = {name: rival.restore(state, bank).scorer_on(device) for name, rival in rivals.items()}
        for jobs in sets:
            blocks = device_blocks(ctx.load(jobs[0].step.rows), head, device)
            parts = [[scorers[job.part](rows, logits) for job in jobs] for rows, logits in blocks()]
            for job, scores in zip(jobs, zip(*parts, strict=True), strict=True):
                save_scores(job, np.concatenate(scores), ctx)


def query_blocks(queries: int, logits: int, workers: int) -> list[slice]:
    """Split the queries of a search among workers. `logits` counts those of one query."""
    max_rows = max(_MIN_QUERIES, min(_MAX_QUERIES, _MAX_LOGITS // max(logits, 1)))
    return row_blocks(queries, workers, _MIN_QUERIES, max_rows)


def _spread_search(jobs: Sequence[Job[ScoreBuiltIn]], workers: int, ctx: RunContext) -> None:
    """Score sets by a search of the train rows, in blocks of queries. Save each set once it is whole."""
    set_spans = end_to_end([ctx.load(job.step.rows).rows for job in jobs])
    head = ctx.load(jobs[0].step.head)
    blocks = query_blocks(set_spans[-1].stop, len(head.classes) if head else 0, workers)
    searches = []
    for block in blocks:
        parts = {jobs[index].step: part for index, part in overlaps(set_spans, block).items()}
        searches.append(task(_search_block, parts, ctx))
    saves = []
    for job, span in zip(jobs, set_spans, strict=True):
        found = overlaps(blocks, span)
        inputs = [searches[index] for index in found]
        saves.append(task(_save_searched, job, list(found.values()), ctx, inputs=inputs))
    with tracking(label(ScoreBuiltIn.name, jobs[0].model, None), len(jobs), "sets") as advance:
        for _ in ctx.workers.run_graph(saves):
            advance(1)


def _search_block(parts: Mapping[ScoreBuiltIn, slice], ctx: RunContext) -> Array:
    """Score a slice of each set in `parts`, all together, so that the train rows are read once."""
    first = next(iter(parts))
    head, fit, train = ctx.load(first.head), ctx.load(first.fit), ctx.load(first.train)
    assert fit and train
    rival = _unfitted(first.detector, first.arguments, head).restore(fit.state or {}, train.values)
    sets = [device_blocks(ctx.load(step.rows), head, NUMPY, part) for step, part in parts.items()]
    rows, logits = zip(*(tile for tiles in sets for tile in tiles()), strict=True)
    return rival.scorer_on(NUMPY)(np.concatenate(rows), np.concatenate(logits) if head else None)


def _save_searched(job: Job[ScoreBuiltIn], parts: Sequence[slice], ctx: RunContext, *blocks: Array) -> None:
    """Save one set's scores, which are the slice `parts[i]` of each block i."""
    save_scores(job, np.concatenate([block[part] for block, part in zip(blocks, parts, strict=True)]), ctx)


def save_scores(job: Job[ScoreRival], scores: Array, ctx: RunContext) -> None:
    """Save a set's scores (N,), or raise if any is not finite."""
    require_finite(scores, f"The {job.part} score of {job.dataset}")
    ctx.save(job.step, RivalScores(score=scores))


def add_rivals(
    model: ModelGraph, entries: Sequence[DetectorEntry], head: Ref[StoredHead] | None
) -> dict[str, ScoresBySet]:
    """Add the scores of each rival that has what it needs, and return them by the rival's name."""
    scores = {}
    for rival in entries:
        if rival.is_plugin:
            continue
        if not RIVALS[rival.detector].needs.logits:
            scores[rival.name] = add_built_in(model, rival, None)
        elif head:
            scores[rival.name] = add_built_in(model, rival, head)
    return scores


def _add_offset(model: ModelGraph, head: Ref[StoredHead]) -> Ref[StoredOffset]:
    """Add a model's one `LogitOffset`, with its note. It reads val if train came without logits."""
    for job in model.graph.jobs_of(LogitOffset):
        if job.model == model.name:
            return job.step.ref
    is_given = any(job.key == head.key for job in model.graph.jobs_of(GivenLogits))
    on_val = is_given and LOGITS not in model.inputs.embeddings[model.name][TRAIN].file.widths
    dataset = VAL if on_val else TRAIN
    measured = model.add(LogitOffset(rows=model.sets[dataset].rows, head=head), dataset)
    if (found := model.graph.finished(measured)) and found.offset:
        model.graph.notes.append(
            f"{MINOR}{model.name} has negative top logits, so vim, nnguide and neco add {-found.offset:.3g} "
            "to every logit. That changes no probability."
        )
    return measured


def add_built_in(model: ModelGraph, rival: DetectorEntry, head: Ref[StoredHead] | None) -> ScoresBySet:
    """Add one built-in rival's scores, and its fit if it has one."""
    train, fit = model.train, None
    needs = RIVALS[rival.detector].needs
    if needs.train:
        measured = _add_offset(model, head) if head and needs.positive_logits else None
        found = model.graph.finished(measured) if measured else None
        fitting = FitRival(
            detector=rival.detector,
            arguments=rival.arguments,
            labels=train.labels.digest,
            rows=train.rows,
            head=head,
            index=train.index,
            offset=found.offset if found else 0.0,
            measured_offset=measured,
        )
        fit = model.add(fitting, TRAIN, rival.name)
    scores = {}
    for name, embedded in model.scored_sets.items():
        step = ScoreBuiltIn(
            detector=rival.detector,
            arguments=rival.arguments,
            rows=embedded.rows,
            head=head,
            fit=fit,
            train=train.rows if fit else None,
        )
        scores[name] = {RIVAL_PART: model.add(step, name, rival.name)}
    return scores
