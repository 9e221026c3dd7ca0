"""Studies to test with, and ways to run them."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from PIL import Image

import farfield
from farfield.errors import RunFailedError
from farfield.flows.engines import in_this_thread
from farfield.flows.graph import plan_study
from farfield.flows.plan import explain_plan
from farfield.flows.study import StudyRun
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Compute, InProcess
from farfield.storage.leases import job_lease
from farfield.storage.store import Store
from farfield.study import load_study
from farfield.study.inputs import scan_inputs

ROOT = Path(__file__).parent.parent
TINY = {"name": "tiny", "timm": "test_resnet", "pretrained": False, "input_size": 32}
CLASSES = ("cat", "dog", "owl")


@dataclass
class Study:
    file: Path

    @property
    def folder(self):
        return self.file.parent

    @property
    def fields(self):
        return yaml.safe_load(self.file.read_text())

    @property
    def store(self):
        return Store(load_study(self.file).store)

    def edit(self, **changes):
        fields = (self.fields if self.file.exists() else {}) | changes
        self.file.write_text(
            yaml.safe_dump({k: v for k, v in fields.items() if v is not None}, sort_keys=False)
        )
        return self

    def run(self, models=(), may_fail=False):
        """The local engine, in this process."""
        try:
            return farfield.run(self.file, models=models, engine="local", workers=1, quiet=True)
        except RunFailedError as error:
            if not may_fail:
                raise
            return error.record

    def scan(self):
        return scan_inputs(load_study(self.file))

    def plan(self):
        inputs = self.scan()
        return explain_plan(inputs, plan_study(inputs))

    def causes(self):
        return {line.why for line in self.plan()}

    def results(self, **arguments):
        return farfield.open_store(self.file, **arguments)


def complete(inputs, workers=None):
    """The record of a run on inputs that were scanned earlier, perhaps with other `Workers`."""
    opened, ctx = StudyRun(inputs, Compute()), RunContext(inputs.store, workers or InProcess())
    with job_lease(inputs.store) as lease:
        opened.run.complete(in_this_thread(ctx), ctx, lease)
    return opened.record()


def do_only(kinds, study, ctx):
    """Do the study's missing jobs of these kinds of step, and publish nothing."""
    run = StudyRun(study.scan(), ctx.compute).run
    jobs = [job for job in run.plan().todo if isinstance(job.step, kinds)]
    with job_lease(run.store) as lease:
        run.do_jobs(jobs, in_this_thread(ctx), lease)
    assert jobs and not run.failed


def embed_images(extractor, images):
    """One array for each of an extractor's features, without a backbone."""
    from farfield.features.extraction.extractor_group import ExtractorGroup

    with ExtractorGroup({"network": extractor}) as group:
        (block,) = group.embed([images])
    for error in (*block.failures.values(), *block.unreadable.values()):
        raise error
    return block.embeddings["network"]


def steps(record, **only):
    return {
        item["step"] for item in record["computed"] if all(item[key] == value for key, value in only.items())
    }


def write_embeddings(folder, name, seed, logits=False, width=8):
    """Writes one model's files, and returns its entry."""
    generator = np.random.default_rng(seed)
    centres = np.abs(generator.normal(0, 2, (3, width)))
    for dataset, count in {"train": 90, "val": 60, "near": 30, "far": 25}.items():
        labels = np.arange(count) % 3
        means = {"near": centres[labels][:, ::-1], "far": 0.5}.get(dataset, centres[labels])
        rows = np.abs(means + generator.normal(0, 0.6 + 0.2 * (seed % 4), (count, width))).astype(np.float32)
        extra = {"logits": rows @ centres.T - (centres**2).sum(1) / 2} if logits else {}
        np.savez(folder / f"{name}-{dataset}.npz", embedding=rows, label=labels, **extra)
    ood = {dataset: {"path": f"{name}-{dataset}.npz", "group": dataset} for dataset in ("near", "far")}
    return {"name": name, "embeddings": {"train": f"{name}-train.npz", "val": f"{name}-val.npz", "ood": ood}}


def embedding_study(folder, models=1, logits=False):
    entries = [write_embeddings(folder, f"m{number}", number, logits) for number in range(models)]
    return Study(folder / "study.yaml").edit(store="store", models=entries, betas=[0, 1])


def draw(seed, kind=0, size=24):
    """A noisy picture whose colour depends on its kind."""
    colour = np.random.default_rng(kind).integers(40, 215, 3)
    return Image.fromarray(
        (colour + np.random.default_rng([seed, kind]).normal(0, 25, (size, size, 3)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def write_images(folder, count, seed=0, classes=CLASSES):
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(seed, seed + count):
            draw(number, sum(name.encode())).save(folder / name / f"{number:04d}.png")
    return folder


def image_study(folder, train=8, val=4, classes=CLASSES):
    write_images(folder / "data/train", train, classes=classes)
    write_images(folder / "data/val", val, 5000, classes)
    write_images(folder / "data/odd", 3, 6000, ("fern", "moss"))
    sets = {"train": "data/train", "val": "data/val", "ood": {"odd": "data/odd"}}
    return Study(folder / "study.yaml").edit(store="store", models=[TINY], betas=[0, 1], **sets)


def clustered_rows(count, seed=0, classes=3, width=32, spread=1):
    """Rows around one centre for each class, and their labels. The centres are the same for every seed."""
    labels, centres = np.arange(count) % classes, np.random.default_rng(99).normal(0, 1.5, (8, width))
    noise = np.random.default_rng(seed).normal(0, spread, (count, width))
    return (centres[labels] + noise + 1).astype(np.float32), labels


def junk_rows(count, width=32):
    """Rows that are nearly alike, and far from those of `clustered_rows`."""
    generator = np.random.default_rng(98)
    return (generator.normal(0, 2, width) + generator.normal(0, 0.05, (count, width))).astype(np.float32)


def messy_images(folder):
    """A study with junk and a near duplicate in train, and an exact and a near copy of train in val."""
    study = image_study(folder, train=20, val=10)
    train, val = folder / "data/train", folder / "data/val"
    stripes = np.indices((24, 24))[0] // 3 % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).save(train / "cat/junk.png")
    Image.open(train / "owl/0003.png").save(train / "owl/again.jpg", quality=100, subsampling=0)
    Image.open(train / "dog/0005.png").save(val / "dog/resaved.jpg", quality=100, subsampling=0)
    (val / "cat/exact.png").write_bytes((train / "cat/0004.png").read_bytes())
    return study


def review(study, *lines):
    """Give a study a reviews file with these lines."""
    (study.folder / "reviews.csv").write_text("\n".join(["path,verdict,label,digest", *lines]))
    return study.edit(reviews="reviews.csv")


def save_checkpoint(file, seed=0, classes=3):
    import timm
    import torch

    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", num_classes=classes).eval()
    torch.save(model.state_dict(), file)
    return model


def cli(*arguments):
    """The command line in this process: its status, standard output and standard error."""
    from farfield.cli import main

    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["farfield", *map(str, arguments)]),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stopped:
            return stopped.code, out.getvalue(), err.getvalue()
    raise AssertionError("main() must exit")


def start(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "farfield", *map(str, arguments)]
    return subprocess.Popen(
        command,
        env=os.environ | (env or {}),
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def run_json(study, *arguments, env=None, status=0):
    process = start("run", study.file, "--json", *arguments, env=env)
    out, err = process.communicate(timeout=400)
    assert process.returncode == status, err
    return json.loads(out), err


def python(code, *arguments, env=None, cwd=None):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | (env or {}),
        cwd=cwd,
        text=True,
        capture_output=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def flip_bit(file, position=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 4
    file.write_bytes(data)


def chunks_of(study, model, dataset):
    return sorted(Path(study.results().features(model, dataset).attrs["zarr"]).glob("embedding/c/*/0"))
