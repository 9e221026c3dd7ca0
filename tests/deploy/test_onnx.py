import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import transformers
from PIL import Image
from torchvision import transforms as T

import farfield
from farfield.deploy import onnx as onnx_export
from farfield.deploy.onnx import checked_preprocessing
from farfield.errors import InputError
from farfield.features.networks.network import ProcessorTransform
from support import CLASSES, ROOT, Study, cli, draw, image_study, python, write_images

NETWORKS = """
import torch
from torchvision import transforms as T

class Plain(torch.nn.Module):
    def forward(self, images):
        return torch.nn.functional.avg_pool2d(images, 8).flatten(1)

class Branching(Plain):
    def forward(self, images):
        return super().forward(images if images.sum() >= 0 else -images)

def plain():
    return Plain(), T.Compose([T.Resize((16, 24)), T.ToTensor()])

def branching():
    return Branching(), plain()[1]
"""


def scores_by_the_manual(folder, files):
    script = (ROOT / "examples/score_onnx.py").read_text()
    only = "import sys; sys.modules.update(dict.fromkeys(['farfield', 'torch', 'onnx', 'scipy']))\n"
    return [line.split("\t") for line in python(only + script, folder / "detector.onnx", *files).splitlines()]


def assert_same_verdicts(folder, files):
    verdicts = farfield.load_detector(folder, trust_code=True).score(files)
    for verdict, (_, score, p_value, is_ood, nearest) in zip(
        verdicts, scores_by_the_manual(folder, files), strict=True
    ):
        assert float(score) == pytest.approx(verdict.score, rel=1e-3, abs=1e-3), verdict.path
        assert (float(p_value), is_ood, nearest) == (
            verdict.p_value,
            str(verdict.is_ood),
            verdict.nearest_class,
        )
    assert {verdict.is_ood for verdict in verdicts} == {True, False}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Images of every class and of none, in several shapes and modes."""
    folder = tmp_path_factory.mktemp("files")
    write_images(folder, 2, 9000, (*CLASSES, "fern", "moss"))
    draw(1).resize((75, 41)).save(folder / "wide.png")
    exif = Image.Exif()
    exif[274] = 6
    draw(2).resize((30, 47)).save(folder / "turned.jpg", exif=exif)
    clear = draw(3).convert("RGBA")
    clear.putalpha(100)
    clear.save(folder / "clear.png")
    Image.fromarray(np.asarray(draw(4).convert("L"), np.uint16) * 257).save(folder / "deep.png")
    return sorted(folder.rglob("*.*"))


@pytest.fixture(scope="module")
def factories(tmp_path_factory):
    """A study of two networks without weights, which are quick to convert."""
    study = image_study(tmp_path_factory.mktemp("factories"), train=30, val=14)
    (study.folder / "pooling.py").write_text(NETWORKS)
    models = [{"name": name, "factory": f"pooling:{name}"} for name in ("plain", "branching")]
    study.edit(models=models, betas=[0.5], whiten_first=True, detectors=["knn"]).run()
    return study


def test_the_manuals_script_gives_the_verdicts_of_a_fused_detector(small, files, tmp_path):
    options = ["--detector", "fused", "--accept", "0.7", "--confidence", "0.9"]
    status, _, err = cli("export", small.file, "-o", tmp_path / "d", "--onnx", *options)
    assert status == 0 and "Checked detector.onnx on 16 of the study's images" in err, err
    assert sorted(file.name for file in (tmp_path / "d").glob("*onnx*")) == ["detector.onnx"]
    assert str(ROOT).encode() not in (tmp_path / "d/detector.onnx").read_bytes()
    assert_same_verdicts(tmp_path / "d", files)

    session = onnxruntime.InferenceSession(tmp_path / "d/detector.onnx")
    assert [(i.name, i.type, i.shape) for i in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["N", 32, 32, 3])
    ]
    assert [output.name for output in session.get_outputs()] == [
        "score",
        "p_value",
        "is_ood",
        "nearest_class",
    ]
    checksum = json.loads(session.get_modelmeta().custom_metadata_map["checksum"])
    assert checksum == farfield.load_detector(tmp_path / "d").checksum

    farfield.export(small.file, tmp_path / "d", detector="md", beta=1)
    assert not (tmp_path / "d/detector.onnx").exists()


@pytest.mark.parametrize("name", ["md", "rmd", "mmd"])
def test_each_mahalanobis_variant(factories, files, tmp_path, name):
    farfield.export(factories.file, tmp_path / "d", model="plain", detector=name, beta=0.5, onnx=True)
    assert_same_verdicts(tmp_path / "d", files)


def test_few_shot(small, files, tmp_path):
    study = Study(shutil.copytree(small.folder, tmp_path / "copy") / "study.yaml")
    write_images(study.folder / "known", 3, 9000, ["weed"])
    study.edit(ood={"known": {"path": "known", "role": "learn"}}).run()
    assert farfield.export(study.file, tmp_path / "d", accept=0.7, onnx=True).card.detector == "few_shot"
    assert_same_verdicts(tmp_path / "d", files)


def test_without_the_studys_images_it_is_checked_on_sample_photos(factories, tmp_path):
    copy = shutil.copytree(factories.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("val"))
    status, _, err = cli("export", copy / "study.yaml", "-o", tmp_path / "d", "--model", "plain", "--onnx")
    assert status == 0 and "two sample photos" in err and "Choosing only among" in err


def test_what_cannot_be_converted_leaves_no_file(factories, compared, tmp_path, monkeypatch):
    def refusal(study, *options):
        status, _, err = cli("export", study.file, "-o", tmp_path / "d", "--onnx", *options)
        assert status == 2 and not list(tmp_path.iterdir()) and len(err.splitlines()) <= 4
        return err

    assert "branching cannot be converted to ONNX" in refusal(factories, "--model", "branching")
    assert "knn cannot be converted" in refusal(factories, "--detector", "knn")
    assert "no network to convert" in refusal(compared)
    run = onnx_export._run
    monkeypatch.setattr(onnx_export, "_run", lambda *given: [output * 1.002 for output in run(*given)])
    assert "differ from Python's by up to 2.0e-03" in refusal(
        factories, "--model", "plain", "--detector", "md"
    )
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "needs onnxscript: pip install 'farfield[onnx]'" in refusal(factories)


@pytest.mark.parametrize(
    ("processor", "settings", "resize", "crop"),
    [
        ("Bit", {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}, 256, 224),
        ("ViT", {}, (224, 224), 224),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}, 256, 224),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}, (384, 384), 384),
    ],
)
def test_the_resize_of_a_transformers_processor_is_read(processor, settings, resize, crop):
    transform = ProcessorTransform(getattr(transformers, f"{processor}ImageProcessor")(**settings))
    found = checked_preprocessing(transform, "net")
    assert (found.resize.size, found.crop.height, found.crop.width) == (resize, crop, crop)


def test_preprocessing_that_the_file_cannot_describe_is_refused():
    checked_preprocessing(T.Compose([T.Grayscale(), T.Resize(256), T.CenterCrop(224), T.ToTensor()]), "net")
    for steps in ([], [T.Resize(32)], [T.Resize((32, 32)), T.RandomHorizontalFlip(1)]):
        with pytest.raises(InputError, match="its preprocessing"):
            checked_preprocessing(T.Compose([*steps, T.ToTensor()]), "net")
