"""Checkpoints as people save them: each loads the right tensors, or the message names the true cause."""

import argparse
import datetime
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from farfield.errors import InputError
from farfield.features.networks.loading import load_network, resolve
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TimmSource
from farfield.study import load_study
from support import draw


def state(seed, **arguments):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", **{"num_classes": 3} | arguments).state_dict()


RAW, AVERAGED = state(0), state(1)


def under(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


@pytest.fixture
def load(tmp_path):
    def load(content, name="test_resnet", **options):
        file = tmp_path / "best.pt"
        if isinstance(content, bytes):
            file.write_bytes(content)
        else:
            torch.save(content, file)
        return load_network(TimmSource(name, str(file), **options))

    return load


def holds(network, tensors):
    loaded = network.module.state_dict()
    return loaded.keys() == tensors.keys() and all(loaded[name].equal(tensors[name]) for name in loaded)


@pytest.mark.parametrize(
    ("prefix", "stray"),
    [
        ("model.", "criterion.weight"),
        ("module.", "n_averaged"),
        ("module.encoder_q.", "module.queue"),
        ("learner._orig_mod.trunk.0.", "learner.projector.fc.weight"),
        ("", "temperature"),
    ],
)
def test_any_prefix_loads_and_stray_tensors_are_named(load, prefix, stray):
    network = load({"state_dict": under(prefix, RAW) | {stray: torch.ones(7)}})
    assert holds(network, RAW)
    (note,) = network.notes
    assert "1 tensor" in note and stray.removeprefix("module.") in note


def test_any_entry_loads_without_a_note(load):
    wrapped_inside = {name.replace("layer1.", "layer1.module."): value for name, value in RAW.items()}
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(2)}}}
    network = load({"student": wrapped_inside | {"conv1.total_ops": torch.ones(1)}, "optimizer": optimizer})
    assert holds(network, RAW) and not network.notes and network.entry == "student"


def test_averaged_weights_are_mentioned_and_can_be_chosen(load):
    content = {"state_dict_ema": under("module.", AVERAGED), "state_dict": RAW}
    network = load(content)
    assert holds(network, RAW) and "`weights: state_dict_ema` would choose" in network.notes[0]
    chosen = load(content, weights="state_dict_ema")
    assert holds(chosen, AVERAGED) and not chosen.notes
    with pytest.raises(InputError, match=r"no weights under 'ema'.*`state_dict_ema`"):
        load(content, weights="ema")


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": under("module.encoder_q.", RAW) | under("module.encoder_k.", AVERAGED)},
        {"encoder_q": RAW, "encoder_k": AVERAGED},
    ],
)
def test_two_networks_of_equal_standing_are_refused_until_one_is_chosen(load, content):
    with pytest.raises(InputError, match=r"2 networks.*Choose one, as in `weights: \S*encoder_q`"):
        load(content)
    assert holds(load(content, weights="encoder_q"), RAW)
    assert holds(load(content, weights="encoder_k"), AVERAGED)


def test_weights_needs_a_checkpoint(tmp_path):
    with pytest.raises(InputError, match="Give a file as `checkpoint`"):
        load_study({"name": "s", "models": [{"timm": "resnet18", "weights": "a.pt"}]}, tmp_path)


def test_a_deeper_networks_checkpoint_is_refused_though_it_has_every_tensor(load):
    with pytest.raises(InputError, match=r"unexpected tensors \(layer2.1.conv1.weight"):
        load(under("encoder.", state(0, layers=(1, 2, 1, 1))))


def test_a_projection_head_is_left_out(load):
    trunk = state(0, num_classes=0)
    network = load(trunk | {"fc.0.weight": torch.ones(4, 96), "fc.2.weight": torch.ones(2, 4)})
    assert holds(network, trunk) and network.head is None and "fc.0.weight" in network.notes[0]


@pytest.mark.parametrize("zipped", [True, False])
def test_metrics_and_paths_beside_the_weights_are_skipped(tmp_path, zipped):
    extras = {"best": np.mean([0.5, 0.7]), "losses": np.arange(3.0), "at": datetime.datetime(2020, 1, 1)}
    content = {"model": RAW, "args": argparse.Namespace(output=Path("runs"), mean=np.ones(3)), **extras}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    assert holds(load_network(TimmSource("test_resnet", str(tmp_path / "w.pt"))), RAW)


def test_other_objects_are_named_and_never_unpickled(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    with pytest.raises(InputError, match=r"Python objects besides tensors \(\S+\)"):
        load({"model": RAW, "extra": MakesFolder()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:77\nsize 44000000\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Quota exceeded</title>", "a web page"),
        (b"PK\x03\x04 and no more", "cut short"),
        (b"", "is empty"),
        ([torch.ones(2)], "no named tensors"),
    ],
)
def test_files_that_are_not_weights(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_torchscript_is_refused_with_advice_that_works(load, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model, torch.zeros(1, 3, 32, 32), check_trace=False).save(tmp_path / "traced.pt")
        converted = torch.jit.load(tmp_path / "traced.pt").state_dict()
    with pytest.raises(InputError, match=r"TorchScript.*torch.jit.load\(FILE\).state_dict\(\)"):
        load((tmp_path / "traced.pt").read_bytes())
    assert holds(load(converted), model.state_dict())


@pytest.mark.parametrize("arguments", [{}, {"in_chans": 1}])
def test_a_network_with_one_channel_gets_grey_images(load, arguments):
    changes = {"input_size": 24, "crop_pct": 1.0, "mean": [0.2] * 3, "std": [0.5] * 3}
    network = load(state(0, in_chans=1), arguments=arguments, preprocessing=changes)
    expected = (np.asarray(draw(0).convert("L")) / 255 - 0.2) / 0.5
    np.testing.assert_allclose(network.transform(draw(0)), expected[None], atol=1e-6)
    assert resolve(TimmSource("test_resnet"), network, Feature()).head
    with pytest.raises(InputError, match="takes 4 channels"):
        load(state(0, in_chans=4), arguments={"in_chans": 4})


@pytest.mark.parametrize(
    ("saved", "advice", "choice"),
    [
        ({"img_size": 48, "crop_pct": None}, "`input_size: 48`", {"preprocessing": {"input_size": 48}}),
        ({"mean": [0.1, 0.2, 0.3]}, "`mean: [0.1, 0.2, 0.3]`", {"preprocessing": {"mean": [0.5] * 3}}),
        ({"gp": "max"}, "`arguments: {global_pool: max}`", {"arguments": {"global_pool": "max"}}),
        (
            {"model_kwargs": {"act_layer": "gelu"}},
            "`arguments: {act_layer: gelu}`",
            {"arguments": {"act_layer": "gelu"}},
        ),
    ],
)
def test_saved_settings_that_differ_are_refused_until_the_study_chooses(load, saved, advice, choice):
    content = {"state_dict": RAW, "args": argparse.Namespace(**{"model": "test_resnet", "gp": "avg"} | saved)}
    with pytest.raises(InputError, match=re.escape(f"trained with {advice}")):
        resolve(TimmSource("test_resnet"), load(content), Feature())
    assert not resolve(TimmSource("test_resnet"), load(content, **choice), Feature()).notes


def test_another_architecture_with_the_same_tensors_is_refused(load):
    network = load({"state_dict": RAW, "args": argparse.Namespace(model="resnet18")})
    with pytest.raises(InputError, match="trained as `timm: resnet18`"):
        resolve(TimmSource("test_resnet"), network, Feature())


def test_an_adapter_among_the_tensors_is_refused(load):
    spare = {f"projector.{number}": torch.ones(1) for number in range(4)} | {"fc1.lora_A": torch.ones(2, 96)}
    with pytest.raises(InputError, match=r"fc1.lora_A.*Merge it"):
        resolve(TimmSource("test_resnet"), load(RAW | spare), Feature())


@pytest.mark.parametrize(
    "options",
    [
        {"arguments": {"pretrained_cfg_overlay": {"mean": [0.1, 0.1, 0.1]}}},
        {"arguments": {"pretrained_cfg_overlay": {"file": "mine.pt"}}, "pretrained": False},
        {"arguments": {"pretrained_cfg": "a2_in1k"}},
        {"arguments": {"checkpoint_path": "mine.pt"}, "pretrained": False},
    ],
)
def test_timms_own_ways_to_choose_weights_are_refused(options):
    with pytest.raises(InputError, match="Give local weights as `checkpoint:`"):
        load_study({"models": [{"timm": "resnet18", **options}], "train": "a", "val": "b"})


def test_a_position_embedding_of_another_size_points_to_the_saved_size(load):
    tensors = timm.create_model("test_vit", img_size=32).state_dict()
    with pytest.raises(InputError, match=r"pos_embed is \(1, 5, 64\).*`input_size: 32`"):
        load({"state_dict": tensors, "args": argparse.Namespace(img_size=32)}, "test_vit")
