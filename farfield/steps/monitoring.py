"""Embedding a batch of new images as an exported detector's study did, and storing its verdicts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_json
from farfield.features.backbone import Backbone
from farfield.features.data.listing import Listing
from farfield.features.data.names import valid_text
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, setting, table
from farfield.steps.datasets import Screen, without_undecodable
from farfield.steps.embedding.planner import Embed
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
        """Digest the batch. The result changes when any image or any name does."""
        return digest_json([self.listing.content, self.listing.naming, self.unopened, self.notes])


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
        """Refer to the embedding of the scored images, if there were any."""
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
    graph: Graph,
    batch: ImageBatch,
    revision: int,
    backbone: Backbone,
    widths: Sequence[int],
    detector: str,
    judge: Judge,
) -> None:
    """Add a batch's steps. Its embeddings and verdicts wait until `screen` has found the broken images.

    `widths` has the width of each of the backbone's features, and `detector` is the export's digest.
    """
    listing, unreadable = batch.listing, dict(batch.unopened)
    if len(listing):
        if (screening := graph.finished(graph.add(Screen.of(listing), dataset=batch.name))) is None:
            return
        listing, undecodable = without_undecodable(listing, screening)
        unreadable |= {valid_text(path): reason for path, reason in undecodable}
    layers = {}
    for number, feature in enumerate(backbone.features if len(listing) else ()):
        embed = Embed.of(backbone.replace(features=(feature,)), widths[number], listing)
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
