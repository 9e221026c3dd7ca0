"""The time and the peak memory of every rival, through the real pipeline: `python -m benchmarks.rivals`.

The synthetic rows are clipped at zero, as a ReLU leaves them, and the head gives each its nearest class mean.
With `--searches` it times the searches of all train rows instead, each alone, beside faiss's exact search.
That needs the package faiss-cpu.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np

import farfield
from benchmarks import baselines
from benchmarks.sweep import SIZES, peak_memory, run_phases, scored_sets, study_of
from farfield._utils.children import usable_cores
from farfield.detectors.registry import RIVALS
from farfield.flows.study import open_study
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Index
from farfield.steps.heads import ProbeHead, StoredHead
from farfield.steps.precomputed import Import
from farfield.steps.rivals import FitRival, LogitOffset, ScoreRival

PHASES = {"import": (Index, Import), "fit": (LogitOffset, FitRival), "score": ScoreRival}
# The arguments are the authors' settings for ImageNet.
SAMPLED_SEARCH = {"detector": "nnguide", "arguments": {"sample": 0.01}}
NEIGHBOURS = (50, 1000)  # the default, and the authors'
FAISS_QUERIES = 4096  # its own block of queries, so its time is proportional to theirs from here on


def plant_head(study: dict, val: dict) -> None:
    """Store a head in place of the linear probe, which would take longer than all the rivals."""
    rows, labels = np.load(val["path"]), np.load(val["labels"])
    classes = np.unique(labels)
    means = np.stack([rows[labels == label].mean(0, dtype=np.float64) for label in classes])
    head = StoredHead(
        source="class means", classes=tuple(map(str, classes)), weight=means, bias=-(means**2).sum(1) / 2
    )
    with open_study(study, Compute()) as opened:
        opened.run.store.initialise()
        for job in opened.run.plan().todo:
            if isinstance(job.step, ProbeHead):
                head.save(opened.run.store, job.step.recipe)


def measure(files: dict, folder: Path, detectors: list[dict]) -> tuple[dict[str, float], np.ndarray]:
    """Run detectors together. Returns the seconds of each phase, and the last detector's scores."""
    study = study_of(files, folder) | {"linear_probe": True, "betas": [], "detectors": detectors}
    plant_head(study, files["val"])
    compute = Compute(workers=usable_cores(), sweep_device="numpy")
    with peak_memory() as peak:
        seconds = {name: took for name, took, _ in run_phases(study, compute, PHASES)}
    results = farfield.open_store(study)
    for name in (entry["detector"] for entry in detectors):
        scores = np.concatenate([results.scores("m", dataset, name) for dataset in scored_sets(files)])
        assert np.isfinite(scores).all()
    print(
        f"{detectors}, {len(scores):,} rows: fit {seconds['fit']:.1f} s, score {seconds['score']:.1f} s. "
        f"Peak memory: {peak[0]:.2f} GB",
        flush=True,
    )
    return seconds, scores


def with_fewer_queries(files: dict, folder: Path, count: int) -> dict:
    """Keep `count` scored rows, half of val and half of one OOD set, so that each set is still large."""

    def first_rows(file: dict) -> dict:
        for path in file.values():
            np.save(folder / Path(path).name, np.load(path, mmap_mode="r")[: count // 2])
        return {key: str(folder / Path(path).name) for key, path in file.items()}

    return files | {"val": first_rows(files["val"]), "ood": {"hard": first_rows(files["ood"]["ssb-hard"])}}


def compare_searches(files: dict, folder: Path, all_queries: int) -> None:
    """Time `knn`, `nnguide` and faiss on the same rows. Totals are scaled to `all_queries` queries."""
    knn = {k: measure(files, folder, [{"detector": "knn", "arguments": {"k": k}}]) for k in NEIGHBOURS}
    nnguide, _ = measure(files, folder, [{"detector": "nnguide"}])

    rows = np.load(files["train"]["path"])
    queries = np.concatenate([np.load(file["path"]) for file in scored_sets(files).values()])
    for vectors in (rows, queries):
        vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None]
    chosen = np.random.default_rng(0).permutation(len(queries))[:FAISS_QUERIES]

    def total(seconds: dict[str, float]) -> float:
        return seconds["fit"] + seconds["score"] * all_queries / len(queries)

    for k, (seconds, scores) in knn.items():
        distances, took = baselines.faiss_search(rows, queries[chosen], k, usable_cores())
        theirs, difference = took * len(queries) / len(chosen), np.abs(distances + scores[chosen]).max()
        print(
            f"k = {k}: faiss {theirs:.1f} s, scaled from {len(chosen):,} queries. knn is "
            f"{theirs / seconds['score']:.2f} times as fast, and they differ by at most {difference:.1e}. "
            f"nnguide takes {nnguide['score'] / seconds['score']:.2f} times knn's scoring, and with its fit "
            f"and {all_queries:,} queries {total(nnguide) / total(seconds):.2f} times",
            flush=True,
        )
        if difference > 1e-4:
            raise SystemExit("The answers disagree.")
    product = 2 * rows.size * len(queries) / baselines.product_rate("f4") / 1e9
    print(f"the float32 product of all queries and rows, at a large product's rate: {product:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="quick")
    parser.add_argument("--searches", action="store_true")
    parser.add_argument("--queries", type=int, default=13_600, help="the most that a search scores")
    parser.add_argument("--data", type=Path, help="keep the generated rows here, for the next time")
    options = parser.parse_args()
    workload = dataclasses.replace(SIZES[options.size], non_negative=True)
    print(workload, flush=True)
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        folder = Path(scratch)
        files = workload.write((options.data or folder) / f"{options.size}-non-negative")
        if options.searches:
            compare_searches(with_fewer_queries(files, folder, options.queries), folder, workload.scored)
        else:
            without_search = [{"detector": name} for name in RIVALS if not RIVALS[name].needs.searches_train]
            measure(files, folder, [*without_search, SAMPLED_SEARCH])


if __name__ == "__main__":
    main()
