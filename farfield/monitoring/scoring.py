"""Scoring a monitor's new batches in one run, which pins each into the history."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.arrays import Array
from farfield.deploy.detector import Detector
from farfield.features.data.fingerprints import as_digests
from farfield.features.networks.sources import FactorySource
from farfield.flows.engines import execute
from farfield.flows.run import Plan, Run
from farfield.monitoring.changes import FolderChanges
from farfield.monitoring.history import History
from farfield.query.training_images import TrainImages, find_train_images
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import Compute
from farfield.steps.embedding.holders import RowHolders
from farfield.steps.embedding.recognition import recognise
from farfield.steps.monitoring import BatchVerdicts, ScoreBatch, add_batch
from farfield.storage.pins import Pin, write_pin
from farfield.storage.upkeep.versions import remove_copies
from farfield.study import StudyLike


@dataclass(frozen=True)
class ScoringOutcome:
    """The whole history after some batches were scored, with the error of each that failed."""

    stored: dict[str, BatchVerdicts]
    errors: dict[str, str]
    images_embedded: int
    without_rows: list[str]
    """The batches that have been cleared, and whose rows this backbone lacks."""


def score_batches(
    history: History,
    detector: Detector,
    changes: FolderChanges,
    earlier: Mapping[str, BatchVerdicts],
    pins: Sequence[Pin],
    compute: Compute,
) -> ScoringOutcome:
    """Embed and score the changed batches of a history, which has these `pins` of `earlier` verdicts."""
    store, backbone = history.store, detector.backbone
    versions = list(changes.to_score.values())
    network = detector.load_network()  # so that another one is refused before any work
    if isinstance(backbone.source, FactorySource):
        backbone = recognise(
            store, backbone, network, [part for item in versions for part in item.scanned.parts]
        )
    elif train := train_images_of(detector, store.location):  # an upgraded store may use an older digest
        backbone = backbone.replace(stored_digest=train.resolved.digest)
    del network  # the workers load their own

    cleared = [as_digests([digest for _, digest in item.cleared]) for item in versions]
    holders = RowHolders(
        store, np.concatenate([*cleared, *(item.scanned.listing.digests for item in versions)])
    )
    extractors = [backbone.replace(features=(feature,)).extractor_digest() for feature in backbone.features]
    batches, without_rows = [], []
    for version, digests in zip(versions, cleared, strict=True):
        is_cached = np.all([holders.has_rows(extractor, digests) for extractor in extractors], 0)
        if is_cached.all() or len(version.scanned.listing):
            batches.append(
                dataclasses.replace(version, cleared=list(itertools.compress(version.cleared, is_cached)))
            )
        else:
            without_rows.append(version.scanned.name)

    def judge(layers: list[Array]) -> pd.DataFrame:
        return pd.DataFrame(map(vars, detector.verdicts(layers)))

    def build(failed: Collection[str]) -> Plan:
        graph = Graph(store, store.keys())
        for batch in batches:
            add_batch(graph, batch, backbone, detector.widths, holders, history.detector, judge)
        return Plan.of(graph, failed)

    stored = dict(earlier)

    def publish(run: Run) -> None:
        """Pin each batch that was scored, and then unpin its earlier versions, also under an earlier name."""
        scored, _ = history.read(_pin_batches(history, run.plan().graph))
        for name in scored.keys() & changes.renamed_from.keys():
            stored.pop(changes.renamed_from[name], None)
        stored.update(scored)
        latest = {verdicts.artifact.key for verdicts in stored.values()}
        for pin in pins:
            if pin.embedding not in latest:
                store.backend.delete(pin.path)

    run = Run("monitor", store, compute, build, publish)
    execute(run)
    if any(batch.earlier for batch in batches):  # a batch that grows would leave a copy of its rows each time
        remove_copies(store, extractors)
    errors = {
        job.part or "": run.failed[job.key][1] for job in run.plan().graph.jobs if job.key in run.failed
    }
    return ScoringOutcome(stored, errors, run.images_embedded, without_rows)


def train_images_of(detector: Detector, source: StudyLike) -> TrainImages | None:
    """Find the train rows of the detector's study, if this store or study file has them."""
    card = detector.card
    assert card.backbone
    return find_train_images(source, card.origin["study"], card.origin["run"], card.backbone)


def _pin_batches(history: History, graph: Graph) -> list[Pin]:
    keys = defaultdict(list)
    for job in graph.jobs:
        if job.dataset == job.part:  # the rows of a batch's containers are in its own embedding too
            keys[job.part].append(job.key)
    scored = [job for job in graph.jobs_of(ScoreBatch) if job.key in graph.done]
    pins = [Pin(*history.pinned_as, job.key, keys[job.part]) for job in scored]
    for pin in pins:
        write_pin(history.store, pin)
    return pins
