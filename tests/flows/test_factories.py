"""A factory's network is known by what it computes."""

import contextlib
import importlib
import json
import pickle
import shutil
import sys
import types

import numpy as np
import pytest
import torch

import farfield
from farfield.errors import InputError
from farfield.steps.embedding.worker import release_networks
from farfield.storage.store import FACTORIES
from support import Study, cli, complete, image_study, write_images

IMAGES = 24 + 12 + 6
NET = """
import pathlib, torch
import prepare

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 6, 3)

    def forward(self, images):
        from parts.late import POWER
        return self.conv(images).abs().pow(POWER).mean((2, 3))

def build():
    module = Net()
    if (file := pathlib.Path(__file__).with_name("best.pt")).exists():
        module.load_state_dict(torch.load(file))
    return module, prepare.transform
"""
PREPARE = (
    "from torchvision import transforms as T\ntransform = T.Compose([T.ToTensor(), T.Normalize({}, 0.5)])\n"
)
MODEL = {"name": "m", "factory": "net:build"}


def prepare(study, mean):
    (study.folder / "prepare.py").write_text(PREPARE.format(mean))


def power(study, value):
    (study.folder / "parts/late.py").write_text(f"POWER = {value}")


def retrain(study):
    weights = {"conv.weight": torch.randn(6, 3, 3, 3), "conv.bias": torch.randn(6)}
    torch.save(weights, study.folder / "best.pt")


EDITS = {
    "transform": lambda study: prepare(study, 0.4),
    "forward": lambda study: power(study, 2),
    "weights": retrain,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("factory")).edit(models=[MODEL], betas=[0])
    (study.folder / "parts").mkdir()
    (study.folder / "net.py").write_text(NET)
    prepare(study, 0.5)
    power(study, 1)
    assert study.run()["images_embedded"] == IMAGES
    return study


@pytest.fixture
def study(finished, tmp_path):
    return Study(shutil.copytree(finished.folder, tmp_path / "copy") / "study.yaml")


def export(study, name="detector", **options):
    farfield.export(study.file, study.folder / name, detector="md", beta=0, accept=0.75, **options)
    return study.folder / name


def assert_scores_as_the_study(detector, study):
    verdicts = detector.score(sorted(study.folder.glob("data/odd/*/*")))
    stored = study.results().scores("m", "odd").sel(detector="md", beta=0)
    np.testing.assert_allclose([verdict.score for verdict in verdicts], stored, rtol=1e-2)


def embed(study, data="data/val"):
    model = json.dumps({"factory": "net:build"})
    with contextlib.chdir(study.folder):
        status, printed, errors = cli("embed", data, "--model", model, "--workers", 1, "--json")
    assert status == 0, errors
    return json.loads(printed)["images_embedded"]


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_outside_the_factorys_file_embeds_again_and_stops_the_export(study, edit):
    old = export(study)
    EDITS[edit](study)
    with pytest.raises(InputError, match=r"other (outputs|weights)"):
        farfield.load_detector(old, trust_code=True)
    write_images(study.folder / "data/val", 1, 7000)
    assert study.run()["images_embedded"] == IMAGES + 3
    plan = farfield.plan(study.file)
    assert not plan.steps and "after the check" in plan.notes[-1] and not study.run()["computed"]
    assert_scores_as_the_study(farfield.load_detector(export(study), trust_code=True), study)


def test_embed_notices_a_change_and_finds_the_first_rows_once_it_is_undone(study):
    assert embed(study) == 0
    prepare(study, 0.4)
    assert [embed(study), embed(study)] == [12, 0]
    prepare(study, 0.5)
    assert embed(study) == 0 and not study.run()["computed"]


def test_rounding_and_comments_are_no_change(study):
    old = export(study)
    prepare(study, "0.50001  # as another CPU rounds\n")
    assert not study.run()["computed"]
    assert_scores_as_the_study(farfield.load_detector(old, trust_code=True), study)


def test_a_change_during_a_run_fails_it(study):
    prepare(study, 0.4)
    write_images(study.folder / "data/val", 1, 7000)
    release_networks()
    record = complete(study.scan())  # which skips the check
    assert not record["images_embedded"] and "other outputs" in record["failed"][0]["error"]


def test_a_factory_that_breaks_fails_and_its_old_results_do_not_stand_in(study):
    power(study, "1 / 0")
    (failure,) = study.run(may_fail=True)["failed"]
    assert failure["step"] == "resolve" and "division by zero" in failure["error"]
    power(study, 1)
    assert not study.run()["computed"]


@pytest.mark.parametrize(("mean", "embedded"), [(0.5, 0), (0.4, IMAGES)])
def test_rows_without_probes_are_kept_only_if_a_few_are_repeated(study, mean, embedded):
    shutil.rmtree(study.folder / "store" / FACTORIES)
    prepare(study, mean)
    write_images(study.folder / "new", 1, 8000)
    assert embed(study, "new") == 3  # these images say nothing about the stored rows
    assert study.run()["images_embedded"] == embedded


def test_a_monitor_does_not_take_the_rows_of_another_network(study):
    shutil.copytree(study.folder / "data/val/cat", study.folder / "incoming/day")
    other = shutil.copytree(study.folder / "store", study.folder / "other")
    shutil.rmtree(study.folder / "store")
    prepare(study, 0.4)
    study.run()
    options = {"trust_code": True, "workers": 1, "quiet": True}
    for store, embedded in ((other, 4), (study.folder / "store", 0)):
        result = farfield.monitor(export(study), study.folder / "incoming", store, **options)
        assert result.record()["images_embedded"] == embedded


def test_factories_see_neither_each_others_modules_nor_the_callers(study, finished, monkeypatch):
    monkeypatch.setitem(sys.modules, "prepare", callers := types.ModuleType("prepare"))
    prepare(study, 0.1)
    power(study, 2)
    study.run()
    path = list(sys.path)
    detectors = [farfield.load_detector(export(each), trust_code=True) for each in (finished, study)]
    for detector, each in zip(detectors, (finished, study), strict=True):
        assert_scores_as_the_study(detector, each)
    assert sys.modules["prepare"] is callers and sys.path == path
    (study.folder / "parts/late.py").unlink()
    assert "parts.late" in study.run(may_fail=True)["failed"][0]["error"]


def test_an_export_with_weights_holds_the_modules_that_its_factory_imports(study, tmp_path):
    export(study, weights=True)
    moved = export(study, weights=True).rename(tmp_path / "moved")
    (study.folder / "prepare.py").unlink()
    assert_scores_as_the_study(farfield.load_detector(moved, trust_code=True), study)


def test_a_pickled_detector_runs_only_the_code_that_was_trusted(study):
    pickled = pickle.dumps(farfield.load_detector(export(study), trust_code=True))
    assert_scores_as_the_study(pickle.loads(pickled), study)
    (study.folder / "net.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="was not run"):
        assert_scores_as_the_study(pickle.loads(pickled), study)


@pytest.mark.parametrize("probed", [True, False])
def test_a_factory_that_changed_since_its_run_is_not_exported(study, probed):
    if not probed:
        shutil.rmtree(study.folder / "store" / FACTORIES)
    assert_scores_as_the_study(farfield.load_detector(export(study), trust_code=True), study)
    prepare(study, 0.4)
    with pytest.raises(InputError, match="A module that it imports"):
        export(study, "other")
    assert not (study.folder / "other").exists()


def test_a_module_that_registers_an_operator_may_be_imported(study):
    registers = 'import torch\ntorch.library.define("farfield_tests::twice", "(Tensor x) -> Tensor")\n'
    (study.folder / "prepare.py").write_text(registers + PREPARE.format(0.5))
    assert study.run()["images_embedded"] == study.run()["images_embedded"] == 0
    (study.folder / "prepare.py").write_text(registers + PREPARE.format(0.4))
    assert "multiple times" in study.run(may_fail=True)["failed"][0]["error"]  # and not the stale module


def test_the_callers_later_import_finds_its_own_module(study, tmp_path, monkeypatch):
    (tmp_path / "prepare.py").write_text("transform = 'mine'")
    monkeypatch.syspath_prepend(tmp_path)
    farfield.load_detector(export(study), trust_code=True)
    assert importlib.import_module("prepare").transform == "mine"
    del sys.modules["prepare"]
