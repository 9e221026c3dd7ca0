"""The training phase of `benchmarks.gpu`: anchored ResNet-18 on CIFAR-size noise."""

import numpy as np
import torch
from PIL import Image

from farfield.anchoring.architectures import NetworkCard, build
from farfield.anchoring.options import Training
from farfield.anchoring.trainer import Trainer


def run(_folder, device, small, say):
    architecture, count = ("small", 256) if small else ("resnet18-cifar", 25_600)
    pixels = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
    preprocessing = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0}
    card = NetworkCard(architecture, list("0123456789"), preprocessing, anchored=True)
    settings = Training(arch=architecture, anchoring="ram", epochs=2, learning_rate=0.01).settings()

    def open_images(rows):
        return list(map(Image.fromarray, pixels[rows]))

    trainer = Trainer(build(card), card, settings, open_images, np.arange(count) % 10, torch.device(device))
    while not trainer.finished:
        trainer.run_epoch()
    rate = trainer.steps_per_epoch / trainer.curve[-1]["seconds"]
    say(
        f"training {architecture}: {rate:.1f} steps/s of {settings['batch_size']} images, in the second epoch"
    )
