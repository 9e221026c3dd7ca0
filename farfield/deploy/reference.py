"""The sample of ID rows that an export holds, against which `monitor` compares new images."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.arrays import Array
from farfield.deploy.folder import add_prefix, with_prefix

if TYPE_CHECKING:
    from farfield.steps.rows import Embedding

REFERENCE = "reference"
MAX_ROWS = 2048


def reference_arrays(embedding: "Embedding", rows: Array, scores: Array) -> dict[str, Array]:
    """Sample the `rows` (N,) of an embedding that set a threshold, with their `scores` (N,).

    Each row is stored in float16, after division by its largest value.
    """
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_ROWS])
    values = embedding.values.take(rows[chosen])
    scales = np.maximum(np.abs(values).max(1, keepdims=True), np.finfo(np.float32).tiny)
    arrays = {"rows": (values / scales).astype(np.float16), "scales": scales, "scores": scores[chosen]}
    return add_prefix(REFERENCE, arrays)


def read_reference(arrays: Mapping[str, Array]) -> tuple[Array, Array] | None:
    """Return the rows (N, d) and scores (N,) among an export's arrays. Formats 1 and 2 have none."""
    stored = with_prefix(REFERENCE, arrays)
    return (stored["rows"].astype(np.float32) * stored["scales"], stored["scores"]) if stored else None
