"""Embedding JPEGs on the CPU, against a plain timm loop: `python -m benchmarks.extraction CLASS_FOLDERS`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import timm
import torch
from PIL import Image

import farfield
from benchmarks.baselines import timed
from benchmarks.photos import plain_loop
from farfield._utils.children import KEEP_FREED_MEMORY, usable_cores
from farfield.features.extraction.extractor import Extractor
from farfield.features.networks.loading import load_network
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TimmSource
from farfield.flows.dask.cluster import open_context
from farfield.flows.engines import in_threads
from farfield.flows.scheduler import next_stage
from farfield.flows.study import open_study
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Index
from farfield.steps.embedding.planner import Embed
from farfield.steps.networks import Resolve


def embed_with_farfield(images, models, **options):
    """Embed a data set through the real pipeline on Dask, and return the seconds and the first model's rows.

    The time has the loading of the networks and the storing of the rows, but not the start of the workers.
    """
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as val:
        Image.new("RGB", (64, 64)).save(f"{val}/only.png")  # a study needs a val set
        study = {"store": store, "models": models, "train": images, "val": val}
        with (
            open_study(study, Compute(**options)) as opened,
            open_context(opened.run) as (ctx, lease),
            in_threads(ctx) as engine,
        ):
            for steps in ((Resolve, Index), Embed):
                began = time.perf_counter()
                while todo := [
                    job for job in opened.run.plan(fresh=True).todo if isinstance(job.step, steps)
                ]:
                    opened.run.do_jobs(next_stage(todo), engine, lease)
            seconds = time.perf_counter() - began
            opened.run.publish(opened.run)
        opened.raise_failures()
        return seconds, farfield.open_store(study).features(
            opened.inputs.study.models[0].name, "train"
        ).load()


def bare_rate(name):
    """Images a second of the frozen network alone, on one thread, with nothing to decode."""
    extractor = Extractor(load_network(TimmSource(name)), [Feature()], torch.device("cpu"), freeze=True)
    batch = torch.randn(extractor.batch_size, 3, 224, 224)
    times = [timed(extractor.run, batch)[1] for _ in range(12)]
    return len(batch) / np.median(times[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--per-class", type=int, default=220)
    parser.add_argument("--loop-images", type=int, default=320, help="how many the plain loop is timed on")
    options, cores = parser.parse_args(), usable_cores()

    images = {"path": options.folder, "limit_per_class": options.per_class}
    seconds, ours = embed_with_farfield(images, [options.model], device="cpu")
    rate = ours.sizes["sample"] / seconds
    print(f"farfield: {rate:.1f} images/s over {ours.sizes['sample']}, with loading, freezing and storing")

    model, best = timm.create_model(options.model, pretrained=True).eval(), 0.0
    files = [f"{options.folder}/{path}" for path in ours.path.values[: options.loop_images]]
    plain_loop(model, files[:8], 0, 8)
    for workers in range(min(cores, 4) + 1):
        expected, took = timed(plain_loop, model, files, workers, 32)
        print(f"plain loop with {workers} workers: {len(files) / took:.1f} images/s")
        best = max(best, len(files) / took)
    error = np.abs(ours.embedding.values[: len(files)] - expected).max()
    code = f"from benchmarks.extraction import bare_rate; print(bare_rate({options.model!r}))"
    environment = {**os.environ, **KEEP_FREED_MEMORY, "OMP_NUM_THREADS": "1"}
    bare = cores * float(
        subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout
    )
    print(
        f"{rate / best:.2f} times the best loop, {rate / bare:.0%} of the bare {bare:.1f} images/s; "
        f"largest difference {error:.1e}"
    )
    if error > 1e-4:
        raise SystemExit("The embeddings disagree.")


if __name__ == "__main__":
    main()
