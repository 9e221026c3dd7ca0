"""What the options for speed do to detection: `python -m benchmarks.shortcuts STUDY MODEL`.

It embeds a study's images under each, on the CPU, and compares AUROC and FPR with those of the defaults.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from farfield._utils.arrays import spans
from farfield.detectors import Mahalanobis
from farfield.evaluation import ood_metrics
from farfield.features.data.reader import read_dataset
from farfield.features.extraction.chunks import example_image
from farfield.features.extraction.extractor import Extractor
from farfield.features.extraction.extractor_group import ExtractorGroup
from farfield.features.networks.loading import load_network
from farfield.study import load_study

VARIANTS = ("tf32", "bfloat16", "fast", "compile")
DETECTORS = {"md": ("md", 0), "md++": ("md", 1), "rmd": ("rmd", 0)}


def round_to_tf32(tensor):
    """Keep 10 of float32's 23 bits of mantissa, rounding to the nearest."""
    return ((tensor.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


class EmulatedTF32(torch.overrides.TorchFunctionMode):
    """Rounds both factors of convolutions and matrix products, as tensor cores do. Sums stay float32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (functional.conv2d, functional.linear, torch.matmul, torch.Tensor.matmul):
            args = (*map(round_to_tf32, args[:2]), *args[2:])
        return function(*args, **kwargs or {})


def make_extractor(model, variant):
    network = load_network(model.source("."))
    if variant == "tf32":
        network = dataclasses.replace(network, run=emulating_tf32(network.run))
    extractor = Extractor(
        network,
        [model.feature],
        torch.device("cpu"),
        "bfloat16" if variant == "bfloat16" else "float32",
        compile=variant == "compile",
    )
    if variant == "fast":
        # `decoding: fast` leaves images under 512 pixels whole. Without that floor, small photos get what
        # large ones do at worst: a reduction to just the size that the resize needs.
        view = extractor.view
        side = view.resize.size if view.resize else round(len(view.pixels(example_image(), {})) / 0.875)
        extractor.view = dataclasses.replace(view, least_side=side)
    return extractor


def emulating_tf32(run):
    def emulated(images):
        with EmulatedTF32():
            return run(images)

    return emulated


def embed(extractor, listing):
    with ExtractorGroup({"network": extractor}) as group:
        (block,) = group.embed([listing])
    assert not block.unreadable
    return block.embeddings["network"][0]


def embed_set(extractor, listing, folder):
    if folder is None:
        return embed(extractor, listing)
    folder.mkdir(parents=True, exist_ok=True)
    parts = []
    for span in spans(len(listing), 200):
        if not (file := folder / f"{span.start}.npy").exists():
            np.save(file, embed(extractor, listing.take(span)))
        parts.append(np.load(file))
    return np.concatenate(parts)


def metrics(rows, labels):
    """AUROC and FPR, in percent, for each detector and OOD set."""
    table = {}
    for detector, (variant, beta) in DETECTORS.items():
        fitted = Mahalanobis(variant=variant, beta=beta).fit(rows["train"], labels)
        scores = {name: fitted.score_samples(values) for name, values in rows.items() if name != "train"}
        id_scores = scores.pop("val")
        table |= {(detector, name): ood_metrics(id_scores, values) for name, values in scores.items()}
    return 100 * pd.DataFrame(table).T[["auroc", "fpr95"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("model")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--keep", type=Path, help="a folder for the rows, so that a stopped run can resume")
    options = parser.parse_args()
    study = load_study(options.study)
    (model,) = (entry for entry in study.models if entry.name == options.model)
    sets = {"train": study.train, "val": study.val, **study.ood}
    listings = {name: read_dataset(dataset) for name, dataset in sets.items()}

    def embed(variant):
        extractor = make_extractor(model, variant)
        rows = {
            name: embed_set(extractor, listing, options.keep and options.keep / model.name / variant / name)
            for name, listing in listings.items()
        }
        return rows, metrics(rows, listings["train"].classes.codes)

    exact_rows, exact = embed("default")
    print(f"default: mean AUROC {exact.auroc.mean():.2f}, FPR {exact.fpr95.mean():.2f}", flush=True)
    for variant in options.variants:
        rows, table = embed(variant)
        moved = np.linalg.norm(rows["val"] - exact_rows["val"], axis=1) / np.linalg.norm(
            exact_rows["val"], axis=1
        )
        mean, worst = (table - exact).mean(), (table - exact).abs().max()
        print(
            f"{variant}: rows move by {np.median(moved):.1e} of their length; "
            f"AUROC {mean.auroc:+.3f}, at most {worst.auroc:.3f}; FPR {mean.fpr95:+.2f}, at most "
            f"{worst.fpr95:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
