"""A store must not go on serving a network that the checks would now refuse or correct."""

import argparse
import dataclasses

import pytest
import torch
import transformers

from farfield.features.networks import loading
from farfield.features.networks.conflicts import missed_fault
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import NetworkIdentity, TimmSource, TransformersSource
from support import save_checkpoint


def run_unchecked(study, monkeypatch, **changes):
    """Fill the store as a release without the check did, which loaded the network with these `changes`."""
    load = loading.load_network
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_network", lambda source: dataclasses.replace(load(source), **changes))
        patch.setattr("farfield.steps.networks.missed_fault", lambda *_: None)
        study.run()


def test_a_stored_checkpoint_is_refused_and_keeps_its_rows_if_the_study_confirms_them(images, monkeypatch):
    file = images.folder / "best.pt"
    torch.save({"model": save_checkpoint(file).state_dict(), "args": argparse.Namespace(std=[0.1])}, file)
    model = {"name": "m", "timm": "test_resnet", "checkpoint": "best.pt", "input_size": 32}
    note = (
        "the checkpoint was trained with `std: [0.1, 0.1, 0.1]`, but timm's `std: [0.5, 0.5, 0.5]` is used."
    )
    run_unchecked(images.edit(models=[model]), monkeypatch, conflicts=tuple, notes=[note])
    assert "the checkpoint's training settings were not used" in images.causes()
    (failure,) = images.run(may_fail=True)["failed"]
    assert "trained with `std: [0.1, 0.1, 0.1]`" in failure["error"]
    assert images.edit(models=[model | {"std": [0.5] * 3}]).run()["images_embedded"] == 0


def test_a_stored_cvt_is_embedded_again_by_its_class_token(images, monkeypatch):
    config = transformers.CvtConfig(embed_dim=[4, 8, 12], num_heads=[1, 1, 1], depth=[1, 2, 3])
    transformers.CvtModel(config).save_pretrained(images.folder / "net")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(images.folder / "net")
    mean = loading.check_feature
    with monkeypatch.context() as patch:
        patch.setattr(loading, "check_feature", lambda n, _, *a, **k: mean(n, Feature(pool="avg"), *a, **k))
        run_unchecked(images.edit(models=[{"name": "m", "hf": "./net"}]), monkeypatch)
    assert "its embedding was not its class token" in images.causes()
    assert images.run()["images_embedded"] == 42 and not images.plan()


@pytest.mark.parametrize(
    ("source", "feature", "embedding", "notes", "fault"),
    [
        (TransformersSource("a/b", preprocessing={"mean": [0] * 3}), Feature(), "", [], "preprocessing"),
        (TransformersSource("a/b", preprocessing={"input_size": 8}), Feature(), "", [], None),
        (TimmSource("a"), Feature(), "", ["2 tensors of the checkpoint left out: q.lora_A"], "adapter"),
        (TimmSource("a"), Feature(), "", ["2 tensors of the checkpoint left out: flora_head"], None),
        (TimmSource("a"), Feature("fc", "max"), "the output of `fc`", [], "`pool`"),
        (TimmSource("a"), Feature("x", "avg"), "", ["axis 1 of it is taken as the channels."], "axis"),
    ],
)
def test_the_faults_that_a_record_shows(source, feature, embedding, notes, fault):
    identity = NetworkIdentity(source.kind, "a", {}, "", {"do_resize": True}, "float32")
    found = missed_fault(source, identity, feature, embedding, notes)
    assert fault in found if fault else found is None
