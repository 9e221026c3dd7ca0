"""A worker's part in embedding: it fills blocks with new rows from the networks and with cached ones."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError
from farfield.features.data.fingerprints import as_items
from farfield.features.data.listing import Listing
from farfield.features.networks.options import Feature
from farfield.steps.core.base import RunContext
from farfield.steps.loaded_networks import Failure, NetworkSpec, loaded_group
from farfield.steps.rows import ROWS

if TYPE_CHECKING:
    from farfield.features.extraction.extractor_group import EmbeddedBlock
    from farfield.storage.blocks import Blocks


@dataclass(frozen=True)
class RowSources:
    """Where one feature's rows come from.

    Row i is row `rows[i]` of `cached[origin[i]]`, or is new if `origin[i]` is -1.
    """

    target: "Blocks"
    feature: Feature
    cached: Sequence["Blocks"]
    origin: Array
    rows: Array

    def take(self, rows: Array | slice) -> "RowSources":
        return RowSources(self.target, self.feature, self.cached, self.origin[rows], self.rows[rows])

    def write(self, blocks: Sequence[int], new_rows: Array | None = None) -> None:
        """Write the blocks that these rows make up. `new_rows` has a line for each row, new or not."""
        layout = self.target.layout
        values = np.full((len(self.origin), layout.shape[1]), np.nan, np.float32)
        if new_rows is not None:
            values[:] = new_rows
        for number in np.unique(self.origin[self.origin >= 0]):
            copied = self.origin == number
            values[copied] = self.cached[number].array(ROWS).take(self.rows[copied])
        for block, span in zip(blocks, spans(len(values), layout.chunk_rows), strict=True):
            self.target.write(block, {ROWS: values[span]})


@dataclass(frozen=True)
class BlockTask:
    """Some blocks for a group of networks. `listing` and `sources` have just those blocks' rows."""

    blocks: Sequence[int]
    listing: Listing
    networks: Sequence[NetworkSpec]
    sources: Mapping[str, Sequence[RowSources]]
    """By the network's name, one for each of its features."""
    freeze: bool


@dataclass(frozen=True)
class BlockReport:
    """A finished block: how many images each network embedded, on what, and which networks have failed."""

    block: int
    embedded: Mapping[str, int]
    device: str | None
    failures: Mapping[str, Failure]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class _PlannedBlock:
    """One block's work. Its distinct new images come in `parts`, each with the networks that need it."""

    block: int
    listing: Listing
    sources: Mapping[str, Sequence[RowSources]]
    parts: Sequence[tuple[Array, list[str]]]
    first_twin: Array
    """For each row, the first row that has the same image."""


def copy_blocks(source: RowSources, blocks: Sequence[int]) -> None:
    if not all(map(source.target.has, blocks)):
        source.write(blocks)


def embed_task(task: BlockTask, ctx: RunContext) -> list[BlockReport]:
    return list(embed_blocks(task, ctx))


def embed_blocks(task: BlockTask, ctx: RunContext) -> Iterator[BlockReport]:
    """Write each block before the networks start on the next, so that a crash loses one at most."""
    with loaded_group(task.networks, ctx, freeze=task.freeze) as (group, failures):
        if group is None:
            yield from (BlockReport(block, {}, None, failures) for block in task.blocks)
            return
        device = next(iter(group.extractors.values())).device_name
        ahead, planned = itertools.tee(_plan_blocks(task, failures))
        results = group.embed_some(
            (plan.listing.take(rows), [name for name in names if name not in failures])
            for plan in ahead
            for rows, names in plan.parts
        )
        for plan in planned:
            embedded = _write_block(plan, [next(results) for _ in plan.parts], failures)
            warnings = [text for extractor in group.extractors.values() for text in extractor.warnings]
            yield BlockReport(plan.block, embedded, device, dict(failures), warnings)


def _plan_blocks(task: BlockTask, failures: Mapping[str, Failure]) -> Iterator[_PlannedBlock]:
    block_rows = next(iter(task.sources.values()))[0].target.layout.chunk_rows
    for block, span in zip(task.blocks, spans(len(task.listing), block_rows), strict=True):
        listing = task.listing.take(span)
        _, distinct, twin = np.unique(as_items(listing.digests), return_index=True, return_inverse=True)
        sources = {
            name: [source.take(span) for source in features]
            for name, features in task.sources.items()
            # Another run, or an earlier try, may have written it.
            if name not in failures and not all(source.target.has(block) for source in features)
        }
        is_new = {name: np.any([item.origin < 0 for item in items], 0) for name, items in sources.items()}
        by_need: dict[tuple[str, ...], list[int]] = {}
        for row in np.sort(distinct).tolist():
            if names := tuple(name for name in sources if is_new[name][row]):
                by_need.setdefault(names, []).append(row)
        parts = [(np.array(rows), list(names)) for names, rows in by_need.items()]
        yield _PlannedBlock(block, listing, sources, parts, distinct[twin])


def _write_block(
    plan: _PlannedBlock, results: Sequence["EmbeddedBlock"], failures: dict[str, Failure]
) -> dict[str, int]:
    """Write the block of each network that has not failed, and count the images that each embedded."""
    for (_, names), result in zip(plan.parts, results, strict=True):
        errors = dict(result.failures)
        if result.unreadable:
            errors = dict.fromkeys(names, _with_remedy(result.unreadable[min(result.unreadable)])) | errors
        for name, error in errors.items():
            failures.setdefault(name, Failure.of(error))
    counts = {}
    for name, sources in plan.sources.items():
        if name in failures:
            continue
        features = [
            np.zeros((len(plan.listing), item.target.layout.shape[1]), np.float32) for item in sources
        ]
        counts[name] = 0
        for (rows, names), result in zip(plan.parts, results, strict=True):
            if name in names:
                counts[name] += len(rows)
                for values, embedded in zip(features, result.embeddings[name], strict=True):
                    values[rows] = embedded
        if not (finite := np.all([np.isfinite(values).all(1) for values in features], 0)).all():
            failures[name] = Failure(
                f"The network gave NaN or infinity for {plan.listing.describe(int(finite.argmin()))}. "
                "Check its weights, or use a higher `precision:`."
            )
            continue
        for source, values in zip(sources, features, strict=True):
            source.write([plan.block], values[plan.first_twin])
    return counts


def _with_remedy(error: InputError) -> InputError:
    from farfield.features.data.decoding import UndecodableError

    if isinstance(error, UndecodableError):
        return InputError(f"{error} Mend or remove it, or set `on_error: skip`.")
    return error
