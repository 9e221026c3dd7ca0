"""Embedding a batch of new images as an exported detector's study did, and storing its verdicts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject, digest_json
from farfield.features.data.accounting import valid_text
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.features.networks.options import Feature
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, setting, table
from farfield.steps.datasets import Screen
from farfield.steps.embedding import Embed, extractor_digest
from farfield.steps.networks import Backbone, ResolvedNetwork
from farfield.steps.rows import Embedding

if TYPE_CHECKING:
    import pandas as pd

VERDICT_TYPES = {"score": "float64", "p_value": "float64", "is_ood": "bool", "nearest_class": "string"}
Judge = Callable[[list[Array]], "pd.DataFrame"]
"""Gives the columns of `VERDICT_TYPES` for some images, from their rows of each of a detector's layers."""


@dataclass(frozen=True)
class ImageBatch:
    """A subfolder as it is now. `unopened` says why each image that is not in `listing` cannot be read."""

    name: str
    listing: Listing
    unopened: Mapping[str, str]

    @property
    def notes(self) -> list[str]:
        return list(self.listing.notes)

    @property
    def fingerprint(self) -> str:
        """It changes when any image does, or any name."""
        return digest_json([self.listing.content, self.listing.naming, self.unopened, self.notes])


@dataclass(frozen=True)
class ExportedNetwork:
    """An export's network. `digest` is its part in the keys of embeddings, and `widths` has each feature."""

    backbone: Backbone
    network: JsonObject
    revision: str | None
    digest: str
    widths: Sequence[tuple[Feature, int]]


class RecordNetwork(Step[ResolvedNetwork], name="exported_network"):
    """Store what an export says of its network. Resolving it again might correct the fitted feature."""

    network: JsonObject
    revision: str | None
    width: int

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:
            step = job.step
            resolved = ResolvedNetwork(
                network=step.network,
                revision=step.revision,
                width=step.width,
                logits=0,
                head_classes=None,
                name=None,
            )
            ctx.save(step, resolved)


class BatchVerdicts(Output):
    """One version of a batch under one detector."""

    images: int
    flagged: int
    classes: Mapping[str, int]
    """How many images are nearest to each class."""
    copies: int
    """How many images repeat another of the batch."""
    unreadable: Mapping[str, str]
    """Why each file that was left out cannot be read, by its path."""
    notes: Sequence[str]
    verdicts: "pd.DataFrame" = table()
    """A row for each image that was scored, with its `path` and `digest`."""
    files: "pd.DataFrame" = table()
    """The `digest` of each file that could be opened, decodable or not."""
    batch_name: str = setting()
    revision: int = setting()
    fingerprint: str = setting()

    @property
    def rows(self) -> Ref[Embedding] | None:
        """The embedding of the scored images, if there were any."""
        key = self.artifact.manifest.recipe.parents.get("layers 0")
        return Ref(key, Embedding) if key else None


class ScoreBatch(Step[BatchVerdicts], name="verdicts"):
    """Score a batch with an exported detector. `revision` counts the versions of the batch."""

    exclusive = "detector"

    detector: str
    batch_name: str
    revision: int
    fingerprint: str
    layers: Mapping[int, Ref[Embedding]]
    scanned: ImageBatch = unkeyed()
    usable: Listing = unkeyed()
    unreadable: Mapping[str, str] = unkeyed()
    judge: Judge = unkeyed()

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:  # in this process, where the detector already is
            ctx.save(job.step, job.step.run(ctx))

    def run(self, ctx: RunContext) -> BatchVerdicts:
        import pandas as pd

        layers = [ctx.load(ref) for ref in self.layers.values()]
        blocks = [
            self.judge([rows, *(inner.values[span] for inner in layers[1:])])
            for span, rows in (layers[0].blocks() if layers else ())
        ]
        verdicts = pd.concat(blocks, ignore_index=True) if blocks else pd.DataFrame(columns=[*VERDICT_TYPES])
        verdicts = verdicts[[*VERDICT_TYPES]].astype(VERDICT_TYPES)
        verdicts.insert(0, "path", pd.Series(list(map(valid_text, self.usable.paths)), dtype="string"))
        verdicts["digest"] = _as_bytes(self.usable.digests)
        return BatchVerdicts(
            images=len(verdicts),
            flagged=int(verdicts["is_ood"].sum()),
            classes=Counter(verdicts["nearest_class"].dropna()),
            copies=int(verdicts["digest"].duplicated().sum()),
            unreadable=self.unreadable,
            notes=self.scanned.notes,
            verdicts=verdicts,
            files=pd.DataFrame({"digest": _as_bytes(self.scanned.listing.digests)}),
        )


def add_batch(
    graph: Graph, batch: ImageBatch, revision: int, network: ExportedNetwork, detector: str, judge: Judge
) -> None:
    """Add a batch's steps. Its embeddings and verdicts wait until `screen` has found the broken images."""
    listing, unreadable = batch.listing, dict(batch.unopened)
    if len(listing):
        screen = Screen(images=listing.content, pixel_range=listing.decoding.pixel_range, listing=listing)
        if (screening := graph.finished(graph.add(screen, dataset=batch.name))) is None:
            return
        reasons = screening.undecodable
        broken = find_rows(listing.digests, as_digests(list(map(bytes.fromhex, reasons)))) >= 0
        for row in np.flatnonzero(broken):
            unreadable[valid_text(listing.paths[row])] = reasons[listing.digests[row].tobytes().hex()]
        listing = listing.take(~broken)

    layers = {}
    for number, (feature, width) in enumerate(network.widths if len(listing) else ()):
        recorded = RecordNetwork(network=network.network, revision=network.revision, width=width)
        embed = Embed(
            extractor=extractor_digest(network.digest, feature, listing),
            images=listing.content,
            network=network.digest,
            resolved=graph.add(recorded, dataset=batch.name),
            backbone=network.backbone,
            feature=feature,
            listing=listing,
            correction=None,
        )
        layers[number] = graph.add(embed, dataset=batch.name)
    score = ScoreBatch(
        detector=detector,
        batch_name=batch.name,
        revision=revision,
        fingerprint=batch.fingerprint,
        layers=layers,
        scanned=batch,
        usable=listing,
        unreadable=dict(sorted(unreadable.items())),
        judge=judge,
    )
    graph.add(score, dataset=batch.name)


def _as_bytes(digests: Array) -> list[bytes]:
    return [row.tobytes() for row in digests]
