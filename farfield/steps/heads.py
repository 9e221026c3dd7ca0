"""Heads: the logits of the train classes."""

from collections.abc import Iterator, Sequence

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_json
from farfield.errors import InputError
from farfield.features.data.labels import imagenet_synsets
from farfield.features.networks.description import HeadMatch, match_head
from farfield.steps.core.base import Ref, RunContext, Step, unkeyed
from farfield.steps.core.outputs import Output, array
from farfield.steps.datasets import RowIndex
from farfield.steps.networks import ResolvedNetwork
from farfield.steps.rows import BLOCK_BYTES, EmbeddedSet, Embedding, LogitSource, ModelGraph

LINEAR_PROBE = "linear probe"
_MAX_PROBE_ROWS = 50_000


class StoredHead(Output):
    """Logits for `classes`: from a `weight` and a `bias`, or as `columns` of the stored logits."""

    source: str
    classes: Sequence[str]
    weight: Array | None = array("class", "feature", default=None)
    bias: Array | None = array("class", default=None)
    columns: Array | None = array("class", default=None)

    @property
    def linear(self) -> tuple[Array, Array] | None:
        """Return the weight (K, d) and the bias (K,), or None if the logits are precomputed."""
        return None if self.weight is None or self.bias is None else (self.weight, self.bias)

    def blocks(self, embedding: Embedding) -> Iterator[tuple[slice, Array, Array]]:
        """Yield the slice, the rows (n, d) and the logits (n, K) of each block of an embedding."""
        size = BLOCK_BYTES * embedding.width // (embedding.width + 4 * len(self.classes))
        for span, block in embedding.blocks(size=size):
            if self.weight is not None:
                yield span, block, block @ self.weight.T.astype(np.float64) + self.bias
            else:
                assert embedding.logits
                yield span, block, embedding.logits[span][:, self.columns].astype(np.float64)


class Head(Step[StoredHead], name="head"):
    """Store a way to get the logits of the train classes."""


class ProbeHead(Head):
    """Fit a linear probe on a seeded sample of the train rows."""

    labels: str
    rows: Ref[Embedding]
    index: Ref[RowIndex] = unkeyed()

    @staticmethod
    def on(train: EmbeddedSet) -> "ProbeHead":
        return ProbeHead(labels=train.labels.digest, rows=train.rows, index=train.index)

    def run(self, ctx: RunContext) -> StoredHead:
        from farfield.evaluation.probes import linear_probe
        from farfield.geometry.dimension import sample_rows

        labels = ctx.load(self.index).labels
        firsts = np.unique(labels.codes, return_index=True)[1]  # so that no class is missing from the sample
        chosen = np.union1d(firsts, sample_rows(len(labels.codes), _MAX_PROBE_ROWS - len(firsts)))
        weight, bias = linear_probe(ctx.load(self.rows).values.take(chosen), labels.codes[chosen])
        return StoredHead(source=LINEAR_PROBE, classes=labels.names, weight=weight, bias=bias)


class _MaskedHead(Head):
    """A head that keeps the logits `kept`, one for each of `classes`. `columns` is the digest of both."""

    network: str | None
    columns: str
    classes: Sequence[str] = unkeyed()
    kept: Sequence[int] = unkeyed()


class NetworkHead(_MaskedHead):
    """The network's own head, masked to the train classes."""

    resolved: Ref[ResolvedNetwork] = unkeyed()

    def run(self, ctx: RunContext) -> StoredHead:
        resolved, kept = ctx.load(self.resolved), list(self.kept)
        assert resolved.weight is not None and resolved.bias is not None
        return StoredHead(
            source="head", classes=self.classes, weight=resolved.weight[kept], bias=resolved.bias[kept]
        )


class GivenLogits(_MaskedHead):
    """The logits that came with precomputed embeddings, masked to the train classes."""

    def run(self, ctx: RunContext) -> StoredHead:
        return StoredHead(source="logits", classes=self.classes, columns=np.array(self.kept))


def add_head(model: ModelGraph) -> Ref[StoredHead] | None:
    """Add the model's own head if the train classes map onto it, or else a linear probe if one is wanted."""
    names, logits = model.train.labels.names, model.logits
    if len(names) < 2:
        return None
    if logits and (kept := match_logits(model, logits).columns):
        digest = digest_json([names, kept])
        if logits.resolved is None:
            return model.add(GivenLogits(network=None, columns=digest, classes=names, kept=kept))
        return model.add(
            NetworkHead(
                network=logits.network, columns=digest, classes=names, kept=kept, resolved=logits.resolved
            )
        )
    return model.add(ProbeHead.on(model.train)) if model.inputs.study.linear_probe else None


def match_logits(model: ModelGraph, logits: LogitSource) -> HeadMatch:
    """Match a model's logits to its train classes."""
    return match_head(logits.count, _logit_classes(model, logits), model.train.labels.names)


def _logit_classes(model: ModelGraph, logits: LogitSource) -> Sequence[str]:
    """Return the class name of each logit, or an empty sequence if they are not known."""
    study, given = model.inputs.study, model.inputs.head_classes.get(model.name)
    classes = given or logits.classes
    is_imagenet = study.label_space or (study.train and study.train.label_space)
    if is_imagenet and not given and logits.count == len(imagenet_synsets()):
        classes = logits.classes if logits.resolved and logits.classes else imagenet_synsets()
    if classes and len(classes) != logits.count:
        raise InputError(
            f"The model {model.name} has {logits.count} logits, but {len(classes)} `head_classes`."
        )
    return classes or ()
