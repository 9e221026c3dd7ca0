"""Embeddings that were computed elsewhere. All formats are read as streams."""

from farfield.features.data.precomputed.files import EmbeddingFile, content_digest, files_of
from farfield.features.data.precomputed.inspection import Precomputed, inspect, parts_digest, read_blocks

__all__ = [
    "EmbeddingFile",
    "Precomputed",
    "content_digest",
    "files_of",
    "inspect",
    "parts_digest",
    "read_blocks",
]
