"""Resolving a network: loading it once to record what planning may know of it without torch."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject, digest_json
from farfield.errors import InputError
from farfield.features.backbones.options import Feature
from farfield.features.backbones.sources import Source, TimmSource, TrainedSource
from farfield.steps.base import Job, Ref, RunContext, Step, inline, unkeyed
from farfield.steps.outputs import Output, array, setting
from farfield.steps.training import WEIGHTS, TrainedNetwork
from farfield.storage.store import Store

if TYPE_CHECKING:
    from farfield.features.backbones.network import Network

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

    @property
    def feature(self) -> Feature:
        return Feature(self.layer, self.pool)

    @property
    def source(self) -> Source:
        """What the study asked for, with digests in place of the names of local files."""
        if self.network["kind"] == TrainedSource.kind:
            return TrainedSource(str(self.network["architecture"]), precision=str(self.network["precision"]))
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
        from farfield.features.backbones.loading import load_expected

        with self.local_source(store) as source:
            return load_expected(source, resolved.network, resolved.revision)


class Resolve(Step[ResolvedNetwork], name="resolve"):
    """Load a network, and record its weights' digest, its preprocessing, its width and its head."""

    exclusive = "network"
    expands_graph = True

    identity: JsonObject = inline()
    feature_settings: JsonObject = inline()
    backbone: Backbone = unkeyed()
    feature: Feature = unkeyed()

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


def _resolve(steps: Sequence[Resolve], ctx: RunContext) -> None:
    """Resolve several features of one network. A feature that fails leaves the others resolved."""
    from farfield.features.backbones.loading import load_network

    backbone, faults = steps[0].backbone, []
    with NETWORK_LOCK:
        with backbone.local_source(ctx.store) as source:
            network = load_network(source)
        if backbone.trained is None and source.identity() != steps[0].identity:
            raise InputError(
                f"{source.checkpoint or source.name} changed after it was indexed. Run again to take it in."
            )
        for step in steps:
            try:
                ctx.save(step, _describe(source, network, step.feature))
            except InputError as error:
                faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))


def _describe(source: Source, network: "Network", feature: Feature) -> ResolvedNetwork:
    from farfield.features.backbones.loading import resolve

    resolved = resolve(source, network, feature)
    weight, bias = resolved.head or (None, None)
    return ResolvedNetwork(
        network=resolved.network,
        revision=resolved.revision,
        width=resolved.width,
        logits=0 if bias is None else len(bias),
        head_classes=resolved.head_classes,
        name=source.name if isinstance(source, TimmSource) or resolved.revision else None,
        weight=weight,
        bias=bias,
    )
