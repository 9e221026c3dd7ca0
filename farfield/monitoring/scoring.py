"""Scoring a monitor's new batches in one run, which pins each into the history."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping

import pandas as pd

from farfield._utils.arrays import Array
from farfield.deploy.detector import Detector
from farfield.features.networks.sources import FactorySource
from farfield.flows.engines import execute
from farfield.flows.run import Plan, Run
from farfield.monitoring.history import History
from farfield.query.training_images import TrainImages, find_train_images
from farfield.steps.core.graph import Graph
from farfield.steps.core.workers import Compute
from farfield.steps.embedding.recognition import recognise
from farfield.steps.monitoring import BatchVerdicts, ImageBatch, ScoreBatch, add_batch
from farfield.storage.pins import Pin, list_pins, write_pin
from farfield.study import StudyLike


def gained_and_lost(batch: ImageBatch, earlier: BatchVerdicts) -> tuple[int, int]:
    """Count the files that a batch has gained since it was tested, and the images that it has lost."""
    if batch.fingerprint == earlier.fingerprint:
        return 0, 0
    now = Counter(digest.tobytes() for digest in batch.listing.digests)
    gained = (now - Counter(earlier.files["digest"])).total()
    lost = (Counter(earlier.verdicts["digest"]) - now).total()
    return gained + len(batch.unopened.keys() - earlier.unreadable.keys()), lost


def score_batches(
    history: History,
    detector: Detector,
    batches: Mapping[str, ImageBatch],
    earlier: Mapping[str, BatchVerdicts],
    compute: Compute,
) -> tuple[dict[str, str], int]:
    """Embed and score some batches. Return the error of each that failed, and the images embedded."""
    store, backbone = history.store, detector.backbone
    network = detector.load_network()  # so that another one is refused before any work
    if isinstance(backbone.source, FactorySource):
        backbone = recognise(store, backbone, network, [batch.listing for batch in batches.values()])
    elif train := train_images_of(detector, store.location):  # an upgraded store may use an older digest
        backbone = backbone.replace(stored_digest=train.resolved.digest)
    del network  # the workers load their own

    def judge(layers: list[Array]) -> pd.DataFrame:
        return pd.DataFrame(map(vars, detector.verdicts(layers)))

    def build(failed: Collection[str]) -> Plan:
        graph = Graph(store, store.keys())
        for name, batch in batches.items():
            revision = earlier[name].revision + 1 if name in earlier else 1
            add_batch(graph, batch, revision, backbone, detector.widths, history.detector, judge)
        return Plan.of(graph, failed)

    run = Run("monitor", store, compute, build, publish=functools.partial(_pin_batches, history))
    execute(run)
    failed_jobs = [job for job in run.plan().graph.jobs if job.key in run.failed]
    return {job.dataset or "": run.failed[job.key][1] for job in failed_jobs}, run.images_embedded


def train_images_of(detector: Detector, source: StudyLike) -> TrainImages | None:
    """Find the train rows of the detector's study, if this store or study file has them."""
    card = detector.card
    assert card.backbone
    return find_train_images(source, card.origin["study"], card.origin["run"], card.backbone)


def _pin_batches(history: History, run: Run) -> None:
    """Pin each batch that was scored, and then unpin its earlier versions."""
    graph = run.plan().graph
    earlier_pins = list_pins(run.store, *history.pinned_as)
    for score in graph.jobs_of(ScoreBatch):
        if score.key in graph.done:
            keys = [job.key for job in graph.jobs if job.dataset == score.dataset]
            write_pin(run.store, Pin(*history.pinned_as, score.key, keys))
    latest = {verdicts.artifact.key for verdicts in history.read()[0].values()}
    for pin in earlier_pins:
        if pin.embedding not in latest:
            run.store.backend.delete(pin.path)
