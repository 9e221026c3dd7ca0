"""A study's network in the graph, with its embeddings of the sets and of the reviewed images.

Reviewed images lie anywhere, or are gone. Those without cached rows are therefore embedded first, from where
they lie. Train and the set of reviewed outliers then copy all their rows from the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.names import INNER_LAYER, REVIEWED, TRAIN, VAL
from farfield.errors import pluralise
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.features.data.options import Decoding
from farfield.features.data.review_files import relative_path
from farfield.steps.core.base import Ref
from farfield.steps.core.graph import Graph
from farfield.steps.datasets import IndexedSets, IndexImages, Screen, without_undecodable
from farfield.steps.descriptions import describe_model
from farfield.steps.embedding.planner import (
    Embed,
    ModelNetwork,
    add_inner_embeddings,
    add_network,
    inner_resolve,
    is_cached,
)
from farfield.steps.reviews import add_nearest_classes
from farfield.steps.rows import EmbeddedSet, Embedding, LogitSource, ModelGraph
from farfield.study import Model
from farfield.study.inputs import StudyInputs
from farfield.study.reviews import Reviewed, confirmed_rows
from farfield.study.summary import DatasetInfo


def add_network_model(
    graph: Graph, inputs: StudyInputs, model: Model, indexed: IndexedSets
) -> ModelGraph | None:
    """Add the embeddings of a study's model, and return what its analysis starts from, if they are known."""
    if (network := add_network(graph, model, *inputs.networks[model.name], indexed)) is None:
        return None
    outcome, fetcher = inputs.reviewed.outcome, _ReviewedRows(graph, inputs, model, network)
    train, val = (indexed.sets[name][0] for name in (TRAIN, VAL))
    # `fused` is fitted on both layers of train. The probe reads only the embeddings of outliers.
    joined = fetcher.add(outcome.joined, "for train", train.decoding, needs_inner=True)
    outliers = fetcher.add(outcome.outliers, "outliers", val.decoding, needs_inner=False)
    if model.name in graph.waiting:
        return None
    if skipped := len(outcome.joined) + len(outcome.outliers) - len(joined.listing) - len(outliers.listing):
        graph.notes.append(
            f"{model.name}: it skips {pluralise(skipped, 'reviewed image')} that it has not embedded and "
            "cannot read."
        )

    train = train.followed_by_cached(joined.listing) if len(joined.listing) else train
    sets = {}
    for name, (listing, index) in indexed.sets.items():
        embed = replace(network.embed(train), after=joined.after) if name == TRAIN else network.embed(listing)
        confirmed = confirmed_rows(embed.listing.hashes, outcome.confirmed)
        rows = graph.add(embed, model.name, name)
        sets[name] = EmbeddedSet(inputs.images[name].info, rows, index, listing.classes, confirmed)
    if len(listing := outliers.listing):
        rows = graph.add(replace(network.embed(listing), after=outliers.after), model.name, REVIEWED)
        index = graph.add(IndexImages.of(listing), model.name, REVIEWED)
        sets[REVIEWED] = EmbeddedSet(DatasetInfo("learn"), rows, index, listing.classes)

    resolved, logits = network.resolved, None
    if resolved.logits:
        logits = LogitSource(resolved.logits, resolved.head_classes, network.resolve, resolved.digest)
    embedded = ModelGraph(graph, inputs, model.name, sets, logits, resolved)
    return _with_joined_labels(embedded, model, train) if len(joined.listing) else embedded


def _with_joined_labels(embedded: ModelGraph, model: Model, train: Listing) -> ModelGraph | None:
    """Give a model its own index of train, with the images that joined it. Return None while that waits."""
    labels = add_nearest_classes(
        embedded.graph, embedded.inputs, model.name, embedded.train.rows, train.classes
    )
    if labels is None:
        describe_model(embedded)
        if model.fuse:  # now, so that both layers come from one forward pass
            add_inner_embeddings(embedded, model.inner_feature)
        return None
    index = embedded.add(IndexImages.of(train.with_classes(labels)), TRAIN)
    return replace(
        embedded, sets={**embedded.sets, TRAIN: replace(embedded.train, index=index, labels=labels)}
    )


@dataclass(frozen=True)
class _CachedImages:
    """The reviewed images whose rows are all cached `after` some jobs."""

    listing: Listing
    after: dict[int, Ref[Embedding]]


@dataclass(frozen=True)
class _ReviewedRows:
    """Adds the jobs that bring reviewed images into one model's cache."""

    graph: Graph
    inputs: StudyInputs
    model: Model
    network: ModelNetwork

    def add(
        self, samples: Sequence[Reviewed], title: str, decoding: Decoding, *, needs_inner: bool
    ) -> _CachedImages:
        """Embed the images that are at hand and not cached, and list all that will then have rows."""
        paths = [relative_path(sample.review.path, self.inputs.study.folder) for sample in samples]
        listing = Listing.of_files(paths, [sample.review.label for sample in samples], [""] * len(paths))
        digests = as_digests([sample.review.digest or b"" for sample in samples])
        listing, after = listing.replace(digests=digests, decoding=decoding), list[Ref[Embedding]]()
        if not samples:
            return _CachedImages(listing, {})
        layers = self._layers(listing, needs_inner)
        has_rows = np.array([is_cached(self.graph.store, embed) for embed in layers.values()])
        for number, source in enumerate(self.inputs.reviewed.found.sources, 1):
            name = f"{REVIEWED} {title} {number}"
            if len(new := self._readable(source.replace(decoding=decoding), digests[~has_rows.all(0)], name)):
                for part, embed in self._layers(new, needs_inner).items():
                    after.append(self.graph.add(embed, self.model.name, name, part))
                has_rows[:, find_rows(new.digests, digests)] = True
        usable = np.asarray(has_rows.all(0))
        return _CachedImages(listing.take(usable), dict(enumerate(after)))

    def _layers(self, listing: Listing, needs_inner: bool) -> dict[str | None, Embed]:
        """Make the step for a listing's embeddings, and under `fuse` that for its inner layer."""
        embed = self.network.embed(listing)
        if self.model.fuse and needs_inner:
            scratch = Graph(self.graph.store, self.graph.done, [*self.graph.jobs])  # the job is added later
            resolve = inner_resolve(scratch, self.model.name, self.network.resolved, self.model.inner_feature)
            if inner := self.graph.finished(resolve):
                return {None: embed, INNER_LAYER: embed.of_feature(inner)}
        return {None: embed}

    def _readable(self, source: Listing, wanted: Array, name: str) -> Listing:
        """Select the `wanted` images (M, 16) of a source. Under `on_error: skip` they are screened first."""
        listing = source.take(find_rows(source.digests, wanted) >= 0)
        if not len(listing) or not self.inputs.images[TRAIN].skips_undecodable:
            return listing
        screen = self.graph.add(Screen.of(listing), self.model.name, name)
        if (screening := self.graph.finished(screen)) is None:
            self.graph.waiting.setdefault(self.model.name, []).append(screen)
            return listing.take(slice(0))
        return without_undecodable(listing, screening)[0]
