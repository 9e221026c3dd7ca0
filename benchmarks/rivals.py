"""The time and the peak memory of every rival, through the real pipeline: `python -m benchmarks.rivals`.

The synthetic rows are clipped at zero, as a ReLU leaves them, and the head gives each its nearest class mean.
The searches of all train rows come last, each alone, since at full size they take nearly all of the time.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np

import farfield
from benchmarks.sweep import SIZES, peak_memory, run_phases, scored_sets, study_of
from farfield._utils.children import usable_cores
from farfield.detectors.registry import RIVALS
from farfield.flows.study import open_study
from farfield.steps.core.workers import Compute
from farfield.steps.datasets import Index
from farfield.steps.heads import ProbeHead, StoredHead
from farfield.steps.precomputed import Import
from farfield.steps.rivals import FitRival, ScoreRival

PHASES = {"import": (Index, Import), "fit": FitRival, "score": ScoreRival}
# The arguments are the authors' settings for ImageNet.
SAMPLED_SEARCH = {"detector": "nnguide", "arguments": {"sample": 0.01}}
FULL_SEARCHES = [{"detector": "knn", "arguments": {"k": 1000}}, {"detector": "nnguide"}]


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


def measure(files: dict, folder: Path, detectors: list[dict]) -> None:
    study = study_of(files, folder) | {"linear_probe": True, "betas": [], "detectors": detectors}
    plant_head(study, files["val"])
    compute = Compute(workers=usable_cores(), sweep_device="numpy")
    with peak_memory() as peak:
        for name, seconds, _ in run_phases(study, compute, PHASES):
            print(f"{name}: {seconds:.0f} s. Peak memory so far: {peak[0]:.2f} GB", flush=True)
    results = farfield.open_store(study)
    for name in (entry["detector"] for entry in detectors):
        scores = np.concatenate([results.scores("m", dataset, name) for dataset in scored_sets(files)])
        assert np.isfinite(scores).all()
        print(f"{name} scored {len(scores):,} rows", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="quick")
    workload = dataclasses.replace(SIZES[parser.parse_args().size], non_negative=True)
    print(workload, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = workload.write(folder / "rows")
        without_search = [{"detector": name} for name in RIVALS if not RIVALS[name].needs.searches_train]
        measure(files, folder, [*without_search, SAMPLED_SEARCH])
        for search in FULL_SEARCHES:
            measure(files, folder, [search])


if __name__ == "__main__":
    main()
