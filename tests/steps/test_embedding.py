"""The embed step: one decode for all networks, groups, failures, and the options that trade accuracy."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import farfield
from farfield.errors import FarfieldError, InputError
from farfield.features.extraction import chunks, devices, extractor, extractor_group, loader
from farfield.steps.core.base import RunContext
from farfield.steps.core.workers import Workers
from farfield.steps.embedding import planner, worker
from support import TINY, cli, complete, draw, steps, write_images

MODELS = [
    TINY,
    TINY | {"name": "layer", "layer": "layer2"},
    TINY | {"name": "larger", "input_size": 48},
    {"name": "vit", "timm": "test_vit", "pretrained": False, "input_size": 32},
]
IMAGES = 42
NETWORKS = """
import torch, torchvision

class Network(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, images):
        if images.shape[-1] == 24:  # the study's images, and not those of `resolve`
            if self.fault == "raises":
                raise ValueError("this network is broken")
            if self.fault == "nan":
                return images.mean((2, 3)) * torch.nan
        return images.mean((2, 3))

def transform(image):
    return torchvision.transforms.functional.to_tensor(image if image.width == 24 else image.resize((8, 8)))

def build(fault=None):
    return Network(fault), transform
"""


@pytest.fixture
def decodes(monkeypatch):
    """How often each image is decoded."""
    counts, picture = Counter(), chunks.picture

    def counting(listing, row, data, **options):
        counts[listing.describe(row)] += 1
        return picture(listing, row, data, **options)

    monkeypatch.setattr(chunks, "picture", counting)
    return counts


def rows(study, model, dataset="train"):
    return study.results().features(model, dataset).embedding.values


def factory(study, fault=None):
    (study.folder / "faulty.py").write_text(NETWORKS)
    return {"name": fault or "sound", "factory": "faulty:build", "arguments": {"fault": fault}}


def test_each_image_is_decoded_once_for_all_models_and_their_rows_are_as_if_alone(images, decodes):
    record = images.edit(models=[*MODELS, factory(images)]).run()
    assert len(decodes) == IMAGES and set(decodes.values()) == {1}
    assert record["images_embedded"] == 4 * IMAGES
    together = {model["name"]: rows(images, model["name"]) for model in MODELS}
    for model in MODELS[1:]:
        images.edit(models=[model], store=f"store-{model['name']}").run()
        np.testing.assert_allclose(rows(images, model["name"]), together[model["name"]], atol=1e-5)


def test_each_model_embeds_only_the_images_that_it_lacks(images, decodes):
    images.run()
    write_images(images.folder / "data/train", 2, seed=100)
    shutil.copy(images.folder / "data/train/cat/0100.png", images.folder / "data/train/owl/twin.png")
    decodes.clear()
    assert images.edit(models=[TINY, MODELS[3]]).run()["images_embedded"] == 6 + (IMAGES + 6)
    assert len(decodes) == IMAGES + 6 and set(decodes.values()) == {1}
    grown = {name: rows(images, name) for name in ("tiny", "vit")}
    images.edit(store="fresh").run()
    for name, values in grown.items():
        np.testing.assert_allclose(values, rows(images, name), atol=1e-5)
        np.testing.assert_array_equal(values[8], values[-1])


def test_models_that_do_not_fit_together_go_in_groups(images, decodes, monkeypatch):
    models = [TINY | {"name": f"seed{seed}", "arguments": {"seed": seed}} for seed in range(3)]
    monkeypatch.setattr(devices, "room_for_weights", lambda _: 4_500_000)  # each has 1.9 MB
    held, group = [], extractor_group.ExtractorGroup

    def recording(extractors):
        held.append(len(worker._cache.extractors))
        return group(extractors)

    monkeypatch.setattr(extractor_group, "ExtractorGroup", recording)
    assert images.edit(models=models).run()["images_embedded"] == 3 * IMAGES
    assert set(decodes.values()) == {2} and held == [2, 1] * 3


def test_each_failing_model_gets_its_own_error_and_the_others_finish(images):
    record = images.edit(models=[factory(images, "raises"), TINY, factory(images, "nan")]).run(may_fail=True)
    errors = {item["model"]: item["error"] for item in record["failed"] if item["dataset"] == "train"}
    assert errors.keys() == {"raises", "nan"} and errors["raises"] == "ValueError: this network is broken"
    assert "NaN or infinity" in errors["nan"] and "0000.png" in errors["nan"]
    assert "metrics" in steps(record, model="tiny")


class Pool(Workers):
    """Workers that are threads. With `deadly`, one dies of any task that has that factory's network."""

    count = 2

    def __init__(self, gpus=0, deadly=None):
        self._gpus, self._deadly, self.task_sizes = gpus, deadly, []

    @property
    def gpus(self):
        return self._gpus

    def map(self, function, calls, *, gpu=False):
        if function is planner.embed_task:
            self.task_sizes.append([len(task.blocks) for task, _ in calls])
            if any(item.source.name == self._deadly for item in calls[0][0].backbones):
                raise FarfieldError("Each worker that took this task died.")
        with ThreadPoolExecutor(2) as pool:
            yield from enumerate(pool.map(lambda call: function(*call), calls))


def test_a_model_that_kills_its_worker_is_found_and_the_others_finish(images):
    record = complete(images.edit(models=[TINY, factory(images)]).scan(), Pool(deadly="faulty:build"))
    assert {item["model"] for item in record["failed"]} == {"sound"}
    assert "metrics" in steps(record, model="tiny")


@pytest.mark.parametrize(("gpus", "sizes"), [(0, [1] * 20), (1, [8, 8, 4]), (2, [5, 4, 3, 2, 2, 1, 1, 1, 1])])
def test_a_gpus_tasks_span_blocks(images, gpus, sizes):
    ctx = RunContext(images.store, Pool(gpus))
    tasks = planner._group_into_tasks(list(range(20)), 2048, ctx)
    assert list(map(len, tasks)) == sizes and np.concatenate(tasks).tolist() == list(range(20))


def test_rows_keep_their_places_when_decoding_runs_ahead_across_blocks(images, monkeypatch):
    write_images(images.folder / "data/train", 50)
    monkeypatch.setattr(extractor_group, "decoding_workers", lambda _: 2)
    complete(images.edit(models=[factory(images)], betas=[0]).scan(), workers := Pool(gpus=1))
    worker.release_networks()
    assert workers.task_sizes[0] == [3]
    files = sorted(images.folder.glob("data/train/*/*.png"))
    expected = [np.asarray(Image.open(file)).mean((0, 1)) / 255 for file in files]
    np.testing.assert_allclose(rows(images, "sound"), expected, atol=1e-6)


def test_a_run_in_this_process_leaves_no_decoding_process(images, monkeypatch):
    started, process = [], loader.DecodingProcess
    monkeypatch.setattr(loader, "_MIN_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr(loader, "DecodingProcess", lambda *given: started.append(1) or process(*given))
    monkeypatch.setattr(extractor_group, "decoding_workers", lambda _: 1)
    before = set(psutil.Process().children())
    images.run()
    assert started and set(psutil.Process().children()) <= before


def test_tf32_and_fast_decoding_enter_the_key_and_compile_does_not(images, monkeypatch):
    compiled = []
    monkeypatch.setattr(extractor, "compiled", lambda network, *_: compiled.append(1) or network)
    assert cli("run", images.file, "--engine", "local", "--compile")[0] == 0 and compiled
    assert not images.plan()
    assert not images.edit(models=[TINY | {"precision": "float32", "decoding": "exact"}]).plan()
    for option in ({"precision": "tf32"}, {"decoding": "fast"}):
        assert images.edit(models=[TINY | option]).run()["images_embedded"] == IMAGES
    with pytest.raises(InputError, match="`decoding` has no meaning for a model with `factory`"):
        images.edit(models=[factory(images) | {"decoding": "fast"}]).plan()


@pytest.mark.parametrize("trained", [False, True])
def test_an_exported_detector_decodes_as_its_study_did(images, trained):
    files = sorted(images.folder.glob("data/val/*/*.png"))
    for number, file in enumerate(files):
        draw(number, number % 3, 64).resize((640, 520), Image.Resampling.NEAREST).save(file, "JPEG")
    model = {"name": "tiny", "training": {"arch": "small", "epochs": 1}} if trained else TINY
    images.edit(models=[model | {"decoding": "fast"}, model | {"name": "exact"}], betas=[0]).run()
    assert np.abs(rows(images, "tiny", "val") - rows(images, "exact", "val")).max() > 1e-5
    status, _, err = cli(
        "export",
        images.file,
        "-o",
        images.folder / "out",
        "--model",
        "tiny",
        "--detector",
        "md",
        "--accept",
        "0.5",
    )
    assert status == 0, err
    detector = farfield.load_detector(images.folder / "out")
    (embedded,) = detector.backbone.embed([[chunks.GivenPicture(file) for file in files]])
    np.testing.assert_allclose(embedded.layers[0], rows(images, "tiny", "val"), atol=2e-6)
    stored = [verdict.score for verdict in detector.score_embeddings(rows(images, "tiny", "val"))]
    with torch.no_grad():
        scores = detector.module()(torch.stack([detector.transform(file) for file in files]))
    np.testing.assert_allclose(scores, stored, rtol=1e-3)
