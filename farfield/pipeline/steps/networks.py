"""Loading a job's network in a worker. Steps import this late, since it brings in torch."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_json
from farfield.errors import InputError
from farfield.features.backbones.loading import load_expected, load_network, resolve
from farfield.features.backbones.network import Network
from farfield.features.backbones.options import Feature
from farfield.features.backbones.sources import Source
from farfield.features.datasets.listing import Listing
from farfield.features.datasets.reading import picture, read_bytes
from farfield.features.decoding import UndecodableError
from farfield.features.extractor import Extractor, choose_device
from farfield.pipeline.jobs import Job
from farfield.pipeline.stored import WEIGHTS
from farfield.storage.store import Store

# A cluster's worker may have several threads, but hooks and torch's seed belong to the whole process.
TURN = threading.Lock()
_extractors: dict[str, Extractor] = {}  # the one in use, kept between a worker's tasks


@contextlib.contextmanager
def local_source(context: Mapping[str, Any], store: Store) -> Iterator[Source]:
    """A job's source. A trained network's weights are fetched from the store for the while."""
    if not context["trained"]:
        yield context["source"]
        return
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, WEIGHTS)).write_bytes(store.open(context["trained"]).read(WEIGHTS))
        yield dataclasses.replace(context["source"], checkpoint=str(file))


def resolved_network(context: Mapping[str, Any], store: Store) -> Network:
    with local_source(context, store) as source:
        return load_expected(source, context["resolved"]["network"], context["resolved"]["revision"])


def resolve_jobs(jobs: Sequence[Job], store: Store) -> None:
    """Resolve several features of one network. A feature that fails leaves the others resolved."""
    with local_source(jobs[0].context, store) as source:
        network = load_network(source)
    if source.kind != "trained" and any(
        jobs[0].settings[name] != value for name, value in source.identity().items()
    ):
        raise InputError(
            f"{source.checkpoint or source.name} changed after it was indexed. Run again to take it in."
        )
    faults = []
    for job in jobs:
        try:
            found = resolve(source, network, job.context["feature"])
        except InputError as error:
            faults.append(str(error))
            continue
        record = {
            "network": found.network,
            "revision": found.revision,
            "width": found.width,
            "logits": len(found.head[1]) if found.head else 0,
            "head_classes": found.head_classes,
            "name": source.name if source.kind == "timm" or found.revision else None,
        }
        arrays = (
            {"weight": (("logit", "feature"), found.head[0]), "bias": (("logit",), found.head[1])}
            if found.head
            else {}
        )
        store.save(job.recipe, record=record, arrays=arrays)
    if faults:
        raise InputError("\n".join(faults))


def embed_listing(
    listing: Listing,
    context: Mapping[str, Any],
    features: Sequence[Feature],
    store: Store,
    device: str,
    *,
    freeze: bool,
) -> tuple[list[Array], str]:
    """One array for each feature, in the listing's order, and the name of the device that made them."""
    name = digest_json([context["resolved"]["network"], [feature.settings() for feature in features], device])
    if (extractor := _extractors.get(name)) is None or (freeze and not extractor.freezes):
        _extractors.clear()
        network = resolved_network(context, store)
        extractor = Extractor(
            network, features, choose_device(device), context["source"].precision, freeze=freeze
        )
        _extractors[name] = extractor
    order: list[int] = []

    def items() -> Iterator[tuple[int, bytes]]:
        for row, data in read_bytes(listing):
            order.append(row)
            yield row, data

    try:
        outputs = extractor.embed(items(), lambda item: picture(listing, *item))
    except UndecodableError as error:
        raise InputError(f"{error} Mend or remove it, or set `on_error: skip`.") from None
    outputs = [values[np.argsort(order)] for values in outputs]
    for values in outputs:
        if not (finite := np.isfinite(values).all(1)).all():
            raise InputError(
                f"The network gave NaN or infinity for {listing.describe(int(finite.argmin()))}. Check its "
                "weights, or use a higher `precision:`."
            )
    return outputs, extractor.device_name
