"""The first half of the graph: from files to each model's embeddings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from farfield._utils.hashing import digest_json
from farfield._utils.names import TRAIN, VAL
from farfield.errors import InputError
from farfield.features.backbones.sources import (
    Source,
    TrainedSource,
)
from farfield.features.datasets.listing import Labels, Listing
from farfield.features.fingerprints import as_digests, find_rows
from farfield.pipeline.graph import Embedded, Graph, Logits
from farfield.pipeline.jobs import Job
from farfield.pipeline.survey import Survey
from farfield.study import Model

Indexed = Mapping[str, tuple[Listing, Job]]
Embeddings = tuple[dict[str, Embedded], Logits | None]


def index_images(graph: Graph, survey: Survey) -> tuple[Indexed, list[Job]]:
    """Each usable set with its `index` job, and the `screen` jobs that the others wait for."""
    indexed, unscreened = {}, []
    for name, found in survey.images.items():
        listing, skipped = found.listing, []
        if found.skips_undecodable:
            screen = graph.add(
                "screen", dataset=name, settings={"images": listing.content}, context={"listing": listing}
            )
            if (record := graph.record(screen)) is None:
                unscreened.append(screen)
                continue
            if record["undecodable"]:
                bad = (
                    find_rows(listing.digests, as_digests(list(map(bytes.fromhex, record["undecodable"]))))
                    >= 0
                )
                if bad.all():
                    raise InputError(f"{name} is empty, since none of its images can be decoded.")
                skipped = [
                    (listing.paths[row], record["undecodable"][listing.digests[row].tobytes().hex()])
                    for row in np.flatnonzero(bad)
                ]
                listing = listing.take(~bad)
        settings = {
            "images": listing.content,
            "labels": listing.classes.digest,
            "paths": listing.naming,
            "skipped": digest_json(skipped),
        }
        indexed[name] = (
            listing,
            graph.add(
                "index", dataset=name, settings=settings, context={"listing": listing, "skipped": skipped}
            ),
        )
    return indexed, unscreened


def import_embeddings(graph: Graph, survey: Survey, model: Model) -> Embeddings:
    sets, found = {}, survey.embeddings[model.name]
    for name, item in found.items():
        labels = item.file.labels
        index = graph.add(
            "index", model.name, name, settings={"labels": labels.digest}, context={"labels": labels}
        )
        file = dataclasses.replace(item.file, labels=Labels((), labels.codes[:0]))  # workers need no labels
        job = graph.add("import", model.name, name, settings={"file": file.content}, context={"file": file})
        sets[name] = Embedded(item.role, job, index, labels)
    counts = {item.file.widths.get("logits") for name, item in found.items() if name != TRAIN}
    if None in counts or len(counts) != 1 or not (count := counts.pop()):
        return sets, None
    numbered = [str(number) for number in range(count)]
    return sets, Logits(count, numbered if list(sets[TRAIN].labels.names) == numbered else None)


def embed_images(
    graph: Graph, survey: Survey, model: Model, indexed: Indexed, unscreened: list[Job]
) -> Embeddings | None:
    """The model's embeddings, or None while their keys wait for `screen`, `train` or `resolve`."""
    source, identity = survey.networks[model.name]
    trained = None
    if model.training:
        if TRAIN not in indexed:
            graph.waiting[model.name] = unscreened
            return None
        trained = _train(graph, model, source, identity, indexed[TRAIN][0])
        if (record := graph.record(trained)) is None:
            graph.waiting[model.name] = [trained]
            return None
        source = TrainedSource(source.name, precision=source.precision)
        identity = {"kind": "trained", "weights": record["digest"], "precision": source.precision}
    context = {"source": source, "feature": model.feature, "trained": trained and trained.key}
    resolve = graph.add(
        "resolve",
        model.name,
        settings={**identity, **model.feature.settings()},
        context=context,
        batch=(digest_json(identity),),
    )
    record = graph.record(resolve)
    if record is None or unscreened:
        graph.waiting[model.name] = [resolve] * (record is None) + unscreened
        return None

    network, sets = digest_json(record["network"]), {}
    for name, (listing, index) in indexed.items():
        decoding = {"exif_rotation": listing.exif_rotation, "corruption": listing.corruption}
        extractor = digest_json([network, model.feature.settings(), decoding])
        job = graph.add(
            "embed",
            model.name,
            name,
            settings={"extractor": extractor, "images": listing.content},
            context={**context, "resolved": record, "listing": listing},
            batch=(network, name),  # features of one network share a forward pass
        )
        sets[name] = Embedded(survey.images[name].role, job, index, listing.classes)
    return sets, Logits(record["logits"], record["head_classes"], resolve, network) if record[
        "logits"
    ] else None


def measure_sensitivity(graph: Graph, val: Embedded, head: Job) -> None:
    graph.add(
        "sensitivity",
        val.job.model,
        VAL,
        settings={**val.job.settings, "labels": val.labels.digest},
        parents={"head": head},
        context=val.job.context,
    )


def _train(graph: Graph, model: Model, source: Source, identity: Mapping[str, Any], listing: Listing) -> Job:
    assert model.training
    settings = {
        **model.training.settings(len(listing)),
        "revision": identity["revision"],
        "preprocessing": identity["preprocessing"],
        "images": listing.content,
        "labels": listing.classes.digest,
        "exif_rotation": listing.exif_rotation,
    }
    return graph.add(
        "train", model.name, TRAIN, settings=settings, context={"source": source, "listing": listing}
    )
