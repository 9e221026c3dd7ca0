"""Resolving a network: loading it once to record what planning may know of it without torch."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, cast

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject, digest_json
from farfield.errors import InputError
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import Source, TimmSource, TrainedSource, TransformersSource
from farfield.steps.core.base import Job, Ref, RunContext, Step, inline, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, array, setting
from farfield.steps.training import WEIGHTS, TrainedNetwork
from farfield.storage.records import Recipe
from farfield.storage.store import Store

if TYPE_CHECKING:
    from farfield.features.networks.network import Network

# A cluster's worker may have several threads, but hooks and torch's seed belong to the whole process.
NETWORK_LOCK = threading.Lock()


class ResolvedNetwork(Output):
    """What a network turned out to be, and its head if it has a linear one."""

    network: JsonObject
    """All that decides the activations."""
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
    """The `digest` under which release 0.1.0 stored its rows, if `network` now gives another."""

    @property
    def digest(self) -> str:
        """The network's part in the keys of its embeddings and its head."""
        return self.released_digest or digest_json(self.network)

    @property
    def feature(self) -> Feature:
        """What to embed: the study's layer and pooling, with the layout that was measured."""
        if self.checked_feature is None:
            return Feature(self.layer, self.pool)
        return Feature.from_json(self.checked_feature)

    @property
    def preprocessing(self) -> JsonObject:
        return cast(JsonObject, self.network["preprocessing"])

    @property
    def source(self) -> Source:
        """What the study asked for, with digests in place of the names of local files."""
        if self.network["kind"] == TrainedSource.kind:
            return TrainedSource(
                str(self.network["architecture"]),
                precision=str(self.network["precision"]),
                decoding=str(self.network.get("decoding", "exact")),
            )
        settings = self.artifact.manifest.recipe.settings
        of_feature = {item.name for item in dataclasses.fields(Feature)}
        return Source.from_json({name: value for name, value in settings.items() if name not in of_feature})


@dataclass(frozen=True)
class Backbone:
    """How a worker gets a network: from its source, with the weights in the store if it was trained here."""

    source: Source
    trained: Ref[TrainedNetwork] | None = None

    @contextlib.contextmanager
    def local_source(self, store: Store) -> Iterator[Source]:
        if self.trained is None:
            yield self.source
            return
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, WEIGHTS)).write_bytes(self.trained.load(store).weights)
            yield dataclasses.replace(self.source, checkpoint=str(file))

    def load(self, store: Store, resolved: ResolvedNetwork) -> "Network":
        """Load the network that was resolved. Any other is refused."""
        from farfield.features.networks.loading import load_expected

        with self.local_source(store) as source:
            return load_expected(source, resolved.network, resolved.revision)


class Resolve(Step[ResolvedNetwork], name="resolve", version=2):
    """Load and check a network, and record its weights' digest, its preprocessing, its width and its head."""

    exclusive = "network"
    expands_graph = True

    identity: JsonObject = inline()
    feature_settings: JsonObject = inline()
    backbone: Backbone = unkeyed()
    feature: Feature = unkeyed()
    released: Ref[ResolvedNetwork] | None = unkeyed()
    """What release 0.1.0 recorded of the same model, without checking it."""

    def cause_when_changed(self, old: Recipe) -> str | None:
        if self.released is None or old.key != self.released.key:
            return None
        if self.backbone.source.returns_logits:
            return "with `head_classes`, a factory's embedding is now the input of its head"
        return "stored by a release that did not check networks. Only what proves wrong is computed again"

    def batch(self, model: str | None, dataset: str | None, part: str | None) -> Hashable:
        return digest_json(self.identity)  # the features of one network share its loading

    def check(self) -> None:
        self.backbone.source.check_name()

    def files(self) -> list[str]:
        return self.backbone.source.files()

    def imports(self) -> list[str]:
        return [self.backbone.source.loader]

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        ctx.workers.call(_resolve, [job.step for job in jobs], ctx, gpu=True)


def add_resolve(
    graph: Graph,
    model: str,
    backbone: Backbone,
    identity: JsonObject,
    feature: Feature,
    part: str | None = None,
) -> Ref[ResolvedNetwork]:
    """Add the step that resolves one feature of a network."""
    settings = {name: value for name, value in identity.items() if name != "returns_logits"}
    released_key = Recipe(Resolve.name, 1, {**settings, **feature.settings()}, {}).key
    step = Resolve(
        identity=identity,
        feature_settings=feature.settings(),
        backbone=backbone,
        feature=feature,
        released=Ref(released_key, ResolvedNetwork) if released_key in graph.done else None,
    )
    return graph.add(step, model, part=part)


def _resolve(steps: Sequence[Resolve], ctx: RunContext) -> None:
    """Resolve several features of one network. A feature that fails leaves the others resolved."""
    from farfield.features.networks.loading import load_network

    by_revision: dict[str | None, list[Resolve]] = {}
    for step in steps:
        released = ctx.load(step.released)  # a hub model stays at the commit that it was pinned to
        by_revision.setdefault(released.revision if released else None, []).append(step)
    backbone = steps[0].backbone
    faults = []
    with NETWORK_LOCK, backbone.local_source(ctx.store) as source:
        for revision, together in by_revision.items():
            network = load_network(dataclasses.replace(source, revision=revision or source.revision))
            if backbone.trained is None and source.identity() != steps[0].identity:
                raise InputError(
                    f"{source.checkpoint or source.name} changed after it was indexed. Run again to "
                    "take it in."
                )
            for step in together:
                try:
                    ctx.save(step, _record(source, network, step.feature, ctx.load(step.released)))
                except InputError as error:
                    faults.append(str(error))
    if faults:
        raise InputError("\n".join(dict.fromkeys(faults)))


def _record(
    source: Source, network: "Network", feature: Feature, released: ResolvedNetwork | None
) -> ResolvedNetwork:
    from farfield.features.networks.loading import resolve

    resolved = resolve(source, network, feature)
    weight, bias = resolved.head or (None, None)
    notes = list(resolved.notes)
    released_digest = None
    if released:
        if resolved.correction:
            notes.append(f"{resolved.correction}. Its results in runs of release 0.1.0 are wrong.")
        if released.head_classes and resolved.head_classes not in (None, released.head_classes):
            notes.append("release 0.1.0 took its classes in the wrong order, so its accuracy there is wrong.")
        # That release hashed a transformers model under the library's names for its tensors. The commit,
        # or the folder's digest in this step's key, shows that the values are the same.
        differs_in_names_only = {**resolved.network, "weights": None} == {**released.network, "weights": None}
        if isinstance(source, TransformersSource) and differs_in_names_only:
            released_digest = released.digest
    return ResolvedNetwork(
        network=resolved.network,
        revision=resolved.revision,
        width=resolved.width,
        logits=0 if bias is None else len(bias),
        head_classes=resolved.head_classes,
        name=source.name if isinstance(source, TimmSource) or resolved.revision else None,
        weight=weight,
        bias=bias,
        checked_feature=resolved.feature.settings(),
        embedding=resolved.embedding,
        no_head=resolved.no_head,
        entry=resolved.entry,
        notes=notes,
        correction=resolved.correction if released else None,
        released_digest=released_digest,
    )
