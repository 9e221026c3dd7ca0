"""Training as a step, and the evaluation under shift."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_auc_score

from farfield.errors import InputError
from farfield.evaluation import smooth_ece
from farfield.features.data.labels import imagenet_synsets
from farfield.storage import blocks
from farfield.study import load_study
from farfield.study.inputs import scan_inputs
from support import (
    CLASSES,
    TINY,
    cli,
    draw,
    free_port,
    image_study,
    save_checkpoint,
    steps,
    write_images,
)

TRAINING = {
    "arch": "small",
    "anchoring": "ram",
    "anchors": 2,
    "epochs": 15,
    "batch_size": 16,
    "schedule": "cosine",
    "learning_rate": 0.03,
}
RAM = {"name": "ram", "input_size": 24, "training": TRAINING}


def training_study(folder, **sizes):
    """Its classes have colours far apart, so that 45 steps learn them whatever the seed or the CPU."""
    return image_study(folder, train=16, classes=("ash", "willow", "yew"), **sizes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    study = training_study(tmp_path_factory.mktemp("trained"), val=2)
    second = RAM | {"name": "ram-1", "training": TRAINING | {"seed": 1}}
    study.edit(
        models=[RAM, second],
        shifted={"noisy": {"corrupt": ["gaussian_noise", "contrast"], "severities": [1, 5]}},
        sensitivity=True,
    )
    assert "after train (new model)" in study.causes()
    assert cli("train", study.file, "--model", "ram")[0] == 0
    record = study.run()
    assert "train" not in steps(record, model="ram") and "train" in steps(record, model="ram-1")
    return study


def test_a_trained_model_is_a_backbone_like_any_other(trained):
    results = trained.results()
    curve = results.learning_curves("ram")
    assert list(curve["epoch"]) == list(range(1, 16)) and curve["loss"].iloc[-1] < curve["loss"].iloc[0]
    assert (
        results.accuracy().query("dataset == 'val'")[["source", "accuracy"]].to_numpy().tolist()
        == [["head", 1]] * 2
    )
    assert set(results.metrics()["dataset"]) == {"odd"} and trained.run()["computed"] == []
    assert len(results.sensitivity("ram")) == 200


def test_safety_measures_follow_from_the_logits(trained):
    results, shifted = trained.results(), "noisy/contrast/5"
    values = results.safety().query("model == 'ram'").set_index(["dataset", "metric"])["value"]
    features = results.features("ram", shifted).load()
    chances = softmax(features.logits.values.astype(float), axis=1)
    correct = features.logit.values[chances.argmax(1)] == features.label.values
    assert values[shifted, "accuracy"] == correct.mean()
    assert values[shifted, "smooth_ece"] == pytest.approx(smooth_ece(chances.max(1), correct), abs=1e-5)
    energies = np.concatenate(
        [logsumexp(results.features("ram", name).logits.values, axis=1) for name in ("val", "odd")]
    )
    assert values["odd", "energy_auroc"] == pytest.approx(roc_auc_score([1] * 6 + [0] * 6, energies))


def test_the_summary_pools_seeds_and_marks_derived_corruptions(trained):
    results = trained.results()
    (row,) = (
        results.safety_summary()
        .query('measure == "accuracy, noisy (farfield\'s corruptions), severity 5"')
        .itertuples()
    )
    by_seed = (
        results.accuracy()[lambda table: table["dataset"].str.endswith("/5")]
        .groupby("model")["accuracy"]
        .mean()
    )
    assert (row.seeds, row.mean, row.deviation) == (
        2,
        pytest.approx(by_seed.mean()),
        pytest.approx(by_seed.std()),
    )


def test_a_trained_model_exports_with_its_weights_and_reports(trained, tmp_path):
    import farfield

    farfield.export(trained.file, tmp_path / "d", model="ram", detector="md", beta=1, accept=0.8)
    found = farfield.load_detector(tmp_path / "d").score(sorted(trained.folder.glob("data/odd/*/*")))
    np.testing.assert_allclose(
        [verdict.score for verdict in found],
        trained.results().scores("ram", "odd", "md").sel(beta=1),
        rtol=1e-3,
    )
    assert safetensors.numpy.load_file(tmp_path / "d/weights.safetensors")["anchors"].shape == (2, 3, 24, 24)
    farfield.report.write_report(trained.results(), tmp_path / "r.html")
    assert all(
        f'id="{name}"' in (tmp_path / "r.html").read_text()
        for name in ("accuracy_by_severity", "reliability", "sensitivity", "learning_curves")
    )


def test_training_resumes_from_the_store(trained, tmp_path, monkeypatch):
    study, real = training_study(tmp_path).edit(models=[RAM]), blocks.save_checkpoint

    def dying(store, key, number, data):
        real(store, key, number, data)
        if number == 2:
            raise InputError("power cut")

    monkeypatch.setattr(blocks, "save_checkpoint", dying)
    assert cli("train", study.file, "--model", "ram")[0] == 2
    assert "resumes after epoch 2" in cli("train", study.file, "--model", "ram")[2]
    (weights,) = tmp_path.glob("store/**/weights.safetensors")
    assert weights.read_bytes() in [
        file.read_bytes() for file in trained.folder.glob("store/**/weights.safetensors")
    ]


RANKS = """
import os, sys
from pathlib import Path
from farfield.anchoring.trainer import Trainer
from farfield.cli import main

run_epoch, step, seen = Trainer.run_epoch, Trainer._step, []
def recording(self, images, labels, *rest):
    seen.append(len(labels))
    return step(self, images, labels, *rest)
def reporting(self, advance):
    run_epoch(self, advance)
    sums = [weight.sum().item() for weight in self._model.parameters()]
    Path(f"rank-{os.environ['RANK']}").write_text(f"{set(seen)} {sums}")
Trainer.run_epoch, Trainer._step = reporting, recording
main()
"""


def test_two_ddp_processes_train_one_model(tmp_path):
    study = training_study(tmp_path).edit(models=[RAM])
    (tmp_path / "ranks.py").write_text(RANKS)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    done = subprocess.run(
        [*launch, "ranks.py", "train", study.file, "--model", "ram"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "rank-0").read_text() == (tmp_path / "rank-1").read_text()
    assert (tmp_path / "rank-0").read_text().startswith("{8} ")
    assert "train" not in steps(study.run()) and study.results().accuracy()["accuracy"].item() == 1


def test_the_published_layouts_of_corruptions(images):
    for kind in ("blur/glass", "noise/shot"):
        for severity in "15":
            write_images(images.folder / "c" / kind / severity, 1, int(severity) * 100)
    (images.folder / "n").mkdir()
    np.save(images.folder / "n/fog.npy", np.array([draw(number) for number in range(15)]))
    np.save(images.folder / "n/labels.npy", np.arange(15) % 3)
    images.edit(
        shifted={
            "c": "c",
            "n": {"path": "n", "class_names": list(CLASSES), "severities": [2]},
            "plain": "data/val",
        }
    )
    sets = {
        name: found
        for name, found in scan_inputs(load_study(images.file)).images.items()
        if found.role == "shifted"
    }
    assert list(sets) == ["c/glass/1", "c/glass/5", "c/shot/1", "c/shot/5", "n/fog/2", "plain"]
    assert (
        list(sets["n/fog/2"].listing.paths) == ["fog.npy/3", "fog.npy/4", "fog.npy/5"]
        and not sets["n/fog/2"].info.derived
    )


def test_a_head_is_used_only_where_the_classes_map_onto_it(tmp_path):
    study = image_study(tmp_path)
    for name, seed in (("train", 0), ("val", 50)):
        write_images(tmp_path / name, 4, seed, ["3", "20", "700"])
    write_images(tmp_path / "subset", 2, 90, [imagenet_synsets()[3], imagenet_synsets()[700]])
    save_checkpoint(tmp_path / "w.pt", classes=1000)
    model = {"name": "m", "timm": "test_resnet", "checkpoint": "w.pt", "input_size": 32}
    study.edit(models=[model], train="train", val="val").run()
    assert study.results().accuracy()["source"].item() == "nearest class" and "energy" not in set(
        study.results().metrics()["detector"]
    )
    assert study.edit(label_space="imagenet-1k", shifted={"r": "subset"}).run()["images_embedded"] == 4
    results = study.results()
    for dataset, classes in {"val": [3, 20, 700], "r": [3, 700]}.items():
        features = results.features("m", dataset).load()
        guesses = np.array(imagenet_synsets())[classes][features.logits.values[:, classes].argmax(1)]
        assert results.accuracy().set_index("dataset").loc[dataset, "accuracy"] == np.mean(
            guesses == features.label.values
        )
    assert "Check that its classes are the study's" in cli("results", study.file)[1]


def test_probes_across_domains_and_as_a_head(images):
    for domain, seed in (("photo", 100), ("sketch", 200)):
        write_images(images.folder / domain, 8, seed, ["x", "y"])
    write_images(images.folder / "swapped", 3, 300, ["y"])
    (images.folder / "swapped/y").rename(images.folder / "swapped/x")
    probes = {
        "p": {
            "train": "photo",
            "test": {"photo": {"hold_out": 0.25}, "sketch": "sketch", "swapped": "swapped"},
        }
    }
    images.edit(models=[TINY], probes=probes, linear_probe=True).run()
    found = images.results().safety().query("metric == 'probe_accuracy'").set_index("dataset")["value"]
    assert found.to_dict() == {"p/photo": 1, "p/sketch": 1, "p/swapped": 0}
    assert images.results().accuracy()["source"].item() == "linear probe" and "energy" in set(
        images.results().metrics()["detector"]
    )
