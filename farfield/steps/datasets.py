"""Recording a data set's rows, and finding the images that cannot be decoded."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.hashing import DIGEST_BYTES, digest_json
from farfield._utils.progress import tracking
from farfield.errors import DamagedArtifactError, InputError, JobsFailedError, NotComputedError, pluralise
from farfield.features.data.fingerprints import as_bytes, as_digests, as_items, find_rows
from farfield.features.data.labels import Labels
from farfield.features.data.listing import Listing
from farfield.features.data.names import valid_text
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array, file, recorded, setting, table
from farfield.storage.store import Store, register, registered_keys
from farfield.study.sets import ImageSet

if TYPE_CHECKING:
    import pandas as pd


# Only the newest screenings are searched, so that a long history costs neither time nor memory.
_MAX_SCREENINGS, _MAX_SCREENED_IMAGES = 64, 8_000_000


class Screening(Output):
    undecodable: Mapping[str, str]
    """Why each image cannot be decoded, by its digest."""
    digests: bytes = file(name="digests")
    """The digests of all the images, end to end. Only screenings that are registered have them."""


class Screen(Step[Screening], name="screen"):
    """Find the images of a set that cannot be decoded. Those in a recent screening are not decoded again."""

    expands_graph = True

    images: str
    pixel_range: Sequence[float] | None = None
    listing: Listing = unkeyed()

    @classmethod
    def of(cls, listing: Listing) -> Self:
        return cls(images=listing.content, pixel_range=listing.decoding.pixel_range, listing=listing)

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return self._registry  # so that the earlier screenings are read once

    def samples(self) -> int:
        return len(self.listing)

    def files(self) -> list[str]:
        return sample_files(self.listing)

    @property
    def _registry(self) -> str:
        """Name the group of screenings whose findings this one may reuse."""
        return digest_json([self.name, self.pixel_range])

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        """Screen several sets at once. A set that cannot be read fails alone."""
        registry = jobs[0].step._registry
        screened, undecodable = _earlier_findings(ctx.store, registry)
        parts = [(job, part) for job in jobs for part in _unscreened_parts(job.step.listing, screened)]
        errors = {}
        title = jobs[0].title if len(jobs) == 1 else cls.name
        with tracking(title, sum(len(part) for _, part in parts), "images") as advance:
            for number, found in ctx.workers.map(_find_undecodable, [(part,) for _, part in parts]):
                job, part = parts[number]
                if isinstance(found, InputError):
                    errors[job.key] = str(found)
                else:
                    undecodable |= found
                advance(len(part))
        for job in jobs:
            if job.key not in errors:
                listing = job.step.listing
                broken = sorted(
                    row.tobytes().hex() for row in listing.digests[_is_among(listing, undecodable)]
                )
                reasons = {digest: undecodable[digest] for digest in broken}
                ctx.save(job.step, Screening(undecodable=reasons, digests=listing.digests.tobytes()))
                register(ctx.store, registry, job.key)
        if errors:
            raise JobsFailedError(errors)


def _earlier_findings(store: Store, registry: str) -> tuple[Array, dict[str, str]]:
    """Return the digests of the images that recent screenings decoded or tried to, and why any failed."""
    digests, undecodable = [], dict[str, str]()
    for key in registered_keys(store, registry)[:_MAX_SCREENINGS]:
        with contextlib.suppress(NotComputedError, DamagedArtifactError):  # its images are decoded again
            screening = Screening.load(store.open(key))
            digests.append(screening.digests)
            undecodable |= screening.undecodable
        if sum(map(len, digests)) > _MAX_SCREENED_IMAGES * DIGEST_BYTES:
            break
    return np.unique(
        as_items(np.frombuffer(b"".join(digests), np.uint8).reshape(-1, DIGEST_BYTES))
    ), undecodable


def _unscreened_parts(listing: Listing, screened: Array) -> list[Listing]:
    """Split a set's new images into parts for the workers. `screened` holds sorted digests."""
    if len(screened):
        digests = as_items(listing.digests)
        listing = listing.take(
            screened[np.searchsorted(screened, digests).clip(max=len(screened) - 1)] != digests
        )
    size = int(np.clip(len(listing) // 16, 64, 2048))
    return [listing.take(span) for span in spans(len(listing), size)]


def _find_undecodable(listing: Listing) -> dict[str, str] | InputError:
    """Decode each image, and return why any failed, by digest. Return an error in reading the files."""
    from farfield.features.data.decoding import UndecodableError, decode, read_bytes

    reasons = {}
    try:
        for row, data in read_bytes(listing):
            try:
                decode(data, "it", listing.decoding)
            except UndecodableError as error:
                reasons[listing.digests[row].tobytes().hex()] = str(error)
    except InputError as error:
        return error
    return reasons


def _is_among(listing: Listing, digests: Iterable[str]) -> Array:
    """Return a mask of the images that have one of these hexadecimal digests."""
    return find_rows(listing.digests, as_digests(list(map(bytes.fromhex, digests)))) >= 0


def without_undecodable(listing: Listing, screening: Screening) -> tuple[Listing, list[tuple[str, str]]]:
    """Return the images that can be decoded, and the path and the reason of each other one."""
    reasons = screening.undecodable
    if not reasons:
        return listing, []
    broken = _is_among(listing, reasons)
    left_out = [
        (listing.paths[row], reasons[listing.digests[row].tobytes().hex()]) for row in np.flatnonzero(broken)
    ]
    return listing.take(~broken), left_out


def sample_files(listing: Listing) -> list[str]:
    """Return the files of the first and the last image, of those that have one."""
    return list(filter(None, listing.files[[0, -1]]))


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
        """Return each row's class number, and the number of classes. A set without labels is one class."""
        return self.codes.clip(0), max(1, len(self.classes))


Contents = Mapping[str, tuple[bytes, str]]
"""Each image's digest and label, by its path."""


def describe_difference(before: Contents, after: Contents) -> str:
    """Describe how a set changed, as in `2 files added, 1 file relabelled`."""
    both = before.keys() & after.keys()
    removed, added = (Counter(side[path][0] for path in side.keys() - both) for side in (before, after))
    counts = {
        "changed": sum(before[path][0] != after[path][0] for path in both),
        "added": (added - removed).total(),
        "removed": (removed - added).total(),
        "moved": (added & removed).total(),
        "relabelled": sum(before[path][1] != after[path][1] for path in both),
    }
    parts = [f"{pluralise(count, 'file')} {verb}" for verb, count in counts.items() if count]
    return ", ".join(parts) or "files reordered"


def codes_among(labels: Labels, classes: Sequence[str]) -> Array:
    """Renumber each row's class by its position in `classes`, which must include all of this set's."""
    position = {name: code for code, name in enumerate(classes)}
    if unknown := [name for name in labels.names if name not in position]:
        raise InputError(f"This model's train set lacks the class {unknown[0]!r}, whose images it skips.")
    codes: Array = np.array([position[name] for name in labels.names])[labels.codes]
    return codes


class Index(Step[RowIndex], name="index"):
    """Store the path, label and digest of each of a set's rows."""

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

    @classmethod
    def of(cls, listing: Listing, left_out: Sequence[tuple[str, str]] = ()) -> Self:
        return cls(
            images=listing.content,
            labels=listing.classes.digest,
            paths=listing.naming,
            skipped=digest_json(left_out),
            listing=listing,
            left_out=left_out,
        )

    def samples(self) -> int:
        return len(self.listing)

    def run(self, ctx: RunContext) -> RowIndex:
        import pandas as pd

        listing = self.listing
        samples = {
            "path": list(map(valid_text, listing.paths)),
            "label": pd.array(listing.labels, "string"),
            "digest": as_bytes(listing.digests),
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

    def samples(self) -> int:
        return len(self.given.codes)

    def run(self, ctx: RunContext) -> RowIndex:
        codes = self.given.codes
        return RowIndex(rows=len(codes), classes=self.given.names, skipped_count=0, codes=codes)


@dataclass(frozen=True)
class IndexedSets:
    """The usable images of each set with their index, and the screenings that the other sets wait for."""

    sets: dict[str, tuple[Listing, Ref[RowIndex]]]
    unscreened: list[Ref[Screening]]


def add_indexes(graph: Graph, images: Mapping[str, ImageSet]) -> IndexedSets:
    """Add `index` for each set, after `screen` if the set skips undecodable images."""
    indexed = IndexedSets({}, [])
    for name, image_set in images.items():
        listing, left_out = image_set.listing, list[tuple[str, str]]()
        if image_set.skips_undecodable:
            screen = graph.add(Screen.of(listing), dataset=name)
            if (screening := graph.finished(screen)) is None:
                indexed.unscreened.append(screen)
                continue
            listing, left_out = without_undecodable(listing, screening)
            if not len(listing):
                raise InputError(f"{name} is empty, since none of its images can be decoded.")
        indexed.sets[name] = listing, graph.add(IndexImages.of(listing, left_out), dataset=name)
    return indexed
