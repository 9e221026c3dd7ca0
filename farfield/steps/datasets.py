"""Recording a data set's rows, and finding the images that cannot be decoded."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import digest_json
from farfield._utils.progress import tracking
from farfield.errors import InputError, pluralise
from farfield.features.data.accounting import valid_text
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.listing import Labels, Listing
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array, recorded, setting, table
from farfield.study.image_sets import ImageSet

if TYPE_CHECKING:
    import pandas as pd


class Screening(Output):
    undecodable: Mapping[str, str]
    """Why each image cannot be decoded, by its digest."""


class Screen(Step[Screening], name="screen"):
    """Decode every image of a set, to find those that `on_error: skip` leaves out."""

    expands_graph = True

    images: str
    pixel_range: Sequence[float] | None = None
    listing: Listing = unkeyed()

    def files(self) -> list[str]:
        return sample_files(self.listing)

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:
            listing = job.step.listing
            size = int(np.clip(len(listing) // 16, 64, 2048))
            parts = [listing.take(span) for span in spans(len(listing), size)]
            undecodable: dict[str, str] = {}
            with tracking(job.title, len(listing), "images") as advance:
                for number, reasons in ctx.workers.map(_undecodable, [(part,) for part in parts]):
                    undecodable |= reasons
                    advance(len(parts[number]))
            ctx.save(job.step, Screening(undecodable=dict(sorted(undecodable.items()))))


def _undecodable(listing: Listing) -> dict[str, str]:
    from farfield.features.data.decoding import UndecodableError, decode
    from farfield.features.data.reading import read_bytes

    reasons = {}
    for row, data in read_bytes(listing):
        try:
            decode(data, "it", listing.decoding)
        except UndecodableError as error:
            reasons[listing.digests[row].tobytes().hex()] = str(error)
    return reasons


def sample_files(listing: Listing) -> list[str]:
    """The files of the first and the last image."""
    return list(listing.files[[0, -1]])


class RowIndex(Output):
    """Each row's class, and for images its path and digest."""

    rows: int
    classes: Sequence[str]
    skipped_count: int = recorded(name="skipped")
    codes: Array = array("sample", name="class")
    samples: "pd.DataFrame | None" = table(default=None)
    skipped: "pd.DataFrame | None" = table(default=None)
    images: str | None = setting()

    @property
    def labels(self) -> Labels:
        return Labels(tuple(self.classes), self.codes)

    def by_path(self) -> "Contents":
        assert self.samples is not None, "precomputed rows have no paths"
        contents = zip(self.samples["digest"], self.samples["label"].fillna(""), strict=True)
        return dict(zip(self.samples["path"], contents, strict=True))

    def class_codes(self) -> tuple[Array, int]:
        """Each row's class, and how many classes there are. A set without labels is one class."""
        return self.codes.clip(0), max(1, len(self.classes))


Contents = Mapping[str, tuple[bytes, str]]
"""Each image's digest and label, by its path."""


def describe_difference(before: Contents, after: Contents) -> str:
    """How a set changed, as in `2 files added, 1 file relabelled`."""
    both = before.keys() & after.keys()
    gone, come = (Counter(side[path][0] for path in side.keys() - both) for side in (before, after))
    counts = {
        "changed": sum(before[path][0] != after[path][0] for path in both),
        "added": (come - gone).total(),
        "removed": (gone - come).total(),
        "moved": (come & gone).total(),
        "relabelled": sum(before[path][1] != after[path][1] for path in both),
    }
    parts = [f"{pluralise(count, 'file')} {verb}" for verb, count in counts.items() if count]
    return ", ".join(parts) or "files reordered"


def codes_among(labels: Labels, classes: Sequence[str]) -> Array:
    """Each row's position in another list of classes, which has all of this set's."""
    position = {name: code for code, name in enumerate(classes)}
    codes: Array = np.array([position[name] for name in labels.names])[labels.codes]
    return codes


class Index(Step[RowIndex], name="index"):
    """Store what is known of a set's rows."""

    labels: str

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:  # in this process, where the rows already are
            ctx.save(job.step, job.step.run(ctx))


class IndexImages(Index):
    images: str
    paths: str
    skipped: str
    listing: Listing = unkeyed()
    left_out: Sequence[tuple[str, str]] = unkeyed()

    def run(self, ctx: RunContext) -> RowIndex:
        import pandas as pd

        listing = self.listing
        samples = {
            "path": list(map(valid_text, listing.paths)),
            "label": pd.array(listing.labels, "string"),
            "digest": [row.tobytes() for row in listing.digests],
        }
        skipped = [(valid_text(path), reason) for path, reason in self.left_out]
        return RowIndex(
            rows=len(listing),
            classes=listing.classes.names,
            skipped_count=len(skipped),
            codes=listing.classes.codes,
            samples=pd.DataFrame(samples),
            skipped=pd.DataFrame(skipped, columns=["path", "reason"], dtype="string"),
        )


class IndexLabels(Index):
    """Precomputed embeddings have labels alone."""

    given: Labels = unkeyed()

    def run(self, ctx: RunContext) -> RowIndex:
        codes = self.given.codes
        return RowIndex(rows=len(codes), classes=self.given.names, skipped_count=0, codes=codes)


@dataclass(frozen=True)
class IndexedSets:
    """The usable images of each set with their index, and the screenings that the other sets wait for."""

    sets: dict[str, tuple[Listing, Ref[RowIndex]]]
    unscreened: list[Ref[Screening]]


def add_indexes(graph: Graph, images: Mapping[str, ImageSet]) -> IndexedSets:
    indexed = IndexedSets({}, [])
    for name, image_set in images.items():
        listing, left_out = image_set.listing, list[tuple[str, str]]()
        if image_set.skips_undecodable:
            screen = graph.add(
                Screen(images=listing.content, pixel_range=listing.decoding.pixel_range, listing=listing),
                dataset=name,
            )
            if (screening := graph.finished(screen)) is None:
                indexed.unscreened.append(screen)
                continue
            listing, left_out = _without_undecodable(name, listing, screening.undecodable)
        step = IndexImages(
            images=listing.content,
            labels=listing.classes.digest,
            paths=listing.naming,
            skipped=digest_json(left_out),
            listing=listing,
            left_out=left_out,
        )
        indexed.sets[name] = listing, graph.add(step, dataset=name)
    return indexed


def _without_undecodable(
    name: str, listing: Listing, reasons: Mapping[str, str]
) -> tuple[Listing, list[tuple[str, str]]]:
    if not reasons:
        return listing, []
    bad = find_rows(listing.digests, as_digests(list(map(bytes.fromhex, reasons)))) >= 0
    if bad.all():
        raise InputError(f"{name} is empty, since none of its images can be decoded.")
    left_out = [
        (listing.paths[row], reasons[listing.digests[row].tobytes().hex()]) for row in np.flatnonzero(bad)
    ]
    return listing.take(~bad), left_out
