"""Measures the audit beside cleanlab, which it needs: `pip install 'cleanlab[datalab]'`.

    python -m benchmarks.audit labels DATA cifar10n.csv --store STORE
    python -m benchmarks.audit leaks DATA cifair.csv --store STORE
    python -m benchmarks.audit scale SCRATCH

DATA has the class folders `cifar10-png-train`, `cifar10-png-test` and `partners`, which holds the other train
images that ciFAIR names. cifar10n.csv has `path`, `clean` and a column for each set of CIFAR-10N's labels.
cifair.csv has the test images that leak as `path_a`. Both tools get the same rows.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

import farfield
from benchmarks.sweep import peak_memory
from benchmarks.workload import Workload
from farfield.auditing import copies

MODELS = (
    {"name": "resnet18", "timm": "resnet18.a1_in1k", "input_size": 64},
    {"name": "dinov2-small", "hf": "facebook/dinov2-small", "input_size": 84},
)
PLANTED = 500  # near copies in each generated set


def figures(wrong, score, flagged):
    if not wrong.any():
        return {"flags": flagged.sum()}
    hits = (wrong & flagged).sum()
    ranking = {"AP": average_precision_score(wrong, score), "F1": f1_score(wrong, flagged)}
    return {
        "flags": flagged.sum(),
        **ranking,
        "precision": hits / flagged.sum(),
        "recall": hits / wrong.sum(),
    }


def of_kind(issues, kind):
    return issues[issues["issue"] == kind].sort_values("sample")


def labels(options):
    """cleanlab gets the probe that suits it best here: five shuffled folds at C = 3, on rows at length 1."""
    from cleanlab.filter import find_label_issues

    for model in MODELS:
        features = farfield.embed(options.data / "cifar10-png-train", model, options.store, quiet=True)
        rows, truth = features.embedding.values, pd.read_csv(options.truth).set_index("path")
        truth = truth.loc[features.path.values]
        for name in ("clean", "aggregate", "random1", "worst"):
            given, case = truth[name].to_numpy(), {"model": model["name"], "labels": name}
            wrong = given != truth["clean"].to_numpy()
            found = of_kind(
                farfield.audit((rows, given), store=options.store, workers=1, quiet=True), "label"
            )
            yield case | {"tool": "farfield"} | figures(wrong, found["score"], found["flagged"].to_numpy())
            folds, probe = (
                StratifiedKFold(5, shuffle=True, random_state=0),
                LogisticRegression(C=3, max_iter=500),
            )
            beliefs = cross_val_predict(probe, normalize(rows), given, cv=folds, method="predict_proba")
            flags = find_label_issues(given, beliefs, n_jobs=1)
            yield case | {"tool": "cleanlab"} | figures(wrong, -beliefs[np.arange(len(given)), given], flags)


def leaks(options):
    """Also measure how many of the exact search's near copies the search by cells finds."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [*options.data.glob("cifar10-png-train/*/*.png"), *options.data.glob("partners/*/*.png")]
        table = pd.DataFrame(
            [(file.absolute(), file.parent.name) for file in files], columns=["path", "label"]
        )
        table.sort_values("path").to_csv(train := Path(scratch, "train.csv"), index=False)
        val = options.data / "cifar10-png-test"
        study = {"name": "cifair", "store": options.store, "models": list(MODELS), "train": train, "val": val}
        for model in MODELS:
            found = of_kind(farfield.audit(study, model["name"], workers=1, quiet=True), "leak")
            leaked = found["path"].isin(pd.read_csv(options.truth)["path_a"]).to_numpy()
            result = figures(leaked, found["score"], found["flagged"].to_numpy())
            sets = (farfield.embed(data, model, options.store, quiet=True) for data in (train, val))
            rows = normalize(np.concatenate([features.embedding.values for features in sets]))
            yield {"model": model["name"], **result, **cell_recall(rows)}


def cell_recall(rows):
    """Compare the search by cells, which sets of this size get, with a plain exact one."""
    assert len(rows) ** 2 > copies._MAX_EXACT_PAIRS
    squares, _ = copies.nearest_rows(rows, None)
    exact = np.concatenate(
        [np.partition(2 - 2 * part @ rows.T, 1)[:, 1] for part in np.array_split(rows, 50)]
    )
    found, is_copy = squares[:, 0] <= exact + 1e-5, exact < copies.COPY_DISTANCE * copies.usual_square(rows)
    return {"cells: nearest row": found.mean(), "cells: near copies": found[is_copy].mean()}


def scale(options):
    """Time whole audits, the import included, of generated rows with 5% wrong labels and planted copies."""
    for count in (50_000, 500_000):
        folder = options.scratch / str(count)
        files = Workload(count, 1360, classes=100).write(folder)["train"]
        generator, rows = np.random.default_rng(0), np.load(files["path"], mmap_mode="r+")
        noise = 0.1 * rows[:PLANTED].std(0) * generator.normal(size=(PLANTED, rows.shape[1]))
        rows[-PLANTED:] = rows[:PLANTED] + noise
        del rows
        true = np.load(files["labels"])
        true[-PLANTED:] = true[:PLANTED]
        given = np.where(generator.random(count) < 0.05, generator.permutation(true), true)
        np.save(folder / "given.npy", given)

        with peak_memory() as peak, tempfile.TemporaryDirectory(dir=folder) as store:
            start = time.perf_counter()
            issues = farfield.audit(files | {"labels": str(folder / "given.npy")}, store=store, quiet=True)
            seconds = time.perf_counter() - start
        copies_found = of_kind(issues, "duplicate")["flagged"].to_numpy()[-PLANTED:].mean()
        f1 = f1_score(given != true, of_kind(issues, "label")["flagged"])
        yield {
            "tool": "farfield",
            "rows": count,
            "s": seconds,
            "GB": peak[0],
            "copies": copies_found,
            "F1": f1,
        }
    yield datalab(options.scratch / "50000")


def datalab(folder):
    from cleanlab import Datalab

    with peak_memory() as peak:
        start = time.perf_counter()
        rows, lab = (
            np.load(folder / "train.npy"),
            Datalab({"y": np.load(folder / "given.npy")}, label_name="y", verbosity=0),
        )
        lab.find_issues(features=rows, issue_types={"label": {}, "outlier": {}, "near_duplicate": {}})
        seconds = time.perf_counter() - start
    copies_found = lab.issues["is_near_duplicate_issue"].to_numpy()[-PLANTED:].mean()
    return {"tool": "Datalab", "rows": len(rows), "s": seconds, "GB": peak[0], "copies": copies_found}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    for mode, paths in ((labels, ("data", "truth")), (leaks, ("data", "truth")), (scale, ("scratch",))):
        sub = modes.add_parser(mode.__name__)
        sub.set_defaults(mode=mode)
        sub.add_argument("--store", default="store")
        for name in paths:
            sub.add_argument(name, type=Path)
    options = parser.parse_args()
    print(pd.DataFrame(options.mode(options)).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
