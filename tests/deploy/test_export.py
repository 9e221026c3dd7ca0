import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import farfield
from farfield.detectors.recommendation import halves
from farfield.detectors.registry import RIVALS
from farfield.errors import InputError
from support import (
    Study,
    cli,
    clustered_rows,
    flip_bit,
    image_study,
    junk_rows,
    python,
    save_checkpoint,
    write_images,
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("export"), train=20, val=14)
    save_checkpoint(study.folder / "w.pt")
    model = {
        "name": "net",
        "timm": "test_resnet",
        "checkpoint": "w.pt",
        "input_size": 32,
    }
    study.edit(models=[model], betas=[0.5], detectors=list(RIVALS), linear_probe=True).run()
    return study


@pytest.mark.parametrize("name", ["md", "rmd", "mmd", *RIVALS])
def test_each_detector_reproduces_its_stored_scores(study, tmp_path, name):
    results, beta = study.results(), None if name in RIVALS else 0.5
    detector = farfield.export(results, tmp_path / "d", detector=name, beta=beta)
    stored = results.scores("net", "odd", name)
    stored, rows = (
        (stored if beta is None else stored.sel(beta=beta)).values,
        results.features("net", "odd").embedding.values,
    )
    np.testing.assert_allclose(
        [verdict.score for verdict in detector.score_embeddings(rows)], stored, rtol=1e-9
    )
    np.testing.assert_allclose(detector.module(backbone=False)(torch.tensor(rows)), stored, rtol=1e-9)


def test_scoring_images_needs_no_store_prefect_or_dask(study, tmp_path):
    assert (
        cli("export", study.file, "-o", tmp_path / "d", "--detector", "md", "--beta", "1", "--weights")[0]
        == 0
    )
    shutil.move(tmp_path / "d", tmp_path / "moved")
    code = """import sys
sys.modules.update(dict.fromkeys(['prefect', 'dask', 'distributed', 'zarr']))
import torch
torch.set_num_threads(2)  # with one, the loader does not count the cores
from farfield.cli import main
main()"""
    out = json.loads(
        python(
            code,
            "score",
            "moved",
            study.folder / "data/odd",
            study.folder / "data/val/owl/5003.png",
            "--json",
            cwd=tmp_path,
        )
    )
    np.testing.assert_allclose(
        [item["score"] for item in out[:6]], study.results().scores("net", "odd", "md").sel(beta=1), rtol=1e-3
    )
    val = np.sort(study.results().scores("net", "val", "md").sel(beta=1))
    assert [item["is_ood"] for item in out] == [item["score"] < val[0] for item in out]
    assert out[0]["is_ood"] and out[0]["p_value"] == 1 / 43 and not out[6]["is_ood"]
    assert out[6]["nearest_class"] == "owl" and out[6]["path"].endswith("owl/5003.png")
    assert {file.suffix for file in (tmp_path / "moved").iterdir()} == {".json", ".safetensors"}


def test_the_module_works_inside_a_model_that_trains(study, tmp_path):
    detector = farfield.export(study.file, tmp_path / "d", detector="rmd", beta=1)
    files = sorted(study.folder.glob("data/odd/*/*"))
    batch = torch.stack([detector.transform(file) for file in files]).requires_grad_()
    scores = torch.nn.Sequential(detector.module()).train()(batch)
    np.testing.assert_allclose(
        scores.detach(), [verdict.score for verdict in detector.score(map(Image.open, files))], rtol=1e-3
    )
    scores.sum().backward()
    assert batch.grad.abs().sum() > 0


def test_other_weights_and_damage_are_refused(study, tmp_path):
    farfield.export(study.file, tmp_path / "d")
    save_checkpoint(tmp_path / "other.pt", seed=1)
    with pytest.raises(InputError, match="other weights"):
        farfield.load_detector(tmp_path / "d", checkpoint=tmp_path / "other.pt")
    flip_bit(tmp_path / "d/arrays.safetensors")
    with pytest.raises(InputError, match="damaged"):
        farfield.load_detector(tmp_path / "d")
    (tmp_path / "d/detector.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        farfield.load_detector(tmp_path / "d")
    with pytest.raises(InputError, match="not an earlier export"):
        farfield.export(study.file, tmp_path)


def test_the_threshold_never_comes_from_rows_that_chose(study, tmp_path):
    chosen, fixed = (
        farfield.export(study.file, tmp_path / "a"),
        farfield.export(study.file, tmp_path / "b", detector="md", beta=1),
    )
    assert (len(chosen.threshold.scores), len(fixed.threshold.scores)) == (21, 42)
    # Rank 2 of 42 would do, had val's results not been there to choose `md` by.
    assert fixed.card.threshold == study.results().scores("net", "val", "md").sel(beta=1).min()
    assert (chosen.card.accept, chosen.threshold.rank) == (0.95, 1) and 0.9 < fixed.card.accept < 0.95
    with pytest.raises(InputError, match="at least 99 calibration samples"):
        farfield.export(study.file, tmp_path / "c", accept=0.99)
    assert not (tmp_path / "c").exists()


def test_a_confident_threshold_is_lower_and_needs_more_samples(study, tmp_path):
    fixed = ("--detector", "md", "--beta", "1", "--accept", "0.8")
    status, out, _ = cli("export", study.file, "-o", tmp_path / "d", *fixed, "--confidence", "0.95")
    assert status == 0 and "at least 80% of ID with 95% confidence" in out
    detector = farfield.load_detector(tmp_path / "d")
    val = np.sort(study.results().scores("net", "val", "md").sel(beta=1))
    assert detector.threshold.rank == 2 and detector.threshold.value == detector.card.threshold == val[1]
    cli("export", study.file, "-o", tmp_path / "d", *fixed)
    assert farfield.load_detector(tmp_path / "d").threshold.rank == 4  # of 8, but for the choice
    with pytest.raises(InputError, match="all of val, which needs 17 more"):
        farfield.export(study.file, tmp_path / "e", detector="md", beta=1, confidence=0.95)
    with pytest.raises(InputError, match="so val needs 75 more"):  # the larger half of 117 is 59
        farfield.export(study.file, tmp_path / "e", confidence=0.95)


def test_an_export_keeps_the_pixel_range_of_its_study(images, tmp_path):
    deep = np.random.default_rng(0).integers(0, 4096, (24, 24), np.uint16)
    Image.fromarray(deep).save(file := images.folder / "data/odd/fern/0.png")
    images.edit(pixel_range=[0, 4095]).run()
    detector = farfield.export(images.file, tmp_path / "d", detector="md", beta=1, accept=0.8)
    stored = images.results().samples(detector.card.model, "odd").set_index("path")["md"]
    assert detector.score(file)[0].score == pytest.approx(stored["fern/0.png"], rel=1e-3)


def test_a_calibration_set_is_used_whole_but_for_copies_of_train(study, tmp_path):
    copy = Study(shutil.copytree(study.folder, tmp_path / "copy") / "study.yaml")
    write_images(copy.folder / "cal", 8, 8000)
    copy.edit(calibration="cal", detectors=None).run()
    assert len(farfield.export(copy.file, tmp_path / "d").threshold.scores) == 24
    write_images(copy.folder / "cal", 1)
    copy.run()
    assert len(farfield.export(copy.file, tmp_path / "d").threshold.scores) == 24


def test_precomputed_embeddings_with_whitening_or_logits(compared, arrays, tmp_path):
    arrays.edit(whiten_first=True).run()
    far = np.load(arrays.folder / "m0-far.npz")["embedding"]
    detector, stored = (
        farfield.export(arrays.file, tmp_path / "d", detector="md", beta=1),
        arrays.results().scores("m0", "far", "md").sel(beta=1),
    )
    np.testing.assert_allclose([verdict.score for verdict in detector.score_embeddings(far)], stored)
    np.testing.assert_allclose(detector.module(backbone=False)(torch.tensor(far)), stored)
    with pytest.raises(InputError, match="no network for images"):
        detector.score(["a.png"])
    given, detector = (
        np.load(compared.folder / "m1-far.npz"),
        farfield.export(compared.file, tmp_path / "d", model="m1", detector="energy"),
    )
    found = [verdict.score for verdict in detector.score_embeddings(given["embedding"], given["logits"])]
    np.testing.assert_allclose(found, compared.results().scores("m1", "far", "energy"), atol=1e-4)


def test_it_says_what_it_catches_and_warns_of_a_threshold_that_one_odd_image_has_set(tmp_path):
    val, labels = clustered_rows(60, 1)
    val[halves(60)[1][0]] = junk_rows(1)  # the lowest of the 30 that calibrate
    outliers = clustered_rows(100, 2, spread=2)[0]
    for name, (rows, y) in {
        "train": clustered_rows(300),
        "val": (val, labels),
        "odd": (outliers, [0] * 100),
    }.items():
        np.savez(tmp_path / f"{name}.npz", embedding=rows, label=y)
    sets = {"train": "train.npz", "val": "val.npz", "ood": {"odd": "odd.npz"}}
    study = Study(tmp_path / "study.yaml").edit(models=[{"name": "m", "embeddings": sets}], betas=[0, 1])
    study.run()
    status, _, err = cli("export", study.file, "-o", tmp_path / "detector")
    caught = sum(
        verdict.is_ood for verdict in farfield.load_detector(tmp_path / "detector").score_embeddings(outliers)
    )
    assert status == 0 and f"catches {caught}% of the OOD" in err and "of its 30 calibration images" in err
    assert "val has only 60 rows" in cli("results", study.file)[1]


def test_the_neighbours_of_an_image(study):
    status, out, _ = cli("neighbours", study.file, study.folder / "data/train/dog/0003.png", "--json")
    assert (
        status == 0 and json.loads(out)[0]["path"] == "dog/0003.png" and json.loads(out)[0]["distance"] < 1e-4
    )
    assert "cat/" in cli("neighbours", study.file, "cat/5001.png", "--dataset", "val", "-k", "1")[1]


WEIGHTLESS = """
import torch
from torchvision.transforms import ToTensor

def build():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()), ToTensor()
"""


def test_it_says_when_a_factory_has_no_weights_to_include(tmp_path):
    study = image_study(tmp_path, train=8, val=14)
    (study.folder / "weightless.py").write_text(WEIGHTLESS)
    study.edit(models=[{"name": "own", "factory": "weightless:build"}]).run()
    command = "export", study.file, "-o", tmp_path / "detector", "--detector", "md", "--beta", "1"
    assert "lists no weights" in cli(*command, "--weights")[2]
    assert "lists no weights" not in cli(*command)[2]
