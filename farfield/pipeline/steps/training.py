"""Training as a step, in a process of its own, and the sensitivity curves."""

import contextlib
import dataclasses
import json
import logging
import os
import pickle
import select
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from farfield import errors
from farfield._utils import children
from farfield._utils.progress import tracking
from farfield.errors import FarfieldError
from farfield.features.datasets.reading import picture, read_bytes
from farfield.geometry.dimension import sample_rows
from farfield.pipeline.jobs import Job, Workshop, label
from farfield.pipeline.stored import Head, codes_among
from farfield.storage.store import Store

log = logging.getLogger(__name__)


def train(jobs: Sequence[Job], workshop: Workshop) -> None:
    """A Dask worker is the wrong place for hours of work that may start processes of its own."""
    for job in jobs:
        child = children.spawn(
            "farfield.pipeline.steps.training_process", env=children.KEEP_FREED_MEMORY, output=subprocess.PIPE
        )
        try:
            assert child.stdin
            pickle.dump((job, workshop.store, workshop.compute.device), child.stdin)
            child.stdin.flush()
            _follow(child, job, workshop)
        finally:
            children.stop(child)


def _follow(child: "subprocess.Popen[bytes]", job: Job, workshop: Workshop) -> None:
    """Show the child's progress, and raise what it raised."""

    def messages() -> Iterator[dict[str, Any]]:
        assert child.stdout
        pending = b""
        while not workshop.stop.is_set():
            if select.select([child.stdout], [], [], 0.2)[0]:
                if not (data := os.read(child.stdout.fileno(), 1 << 16)):
                    return
                *lines, pending = (pending + data).split(b"\n")
                yield from map(json.loads, lines)

    with contextlib.ExitStack() as stack:
        for message in messages():
            if "error" in message:
                raise getattr(errors, message["kind"], FarfieldError)(message["error"])
            if "total" in message:
                advance = stack.enter_context(
                    tracking(label("train", job.model, None), message["total"], "steps")
                )
            elif "steps" in message:
                advance(message["steps"])
            else:
                log.info(message["note"])
    if not workshop.store.has(job.key):
        raise FarfieldError(
            f"The training process ended early, with status {child.poll()}. It resumes from its last epoch."
        )


def sensitivity(jobs: Sequence[Job], workshop: Workshop) -> None:
    for job in jobs:
        listing = job.context["listing"]
        chosen = listing.take(sample_rows(len(listing), 100)).replace(corruption=("gaussian_noise", 5))
        light = dataclasses.replace(job, context={**job.context, "listing": chosen})
        workshop.call(_sensitivity, light, workshop.store, workshop.compute.device, gpu=True)


def _sensitivity(job: Job, store: Store, device: str) -> None:
    import torch

    from farfield.anchoring.perturbation import sensitivity as perturb
    from farfield.features.extractor import Extractor, choose_device
    from farfield.pipeline.steps.networks import TURN, resolved_network

    listing, head = job.context["listing"], Head.read(job.open(store, "head"))
    with TURN:
        network = resolved_network(job.context, store)
    first_anchor = dataclasses.replace(network, views=lambda images: network.views(images)[:1])
    extractor = Extractor(first_anchor, [job.context["feature"]], choose_device(device), freeze=True)
    images = torch.stack([network.transform(picture(listing, *item)) for item in sorted(read_bytes(listing))])
    weight, bias = torch.tensor(head.weight).float(), torch.tensor(head.bias).float()
    targets = torch.from_numpy(codes_among(listing.classes, head.classes))
    curves = perturb(lambda batch: extractor.run(batch)[0].cpu() @ weight.T + bias, images, targets)
    store.save(job.recipe, tables={"sensitivity": curves})
