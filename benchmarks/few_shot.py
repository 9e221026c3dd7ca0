"""What a few known outliers of one class do to the FPR on that class, on other classes and on far sets.

    python -m benchmarks.few_shot STORE TRAIN VAL NEAR --far FOLDER...

NEAR has a folder for each class, with over 30 images. Each draw takes its examples from another class. Half
of VAL sets the scales, and the other half the threshold. A wrong verdict is an image of the first half that
the base detector flags. The base is `md` at beta = 1.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import farfield
from farfield._utils.arrays import Array
from farfield.detectors import Mahalanobis
from farfield.detectors.outlier_probe import OutlierProbe, fit_direction
from farfield.detectors.recommendation import halves
from farfield.evaluation.ood import ood_metrics

MODELS = (
    {"name": "ResNet-18", "timm": "resnet18.a1_in1k", "input_size": 64},
    {"name": "DINOv2-small", "hf": "facebook/dinov2-small", "input_size": 84},
)
DRAWS, MAX_EXAMPLES = 100, 30
CASES = ((0, 0), (1, 0), (3, 0), (10, 0), (10, 1), (30, 0))  # the examples, and how many of them are wrong


def draws(model: dict, options: argparse.Namespace) -> Iterator[dict]:
    """Yield the FPRs of each draw and case. No examples means the base detector."""

    def embed(data: Path) -> tuple[Array, Array]:
        features = farfield.embed(data, model=model, store=options.store, quiet=True)
        return features.embedding.values, features.label.values

    (train, labels), (val, _), (near, classes) = map(embed, (options.train, options.val, options.near))
    scaling, calibrating = (val[half] for half in halves(len(val)))
    sets = {"val": calibrating, "near": near} | {far.name: embed(far)[0] for far in options.far}
    detector = Mahalanobis(beta=1).fit(train, labels)
    base = {name: detector.score_samples(rows) for name, rows in sets.items()}
    of_scaling = detector.score_samples(scaling)
    flagged = scaling[of_scaling < np.quantile(of_scaling, 0.05)]
    generator = np.random.default_rng(0)
    for shown in generator.permutation(np.unique(classes))[:DRAWS]:
        members, mistakes = (generator.permutation(x) for x in (np.flatnonzero(classes == shown), flagged))
        for count, wrong in CASES:
            scores = dict(base)
            if count:
                examples = np.r_[near[members[: count - wrong]], mistakes[:wrong]]
                probe = OutlierProbe.of(fit_direction(train, examples), scaling, of_scaling)
                scores = {name: probe.scores(rows, base[name]) for name, rows in sets.items()}
            id_scores, of_near = scores.pop("val"), scores.pop("near")
            tested = {"same class": of_near[members[MAX_EXAMPLES:]], "never shown": of_near[classes != shown]}
            fprs = {name: ood_metrics(id_scores, ood)["fpr95"] for name, ood in (tested | scores).items()}
            yield {"model": model["name"], "examples": count, "wrong": wrong, **fprs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("store", "train", "val", "near"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--far", type=Path, nargs="+", default=[])
    options = parser.parse_args()
    table = pd.DataFrame([row for model in MODELS for row in draws(model, options)])
    by_case = table.groupby(["model", "examples", "wrong"], sort=False)
    print(f"Mean fpr95\n{by_case.mean().round(3).to_string()}")
    print(f"Its standard error over the draws\n{by_case.sem().round(3).to_string()}")


if __name__ == "__main__":
    main()
