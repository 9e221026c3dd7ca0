"""Streaming precomputed embeddings into the store."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import numpy as np

from farfield._utils.arrays import Array, require_finite
from farfield._utils.hashing import digest_json
from farfield._utils.names import TRAIN
from farfield.errors import InputError
from farfield.features.data.fingerprints import content_digest, file_stamps, files_of
from farfield.features.data.precomputed import Precomputed, parts_digest, read_blocks
from farfield.steps.core.base import Job, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.datasets import IndexLabels
from farfield.steps.reviews import add_nearest_classes
from farfield.steps.rows import LOGITS, ROWS, EmbeddedSet, Embedding, LogitSource, ModelGraph
from farfield.storage.records import Recipe
from farfield.study.inputs import StudyInputs
from farfield.study.reviews import confirmed_rows
from farfield.study.sets import EmbeddingSet

_CHUNK_ROWS, _CHUNK_BYTES = 2048, 32 << 20
_WRITES_AT_ONCE = 4  # each waits for the disk or the server
_DIMENSIONS = {ROWS: ("sample", "feature"), LOGITS: ("sample", "logit")}


class Import(Step[Embedding], name="import"):
    """Copy a file's embeddings and logits into the store, as float32."""

    file: str
    dropped: str | None = None
    """The digest of the numbers of the rows that are left out, if any are."""
    appended: str | None = None
    """The digest of the rows of other files that follow, if any do."""
    source: Precomputed = unkeyed()

    @classmethod
    def of(cls, source: Precomputed) -> Self:
        appended = [[part.content, part.row_numbers.tolist()] for part in source.appended]
        return cls(
            file=source.content,
            dropped=digest_json(source.dropped) if source.dropped else None,
            appended=digest_json(appended) if appended else None,
            source=source.for_workers(),
        )

    def cause_when_changed(self, old: Recipe) -> str | None:
        return (
            "its copies of another set's rows are left out" if old.settings.get("file") == self.file else None
        )

    def files(self) -> list[str]:
        return list(self.source.parts)

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:
            ctx.workers.call(_import, job, ctx)


def _import(job: Job[Import], ctx: RunContext) -> None:
    """Copy the missing blocks, and raise if the file has changed since it was indexed."""
    from farfield.storage.blocks import Blocks
    from farfield.storage.zarrs import Layout, open_foreign

    file = job.step.source
    chunk = min(file.rows, _CHUNK_ROWS, max(1, _CHUNK_BYTES // (4 * max(file.widths.values()))))
    layouts = {
        name: Layout(_DIMENSIONS[name], (file.rows, width), "float32", chunk)
        for name, width in file.widths.items()
    }
    target = Blocks.begin(ctx.store, job.key, layouts, {})
    missing, sources = set(target.missing()), (file, *file.appended)
    files = [name for source in sources for part in source.parts for name in files_of(part)]
    stamps = file_stamps(files)
    paths = " or ".join(source.path for source in sources)
    changed = InputError(f"{paths} changed after it was indexed. Run again to take it in.")
    for source in sources:
        if parts_digest([content_digest(part) for part in source.parts], source.array) != source.content:
            raise changed
    streams = [read_blocks(file, name, target.layout.chunk_rows, open_foreign) for name in layouts]

    def checked_blocks() -> Iterator[tuple[int, dict[str, Array]]]:
        for block, arrays in enumerate(zip(*streams, strict=True)):
            if block not in missing:
                continue
            values = {}
            for name, array in zip(layouts, arrays, strict=True):
                with np.errstate(over="ignore"):
                    values[name] = array.astype(np.float32, copy=False)
                what = f"{job.dataset}: '{name}' in {file.path}"
                require_finite(values[name], what, target.layout.rows_of(block).start)
            # Checked after reading and before writing, since chunks are kept for later attempts.
            if not np.array_equal(file_stamps(files), stamps):
                raise changed
            yield block, values

    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_WRITES_AT_ONCE) as pool:
        for block, values in checked_blocks():
            writes.append(pool.submit(target.write, block, values))
            if len(writes) > _WRITES_AT_ONCE:
                writes.popleft().result()
    for write in writes:
        write.result()
    target.finish(job.step.recipe, Embedding(rows=file.rows, width=file.widths[ROWS]).record())


def add_import(graph: Graph, model: str, name: str, given: EmbeddingSet) -> EmbeddedSet:
    """Add the steps that bring in one set of precomputed embeddings."""
    labels = given.file.labels
    index = graph.add(IndexLabels(labels=labels.digest, given=labels), model, name)
    return EmbeddedSet(given.info, graph.add(Import.of(given.file), model, name), index, labels)


def add_imports(graph: Graph, inputs: StudyInputs, model: str) -> ModelGraph | None:
    """Add the steps that bring in a model's precomputed embeddings. Return None while labels are awaited."""
    files, sets = inputs.embeddings[model], {}
    for name, given in files.items():
        if name == TRAIN and given.file.appended:  # rows have joined it, perhaps without a class
            rows = graph.add(Import.of(given.file), model, name)
            if (labels := add_nearest_classes(graph, inputs, model, rows, given.labels)) is None:
                return None
            index = graph.add(IndexLabels(labels=labels.digest, given=labels), model, name)
            embedded = EmbeddedSet(given.info, rows, index, labels)
        else:
            embedded = add_import(graph, model, name, given)
        sets[name] = replace(embedded, confirmed=confirmed_rows(given.hashes, inputs.confirmed[model]))

    logits = None
    scored = (given for given in files.values() if given.role not in ("train", "learn"))
    counts = {given.file.widths.get(LOGITS) for given in scored}
    if len(counts) == 1 and (count := counts.pop()):
        numbered = [str(number) for number in range(count)]
        logits = LogitSource(count, numbered if list(sets[TRAIN].labels.names) == numbered else None)
    return ModelGraph(graph, inputs, model, sets, logits)
