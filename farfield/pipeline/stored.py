"""Reading what steps store, for other steps, queries and exports."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.detectors.gaussians import Gaussians
from farfield.features.datasets.listing import Labels
from farfield.geometry.moments import Moments
from farfield.storage.store import Artifact
from farfield.storage.zarrs import StoredArray

WEIGHTS = "weights.safetensors"
_BLOCK_BYTES = 32 << 20


def read_labels(index: Artifact) -> Labels:
    return Labels(tuple(index.record["classes"]), index.array("class")[:])


def class_codes(index: Artifact) -> tuple[Array, int]:
    """Each row's class, and how many classes there are. A set without labels is one class."""
    labels = read_labels(index)
    return labels.codes.clip(0), max(1, len(labels.names))


def codes_among(labels: Labels, classes: list[str]) -> Array:
    """Each row's position in another list of classes, which has all of this set's."""
    position = {name: code for code, name in enumerate(classes)}
    codes: Array = np.array([position[name] for name in labels.names])[labels.codes]
    return codes


def blocks(
    rows: StoredArray,
    whitening: Gaussians | None = None,
    part: slice = slice(0, None),
    size: int = _BLOCK_BYTES,
) -> Iterator[tuple[slice, Array]]:
    """Some of the rows, in runs of whole chunks of about `size` bytes, with the row numbers of each run."""
    start, stop, _ = part.indices(len(rows))
    chunk = rows.layout.chunk_rows
    most = max(1, size // (chunk * rows.shape[1] * (16 if whitening else 4)))
    chunks = -(-(stop - start) // chunk)
    each = -(-chunks // -(-chunks // most)) if chunks else 1  # evenly, so that no run is a small remainder
    for span in spans(stop - start, each * chunk):
        where = slice(start + span.start, start + span.stop)
        yield where, whitening.whiten(rows[where]) if whitening else rows[where]


def read_moments(artifact: Artifact) -> Moments:
    return Moments(*(artifact.array(field.name)[:] for field in dataclasses.fields(Moments)))


def read_gaussians(artifact: Artifact) -> Gaussians:
    arrays = {name: artifact.array(name)[:] for name in ("mean", "within_factor", "total_factor", "centres")}
    return Gaussians(**{**arrays, **artifact.record})


def read_state(fit: Artifact) -> dict[str, Array]:
    """What a rival learnt."""
    return {name: fit.array(name)[:] for name in fit.record["state"]}


class Scored(NamedTuple):
    """One detector's scores of one set. A rival has no name here, and NaN for its beta."""

    detector: str | None
    beta: float
    values: Array


def read_scores(artifact: Artifact) -> list[Scored]:
    """The scores in a `score` or `rival_score` artifact that mean something."""
    if "skipped" in artifact.record:
        return []
    scores = artifact.array("score")[:]
    if "beta" not in artifact.record:
        return [Scored(None, np.nan, scores)]
    named = zip(artifact.record["detectors"], scores, strict=True)
    one_class = artifact.record["classes"] == 1  # then `rmd` is zero everywhere
    return [
        Scored(name, artifact.record["beta"], values)
        for name, values in named
        if not (one_class and name == "rmd")
    ]


@dataclass(frozen=True)
class Head:
    """Logits for the train classes: from a `weight` and `bias`, or as `columns` of the stored logits."""

    source: str
    classes: list[str]
    weight: Array | None = None
    bias: Array | None = None
    columns: Array | None = None

    @classmethod
    def read(cls, artifact: Artifact) -> "Head":
        arrays = {
            name: artifact.array(name)[:]
            for name in ("weight", "bias", "columns")
            if artifact.has_array(name)
        }
        return cls(artifact.record["source"], artifact.record["classes"], **arrays)

    @property
    def linear(self) -> tuple[Array, Array] | None:
        return None if self.weight is None or self.bias is None else (self.weight, self.bias)

    def blocks(self, embedded: Artifact) -> Iterator[tuple[slice, Array, Array]]:
        """Runs of an embedding's rows, with their row numbers and their logits."""
        rows = embedded.array("embedding")
        for span, block in blocks(
            rows, size=_BLOCK_BYTES * rows.shape[1] // (rows.shape[1] + 4 * len(self.classes))
        ):
            if self.weight is None:
                yield span, block, embedded.array("logits")[span][:, self.columns].astype(np.float64)
            else:
                yield span, block, block @ self.weight.T.astype(np.float64) + self.bias
