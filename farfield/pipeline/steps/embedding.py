"""Embedding images, block by block. A row that the same extractor has made before is copied, not made
again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.progress import tracking
from farfield.features.backbones.options import Feature
from farfield.features.datasets.listing import Listing
from farfield.features.fingerprints import as_items, find_rows
from farfield.pipeline.jobs import Job, Workshop, label
from farfield.storage.blocks import Blocks, register, registered
from farfield.storage.store import Store
from farfield.storage.zarrs import Layout

_COPY_BYTES = 128 << 20
_WORTH_FREEZING = 200  # images for each worker


@dataclass(frozen=True)
class Share:
    """One feature's part in a task. Row i is row `rows[i]` of `donors[origin[i]]`, or new if that is -1."""

    target: Blocks
    feature: Feature
    donors: Sequence[Blocks]
    origin: Array
    rows: Array

    def take(self, rows: Array) -> "Share":
        return Share(self.target, self.feature, self.donors, self.origin[rows], self.rows[rows])


def resolve(jobs: Sequence[Job], workshop: Workshop) -> None:
    workshop.call(_resolve, jobs, workshop.store, gpu=True)


def _resolve(jobs: Sequence[Job], store: Store) -> None:
    from farfield.pipeline.steps.networks import TURN, resolve_jobs

    with TURN:
        resolve_jobs(jobs, store)


def chunk_rows(count: int) -> int:
    """Small enough to keep many workers busy and lose little to a crash, and large enough to scan fast."""
    return min(count, int(np.clip(1 << (count // 64).bit_length(), 64, 2048)))


def embed(jobs: Sequence[Job], workshop: Workshop) -> None:
    """Embed one data set for one or more features of one network."""
    listing: Listing = jobs[0].context["listing"]
    shares = [_share(job, listing, workshop.store) for job in jobs]
    devices: set[str] = set()
    by_layout: dict[int, list[Share]] = {}
    for share in shares:
        by_layout.setdefault(share.target.layout.chunk_rows, []).append(share)
    for together in by_layout.values():
        devices |= _fill(together, jobs, listing, workshop)
    for job, share in zip(jobs, shares, strict=True):
        record = {"rows": len(listing), "width": share.target.layout.shape[1], "devices": sorted(devices)}
        share.target.finish(job.recipe, record)


def _share(job: Job, listing: Listing, store: Store) -> Share:
    layout = Layout(
        ("sample", "feature"),
        (len(listing), job.context["resolved"]["width"]),
        "float32",
        chunk_rows(len(listing)),
    )
    target = Blocks.begin(
        store, job.key, {"embedding": layout}, {"digest": (("sample", "byte"), listing.digests)}
    )
    register(target, job.settings["extractor"])
    origin, rows, donors = np.full(len(listing), -1), np.zeros(len(listing), np.int64), list[Blocks]()
    for donor in registered(store, job.settings["extractor"]):
        wanted = np.flatnonzero(origin < 0)
        if donor.key == job.key or not len(wanted):
            continue
        filled = np.flatnonzero(
            ~np.isin(np.arange(donor.layout.shape[0]) // donor.layout.chunk_rows, donor.missing())
        )
        found = find_rows(listing.digests[wanted], donor.array("digest")[:][filled])
        if (found >= 0).any():
            origin[wanted[found >= 0]], rows[wanted[found >= 0]] = len(donors), filled[found[found >= 0]]
            donors.append(donor)
    return Share(target, job.context["feature"], donors, origin, rows)


def _fill(shares: Sequence[Share], jobs: Sequence[Job], listing: Listing, workshop: Workshop) -> set[str]:
    layout = shares[0].target.layout
    missing = sorted({block for share in shares for block in share.target.missing()})
    new = np.any([share.origin < 0 for share in shares], 0)
    to_embed = [block for block in missing if new[layout.rows_of(block)].any()]
    to_copy = sorted(set(missing) - set(to_embed))
    # After a reordering every block draws on every chunk of its donor, so copies go many blocks at a time.
    groups = [[block] for block in to_embed]
    groups += [
        to_copy[span]
        for span in spans(len(to_copy), max(1, _COPY_BYTES // (4 * layout.chunk_rows * layout.shape[1])))
    ]
    context = {name: value for name, value in jobs[0].context.items() if name != "listing"}
    total = sum(int(new[layout.rows_of(block)].sum()) for block in to_embed)
    freeze = total >= _WORTH_FREEZING * workshop.workers.count

    calls, expected = [], []
    for group in groups:
        rows = np.concatenate([np.r_[layout.rows_of(block)] for block in group])
        images = listing.take(rows[new[rows]])
        calls.append(
            (group, [share.take(rows) for share in shares], images, context, workshop.compute.device, freeze)
        )
        expected.append(len(images))
    devices = set()
    with tracking(
        label("embed", " + ".join(job.model or "" for job in jobs), jobs[0].dataset), total, "images"
    ) as advance:
        for number, (count, device) in workshop.workers.map(_fill_blocks, calls, gpu=True):
            workshop.embedded.append(count)
            advance(expected[number])
            devices |= {device} if device else set()
    return devices


def _fill_blocks(
    group: Sequence[int],
    shares: Sequence[Share],
    images: Listing,
    context: Mapping[str, Any],
    device: str,
    freeze: bool,
) -> tuple[int, str | None]:
    """Write these blocks, and say how many images went through the network, and on what."""
    if all(share.target.has(block) for share in shares for block in group):  # by another run, or a retry
        return 0, None
    count, device_name, outputs = 0, None, []
    if len(images):
        from farfield.pipeline.steps.networks import TURN, embed_listing

        _, first, twin = np.unique(as_items(images.digests), return_index=True, return_inverse=True)
        features, store = [share.feature for share in shares], shares[0].target.store
        with TURN:
            distinct, device_name = embed_listing(
                images.take(first), context, features, store, device, freeze=freeze
            )
        count, outputs = len(first), [values[twin] for values in distinct]
    new = np.any([share.origin < 0 for share in shares], 0)
    for index, share in enumerate(shares):
        layout = share.target.layout
        values = np.full((len(new), layout.shape[1]), np.nan, np.float32)
        if outputs:
            values[new] = outputs[index]
        for number in np.unique(share.origin[share.origin >= 0]):
            values[share.origin == number] = (
                share.donors[number].array("embedding").take(share.rows[share.origin == number])
            )
        for block, span in zip(group, spans(len(values), layout.chunk_rows), strict=True):
            share.target.write(block, {"embedding": values[span]})
    return count, device_name
