"""What loading and checking a network found. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farfield._utils.arrays import Array
from farfield.features.networks.options import Feature


@dataclass(frozen=True)
class Resolved:
    """One feature of a network, checked."""

    network: Mapping[str, Any]
    """All that decides the activations."""
    revision: str | None
    width: int
    head: tuple[Array, Array] | None
    """A weight (K, d) and a bias (K,)."""
    head_classes: list[str] | None
    feature: Feature
    """What to embed: the feature that was asked for, with the layout that was measured."""
    embedding: str
    """The same, in words."""
    no_head: str | None
    """Why `head` is None."""
    correction: str | None
    """How `feature` differs from what the network's defaults would read."""
    may_embed_logits: bool
    """Whether the embedding is a factory's output, and a linear layer gives that."""
    entry: str | None
    """Which part of the checkpoint was loaded."""
    notes: tuple[str, ...]
