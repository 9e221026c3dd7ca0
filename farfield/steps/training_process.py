"""Training one network into the store, in this process. Under torchrun, every rank calls `train_here`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator

import pandas as pd
import torch
import torch.distributed as distributed
from PIL import Image
from torch import nn

from farfield._utils import children
from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield._utils.progress import Advance, listening, tracking
from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS
from farfield.anchoring.batches import seed_everything
from farfield.anchoring.options import Training
from farfield.anchoring.saving import NetworkCard, build
from farfield.anchoring.trainer import Trainer
from farfield.errors import FarfieldError, explain
from farfield.features.data.listing import Listing
from farfield.features.data.reading import picture, read_bytes
from farfield.features.extraction.devices import choose_device
from farfield.features.networks import from_timm
from farfield.steps.core.base import Job, RunContext, label
from farfield.steps.training import Progress, Train, TrainedNetwork
from farfield.storage.checkpoints import latest_checkpoint, save_checkpoint


@dataclasses.dataclass(frozen=True)
class _Opener:
    listing: Listing

    def __call__(self, rows: Array) -> list[Image.Image]:
        chosen = self.listing.take(rows)
        return [picture(chosen, *item) for item in sorted(read_bytes(chosen))]


def train_here(
    job: Job[Train], ctx: RunContext, note: Callable[[str], None], check: Callable[[], None] = lambda: None
) -> None:
    """Train, from the last checkpoint if there is one. `check` is called before each write."""
    step, options = job.step, Training.model_validate(job.step.training)
    labels = step.listing.classes
    with _process_group(choose_device(ctx.compute.device)) as (device, leads):
        seed_everything(options.seed)
        network, card = _initial(step, options, list(labels.names))
        trainer = Trainer(network, card, step.training, _Opener(step.listing), labels.codes, device)
        if checkpoint := latest_checkpoint(ctx.store, job.key):
            trainer.resume(checkpoint)
        if checkpoint and leads:
            note(f"{job.model} resumes after epoch {len(trainer.curve)}.")
        assert options.epochs
        steps = (options.epochs - len(trainer.curve)) * trainer.steps_per_epoch
        with tracking(label(step.name, job.model, None), steps if leads else 0, "steps") as advance:
            while not trainer.finished:
                trainer.run_epoch(advance)
                if leads:
                    check()
                    save_checkpoint(ctx.store, job.key, len(trainer.curve), trainer.checkpoint())
                    figures = "epoch {epoch}, loss {loss:.3f}, train accuracy {accuracy:.3f}"
                    note(f"{job.model}: {figures.format(**trainer.curve[-1])}")
        if leads:
            weights, curve = trainer.weights(), pd.DataFrame(trainer.curve)
            digest = digest_bytes(weights).hex()
            ctx.save(step, TrainedNetwork(digest=digest, devices=[device.type], weights=weights, curve=curve))


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[tuple[torch.device, bool]]:
    """This rank's device, and whether it is the one that writes."""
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


def _initial(step: Train, options: Training, classes: list[str]) -> tuple[nn.Module, NetworkCard]:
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


def _main() -> None:
    """Train the job that the parent sends, and send back notes, progress and any error."""
    parent = children.parent_connection()
    job, ctx = parent.recv()

    @contextlib.contextmanager
    def forward(_label: str, total: int, _unit: str) -> Iterator[Advance]:
        yield lambda steps: parent.send(Progress(steps, total))

    try:
        with listening(forward):
            train_here(job, ctx, parent.send)
    except Exception as error:
        parent.send(error if isinstance(error, FarfieldError) else FarfieldError(explain(error)))


if __name__ == "__main__":
    _main()
