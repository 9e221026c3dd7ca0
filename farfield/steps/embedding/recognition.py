"""Recognising a factory's network by what it computes, before any key is made from it.

A factory may read any file and import any module, so it is loaded and probed at each run.
"""

import contextlib
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from farfield._utils.hashing import JsonObject, digest_json
from farfield.errors import RUN_WIDE_ERRORS, InputError
from farfield.features.backbone import Backbone
from farfield.features.data.fingerprints import find_rows
from farfield.features.data.listing import Listing
from farfield.features.data.options import DEFAULT_DECODING
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import Source
from farfield.features.probes import Probes, measure_probes, probes_agree, probes_of
from farfield.steps.networks import NETWORK_LOCK, OUTPUTS, ResolvedNetwork, stored_resolve
from farfield.steps.rows import DIGESTS, ROWS
from farfield.storage.factories import checked_embeddings, known_probes, mark_checked, record_probes
from farfield.storage.store import Store, registered_keys

if TYPE_CHECKING:
    from farfield.features.networks.network import Network
    from farfield.storage.blocks import Blocks

log = logging.getLogger(__name__)

_ROWS_TO_CHECK = 8  # of each embedding that was made without probes
_ROW_TOLERANCES = {"float32": 1e-3, "tf32": 1e-2, "float16": 2e-2, "bfloat16": 1e-1}  # of the largest value
BROKEN = "broken"


def recognise_factory(
    store: Store,
    source: Source,
    settings: JsonObject,
    features: Sequence[Feature],
    listings: Sequence[Listing],
) -> JsonObject:
    """Load a factory's network, and return the settings that key its `resolve`.

    They gain the network's digest if the `settings` alone would lead to another network's results. A factory
    that fails gets a key that is never stored, so that `resolve` runs and reports the error.
    """
    from farfield.features.networks.loading import identify, load_network

    with NETWORK_LOCK, contextlib.redirect_stdout(sys.stderr):  # `--json` owns the standard output
        try:
            network = load_network(source)
            identity = identify(source, network)
            stored = {feature: stored_resolve(store, settings, feature) for feature in features}
            current = {key: item for key, item in stored.items() if item and item.identity == identity}
            checked = _checked_features(source, network, features, current)
            backbone = Backbone(source, identity, None, checked, DEFAULT_DECODING)
            digest = recognise(store, backbone, network, listings).digest
        except RUN_WIDE_ERRORS:
            raise
        except Exception:
            log.debug("%s cannot be probed.", source.name, exc_info=True)
            return {**settings, OUTPUTS: BROKEN}
    is_first = digest == identity.digest and all(key in current for key, item in stored.items() if item)
    return settings if is_first else {**settings, OUTPUTS: digest}


def _checked_features(
    source: Source, network: "Network", features: Sequence[Feature], stored: Mapping[Feature, ResolvedNetwork]
) -> tuple[Feature, ...]:
    """Find what each feature embeds. Those that fail the checks are left for `resolve` to report."""
    from farfield.features.networks.loading import resolve

    checked = []
    for feature in features:
        with contextlib.suppress(InputError):
            known = stored.get(feature)
            if known and source.returns_logits and known.feature == Feature():
                known = None  # release 0.2.0 took logits as the embedding, which is now refused
            checked.append((known or resolve(source, network, feature)).feature)
    if not checked:
        raise InputError(f"{source.name} fails its checks.")
    return tuple(checked)


def recognise(store: Store, backbone: Backbone, network: "Network", listings: Sequence[Listing]) -> Backbone:
    """Return a factory's backbone with the digest and the probes that this store knows its network by.

    A network that is new to the store is recorded. `listings` are the sets that are about to be embedded.
    """
    identity, found = backbone.identity.digest, measure_probes(network)
    if not found:
        raise InputError(f"{network.architecture} fails on every probe image.")
    known = known_probes(store, identity)
    same: dict[str, Probes] = {
        digest: probes
        for digest, probes in known.items()
        if probes and probes_agree(found, probes_of(backbone.features, probes))
    }
    if later := [digest for digest in same if digest != identity]:
        return backbone.replace(stored_digest=later[0], probes=same[later[0]])
    first = backbone.replace(stored_digest=None, probes=same.get(identity, found))
    if identity in same or identity not in known:
        keys = agreeing_embeddings(store, first, network, listings)
        if keys is not None and (identity in same or record_probes(store, identity, identity, found)):
            for key in keys:
                mark_checked(store, identity, key)
            return first
        if keys is not None:  # another run has just recorded its network
            return recognise(store, backbone, network, listings)
    digest = digest_json([identity, found])
    while not record_probes(store, identity, digest, found) and known_probes(store, identity)[digest] is None:
        digest = digest_json(digest)  # that record is damaged
    return backbone.replace(stored_digest=digest, probes=found)


def agreeing_embeddings(
    store: Store, backbone: Backbone, network: "Network", listings: Sequence[Listing]
) -> set[str] | None:
    """Check the embeddings that were made without probes, and that have images of these sets.

    Return their keys, or None if the network does not repeat the rows of one.
    """
    from farfield.storage.blocks import Blocks

    checked, agreeing = checked_embeddings(store, backbone.identity.digest), set[str]()
    for feature in backbone.features:
        for listing in listings:
            one = backbone.replace(features=(feature,), decoding=listing.decoding)
            for key in (
                set(registered_keys(store, one.extractor_digest(listing.corruption))) - checked - agreeing
            ):
                if (stored := Blocks.find(store, key)) is None:
                    continue
                repeats = _repeats_rows(one, network, listing, stored)
                if repeats is False:
                    return None
                if repeats:
                    agreeing.add(key)
    return agreeing


def _repeats_rows(backbone: Backbone, network: "Network", listing: Listing, stored: "Blocks") -> bool | None:
    """Embed a few of the listing's images again, and compare. Return None if none of them is stored."""
    block_of_row = np.arange(stored.layout.shape[0]) // stored.layout.chunk_rows
    filled = np.flatnonzero(~np.isin(block_of_row, stored.missing()))
    places = find_rows(listing.digests, stored.array(DIGESTS)[:][filled])
    if not len(shared := np.flatnonzero(places >= 0)):
        return None
    chosen = np.unique(shared[np.linspace(0, len(shared) - 1, _ROWS_TO_CHECK).astype(int)])
    (embedded,) = backbone.embed([listing.take(chosen)], backbone.extractor(network, "cpu"), parallel=False)
    if not len(embedded.positions):
        return None
    rows, old = embedded.layers[0], stored.array(ROWS).take(filled[places[chosen[embedded.positions]]])
    allowed = _ROW_TOLERANCES[backbone.identity.precision] * np.abs(old).max()
    return rows.shape == old.shape and bool(np.abs(rows - old).max() <= allowed)
