"""Resolving a network: loading it once to record what planning may know of it without torch."""

import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject, digest_json
from farfield.errors import InputError
from farfield.features.backbone import Backbone, ReadWeights, local_source
from farfield.features.data.options import Decoding
from farfield.features.networks.conflicts import missed_fault
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import (
    FactorySource,
    NetworkIdentity,
    Source,
    TimmSource,
    TrainedSource,
    TransformersSource,
)
from farfield.features.probes import Probes
from farfield.steps.core.base import Job, Ref, RunContext, Step, inline, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array, recorded, setting
from farfield.steps.training import TrainedNetwork
from farfield.storage.factories import known_probes
from farfield.storage.records import Recipe
from farfield.storage.store import Store

if TYPE_CHECKING:
    from farfield.features.networks.network import Network

# A cluster's worker may have several threads, but hooks and torch's seed belong to the whole process.
NETWORK_LOCK = threading.Lock()
OUTPUTS = "outputs"
"""The setting that holds the digest of a factory's network, if its other settings have given another."""


class ResolvedNetwork(Output):
    """The record of a loaded network: its identity, one checked feature, and its head if that is linear."""

    identity_json: dict[str, Any] = recorded(name="network")
    revision: str | None
    """The hub's commit."""
    width: int
    logits: int
    head_classes: Sequence[str] | None
    name: str | None
    """Its name, unless it is known by a local file alone."""
    weight: Array | None = array("logit", "feature", default=None)
    bias: Array | None = array("logit", default=None)
    layer: str | None = setting()
    pool: Literal["avg", "max", "token"] | None = setting()
    outputs: str | None = setting()

    # What the checks found. The records of release 0.1.0 have none of it.
    checked_feature: JsonObject | None = None
    embedding: str | None = None
    """The feature in words."""
    no_head: str | None = None
    """Why there are no logits."""
    entry: str | None = None
    """Which part of the checkpoint was loaded."""
    notes: Sequence[str] = ()
    correction: str | None = None
    """Why the rows that release 0.1.0 stored for it were wrong."""
    released_digest: str | None = None
    """The `digest` under which release 0.1.0 stored its rows, if `identity` now gives another."""

    @property
    def identity(self) -> NetworkIdentity:
        return NetworkIdentity(**self.identity_json)

    @property
    def digest(self) -> str:
        """Return the network's part in the keys of its embeddings and its head."""
        return self.outputs or self.released_digest or self.identity.digest

    @functools.cached_property
    def probes(self) -> Probes | None:
        """Read what a factory's network computes, if a run has probed it."""
        if self.identity.kind != FactorySource.kind:
            return None
        return known_probes(self.artifact.store, self.identity.digest).get(self.digest)

    @property
    def feature(self) -> Feature:
        """Return what to embed: the study's layer and pooling, with the layout that was measured."""
        if self.checked_feature is None:
            return Feature(self.layer, self.pool)
        return Feature.from_json(self.checked_feature)

    @property
    def source(self) -> Source:
        """Rebuild the source that the study asked for, with digests in place of the names of local files."""
        identity = self.identity
        if identity.kind == TrainedSource.kind:
            return TrainedSource(
                identity.architecture, precision=identity.precision, decoding=identity.decoding
            )
        settings = self.artifact.manifest.recipe.settings
        others = {OUTPUTS, "rechecked", *(item.name for item in dataclasses.fields(Feature))}
        return Source.from_json({name: value for name, value in settings.items() if name not in others})

    def backbone(
        self, source: Source, decoding: Decoding, read_weights: ReadWeights | None = None
    ) -> Backbone:
        """Combine this record with the place to load the network from, and with a data set's decoding."""
        return Backbone(
            source,
            self.identity,
            self.revision,
            (self.feature,),
            decoding,
            checked=self.checked_feature is not None,
            stored_digest=self.outputs or self.released_digest,
            probes=self.probes,
            read_weights=read_weights,
        )


@dataclass(frozen=True)
class StoredWeights:
    """Reads a trained network's weights from the store. Unlike a closure, it can be sent to a worker."""

    store: Store
    trained: Ref[TrainedNetwork]

    def __call__(self) -> bytes:
        return self.trained.load(self.store).weights


class Resolve(Step[ResolvedNetwork], name="resolve", version=2):
    """Load and check a network, and record its weights' digest, its preprocessing, its width and its head."""

    exclusive = "network"
    expands_graph = True

    source_settings: JsonObject = inline()
    feature_settings: JsonObject = inline()
    source: Source = unkeyed()
    read_weights: ReadWeights | None = unkeyed()
    feature: Feature = unkeyed()
    released: Ref[ResolvedNetwork] | None = unkeyed()
    """What release 0.1.0 recorded of the same model, without checking it."""
    rechecked: bool = False
    fault: str | None = unkeyed()
    """With `rechecked`: what is wrong with the record that the store has under the usual key."""

    def cause_when_changed(self, old: Recipe) -> str | None:
        if self.fault:
            return self.fault
        if old.settings.get(OUTPUTS) != self.source_settings.get(OUTPUTS) and (
            old.settings.get("name") == self.source_settings.get("name")
        ):
            return "the factory gives another network"
        if self.released is None or old.key != self.released.key:
            return None
        if self.source.returns_logits:
            return "with `head_classes`, a factory's embedding is now the input of its head"
        return "stored by a release that did not check networks. Only what proves wrong is computed again"

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return digest_json(self.source_settings)  # the features of one network share its loading

    def check(self) -> None:
        self.source.check_name()

    def files(self) -> list[str]:
        return self.source.files()

    def imports(self) -> list[str]:
        return [self.source.loader]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        ctx.workers.call(_resolve, [job.step for job in jobs], ctx, gpu=True)


def add_resolve(
    graph: Graph,
    model: str,
    source: Source,
    source_settings: JsonObject,
    read_weights: ReadWeights | None,
    feature: Feature,
    part: str | None = None,
) -> Ref[ResolvedNetwork]:
    """Add the step that resolves one feature of a network. `source_settings` key the source's content."""
    settings = {name: value for name, value in source_settings.items() if name != "returns_logits"}
    released_key = Recipe(Resolve.name, 1, {**settings, **feature.settings()}, {}).key
    step = Resolve(
        source_settings=source_settings,
        feature_settings=feature.settings(),
        source=source,
        read_weights=read_weights,
        feature=feature,
        released=Ref(released_key, ResolvedNetwork) if released_key in graph.done else None,
        fault=None,
    )
    if (old := graph.finished(step.ref)) and (
        fault := missed_fault(source, old.identity, feature, old.embedding or "", old.notes)
    ):
        step = dataclasses.replace(step, rechecked=True, fault=fault)
    return graph.add(step, model, part=part)


def stored_resolve(store: Store, source_settings: JsonObject, feature: Feature) -> ResolvedNetwork | None:
    """Load what `resolve` recorded under these settings, if it has run."""
    key = Recipe(Resolve.name, Resolve.version, {**source_settings, **feature.settings()}, {}).key
    return Ref(key, ResolvedNetwork).load(store) if store.has(key) else None


def _resolve(steps: Sequence[Resolve], ctx: RunContext) -> None:
    """Resolve several features of one network. A feature that fails leaves the others resolved."""
    from farfield.features.networks.loading import load_network

    by_revision: dict[str | None, list[Resolve]] = {}
    for step in steps:
        released = ctx.load(step.released)  # a hub model stays at the commit that it was pinned to
        by_revision.setdefault(released.revision if released else None, []).append(step)
    first = steps[0]
    settings = {name: value for name, value in first.source_settings.items() if name != OUTPUTS}
    outputs, errors = first.source_settings.get(OUTPUTS), []
    with NETWORK_LOCK, local_source(first.source, first.read_weights) as source:
        for revision, together in by_revision.items():
            network = load_network(dataclasses.replace(source, revision=revision or source.revision))
            if first.read_weights is None and source.identity() != settings:
                raise InputError(
                    f"{source.checkpoint or source.name} changed after it was indexed. Run again to "
                    "take it in."
                )
            for step in together:
                try:
                    record = _record(source, network, step.feature, ctx.load(step.released))
                    if outputs and outputs not in known_probes(ctx.store, record.identity.digest):
                        raise InputError(
                            f"{source.name} fails on the probe images, or gives other weights at each call."
                        )
                    ctx.save(step, record)
                except InputError as error:
                    errors.append(str(error))
    if errors:
        raise InputError("\n".join(dict.fromkeys(errors)))


def _record(
    source: Source, network: "Network", feature: Feature, released: ResolvedNetwork | None
) -> ResolvedNetwork:
    """Check one feature of a loaded network, and compare the result with what release 0.1.0 recorded."""
    from farfield.features.networks.loading import identify, resolve

    checked, identity = resolve(source, network, feature), identify(source, network)
    weight, bias = checked.head or (None, None)
    notes = list(checked.notes)
    released_digest = None
    if released:
        if checked.correction:
            notes.append(f"{checked.correction}. Its results in runs of release 0.1.0 are wrong.")
        if released.head_classes and checked.head_classes not in (None, released.head_classes):
            notes.append("release 0.1.0 took its classes in the wrong order, so its accuracy there is wrong.")
        # That release hashed a transformers model under the library's names for its tensors. The commit,
        # or the folder's digest in this step's key, shows that the values are the same.
        differs_in_names_only = dataclasses.replace(released.identity, weights=identity.weights) == identity
        if isinstance(source, TransformersSource) and differs_in_names_only:
            released_digest = released.digest
    return ResolvedNetwork(
        identity_json=identity.to_json(),
        revision=network.revision,
        width=checked.width,
        logits=0 if bias is None else len(bias),
        head_classes=checked.head_classes,
        name=source.name if isinstance(source, TimmSource) or network.revision else None,
        weight=weight,
        bias=bias,
        checked_feature=checked.feature.settings(),
        embedding=checked.embedding,
        no_head=checked.no_head,
        entry=network.entry,
        notes=notes,
        correction=checked.correction if released else None,
        released_digest=released_digest,
    )
