"""The steps that only an audit needs: comparing the pixels of near copies, and checking the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield._utils.progress import tracking
from farfield.auditing.copies import COPY_DISTANCE, THUMBNAIL_SIDE, edge_differences, group_copies
from farfield.features.data.labels import Labels
from farfield.features.data.listing import Listing
from farfield.steps.core.base import Job, Ref, RunContext, Step, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array
from farfield.steps.datasets import RowIndex, sample_files
from farfield.steps.rows import EmbeddedSet, Embedding
from farfield.steps.strays import FindStrays, FindTwins, Strays, Twins, blocks_of, sketches

_MAX_DISTANCE_TO_COMPARE = 0.8
_MAX_PAIRS, _ORDINARY_PAIRS = 50_000, 200
_IMAGES_PER_TASK = 1024


class Copies(Output):
    """Each row's likeliest twin, and within one set its group of near copies. -1 means none."""

    distance: Array = array("sample")
    twin: Array = array("sample")
    group: Array | None = array("sample", default=None)

    @property
    def is_copy(self) -> Array:
        return self.distance < COPY_DISTANCE


class FindCopies(Step[Copies], name="copies"):
    """Settle which of each row's nearest rows are its copies, by their pixels too if there are any."""

    twins: Ref[Twins]
    within: Ref[Embedding] | None
    """The set, if the twins are its own rows."""
    images: Listing | None = unkeyed()
    twin_images: Listing | None = unkeyed()

    def files(self) -> list[str]:
        return sample_files(self.images) if self.images else []

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:  # in this process, where the listings are. The workers decode
            ctx.save(job.step, job.step.run(ctx))

    def run(self, ctx: RunContext) -> Copies:
        twins = ctx.load(self.twins)
        distances = twins.distance
        if self.images and self.twin_images:
            distances = distances * _pixel_factors(twins, self.images, self.twin_images, ctx)
        line, best = np.arange(len(distances)), distances.argmin(1)
        distance, twin = distances[line, best], twins.twin[line, best]
        if self.within is None:
            return Copies(distance=distance, twin=twin)
        is_copy = distances < COPY_DISTANCE
        for row, rank in zip(*np.nonzero(is_copy), strict=True):  # a row's copy may not be among its nearest
            if distances[row, rank] < distance[other := twins.twin[row, rank]]:
                distance[other], twin[other] = distances[row, rank], row
        rows = sketches([ctx.load(self.within)])[0].whole()
        return Copies(distance=distance, twin=twin, group=group_copies(rows, twins.twin, is_copy, twins.unit))


def _pixel_factors(twins: Twins, images: Listing, twin_images: Listing, ctx: RunContext) -> Array:
    """Compare the closest pairs' pixels, as a share (N, 3) of how much ordinary neighbours differ, up to 1.

    That share keeps a fixed camera, whose pictures all have the same edges, from making them all copies.
    """
    factors, ranks = np.ones(twins.distance.shape, np.float32), twins.distance.shape[1]
    closest = np.argsort(twins.distance, axis=None, kind="stable")[:_MAX_PAIRS]
    closest = closest[twins.distance.flat[closest] < _MAX_DISTANCE_TO_COMPARE]
    with_all = np.flatnonzero(twins.twin[:, -1] >= 0)
    ordinary = np.random.default_rng(0).permutation(with_all)[:_ORDINARY_PAIRS] * ranks + ranks - 1
    if not len(closest) or not len(ordinary):
        return factors
    pairs = np.concatenate([ordinary, closest])
    sides = [(images, pairs // ranks), (twin_images, twins.twin.flat[pairs])]
    first, second = (_thumbnails(listing, rows, ctx) for listing, rows in sides)
    differences = np.concatenate(
        [edge_differences(first[span], second[span]) for span in spans(len(pairs), 512)]
    )
    usual = max(1e-3, float(np.median(differences[: len(ordinary)])))
    factors.flat[closest] = np.clip(differences[len(ordinary) :] / usual, 0, 1)
    return factors


def _thumbnails(listing: Listing, rows: Array, ctx: RunContext) -> Array:
    """Decode each of these rows once, on the workers, and return their thumbnails (n, 32, 32, 3)."""
    distinct, places = np.unique(rows, return_inverse=True)
    pictures = np.zeros((len(distinct), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
    have_files = np.flatnonzero(
        listing.files[distinct].astype(bool)
    )  # the others stay blank, and match nothing
    parts = [have_files[span] for span in spans(len(have_files), _IMAGES_PER_TASK)]
    with tracking("compare pixels", len(have_files), "images") as advance:
        for number, decoded in ctx.workers.map(_decode, [(listing.take(distinct[part]),) for part in parts]):
            pictures[parts[number]] = decoded
            advance(len(decoded))
    return pictures[places]


def _decode(listing: Listing) -> Array:
    from PIL import Image

    from farfield.features.data.decoding import picture, read_bytes

    pictures = np.empty((len(listing), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
    for row, data in read_bytes(listing):
        image = picture(listing, row, data, least_side=4 * THUMBNAIL_SIDE)
        pictures[row] = np.asarray(image.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR))
    return pictures


class CheckedLabels(Output):
    """The fields of `LabelCheck`, for the rows of all the audited sets, end to end."""

    classes: Sequence[str]
    agreement: float | None
    wrong: Array = array("sample")
    suggested: Array = array("sample")
    flagged: Array = array("sample")


class CheckLabels(Step[CheckedLabels], name="check_labels"):
    """Check the labels of the audited sets together. Each mapping goes by the set's number, train first."""

    labels: list[str]
    rows: Mapping[int, Ref[Embedding]]
    strays: Mapping[int, Ref[Strays]]
    duplicates: Mapping[int, Ref[Copies]]
    leaks: Mapping[int, Ref[Copies]]
    indexes: Mapping[int, Ref[RowIndex]] = unkeyed()

    def run(self, ctx: RunContext) -> CheckedLabels:
        from farfield.auditing.labels import check_labels

        labels = Labels.of(np.concatenate([ctx.load(ref).labels.per_row() for ref in self.indexes.values()]))
        groups = np.arange(0)
        for number, ref in self.duplicates.items():
            group = ctx.load(ref).group
            assert group is not None
            own = np.where(group >= 0, -1 - group - len(groups), np.arange(len(group)) + len(groups))
            if leaks := ctx.load(self.leaks.get(number)):
                own[leaks.is_copy] = groups[leaks.twin[leaks.is_copy]]
            groups = np.concatenate([groups, own])
        # A stray belongs to no class, so no label would be right for it.
        strays = np.concatenate([ctx.load(ref).is_stray for ref in self.strays.values()])
        found = check_labels(blocks_of(*map(ctx.load, self.rows.values())), labels.codes, groups, strays)
        return CheckedLabels(
            classes=labels.names,
            agreement=None if np.isnan(found.agreement) else float(found.agreement),
            wrong=found.wrong.astype(np.float32),
            suggested=found.suggested.astype(np.int32),
            flagged=found.flagged,
        )


@dataclass(frozen=True)
class SetChecks:
    """The checks of one set. Only a set other than the first has `leaks`."""

    embedded: EmbeddedSet
    strays: Ref[Strays]
    duplicates: Ref[Copies]
    leaks: Ref[Copies] | None


@dataclass(frozen=True)
class Checks:
    """The outputs of an audit. `labels` is None if there are not two classes."""

    sets: Mapping[str, SetChecks]
    labels: Ref[CheckedLabels] | None


def add_audit(
    graph: Graph, model: str, sets: Mapping[str, EmbeddedSet], images: Mapping[str, Listing]
) -> Checks:
    """Add the checks of some sets, of which the first counts as train. Precomputed rows have no `images`."""
    first = next(iter(sets))
    train, checks = sets[first], {}
    for name, embedded in sets.items():
        own_twins = graph.add(FindTwins(rows=embedded.rows, among=None), model, name, "within")
        within = FindCopies(
            twins=own_twins, within=embedded.rows, images=images.get(name), twin_images=images.get(name)
        )
        leaks = None
        if name != first:
            twins = graph.add(FindTwins(rows=embedded.rows, among=train.rows), model, name)
            across = FindCopies(
                twins=twins, within=None, images=images.get(name), twin_images=images.get(first)
            )
            leaks = graph.add(across, model, name, first)
        strays = graph.add(FindStrays.of(train, embedded), model, name)
        checks[name] = SetChecks(embedded, strays, graph.add(within, model, name, "within"), leaks)
    if len(train.labels.names) < 2:
        return Checks(checks, None)
    numbered = dict(enumerate(checks.values()))
    step = CheckLabels(
        labels=[item.embedded.labels.digest for item in numbered.values()],
        rows={number: item.embedded.rows for number, item in numbered.items()},
        strays={number: item.strays for number, item in numbered.items()},
        duplicates={number: item.duplicates for number, item in numbered.items()},
        leaks={number: item.leaks for number, item in numbered.items() if item.leaks},
        indexes={number: item.embedded.index for number, item in numbered.items()},
    )
    return Checks(checks, graph.add(step, model))
