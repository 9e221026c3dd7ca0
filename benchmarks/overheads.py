"""The cost of doing little: `python -m benchmarks.overheads plan FILES MODELS`, or `... step`."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.baselines import timed
from farfield.flows.prefect.server import client_environment, prefect_api
from farfield.flows.study import StudyRun
from farfield.steps.core.workers import Compute
from farfield.steps.networks import Resolve
from farfield.study import load_study
from farfield.study.inputs import scan_inputs


def command(*arguments, env=None):
    call = [sys.executable, "-m", "farfield", *map(str, arguments)]
    done, seconds = timed(
        lambda: subprocess.run(call, env=os.environ | (env or {}), capture_output=True, text=True, check=True)
    )
    return done.stdout, seconds


def plan(folder: Path, files: int, models: int):
    """Planning reads only the files' times and the store's manifests, so the files are a few bytes each, and
    the manifests are written without computing their artifacts."""
    sizes = {"train": files * 9 // 10, "val": files // 20} | {
        f"ood{number}": files // 100 for number in range(5)
    }
    for name, count in sizes.items():
        for number in range(count):
            if number < 1000:
                (folder / name / f"n{number:08d}").mkdir(parents=True)
            (folder / f"{name}/n{number % 1000:08d}/image_{number}.JPEG").write_text(f"{name} {number}")
    fields = {
        "models": [{"name": f"m{n}", "timm": "resnet18", "input_size": 64 + n} for n in range(models)],
        "train": "train",
        "val": "val",
    }
    (study := folder / "study.yaml").write_text(
        json.dumps(fields | {"ood": {name: name for name in list(sizes)[2:]}})
    )
    run, first = timed(lambda: StudyRun(scan_inputs(load_study(study)), Compute()).run)
    run.store.initialise()
    while todo := run.plan(fresh=True).todo:
        for job in todo:
            network = {
                "kind": "timm",
                "weights": job.key,
                "preprocessing": {},
                "architecture": "",
                "arguments": {},
                "precision": "float32",
            }
            resolved = {"network": network, "revision": None, "width": 8, "logits": 0}
            record = resolved if isinstance(job.step, Resolve) else {}
            run.store.publish(job.step.recipe, "none", {}, record)
    run.publish(run)
    out, seconds = min((command("plan", study) for _ in range(2)), key=lambda result: result[1])
    assert "Nothing to do" in out
    print(
        f"plan with nothing to do, {sum(sizes.values()):,} files and {models} models: {seconds:.1f} s "
        f"(first reading: {first:.0f} s)"
    )


def step(folder: Path):
    generator = np.random.default_rng(0)
    for name in ("train", "val", "ood"):
        np.savez(folder / f"{name}.npz", embedding=generator.normal(size=(500, 32)), label=np.arange(500) % 5)
    fields = {
        "models": [
            {"name": "m", "embeddings": {"train": "train.npz", "val": "val.npz", "ood": {"o": "ood.npz"}}}
        ],
        "betas": [],
    }
    (study := folder / "study.yaml").write_text(json.dumps(fields))

    betas = itertools.count(2)

    def one_beta(*options, env=None):
        fields["betas"].append(next(betas))
        study.write_text(json.dumps(fields))
        out, seconds = command("run", study, "--json", *options, env=env)
        assert "fit" in {item["step"] for item in json.loads(out)["computed"]}
        return seconds

    def median(*options, env=None):
        return f"{np.median([one_beta(*options, env=env) for _ in range(3)]):.1f} s"

    command("run", study, "--engine", "local")
    print(f"one more beta with the local engine: {median('--engine', 'local')}")
    with prefect_api() as connect, connect():
        print(f"with a Prefect server running: {median(env=client_environment())}")
    home = {"PREFECT_HOME": str(folder / "prefect")}
    print(f"starting its own, in a new home: {one_beta(env=home):.1f} s; afterwards: {median(env=home)}")
    print(f"a run with nothing to do: {command('run', study)[1]:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["plan", "step"])
    parser.add_argument("sizes", type=int, nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARFIELD_CACHE"] = f"{scratch}/cache"
        {"plan": plan, "step": step}[options.what](Path(scratch), *options.sizes)
