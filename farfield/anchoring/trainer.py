"""The training loop: one process or several under torchrun, resumable after any epoch."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as distributed
from timm.data import Mixup, create_transform
from timm.optim import param_groups_weight_decay
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn import functional

from farfield._utils.arrays import Array
from farfield._utils.children import usable_cores
from farfield._utils.progress import Advance
from farfield.anchoring.anchored import Anchored, draw_partners, send
from farfield.anchoring.architectures import NetworkCard, dump_trained, plain_tensors
from farfield.anchoring.batches import (
    Augmented,
    OpenImages,
    epoch_rows,
    flip_labels,
    seed_everything,
    seeded_generator,
)
from farfield.errors import InputError

_STEPS_BETWEEN_CHECKS = 50


def learning_rate(settings: Mapping[str, Any], progress: float) -> float:
    """Compute the learning rate once the fraction `progress` of all steps is done."""
    peak, warmup = float(settings["learning_rate"]), settings["warmup"]
    if progress < warmup:
        return float(peak * max(progress / warmup, 0.01))
    if settings["schedule"] == "steps":
        return peak * 0.2 ** sum(progress >= mark for mark in (0.3, 0.6, 0.8))
    return peak * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def half_type(device: torch.device) -> torch.dtype:
    """Choose the dtype of mixed precision: bfloat16, or float16 on GPUs that only emulate it (V100, T4)."""
    emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if emulated else torch.bfloat16


class Trainer:
    """Trains `network` by `Training.settings()`. `curve` holds one record for each finished epoch."""

    def __init__(
        self,
        network: nn.Module,
        card: NetworkCard,
        settings: Mapping[str, Any],
        open_images: OpenImages,
        targets: Array,
        device: torch.device,
    ) -> None:
        self._card, self._settings, self._device = card, settings, device
        self._rank, self._ranks = (
            (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        )
        self._targets = torch.from_numpy(
            flip_labels(targets, len(card.classes), settings["label_noise"], settings["seed"])
        ).long()
        self._data = Augmented(open_images, len(targets), settings["recipe"], card.preprocessing, device)
        self.curve: list[dict[str, float]] = []

        self._model = network
        if card.anchored:
            self._model = Anchored(network, settings.get("alpha", 0.0), settings.get("masking", "batch"))
            rows = np.random.default_rng([settings["seed"], 3]).permutation(len(targets))[
                : settings["anchors"]
            ]
            self._model.set_anchors(
                torch.stack(list(map(create_transform(**card.preprocessing), open_images(rows))))
            )
        self._model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._parallel_model: nn.Module = (
            nn.parallel.DistributedDataParallel(self._model) if self._ranks > 1 else self._model
        )

        self._mixup = self._average = None
        groups: Any = [{"params": list(self._model.parameters()), "weight_decay": settings["weight_decay"]}]
        if settings["recipe"] == "imagenet":
            self._mixup = Mixup(
                mixup_alpha=0.2, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=len(card.classes)
            )
            self._average = ModelEmaV3(self._model, decay=0.9998, use_warmup=True)
            groups = param_groups_weight_decay(self._model, settings["weight_decay"])
        sgd = settings["optimizer"] == "sgd"
        self._optimizer = torch.optim.SGD(groups, momentum=0.9) if sgd else torch.optim.AdamW(groups)
        self._half = half_type(device)
        self._scaler = torch.GradScaler(enabled=self._half == torch.float16)

    @property
    def finished(self) -> bool:
        return bool(len(self.curve) >= self._settings["epochs"])

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self._targets) // int(self._settings["batch_size"]))

    def run_epoch(self, advance: Advance = lambda _: None) -> None:
        """Train for one epoch, and append its record to `curve`. `advance(1)` is called after each step.

        The labels and random numbers of all steps go to the device first. A step then copies nothing from the
        host but images that the device does not hold, and waits only for the loss scaling of float16.
        """
        epoch, seed, began = len(self.curve), self._settings["seed"], time.monotonic()
        rows = epoch_rows(len(self._targets), self._settings["batch_size"], seed, epoch)
        per_rank = rows.shape[1] // self._ranks
        per_rank -= per_rank % 2 if self._mixup else 0  # mixup pairs the images
        if per_rank < 2:
            raise InputError(f"A batch of {rows.shape[1]} images is too small for {self._ranks} processes.")
        rows = rows[:, self._rank * per_rank : (self._rank + 1) * per_rank]
        workers = min(8, usable_cores()) if self._device.type == "cuda" else 0
        totals = torch.zeros(2, device=self._device)
        labels = self._targets[rows.ravel()].view(rows.shape).to(self._device)
        first = epoch * len(rows)
        seeds = [(seed, epoch, self._rank, step, 1) for step in range(len(rows))]
        draws = [
            self._draw_anchoring(per_rank, first + step, seeded_generator(*entropy))
            for step, entropy in enumerate(seeds)
        ]
        anchoring = torch.stack(draws).to(self._device)
        # Reading the loss would wait for a GPU. Several ranks must stop together, at the epoch's end.
        checks_early = self._device.type == "cpu" and self._ranks == 1
        self._parallel_model.train()
        for step, images in enumerate(self._data.batches(rows, (seed, epoch, self._rank), workers)):
            done = first + step
            seed_everything(*seeds[step])
            self._draw_anchoring(per_rank, done)  # so that dropout does not reuse the anchors' random numbers
            rate = learning_rate(self._settings, done / (self._settings["epochs"] * len(rows)))
            totals += self._step(images, labels[step], anchoring[step], rate, done)
            if checks_early and step % _STEPS_BETWEEN_CHECKS == 0:
                self._require_finite(float(totals[0]))
            advance(1)
        if self._ranks > 1:
            distributed.all_reduce(totals)
        loss, accuracy = (totals / (len(rows) * self._ranks)).tolist()
        self._require_finite(loss + sum(float(weight.detach().sum()) for weight in self._model.parameters()))
        seconds = time.monotonic() - began
        self.curve.append(
            {
                "epoch": epoch + 1,
                "loss": loss,
                "accuracy": accuracy,
                "learning_rate": rate,
                "seconds": seconds,
            }
        )

    def _draw_anchoring(self, count: int, done: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw (2, n) on the CPU: the position of each image's anchor, and whether that stays unmasked."""
        if not isinstance(self._model, Anchored):
            return torch.empty(0)
        return torch.stack([draw_partners(count, generator), self._model.draw_kept(count, done, generator)])

    def _step(self, images: Tensor, labels: Tensor, anchoring: Tensor, rate: float, done: int) -> Tensor:
        """Take one optimiser step, after `done` earlier ones, and return the batch's loss and accuracy."""
        images = send(images, self._device).contiguous(memory_format=torch.channels_last)
        targets = labels
        if self._mixup:
            images, targets = self._mixup(images, labels)
        anchors = (images[anchoring[0]], anchoring[1]) if self._card.anchored else ()
        with torch.autocast("cuda", self._half, enabled=self._device.type == "cuda"):
            logits = self._parallel_model(images, *anchors)
            loss = functional.cross_entropy(logits, targets)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        if self._settings["optimizer"] == "adamw":
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), 5.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if self._average:
            self._average.update(self._model, step=done)
        return torch.stack([loss.detach().float(), (logits.argmax(1) == labels).float().mean()])

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise InputError(
                f"Training diverged in epoch {len(self.curve) + 1}: the loss is no longer finite. Lower "
                f"`learning_rate:` from {self._settings['learning_rate']:g}, or add a `warmup:`."
            )

    def weights(self) -> bytes:
        """Encode the trained network as safetensors, or its moving average where the recipe keeps one."""
        return dump_trained(self._average.module if self._average else self._model, self._card)

    def checkpoint(self) -> bytes:
        """Encode the network, its average, the optimiser, the scaler and the curve, for `resume`."""
        tensors = {f"model/{name}": value for name, value in self._model.state_dict().items()}
        if self._average:
            tensors |= {f"average/{name}": value for name, value in self._average.module.state_dict().items()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
        notes = json.dumps({"curve": self.curve, "scaler": self._scaler.state_dict()}).encode()
        tensors["notes"] = torch.frombuffer(bytearray(notes), dtype=torch.uint8)
        return safetensors.torch.save(plain_tensors(tensors))

    def resume(self, checkpoint: bytes) -> None:
        """Restore the state that `checkpoint` encoded."""
        tensors = safetensors.torch.load(checkpoint)

        def under(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
            }

        self._model.load_state_dict(under("model/"))
        if self._average:
            self._average.module.load_state_dict(under("average/"))
        indices = {int(name.partition("/")[0]) for name in under("optimizer/")}
        state = {index: under(f"optimizer/{index}/") for index in indices}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        notes = json.loads(tensors["notes"].numpy().tobytes())
        self.curve = notes["curve"]
        if notes["scaler"] and self._scaler.is_enabled():
            self._scaler.load_state_dict(notes["scaler"])
