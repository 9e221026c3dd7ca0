"""Stored embeddings, and a model's sets of them, which every analysis starts from."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farfield._utils.arrays import Array, spans
from farfield._utils.names import TRAIN, VAL
from farfield.features.data.labels import Labels
from farfield.steps.core.base import Loaded, Ref, Step
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, setting
from farfield.steps.datasets import RowIndex
from farfield.steps.networks import ResolvedNetwork
from farfield.storage.store import GROUP, Artifact
from farfield.study.inputs import StudyInputs
from farfield.study.summary import DatasetInfo, Role

if TYPE_CHECKING:
    from farfield.storage.zarrs import StoredArray

BLOCK_BYTES = 32 << 20
ROWS, LOGITS, DIGESTS = "embedding", "logits", "digest"  # the names of its arrays


class Embedding(Output):
    """One model's rows for one data set. Its arrays are written and read block by block."""

    rows: int
    width: int
    devices: Sequence[str] | None = None
    file: str | None = setting()
    """The digest of the file that precomputed rows came from."""
    extractor: str | None = setting()
    """The digest of the network, feature and decoding that embedded images."""

    @property
    def zarr(self) -> str:
        """Return the address of its plain zarr group."""
        return f"{self.artifact.store.location}/{self.artifact.folder}/{GROUP}"

    @functools.cached_property
    def values(self) -> "StoredArray":
        return self._array(ROWS)

    @functools.cached_property
    def logits(self) -> "StoredArray | None":
        """Open the logits that came with precomputed rows, if there were any."""
        return self._array(LOGITS) if self._stored.has_array(LOGITS) else None

    @functools.cached_property
    def digests(self) -> "StoredArray | None":
        """Open the digests of the images. Precomputed rows have none."""
        return self._array(DIGESTS) if self._stored.has_array(DIGESTS) else None

    @property
    def _stored(self) -> Artifact:
        """Return the artifact that holds the arrays."""
        return self.artifact

    def _array(self, name: str) -> "StoredArray":
        return self._stored.array(name)

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[tuple[slice, Array]]:
        """Yield row numbers and rows, in blocks of whole chunks of about `size` bytes."""
        chunk = self.values.layout.chunk_rows
        max_chunks = max(1, size // (chunk * self.width * 4))
        chunks = max(1, math.ceil(self.rows / chunk))
        blocks = math.ceil(chunks / max_chunks)
        for span in spans(self.rows, math.ceil(chunks / blocks) * chunk):  # so that all are about equal
            yield span, self.values[span]


@dataclass(frozen=True)
class EmbeddedSet:
    """One model's embedding of one data set, with the set's labels."""

    info: DatasetInfo
    rows: Ref[Embedding]
    index: Ref[RowIndex]
    labels: Labels
    inner: Ref[Embedding] | None = field(default=None, kw_only=True)
    """Its rows of the inner layer, once `fuse` has added them."""

    confirmed: tuple[int, ...] = ()
    """The rows that a review marked `in`."""


@dataclass(frozen=True)
class LogitSource:
    """Where a model's logits come from, and each one's class if that is known.

    `resolved` holds the head's weights. Without it, the logits are stored beside the embeddings.
    """

    count: int
    classes: Sequence[str] | None
    resolved: Ref[ResolvedNetwork] | None = None
    network: str | None = None


@dataclass(frozen=True)
class ModelGraph:
    """One model's part of the graph, from its embeddings on."""

    graph: Graph
    inputs: StudyInputs
    name: str
    sets: Mapping[str, EmbeddedSet]
    logits: LogitSource | None
    resolved: ResolvedNetwork | None = None
    """Its network, unless its embeddings are precomputed."""

    @property
    def train(self) -> EmbeddedSet:
        return self.sets[TRAIN]

    @property
    def val(self) -> EmbeddedSet:
        return self.sets[VAL]

    @property
    def scored_sets(self) -> dict[str, EmbeddedSet]:
        """Return the sets that every detector scores."""
        declared = self.inputs.study.shifted
        not_id = {name for name, options in declared.items() if not options.as_id}
        scored = self.with_role("val", "calibration", "ood", "tune", "shifted")
        return {name: embedded for name, embedded in scored.items() if embedded.info.family not in not_id}

    def with_role(self, *roles: Role) -> dict[str, EmbeddedSet]:
        return {name: embedded for name, embedded in self.sets.items() if embedded.info.role in roles}

    def add(self, step: Step[Loaded], dataset: str | None = None, part: str | None = None) -> Ref[Loaded]:
        return self.graph.add(step, self.name, dataset, part)
