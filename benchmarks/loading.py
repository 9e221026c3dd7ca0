"""The loader on a CPU: `python -m benchmarks.loading CASE`.

alone: against a `DataLoader`. fast: `decoding: fast` against `exact`.
shared, pipeline: four backbones against one, in CPU time for each image, and through a whole run.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch

from benchmarks.baselines import timed
from benchmarks.extraction import embed_with_farfield
from benchmarks.photos import CAMERA_SIZE, IMAGENET_SIZE, Files, write_photos
from farfield._utils.arrays import spans
from farfield._utils.children import usable_cores
from farfield.features.data.options import Dataset
from farfield.features.data.reader import read_dataset
from farfield.features.extraction.extractor import Extractor
from farfield.features.extraction.extractor_group import ExtractorGroup
from farfield.features.extraction.loader import Loader
from farfield.features.extraction.transforms import split_transform
from farfield.features.networks.loading import load_network
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TimmSource

USUAL = {"input_size": 224, "crop_pct": 0.875, "interpolation": "bicubic"}
SMALL_BACKBONES = ("resnet18", "mobilenetv3_large_100", "efficientnet_b0", "regnetx_004")


def loader_seconds(folder, transform, workers, decoding="exact"):
    """The time to get a folder's pixels, with the start of the workers and the check of digests."""
    listing = read_dataset(Dataset(path=str(folder)))
    view, _ = split_transform(transform, decoding)

    def load():
        with contextlib.closing(Loader([view], workers, ahead=512)) as loader:
            for block in loader.load([(listing, [0])]):
                for chunk in block:
                    np.stack(chunk.pixels[0])

    return timed(load)[1]


def data_loader_seconds(files, transform, workers):
    batches = torch.utils.data.DataLoader(Files(files, transform), 64, num_workers=workers)
    return timed(lambda: sum(len(batch) for batch in batches))[1]


def alone(folder, images):
    files, cores = write_photos(folder, images or 3000, IMAGENET_SIZE), usable_cores()
    transform = timm.data.create_transform(**USUAL)
    ours = len(files) / loader_seconds(folder, transform, cores)
    print(f"farfield: {ours:.0f} images/s, on JPEGs of {files[0].stat().st_size / 1e3:.0f} KB", flush=True)
    for kind, options in (("floats", {}), ("uint8, as for timm's prefetcher", {"use_prefetcher": True})):
        transform = timm.data.create_transform(**USUAL, **options)
        counts = [count for count in (cores - 1, cores, cores + 1) if count > 1] or [0]
        best, workers = max((len(files) / data_loader_seconds(files, transform, n), n) for n in counts)
        print(
            f"DataLoader, {kind}: {best:.0f} with {workers} workers. farfield is {ours / best:.2f} "
            "times as fast"
        )


def fast(folder, images):
    files = write_photos(folder, images or 96, CAMERA_SIZE, distinct=4)
    transform = timm.data.create_transform(**USUAL)
    exact, reduced = (loader_seconds(folder, transform, usable_cores(), kind) for kind in ("exact", "fast"))
    print(
        f"JPEGs of {files[0].stat().st_size / 1e6:.1f} MB: {len(files) / exact:.1f} images/s exact, "
        f"{len(files) / reduced:.1f} fast, which is {exact / reduced:.1f} times"
    )


def shared(folder, images):
    """CPU time on one core, with the networks loaded and frozen. The cases take turns, since speed drifts."""
    torch.set_num_threads(1)
    write_photos(folder, images or 28, CAMERA_SIZE, distinct=2)
    listing = read_dataset(Dataset(path=str(folder)))
    groups = {
        "one backbone": frozen_group(SMALL_BACKBONES[:1], USUAL),
        "four with one resize": frozen_group(SMALL_BACKBONES, USUAL),
        "four with their own resizes": frozen_group(SMALL_BACKBONES, {}),
    }
    turns = {name: [] for name in groups}
    for span in spans(len(listing), 4):
        for name, group in groups.items():
            began = time.process_time()
            (block,) = group.embed([listing.take(span)])
            turns[name].append((time.process_time() - began) / len(block.rows))
    medians = {name: np.median(seconds[1:]) for name, seconds in turns.items()}  # the first turn freezes
    for name, seconds in medians.items():
        print(f"{name}: {1e3 * seconds:.0f} ms an image, or {seconds / medians['one backbone']:.2f} times")


def frozen_group(names, preprocessing):
    networks = {
        name: load_network(TimmSource(name, pretrained=False, preprocessing=preprocessing)) for name in names
    }
    cpu = torch.device("cpu")
    return ExtractorGroup(
        {name: Extractor(net, [Feature()], cpu, freeze=True) for name, net in networks.items()}
    )


def pipeline(folder, images):
    write_photos(folder, images or 512, CAMERA_SIZE, distinct=4)
    models = [{"timm": name, "pretrained": False, **USUAL} for name in SMALL_BACKBONES]
    one, _ = embed_with_farfield(str(folder), models[:1], device="cpu")
    print(f"{SMALL_BACKBONES[0]} alone: {one:.1f} s", flush=True)
    four, _ = embed_with_farfield(str(folder), models, device="cpu")
    print(f"four backbones: {four:.1f} s, or {four / one:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {case.__name__: case for case in (alone, shared, pipeline, fast)}
    parser.add_argument("case", choices=cases)
    parser.add_argument("--images", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases[options.case](Path(folder), options.images)


if __name__ == "__main__":
    main()
