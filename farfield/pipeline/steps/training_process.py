"""Training one network into the store, in this process. Under torchrun, every rank calls `train_here`."""

import contextlib
import dataclasses
import json
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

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
from farfield.anchoring.saving import NetworkCard, build
from farfield.anchoring.trainer import Trainer
from farfield.errors import explain, require_known
from farfield.features.backbones import from_timm
from farfield.features.datasets.listing import Listing
from farfield.features.datasets.reading import picture, read_bytes
from farfield.features.extractor import choose_device
from farfield.pipeline.jobs import Job, Workshop, label
from farfield.pipeline.running import Run
from farfield.pipeline.stored import WEIGHTS
from farfield.pipeline.survey import take_survey
from farfield.pipeline.table import perform
from farfield.storage.checkpoints import latest_checkpoint, save_checkpoint
from farfield.storage.store import Store
from farfield.study import Study


@dataclasses.dataclass(frozen=True)
class _Opener:
    listing: Listing

    def __call__(self, rows: Array) -> list[Image.Image]:
        chosen = self.listing.take(rows)
        return [picture(chosen, *item) for item in sorted(read_bytes(chosen))]


def train_alone(study: Study, model: str, device: str) -> None:
    """Do one model's training step, if it is missing, and no other but the `screen` that it may wait for."""
    require_known("model with `training:`", model, [entry.name for entry in study.models if entry.training])
    state = Run(take_survey(study, download=True), [model])
    state.check_models()
    with state.leased() as lease:
        for job in state.plan().todo:
            if job.step == "screen":
                perform([job], Workshop(state.survey.store))
        for job in state.plan(fresh=True).todo:
            if job.step == "train":
                train_here(job, state.survey.store, device, logging.getLogger("farfield").info, lease.check)


def train_here(
    job: Job, store: Store, device: str, note: Callable[[str], None], check: Callable[[], None] = lambda: None
) -> None:
    """Train, from the last checkpoint if there is one. `check` is called before each write."""
    listing: Listing = job.context["listing"]
    with _process_group(choose_device(device)) as (where, leads):
        seed_everything(job.settings["seed"])
        network, card = _initial(job, list(listing.classes.names))
        trainer = Trainer(network, card, job.settings, _Opener(listing), listing.classes.codes, where)
        if checkpoint := latest_checkpoint(store, job.key):
            trainer.resume(checkpoint)
        if checkpoint and leads:
            note(f"{job.model} resumes after epoch {len(trainer.curve)}.")
        steps = (job.settings["epochs"] - len(trainer.curve)) * trainer.steps_per_epoch
        with tracking(label("train", job.model, None), steps * leads, "steps") as advance:
            while not trainer.finished:
                trainer.run_epoch(advance)
                if leads:
                    check()
                    save_checkpoint(store, job.key, len(trainer.curve), trainer.checkpoint())
                    note(
                        "{}: epoch {epoch}, loss {loss:.3f}, train accuracy {accuracy:.3f}".format(
                            job.model, **trainer.curve[-1]
                        )
                    )
        if leads:
            weights = trainer.weights()
            record = {"digest": digest_bytes(weights).hex(), "dear": True, "devices": [where.type]}
            store.save(
                job.recipe,
                record=record,
                files={WEIGHTS: weights},
                tables={"curve": pd.DataFrame(trainer.curve)},
            )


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


def _initial(job: Job, classes: list[str]) -> tuple[nn.Module, NetworkCard]:
    source, anchored = job.context["source"], job.settings["anchoring"] != "none"
    changes = dict(source.preprocessing)
    if job.settings["recipe"] == "cifar":  # which trains on whole images, so evaluation must not crop
        changes = {"crop_pct": 1.0} | changes
    if source.name in SMALL_IMAGE_NETWORKS:
        card = NetworkCard(
            source.name, classes, from_timm.data_config(nn.Identity(), {"input_size": 32} | changes), anchored
        )
        return build(card), card
    network, _ = from_timm.create(source, num_classes=len(classes), seed=job.settings["seed"])
    return network, NetworkCard(
        network.pretrained_cfg["architecture"], classes, from_timm.data_config(network, changes), anchored
    )


def _main() -> None:
    """Train the job that the parent sends, and report to it in lines of JSON."""
    job, store, device = pickle.load(sys.stdin.buffer)
    children.end_with_parent()
    channel, sys.stdout = sys.stdout, sys.stderr

    def send(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    @contextlib.contextmanager
    def forward(_label: str, total: int, _unit: str) -> Iterator[Advance]:
        send(total=total)
        yield lambda steps: send(steps=steps)

    try:
        with listening(forward):
            train_here(job, store, device, lambda text: send(note=text))
    except Exception as error:
        send(error=explain(error), kind=type(error).__name__)


if __name__ == "__main__":
    _main()
