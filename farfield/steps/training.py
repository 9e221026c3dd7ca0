"""Training a network, in a process of its own."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from farfield._utils import children
from farfield._utils.hashing import JsonObject
from farfield._utils.names import TRAIN
from farfield._utils.progress import tracking
from farfield.errors import FarfieldError, InputError
from farfield.features.data.listing import Listing
from farfield.features.networks.sources import Source
from farfield.steps.core.base import Job, Ref, RunContext, Step, inline, label, unkeyed
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, file, recorded, table
from farfield.study import Model

if TYPE_CHECKING:
    import pandas as pd

WEIGHTS = "weights.safetensors"
log = logging.getLogger(__name__)


class TrainedNetwork(Output):
    digest: str
    devices: Sequence[str]
    weights: bytes = file(name=WEIGHTS)
    curve: "pd.DataFrame" = table()
    expensive: bool = recorded(name="dear", default=True)
    """Tells gc to spare it, as it does embeddings."""


@dataclass(frozen=True)
class Progress:
    """A message from the training process: so many more steps are done, of a `total`."""

    steps: int
    total: int


class Train(Step[TrainedNetwork], name="train"):
    """Train a network on the train set. It resumes from its last epoch."""

    exclusive = "network"
    expands_graph = True
    takes_hours = True

    training: JsonObject = inline()
    revision: str | None
    preprocessing: JsonObject
    images: str
    labels: str
    exif_rotation: bool
    pixel_range: Sequence[float] | None = None
    source: Source = unkeyed()
    listing: Listing = unkeyed()

    def check(self) -> None:
        from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS

        if self.source.name not in SMALL_IMAGE_NETWORKS:
            self.source.check_name()
        elif self.source.pretrained:
            raise InputError(f"{self.source.name} has no pretrained weights.")

    @classmethod
    def run_batch(cls, jobs: Sequence[Job[Self]], ctx: RunContext) -> None:
        for job in jobs:  # not on a Dask worker, since training takes hours and may start processes
            _train_in_child(job, ctx)


def _train_in_child(job: Job[Train], ctx: RunContext) -> None:
    """Start the training process, show its progress, and raise what it raised."""
    with contextlib.ExitStack() as stack:
        child, connection = stack.enter_context(
            children.connected("farfield.steps.training_process", env=children.KEEP_FREED_MEMORY)
        )
        connection.send((job, ctx))
        advance = None
        with contextlib.suppress(EOFError):
            while not ctx.stop.is_set():
                match connection.recv() if connection.poll(0.2) else None:
                    case FarfieldError() as error:
                        raise error
                    case str(note):
                        log.info(note)
                    case Progress(steps, total):
                        title = label(Train.name, job.model, None)
                        advance = advance or stack.enter_context(tracking(title, total, "steps"))
                        advance(steps)
        if not ctx.store.has(job.key):
            raise FarfieldError(
                f"The training process ended early, with status {child.poll()}. It resumes from its "
                "last epoch."
            )


def add_training(graph: Graph, model: Model, source: Source, listing: Listing) -> Ref[TrainedNetwork]:
    assert model.training
    step = Train(
        training=model.training.settings(len(listing)),
        revision=source.revision,
        preprocessing=source.preprocessing,
        images=listing.content,
        labels=listing.classes.digest,
        exif_rotation=listing.decoding.exif_rotation,
        pixel_range=listing.decoding.pixel_range,
        source=source,
        listing=listing,
    )
    return graph.add(step, model.name, TRAIN)
