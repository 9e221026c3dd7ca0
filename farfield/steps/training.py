"""Training a network into the store. A run trains in a child process, and `farfield train` in its own.

Planning imports this module, so torch is imported only inside the functions that train.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from farfield._utils import children
from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject, digest_bytes
from farfield._utils.names import TRAIN
from farfield._utils.progress import Advance, listening, tracking
from farfield.anchoring.options import Training
from farfield.errors import FarfieldError, InputError
from farfield.features.data.listing import Listing
from farfield.features.networks.sources import Source
from farfield.steps.core.base import Job, Ref, RunContext, Step, inline, label, unkeyed
from farfield.steps.core.child import Send, run_in_child
from farfield.steps.core.graph import Graph
from farfield.steps.core.outputs import Output, file, recorded, table
from farfield.study import Model

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from PIL import Image
    from torch import nn

    from farfield.anchoring.architectures import NetworkCard

WEIGHTS = "weights.safetensors"
log = logging.getLogger(__name__)


class TrainedNetwork(Output):
    digest: str
    devices: Sequence[str]
    weights: bytes = file(name=WEIGHTS)
    curve: "pd.DataFrame" = table()
    expensive: bool = recorded(name="dear", default=True)
    """Tells gc to keep it, as it does embeddings."""


@dataclass(frozen=True)
class Progress:
    """A message from the training process: `steps` more steps are done, of a `total`."""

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
    """Train in a child process, and show its notes and its progress here."""
    with contextlib.ExitStack() as stack:
        advance: Advance | None = None

        def show(message: object) -> None:
            nonlocal advance
            if isinstance(message, Progress):
                title = label(Train.name, job.model, None)
                advance = advance or stack.enter_context(tracking(title, message.total, "steps"))
                advance(message.steps)
            else:
                log.info(message)

        status = run_in_child(
            _train, job, ctx, name="The training process", on_message=show, env=children.KEEP_FREED_MEMORY
        )
    if not ctx.store.has(job.key):
        raise FarfieldError(
            f"The training process ended early, with status {status}. It resumes from its last epoch."
        )


def _train(job: Job[Train], ctx: RunContext, send: Send) -> None:
    """Train in this process, and send the notes and the progress to its parent."""

    @contextlib.contextmanager
    def forward(_label: str, total: int, _unit: str) -> Iterator[Advance]:
        yield lambda steps: send(Progress(steps, total))

    with listening(forward):
        train_here(job, ctx, send)


@dataclass(frozen=True)
class _ImageOpener:
    """Decodes a listing's images by row number. It can be pickled for a loader's workers."""

    listing: Listing

    def __call__(self, rows: Array) -> "list[Image.Image]":
        from farfield.features.data.decoding import picture, read_bytes

        chosen = self.listing.take(rows)
        return [picture(chosen, *item) for item in sorted(read_bytes(chosen))]


def train_here(
    job: Job[Train], ctx: RunContext, note: Callable[[str], None], check: Callable[[], None] = lambda: None
) -> None:
    """Train in this process, from the last checkpoint if there is one. Under torchrun, every rank calls it.

    `note` receives lines for the log. `check` is called before each checkpoint is written, and may raise.
    """
    import pandas as pd

    from farfield.anchoring.batches import seed_everything
    from farfield.anchoring.trainer import Trainer
    from farfield.features.extraction.devices import choose_device
    from farfield.storage.blocks import latest_checkpoint, save_checkpoint

    step, options = job.step, Training.model_validate(job.step.training)
    labels = step.listing.classes
    with _process_group(choose_device(ctx.compute.device)) as (device, is_writer):
        seed_everything(options.seed)
        network, card = _initial_network(step, options, list(labels.names))
        trainer = Trainer(network, card, step.training, _ImageOpener(step.listing), labels.codes, device)
        if checkpoint := latest_checkpoint(ctx.store, job.key):
            trainer.resume(checkpoint)
        if checkpoint and is_writer:
            note(f"{job.model} resumes after epoch {len(trainer.curve)}.")
        assert options.epochs
        steps = (options.epochs - len(trainer.curve)) * trainer.steps_per_epoch
        with tracking(label(step.name, job.model, None), steps if is_writer else 0, "steps") as advance:
            while not trainer.finished:
                trainer.run_epoch(advance)
                if is_writer:
                    check()
                    save_checkpoint(ctx.store, job.key, len(trainer.curve), trainer.checkpoint())
                    figures = "epoch {epoch}, loss {loss:.3f}, train accuracy {accuracy:.3f}"
                    note(f"{job.model}: {figures.format(**trainer.curve[-1])}")
        if is_writer:
            weights, curve = trainer.weights(), pd.DataFrame(trainer.curve)
            digest = digest_bytes(weights).hex()
            ctx.save(step, TrainedNetwork(digest=digest, devices=[device.type], weights=weights, curve=curve))


@contextlib.contextmanager
def _process_group(device: "torch.device") -> "Iterator[tuple[torch.device, bool]]":
    """Join torchrun's process group, if any. Yield this rank's device, and whether this rank writes."""
    import torch
    from torch import distributed

    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield device, True
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device, distributed.get_rank() == 0
    finally:
        distributed.destroy_process_group()


def _initial_network(step: Train, options: Training, classes: list[str]) -> "tuple[nn.Module, NetworkCard]":
    """Build the network that training starts from, and its card."""
    from torch import nn

    from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS, NetworkCard, build
    from farfield.features.networks import from_timm

    source, anchored = step.source, options.anchoring != "none"
    changes = dict(source.preprocessing)
    if options.recipe == "cifar":  # which trains on whole images, so evaluation must not crop
        changes = {"crop_pct": 1.0} | changes
    if source.name in SMALL_IMAGE_NETWORKS:
        card = NetworkCard(
            source.name, classes, from_timm.data_config(nn.Identity(), {"input_size": 32} | changes), anchored
        )
        return build(card), card
    network, _ = from_timm.create(source, num_classes=len(classes), seed=options.seed)
    return network, NetworkCard(
        network.pretrained_cfg["architecture"], classes, from_timm.data_config(network, changes), anchored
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
