"""A store and exports that release 0.1.0 made under transformers 5.17, some of them with wrong features."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch

import farfield
from compatibility.fixtures import load_export, unpack
from farfield.errors import InputError
from farfield.features.networks import from_timm
from farfield.steps.core.base import RunContext
from farfield.steps.networks import Resolve
from support import Study, do_only, draw, steps

RIGHT = ["dino", "swiglu", "vit", "logits"]
WRONG = ["wrong-jepa", "wrong-head"]


@pytest.fixture
def folder(tmp_path):
    return unpack("transformers-5.17", tmp_path)


def scores(export, folder):
    return [verdict.score for verdict in load_export(export).score(sorted(folder.glob("odd/*/*")))]


@pytest.mark.parametrize("name", RIGHT + WRONG)
def test_an_old_export_embeds_as_it_was_fitted(folder, name, caplog):
    expected = json.loads((folder / "scores.json").read_text())[name]
    np.testing.assert_allclose(scores(folder / "exports" / name, folder), expected, rtol=1e-3)
    # An export does not record `head_classes`, so any factory that ends in a linear layer draws the warning.
    assert ("embeds as it did then" in caplog.text) == (name in (*WRONG, "logits"))


def test_the_same_values_in_other_places_are_refused(folder):
    file = folder / "exports/dino/backbone/model.safetensors"
    tensors = safetensors.torch.load_file(file)
    query, key = (f"encoder.layer.0.attention.attention.{part}.weight" for part in ("query", "key"))
    safetensors.torch.save_file(tensors | {query: tensors[key], key: tensors[query]}, file)
    with pytest.raises(InputError, match="other weights"):
        scores(folder / "exports/dino", folder)


def test_an_old_store_embeds_only_its_wrong_features_again(folder, caplog):
    study = Study(folder / "study.yaml")
    before = {name: study.results().features(name, "val").embedding.values for name in RIGHT + WRONG}
    causes = {line.model: line.why for line in study.plan() if line.step == "resolve"}
    assert "did not check networks" in causes["dino"] and "input of its head" in causes["wrong-head"]
    do_only(Resolve, study, RunContext(study.store))  # the checks alone
    causes = {line.model: line.why for line in study.plan() if line.step == "embed"}
    assert set(causes) == set(WRONG) and "no class token" in causes["wrong-jepa"]
    record = study.run()
    assert {item["model"] for item in record["computed"] if item["step"] == "embed"} == set(WRONG)
    assert record["images_embedded"] == 2 * 26 and not study.plan()
    assert {note.partition(":")[0] for note in record["notes"] if "0.1.0 are wrong" in note} == set(WRONG)
    after = {name: study.results().features(name, "val").embedding.values for name in RIGHT + WRONG}
    assert all(np.array_equal(after[name], before[name]) for name in RIGHT)
    assert not np.allclose(after["wrong-jepa"], before["wrong-jepa"], atol=0.01)
    assert (before["wrong-head"].shape[1], after["wrong-head"].shape[1]) == (2, 5)

    draw(0, size=8).save(folder / "odd/cat/new.png")  # workers accept the networks under today's transformers
    assert study.run()["images_embedded"] == 5  # the two factories share a pass
    for name in WRONG:
        caplog.clear()
        farfield.export(
            study.file, folder / "new", model=name, detector="md", beta=0, accept=0.75, weights=True
        )
        stored = study.results().scores(name, "odd").sel(detector="md", beta=0)
        np.testing.assert_allclose(scores(folder / "new", folder), stored, rtol=1e-3)
        assert "embeds as it did then" not in caplog.text


def test_a_hub_model_is_checked_at_the_commit_that_the_release_pinned(images, monkeypatch):
    study = images.edit(models=[{"name": "hub", "timm": "test_resnet", "input_size": 32}])
    asked_for = []

    def create(source):
        asked_for.append(source.revision)
        return seeded(dataclasses.replace(source, pretrained=False))[
            0
        ], source.revision or f"latest-{len(asked_for)}"

    seeded = from_timm.create
    monkeypatch.setattr(from_timm, "create", create)
    with monkeypatch.context() as release:
        release.setattr(Resolve, "version", 1)
        study.run()
    assert steps(study.run()) == {"resolve"}
    assert asked_for[0] is None and set(asked_for[1:]) == {"latest-1"}
