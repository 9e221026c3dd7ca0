"""The extraction phases of `benchmarks.gpu`: ViT-B/16 with random weights, on ImageNet-size JPEGs."""

import functools

import numpy as np
import torch

from benchmarks.baselines import timed
from benchmarks.extraction import embed_with_farfield
from benchmarks.loading import loader_seconds
from benchmarks.photos import IMAGENET_SIZE, plain_loop, write_photos
from farfield._utils.children import usable_cores
from farfield.features.extraction.devices import computing_in
from farfield.features.extraction.extractor import Extractor
from farfield.features.networks.loading import load_network
from farfield.study import Model

_BATCH = 256


def photos(folder, count):
    """A folder of so many JPEGs, which the phases share, and its files."""
    folder = folder / f"photos-{count}"
    files = sorted(folder.glob("*/*.jpg"))
    return folder, files if len(files) == count else write_photos(folder, count, IMAGENET_SIZE)


def backbone(small, precision, seed=0):
    name = "test_vit" if small else "vit_base_patch16_224"
    return {
        "name": f"vit-{seed}",
        "timm": name,
        "pretrained": False,
        "precision": precision,
        "arguments": {"seed": seed},
    }


def network_of(model):
    return load_network(Model.model_validate(model).source("."))


def plain_seconds(model, files, device):
    """The time of the plain loop, with the network already on the device and warmed up."""
    module, workers = network_of(model).module.to(device), max(1, usable_cores() - 1)
    with torch.autocast(device, torch.bfloat16, enabled=model["precision"] == "bfloat16"):
        plain_loop(module, files[:8], 0, _BATCH, device)
        return timed(plain_loop, module, files, workers, _BATCH, device)[1]


def network_rate(model, device, **options):
    """Images a second of the network alone, on pixels that are already on the device."""
    network = network_of(model)
    features = [Model.model_validate(model).feature]
    extractor = Extractor(network, features, torch.device(device), model["precision"], **options)
    shape = extractor.batch_size, *network.preprocessing["input_size"][1:], 3
    batch = torch.randint(256, shape, dtype=torch.uint8, device=device)

    def run(times):
        return [extractor.run(batch) for _ in range(times)][-1][0].cpu()

    run(2)
    return 8 * len(batch) / timed(run, 8)[1]


def bare(folder, device, small, say):
    """The two ceilings of extraction."""
    say(f"{torch.cuda.get_device_name() if device == 'cuda' else 'No GPU'}, {usable_cores()} cores")
    images, files = photos(folder, 128 if small else 16_384)
    seconds = loader_seconds(images, network_of(backbone(small, "float32")).transform, usable_cores())
    say(f"decoding alone: {len(files) / seconds:,.0f} images/s")
    for precision in ("float32", "tf32", "bfloat16"):
        say(
            f"the network alone in {precision}: "
            f"{network_rate(backbone(small, precision), device):,.0f} images/s"
        )


def one_backbone(folder, device, small, say):
    images, files = photos(folder, 128 if small else 32_768)
    model = backbone(small, "float32")
    ours, features = embed_with_farfield(str(images), [model], device=device)
    say(f"one backbone in float32, farfield: {len(files) / ours:,.0f} images/s")
    plain = plain_seconds(model, files, device)
    say(f"the plain loop: {len(files) / plain:,.0f} images/s. farfield is {plain / ours:.2f} times as fast")
    with computing_in("float32", torch.device(device)):
        expected = plain_loop(network_of(model).module.to(device), files[:64], 0, 64, device)
    error = np.abs(features.embedding.values[:64] - expected).max()
    say(f"the largest difference between their embeddings: {error:.1e}")
    if error > 1e-4:
        raise SystemExit("The embeddings disagree.")


def four_backbones(folder, device, small, say):
    """In bfloat16, where decoding is the limit. The plain side is one loop's time, four times."""
    images, files = photos(folder, 128 if small else 32_768)
    models = list(map(functools.partial(backbone, small, "bfloat16"), range(4)))
    ours, _ = embed_with_farfield(str(images), models, device=device)
    say(f"four backbones in bfloat16, farfield: {len(files) / ours:,.0f} images/s through all four")
    sample = files[: len(files) // 2]
    plain = len(sample) / plain_seconds(models[0], sample, device) / 4
    say(f"four plain loops: {plain:,.0f} images/s. farfield is {len(files) / ours / plain:.2f} times as fast")


def compiled(_folder, device, small, say):
    precision = "float32" if small else "bfloat16"
    model = backbone(small, precision)
    eager = network_rate(model, device)
    rate, seconds = timed(functools.partial(network_rate, model, device, compile=True))
    say(f"--compile in {precision}: {rate:,.0f} images/s, or {rate / eager:.2f} times, after {seconds:.0f} s")
