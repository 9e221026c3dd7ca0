"""`score --scheduler`: a scoring job whose blocks of images go to the workers of a Dask cluster."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator

from farfield.deploy.scoring import Outcomes, ScoringJob
from farfield.deploy.shipping import PackedDetector, SentBlock
from farfield.features.data.listing import Listing
from farfield.flows.dask.cluster import DaskWorkers, file_problems, remote_workers
from farfield.flows.dask.sharing import Shared, share, worker_folder
from farfield.steps.core.workers import Compute

_MIN_IMAGES_TO_FREEZE = 200  # for each worker

SharedScorer = Shared[Callable[[Listing], Outcomes]]


@contextlib.contextmanager
def on_cluster(job: ScoringJob, compute: Compute) -> Iterator[None]:
    """Check the cluster, send it the job's detectors, and let it score the job's blocks."""
    containers = [listing.files[0] for listing in job.listings if listing.storage != "files" and len(listing)]
    with remote_workers(compute, functools.partial(file_problems, containers)) as workers:
        freeze = sum(map(len, job.listings)) >= _MIN_IMAGES_TO_FREEZE * workers.count
        for number, detector in enumerate(job.detectors):
            unpack = functools.partial(_unpack, PackedDetector.of(detector), compute.device, freeze)
            job.scorers[number] = functools.partial(_score_blocks, workers, share(workers.client, unpack))
        yield


def _score_blocks(
    workers: DaskWorkers, scorer: SharedScorer, blocks: Iterable[Listing]
) -> Generator[Outcomes, None, None]:
    to_send, sent = itertools.tee(map(SentBlock.of, blocks))
    scored = workers.map_in_order(_score_block, ((scorer, block) for block in to_send), gpu=True)
    with contextlib.closing(scored):
        for outcomes, block in zip(scored, sent, strict=True):
            block.check(outcomes)
            yield outcomes


def _unpack(
    packed: PackedDetector, device: str, freeze: bool
) -> contextlib.AbstractContextManager[Callable[[Listing], Outcomes]]:
    return packed.unpacked(device, worker_folder(), freeze=freeze)


def _score_block(scorer: SharedScorer, block: SentBlock) -> Outcomes:
    with scorer.use() as score:
        return block.scored_by(score)
