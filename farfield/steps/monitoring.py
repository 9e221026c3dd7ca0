"""Embedding a batch of new images as an exported detector's study did, and storing its verdicts."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes, digest_json
from farfield.features.backbone import Backbone
from farfield.features.data.fingerprints import as_bytes, as_digests
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.names import valid_text
from farfield.features.data.options import Decoding
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, setting, table
from farfield.steps.datasets import Screen, without_undecodable
from farfield.steps.embedding.holders import RowHolders
from farfield.steps.embedding.planner import Embed
from farfield.steps.rows import Embedding

if TYPE_CHECKING:
    import pandas as pd

VERDICT_TYPES = {"score": "float64", "p_value": "float64", "is_ood": "bool", "nearest_class": "string"}
Judge = Callable[[list[Array]], "pd.DataFrame"]
"""Gives the columns of `VERDICT_TYPES` for some images, from their rows of each of a detector's layers."""

_MEASURED_IMAGES = 48  # of each batch


@dataclass(frozen=True)
class ImageBatch:
    """A batch as it is now: a listing of its own images, and one for each archive in it.

    `unopened` says why each file that is in none of them cannot be read.
    """

    name: str
    parts: Sequence[Listing]
    unopened: Mapping[str, str]

    @functools.cached_property
    def listing(self) -> Listing:
        """List all its images. If they lie in several containers, the result cannot be read."""
        return self.parts[0] if len(self.parts) == 1 else joined_names(self.parts)

    @property
    def notes(self) -> list[str]:
        return list(self.listing.notes)

    @property
    def fingerprint(self) -> str:
        """Digest the batch. The result changes when any image or any name does."""
        return digest_json([self.listing.content, self.listing.naming, self.unopened, self.notes])


def names_only(paths: Sequence[str], digests: Array, decoding: Decoding) -> Listing:
    """List images whose rows are cached, and whose files are therefore not needed."""
    listing = Listing.of_files(paths, [None] * len(paths), [""] * len(paths))
    return listing.replace(digests=digests, decoding=decoding)


def joined_names(parts: Sequence[Listing]) -> Listing:
    """Join the paths, digests and reports of listings of any kinds."""
    paths = [path for part in parts for path in part.paths]
    digests = np.concatenate([part.digests for part in parts])
    report = ReadReport.joined([part.report for part in parts])
    return names_only(paths, digests, parts[0].decoding).replace(report=report)


class BatchVerdicts(Output):
    """One version of a batch under one detector. Release 0.2.0 stored none of the optional fields."""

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
    appearance: "pd.DataFrame | None" = table(default=None)
    """The `digest` and the measures of a sample of the images."""
    identity: Sequence[str] | None = None
    """What `identify` gives for the scored images."""
    batch_name: str = setting()
    revision: int = setting()
    fingerprint: str = setting()

    @property
    def layers(self) -> list[Ref[Embedding]]:
        """Refer to the scored images' embedding of each layer. A batch without images has none."""
        parents = self.artifact.manifest.recipe.parents
        return [Ref(parents[f"layers {number}"], Embedding) for number in range(len(parents))]

    @functools.cached_property
    def content(self) -> str:
        """Hash the scored images, whatever their names and their order."""
        return (self.identity or identify(self.verdicts["digest"]))[0]

    @functools.cached_property
    def lowest_digest(self) -> bytes:
        """Return one image's digest, by which a renamed batch is found without reading its table."""
        return bytes.fromhex((self.identity or identify(self.verdicts["digest"]))[1])


def identify(digests: Iterable[bytes]) -> list[str]:
    """Return the hash of some digests in sorted order, and the lowest of them."""
    ordered = sorted(digests)
    return [digest_bytes(b"".join(ordered)).hex(), b"".join(ordered[:1]).hex()]


@dataclass(frozen=True)
class BatchVersion:
    """What to score as a batch: its files, and the images of an `earlier` version that have been cleared."""

    scanned: ImageBatch
    revision: int
    earlier: BatchVerdicts | None = None
    cleared: Sequence[tuple[str, bytes]] = ()
    """Their paths and digests. Their rows are cached."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """The earlier version's unreadable files that still count."""


class ScoreBatch(Step[BatchVerdicts], name="verdicts"):
    """Score a batch with an exported detector. `revision` counts the versions of the batch."""

    exclusive = "detector"

    detector: str
    batch_name: str
    revision: int
    fingerprint: str
    layers: Mapping[int, Ref[Embedding]]
    source: BatchVersion = unkeyed()
    at_hand: Sequence[Listing] = unkeyed()
    """The images that can be decoded."""
    usable: Listing = unkeyed()
    """Those, and the cleared ones, in the order of the rows."""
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
        verdicts["digest"] = as_bytes(self.usable.digests)
        scanned, earlier = self.source.scanned, self.source.earlier
        files = [*as_bytes(scanned.listing.digests), *(digest for _, digest in self.source.cleared)]
        return BatchVerdicts(
            images=len(verdicts),
            flagged=int(verdicts["is_ood"].sum()),
            classes=Counter(verdicts["nearest_class"].dropna()),
            copies=int(verdicts["digest"].duplicated().sum()),
            unreadable=self.unreadable,
            notes=scanned.notes or (earlier.notes if earlier and not len(scanned.listing) else []),
            verdicts=verdicts,
            files=pd.DataFrame({"digest": files}),
            appearance=measure_sample(
                verdicts["digest"], self.at_hand, earlier.appearance if earlier else None
            ),
            identity=identify(verdicts["digest"]),
        )


def measure_sample(
    digests: Iterable[bytes], at_hand: Sequence[Listing], known: "pd.DataFrame | None" = None
) -> "pd.DataFrame":
    """Measure the appearance of the images with the lowest digests, unless it is `known` or they are gone."""
    import pandas as pd

    from farfield.features.appearance import MEASURES, measure_appearance
    from farfield.features.data.decoding import read_bytes

    wanted = set(sorted(set(digests))[:_MEASURED_IMAGES])
    earlier = () if known is None else known.itertuples(index=False)
    measures = {digest: tuple(values) for digest, *values in earlier if digest in wanted}
    for listing in at_hand:
        rows = {digest: row for row, digest in enumerate(as_bytes(listing.digests)) if digest in wanted}
        new = listing.take(np.array([row for digest, row in rows.items() if digest not in measures], int))
        for row, data in read_bytes(new):
            measures[new.digests[row].tobytes()] = measure_appearance(new, row, data)
    return pd.DataFrame(
        [(digest, *measures[digest]) for digest in sorted(measures)], columns=["digest", *MEASURES]
    )


def add_batch(
    graph: Graph,
    batch: BatchVersion,
    backbone: Backbone,
    widths: Sequence[int],
    holders: RowHolders,
    detector: str,
    judge: Judge,
) -> None:
    """Add a batch's steps. Its embeddings and verdicts wait until `screen` has found the broken images.

    `widths` has the width of each of the backbone's features, and `detector` is the export's digest. Each
    job has the batch's name as its `part`.
    """
    scanned, name = batch.scanned, batch.scanned.name

    def embed(listing: Listing, dataset: str) -> list[Ref[Embedding]]:
        backbones = [backbone.replace(features=(feature,)) for feature in backbone.features]
        steps = [Embed.of(one, width, listing) for one, width in zip(backbones, widths, strict=True)]
        return [graph.add(holders.narrow(step, graph.done), dataset=dataset, part=name) for step in steps]

    parts = [part for part in scanned.parts if len(part)]
    screenings = [graph.finished(graph.add(Screen.of(part), dataset=name, part=name)) for part in parts]
    at_hand, unreadable = [], {**batch.unreadable, **scanned.unopened}
    for part, screening in zip(parts, screenings, strict=True):
        if screening is None:
            return
        decodable, undecodable = without_undecodable(part, screening)
        unreadable |= {valid_text(path): reason for path, reason in undecodable}
        at_hand += [decodable] if len(decodable) else []
    if len(at_hand) == 1 and not batch.cleared:
        usable = at_hand[0]
    else:
        # Each container is embedded alone. The batch's own embedding then only copies rows.
        refs = [ref for number, part in enumerate(at_hand, 1) for ref in embed(part, f"{name} #{number}")]
        if any(ref.key not in graph.done for ref in refs):
            return
        paths, digests = [path for path, _ in batch.cleared], [digest for _, digest in batch.cleared]
        usable = joined_names([names_only(paths, as_digests(digests), backbone.decoding), *at_hand])
    score = ScoreBatch(
        detector=detector,
        batch_name=name,
        revision=batch.revision,
        fingerprint=scanned.fingerprint,
        layers=dict(enumerate(embed(usable, name))) if len(usable) else {},
        source=batch,
        at_hand=at_hand,
        usable=usable,
        unreadable=dict(sorted(unreadable.items())),
        judge=judge,
    )
    graph.add(score, dataset=name, part=name)
