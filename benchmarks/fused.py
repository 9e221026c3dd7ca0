"""Compares `fused` with `md` at beta = 1, with `md` at the oracle's beta, and with the three-term sum.

    python -m benchmarks.fused examples/leaderboard.yaml:resnet18,resnet50 examples/fused-cifar10.yaml

The studies must have run. All their models count, or those after a colon. A figure is a mean `fpr95`, first
over a model's OOD sets and then over the models. Intervals are paired: all detectors and models of a study
share each resample of its images. The oracle chooses again in each.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd

import farfield
from farfield._utils.arrays import Array
from farfield.detectors.fusion import Fusion, layer_distances
from farfield.query import Results
from farfield.steps.embedding.planner import Embed
from farfield.steps.fused import FitLayer, FusedScales

RESAMPLES = 1000
DETECTORS = ("md, beta 1", "md, oracle", "three terms", "fused")
GROUPS = ("near", "far", "all")


def three_terms(results: Results, model: str, dataset: str) -> Array:
    """-(u(md, last) + u(rmd, last) + u(md, inner)): the inner `md` at full weight, and no inner `rmd`."""
    view = results.view
    layers = [
        layer_distances(view.load(FitLayer, model, "train", layer).gaussians, rows.values[:])
        for layer, rows in (
            ("last", view.embedding(model, dataset)),
            ("inner", view.load(Embed, model, dataset, "inner")),
        )
    ]
    fusion = view.load(FusedScales, model, "val").fusion
    return Fusion(fusion.medians, fusion.weights * [[1, 1], [2, 0]]).scores(layers)


def all_scores(results: Results, model: str, dataset: str) -> Array:
    """Rows for `md` at beta = 1, the three terms, `fused`, and then `md` at each beta."""
    sweep = results.scores(model, dataset, "md")
    fused = results.scores(model, dataset, "fused")
    return np.vstack([sweep.sel(beta=1), three_terms(results, model, dataset), fused, sweep])


def resamples(count: int, seed: list[int]) -> Array:
    """Row numbers of shape (1 + RESAMPLES, count). The first are the rows as they are."""
    return np.vstack([np.arange(count), np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))])


def fprs(results: Results, model: str, seed: int) -> Array:
    """The mean FPR of shape (GROUPS, DETECTORS, 1 + RESAMPLES)."""
    val = all_scores(results, model, "val")
    rank = val.shape[1] - int(np.ceil(0.95 * val.shape[1]))
    drawn = resamples(val.shape[1], [seed, 0])
    thresholds = np.array([np.partition(scores[drawn], rank, axis=1)[:, rank] for scores in val])
    groups = results.metrics().drop_duplicates("dataset").set_index("dataset")["group"]
    by_set = []
    for number, dataset in enumerate(groups.index, 1):
        ood = all_scores(results, model, dataset)
        drawn = resamples(ood.shape[1], [seed, number])
        rates = np.array(
            [(scores[drawn] >= at[:, None]).mean(1) for scores, at in zip(ood, thresholds, strict=True)]
        )
        by_set.append([rates[0], rates[3:].min(0), rates[1], rates[2]])
    masks = (groups == "near", groups == "far", groups.notna())
    return np.array([np.array(by_set)[mask.to_numpy()].mean(0) for mask in masks])


def cases(studies: list[str]) -> Iterator[tuple[str, Array]]:
    for seed, given in enumerate(studies):
        file, _, models = given.partition(":")
        results = farfield.open_store(file)
        for model in models.split(",") if models else results.models:
            yield f"{results.study} / {model}", fprs(results, model, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", metavar="STUDY[:MODEL,...]")
    by_case = dict(cases(parser.parse_args().studies))
    mean = np.mean(list(by_case.values()), 0)
    points = {name: values[..., 0].ravel() for name, values in (by_case | {"mean": mean}).items()}
    print(pd.DataFrame(points, pd.MultiIndex.from_product([GROUPS, DETECTORS])).T.round(3).to_string())
    for group, values in zip(GROUPS, mean, strict=True):
        for detector, other in zip(DETECTORS[:-1], values, strict=False):
            change = values[-1] - other
            low, high = np.quantile(change[1:], [0.025, 0.975])
            print(f"{group}: fused less {detector}: {change[0]:+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main()
