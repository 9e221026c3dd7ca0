"""The work of one call of `monitor`: which batches are new, their jobs, and their pins."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from farfield.deploy.monitored import MonitoredDetector
from farfield.flows.plan import Plan
from farfield.flows.state import Run
from farfield.monitoring.history import History
from farfield.steps.core.base import AnyJob
from farfield.steps.core.graph import Graph
from farfield.steps.monitoring import BatchVerdicts, ExportedNetwork, ImageBatch, ScoreBatch, add_batch
from farfield.storage.leases import Lease
from farfield.storage.ordering import begin_reading
from farfield.storage.pins import Pin, list_pins, write_pin
from farfield.study import Study
from farfield.study.image_sets import ImageSet
from farfield.study.inputs import StudyInputs
from farfield.study.summary import DatasetInfo


def gained_and_lost(batch: ImageBatch, earlier: BatchVerdicts) -> tuple[int, int]:
    """How many files a batch has gained since it was tested, and how many images it has lost."""
    if batch.fingerprint == earlier.fingerprint:
        return 0, 0
    now = Counter(digest.tobytes() for digest in batch.listing.digests)
    gained = (now - Counter(earlier.files["digest"])).total()
    lost = (Counter(earlier.verdicts["digest"]) - now).total()
    return gained + len(batch.unopened.keys() - earlier.unreadable.keys()), lost


@dataclass(kw_only=True)
class MonitorRun(Run):
    """A run that scores some batches, and ends by pinning each into the history."""

    history: History
    detector: MonitoredDetector
    network: ExportedNetwork
    batches: Mapping[str, ImageBatch]
    revisions: Mapping[str, int]

    @classmethod
    def of(
        cls,
        history: History,
        detector: MonitoredDetector,
        batches: Mapping[str, ImageBatch],
        earlier: Mapping[str, BatchVerdicts],
    ) -> "MonitorRun":
        # The engines size their workers by a study's inputs. Those here are the batches alone.
        study = Study.model_construct(name="monitor", store=history.store.location, models=[])
        inputs = StudyInputs(
            study=study,
            read_at=begin_reading(history.store, study.name),
            images={name: ImageSet(DatasetInfo("ood"), item.listing, True) for name, item in batches.items()},
            embeddings={},
            networks={},
            head_classes={},
            plugins={},
            faults={},
            notes=(),
        )
        return cls(
            inputs,
            history=history,
            detector=detector,
            network=detector.network(history.store.location),
            batches=batches,
            revisions={name: earlier[name].revision + 1 if name in earlier else 1 for name in batches},
        )

    def plan(self, *, fresh: bool = False) -> Plan:
        if fresh or self._plan is None:
            graph = Graph(self.history.store, self.history.store.keys())
            for name, batch in self.batches.items():
                revision = self.revisions[name]
                add_batch(graph, batch, revision, self.network, self.history.detector, self.detector.judge)
            lost, todo = set(self.failed), dict[str, AnyJob]()
            for job in graph.jobs:
                if job.key in lost or not lost.isdisjoint(job.step.inputs):
                    lost.add(job.key)
                elif job.key not in graph.done:
                    todo.setdefault(job.key, job)
            self._plan = Plan(graph, list(todo.values()))
        return self._plan

    def publish(self, lease: Lease | None = None) -> None:
        """Pin each batch that was scored, and then unpin its earlier versions."""
        assert lease is not None
        store, graph = self.history.store, self.plan().graph
        earlier_pins = list_pins(store, *self.history.pinned_as)
        for score in graph.jobs_of(ScoreBatch):
            if score.key in graph.done:
                keys = [job.key for job in graph.jobs if job.dataset == score.dataset]
                lease.check()
                write_pin(store, Pin(*self.history.pinned_as, score.key, keys))
        latest = {verdicts.artifact.key for verdicts in self.history.read()[0].values()}
        for pin in earlier_pins:
            if pin.embedding not in latest:
                store.backend.delete(pin.path)

    def errors(self) -> dict[str, str]:
        """Why each batch that was not scored was not."""
        failed = [job for job in self.plan().graph.jobs if job.key in self.failed]
        return {job.dataset or "": self.failed[job.key][1] for job in failed}
