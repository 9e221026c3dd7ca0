"""Loading any kind of network, checking it, and recording what was found."""

import dataclasses
import importlib
from dataclasses import dataclass

import torch
from torch import Tensor

from farfield._utils.arrays import Array
from farfield._utils.plugins import source_digest, source_file
from farfield.errors import InputError, explain
from farfield.features.networks.checks import (
    check_feature,
    find_head,
    linear_head,
    probe_images,
    repeatable_embedding,
)
from farfield.features.networks.layout import inner_layer
from farfield.features.networks.network import Network, weights_digest
from farfield.features.networks.options import INNER, Feature
from farfield.features.networks.sources import FactorySource, NetworkIdentity, Source


@dataclass(frozen=True)
class CheckedFeature:
    """One feature of a network with its measured width, its head and any correction."""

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
    notes: tuple[str, ...]


def load_network(source: Source) -> Network:
    network: Network = importlib.import_module(source.loader).load(source)
    return network


def identify(source: Source, network: Network) -> NetworkIdentity:
    """Describe a loaded network. Tensors are hashed under their checkpoint's names, which are stable."""
    tensors = (network.saved_tensors or network.module.state_dict)()
    return NetworkIdentity(
        source.kind,
        network.architecture,
        dict(source.arguments),
        weights_digest(tensors),
        dict(network.preprocessing),
        source.precision,
        source.decoding,
    )


def load_expected(source: Source, expected: NetworkIdentity, revision: str | None) -> Network:
    """Load the network that was resolved earlier, and raise `InputError` for any other."""
    code = expected.preprocessing.get("source")
    if isinstance(source, FactorySource) and source_digest(source.name, source.folder) != code:
        raise InputError(
            f"{source_file(source.name, source.folder)} has changed since its network was recorded, so it "
            "was not run. Restore it, or run the study with the change."
        )
    network = load_network(dataclasses.replace(source, revision=revision))
    for name, value in vars(identify(source, network)).items():
        if value == getattr(expected, name):
            continue
        if name == "preprocessing" and not expected.preprocessing:
            continue  # releases 0.1.0 and 0.2.0 recorded none for a timm network in transformers
        if name == "weights" and weights_digest(network.module.state_dict()) == expected.weights:
            continue  # release 0.1.0 hashed the tensors under the library's names
        raise InputError(
            f"{source.checkpoint or source.name} now has other {name} than were recorded ({value}, not "
            f"{getattr(expected, name)}), so its embeddings would not match. Restore it, or run the study "
            "with the change."
        )
    return network


def resolve(source: Source, network: Network, feature: Feature) -> CheckedFeature:
    """Check a feature on test images. Find its width, and a linear head that reproduces the logits."""
    try:
        with torch.no_grad():
            return _resolve(source, network, feature)
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a network may raise anything
        hint = " Images reach the transform with three channels, as RGB." if "channel" in str(error) else ""
        raise InputError(
            f"{network.architecture} fails on a test image: {explain(error).splitlines()[0]}.{hint}"
        ) from error


def _resolve(source: Source, network: Network, asked: Feature) -> CheckedFeature:
    images = probe_images(network)
    is_factory = isinstance(source, FactorySource)
    if asked == INNER:
        if is_factory:
            raise InputError(
                f"farfield cannot tell the stages of a factory's network. Name a layer of {source.name} at "
                "about three quarters of its depth, as in `fuse: layer3`."
            )
        asked = Feature(inner_layer(network, images[:1]), "avg")
    checked = check_feature(network, asked, images, returns_logits=source.returns_logits)
    rows = repeatable_embedding(network, checked.feature, images)
    notes = [*network.notes, *checked.notes]
    if is_factory:
        head, no_head = _factory_head(network, rows, images, returns_logits=source.returns_logits)
        if source.returns_logits and checked.feature == Feature():
            raise InputError(
                f"`head_classes` says that {source.name} gives logits, but no linear layer gives its output. "
                "Name the embedding with `layer:`, or leave out `head_classes` to embed the output."
            )
        if asked == Feature() and head is None:
            notes.append(f"the network's output is the embedding, and there is no head: {no_head}.")
    else:
        head, no_head = _library_head(network, asked, rows, images)
    return CheckedFeature(
        width=rows.shape[1],
        head=head,
        head_classes=list(network.head_classes) if head and network.head_classes else None,
        feature=checked.feature,
        embedding=checked.description,
        no_head=None if head else no_head,
        correction=checked.correction,
        may_embed_logits=is_factory
        and checked.feature == Feature()
        and find_head(network, images) is not None,
        notes=tuple(notes),
    )


def _library_head(
    network: Network, feature: Feature, rows: Tensor, images: Tensor
) -> tuple[tuple[Array, Array] | None, str]:
    """Extract the head of a timm or transformers model. Also return the reason to give if there is none."""
    if network.head is None or network.logits is None:
        return None, network.no_head
    if feature != Feature():
        return None, "with `layer:` or `pool:`, the embedding is not the classifier's input"
    head = linear_head(network.head, rows, network.logits(images))
    return head, "no linear layer reproduces the network's logits from its embedding"


def _factory_head(
    network: Network, rows: Tensor, images: Tensor, *, returns_logits: bool
) -> tuple[tuple[Array, Array] | None, str]:
    """Extract the head of a factory's network. Also return the reason to give if there is none."""
    name = find_head(network, images)
    if name is None:
        return None, "it does not end in a linear layer"
    if not returns_logits:
        return None, f"if `{name}` gives logits, name their classes with `head_classes:` to embed its input"
    head = linear_head(network.layers[name], rows, network.run(images)[1])
    return head, f"with this `layer:`, the embedding is not the input of `{name}`"
