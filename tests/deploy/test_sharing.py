"""An export is safe to hand on, and to be handed: it leaks nothing, and runs no code unasked."""

import json
import shutil
import sys

import pytest
import transformers

import farfield
from farfield.errors import InputError
from support import TINY, Study, cli, image_study, python, save_checkpoint

FACTORY = """
import os, pathlib, torch, torchvision
pathlib.Path(os.environ["RAN"]).touch()

def build():
    layers = torch.nn.Conv2d(3, 6, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*layers), torchvision.transforms.ToTensor()
"""
MD = {"detector": "md", "beta": 1}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study whose every model comes from local files."""
    study = image_study(tmp_path_factory.mktemp("sharing") / "secret-project", train=8, val=8)
    (study.folder / "shared_net.py").write_text(FACTORY)
    save_checkpoint(study.folder / "best.pt")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.Dinov2Config(**sizes, image_size=16, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained(study.folder / "dino")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(study.folder / "dino")
    models = [
        {"name": "factory", "factory": "shared_net:build"},
        {"name": "timm", "timm": "test_resnet", "checkpoint": "best.pt", "input_size": 32},
        {"hf": str(study.folder / "dino")},
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAN", str(study.folder / "ran"))
        study.edit(models=models).run()
    return study


@pytest.fixture(autouse=True)
def ran(tmp_path, monkeypatch):
    """The file that the factory's module makes when it runs."""
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    return tmp_path / "ran"


def forget_factory(ran):
    sys.modules.pop("shared_net", None)
    ran.unlink(missing_ok=True)


def score(folder, study, **options):
    image = study.folder / "data/val/cat/5000.png"
    return farfield.load_detector(folder, trust_code=True, **options).score(image)[0].score


@pytest.mark.parametrize("weights", [False, True])
def test_code_runs_only_when_it_is_trusted(study, tmp_path, ran, weights):
    export, images = tmp_path / "d", study.folder / "data/val"
    farfield.export(study.file, export, model="factory", weights=weights, **MD)
    farfield.export(study.file, tmp_path / "plain", model="timm", **MD)
    code = (export if weights else study.folder) / "shared_net.py"
    for command in (
        ["score", export, images],
        ["score", tmp_path / "plain", images, "--against", export],
        ["monitor", export, images, "--store", tmp_path / "store"],
    ):
        forget_factory(ran)
        status, _, err = cli(*command)
        assert status == 2 and all(text in err for text in (str(code), "`build`", "--trust-code"))
        assert not ran.exists()
        assert cli(*command, "--trust-code")[0] == 0 and ran.exists()
    forget_factory(ran)
    for load in (farfield.load_detector, farfield.Detector, lambda folder: farfield.monitor(folder, images)):
        with pytest.raises(InputError, match="trust_code=True"):
            load(export)
    assert not ran.exists()


def test_changed_code_is_refused_before_it_runs(study, tmp_path, ran):
    farfield.export(study.file, tmp_path / "d", model="factory", weights=True, **MD)
    (tmp_path / "d/shared_net.py").write_text(FACTORY + "# edited")
    forget_factory(ran)
    with pytest.raises(InputError, match="has changed since"):
        farfield.load_detector(tmp_path / "d", trust_code=True)
    assert not ran.exists()


@pytest.mark.parametrize("number", range(3), ids=["factory", "timm", "hf"])
def test_an_export_holds_no_local_path_and_nothing_of_the_last_one(study, tmp_path, monkeypatch, number):
    model, export, scores = study.results().models[number], tmp_path / "d", []
    for weights in (True, False):
        farfield.export(study.file, export, model=model, weights=weights, **MD)
        content = b"".join(file.read_bytes() for file in export.rglob("*") if file.is_file())
        assert b"secret-project" not in content and tmp_path.parts[-2].encode() not in content
        scores.append(score(shutil.copytree(export, tmp_path / f"moved/{weights}"), study))
    assert sorted(file.name for file in export.iterdir()) == ["arrays.safetensors", "detector.json"]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)

    monkeypatch.setenv("FARFIELD_CACHE", str(tmp_path / "another user's cache"))
    assert score(tmp_path / "moved/True", study) == scores[0]
    farfield.export(study.file, study.folder / "exports/d", model=model, **MD)
    shutil.rmtree(tmp_path / "another user's cache")
    assert score(study.folder / "exports/d", study) == scores[1]  # within the project, paths are relative
    if model != "factory":
        with pytest.raises(InputError, match="Say where it is with --checkpoint"):
            score(export, study)
        assert score(export, study, checkpoint=study.folder / ("best.pt", "dino")[number - 1]) == scores[1]


def test_a_path_in_timms_arguments_is_not_exported(study, tmp_path):
    arguments = {"num_classes": 3, "cache_dir": str(study.folder)}
    other = Study(study.folder / "arguments.yaml").edit(
        **study.fields | {"models": [TINY | {"arguments": arguments}]}
    )
    other.run()
    with pytest.raises(InputError, match="Give the weights as `checkpoint:`"):
        farfield.export(other.file, tmp_path / "d", weights=True, **MD)
    assert not list(tmp_path.iterdir())


def test_a_study_that_has_changed_exports_only_by_its_run(study, tmp_path):
    copy = Study(shutil.copytree(study.folder, tmp_path / "copy") / "study.yaml").edit(shrinkage=0.5)
    arguments = ["export", copy.file, "-o", tmp_path / "d", "--model", "timm", "--accept", "0.8"]
    status, _, err = cli(*arguments)
    assert status == 2 and "in shrinkage" in err and f"--run {(run := study.results().run)}" in err
    with pytest.raises(InputError, match="has changed"):
        farfield.export(copy.results(), tmp_path / "d")
    assert not (tmp_path / "d").exists() and cli(*arguments, "--run", run)[0] == 0
    assert json.loads((tmp_path / "d/detector.json").read_text())["origin"]["run"] == run


def test_onnx_runtime_starts_with_its_telemetry_off(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os\nprint(os.environ.get('ORT_DISABLE_TELEMETRY'))")
    code = "import os; os.environ.pop('ORT_DISABLE_TELEMETRY', 0); import farfield.deploy.onnx"
    assert python(code, cwd=tmp_path) == "1\n"
