import copy
import functools
import os

import numpy as np
import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from farfield.anchoring import Anchored, draw_anchors, sensitivity
from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS, NetworkCard, build
from farfield.anchoring.batches import Augmented, flip_labels
from farfield.anchoring.options import Training
from farfield.anchoring.trainer import Trainer, learning_rate
from farfield.errors import InputError
from support import draw

IMAGES = torch.randn(10, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def tiny(name="test_resnet"):
    return timm.create_model(name, num_classes=4, **({"img_size": 32} if "vit" in name else {}))


def seen_inputs(model, count, anchors=None):
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for _ in range(count):
        model(IMAGES, anchors)
    return torch.stack(seen).split(3, 2)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_nfnet"])
def test_doubled_weights_reproduce_the_original_for_any_anchor(name):
    original = tiny(name).eval()
    model = Anchored(copy.deepcopy(original)).eval()
    for anchors in (torch.zeros(1, 3, 32, 32), 3 * torch.randn(10, 3, 32, 32)):
        torch.testing.assert_close(model(IMAGES, anchors), original(IMAGES), atol=1e-4, rtol=1e-4)


def test_exactly_every_fifth_batch_is_masked_with_the_residual_untouched():
    anchors = IMAGES.flip(0)
    shown, residuals = seen_inputs(Anchored(tiny(), alpha=0.2), 50, anchors)
    assert [step for step in range(50) if not shown[step].any()] == list(range(4, 50, 5))
    assert all(torch.equal(shown[step], anchors) for step in range(50) if step % 5 != 4)
    assert all(torch.equal(residual, IMAGES - anchors) for residual in residuals)


def test_masking_by_sample_and_never_at_inference():
    model = Anchored(tiny(), alpha=0.25, masking="sample")
    shown, _ = seen_inputs(model, 4)
    assert (~shown.flatten(2).any(2)).sum(1).tolist() == [2, 3, 2, 3]
    model.set_anchors(IMAGES[:1])
    assert seen_inputs(model.eval(), 4)[0].flatten(2).any(2).all()


def test_anchors_are_fresh_and_never_the_image_itself():
    numbered = torch.arange(8.0).view(8, 1, 1, 1)
    draws = [draw_anchors(numbered).flatten() for _ in range(20)]
    assert (
        all((found != numbered.flatten()).all() for found in draws)
        and len({tuple(d.tolist()) for d in draws}) > 10
    )


def test_a_prediction_is_the_mean_over_anchors_and_ignores_its_batch():
    model = Anchored(tiny())
    torch.nn.init.normal_(model.network.conv1[0].weight)
    with pytest.raises(InputError, match="set_anchors"):
        model.predict(IMAGES)
    model.set_anchors(IMAGES[:3])
    together, alone = model.predict(IMAGES), model.predict(IMAGES[7:8])
    assert model.training
    for name in ("logits", "embedding", "uncertainty"):
        torch.testing.assert_close(getattr(alone, name), getattr(together, name)[7:8], atol=1e-4, rtol=1e-4)
    each = torch.stack([model.eval()(IMAGES, anchor) for anchor in IMAGES[:3]]).detach()
    torch.testing.assert_close(together.logits, each.mean(0))
    torch.testing.assert_close(together.uncertainty, each.sigmoid().std(0).mean(1))


@pytest.mark.parametrize(
    "architecture",
    [
        *SMALL_IMAGE_NETWORKS,
        *("regnety_008_tv", "deit_tiny_patch16_224", "deit_small_patch16_224", "vit_base_patch16_224"),
        *(f"swinv2_{size}_window8_256" for size in ("tiny", "small", "base")),
    ],
)
def test_each_architecture_of_the_paper_takes_a_step(architecture):
    side = 64 if "swin" in architecture else 32
    model = Anchored(
        build(NetworkCard(architecture, ["a", "b"], {"input_size": [3, side, side]}, True)), alpha=0.2
    )
    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    before = first.weight.clone()
    torch.nn.functional.cross_entropy(model(torch.randn(2, 3, side, side)), torch.tensor([0, 1])).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert first.in_channels == 6 and not torch.equal(first.weight, before) and first.weight.isfinite().all()


def test_wrn_40_2_has_its_published_size():
    assert sum(weight.numel() for weight in SMALL_IMAGE_NETWORKS["wrn-40-2"](10).parameters()) == 2_243_546


def test_the_recipes():
    cifar = Training(arch="small").settings()
    rates = [learning_rate(cifar, epoch / 200) for epoch in (0, 59.9, 60, 120, 160)]
    assert rates == pytest.approx([0.1, 0.1, 0.02, 0.004, 0.0008])
    plain, anchored = (
        Training(arch="x", recipe="imagenet", anchoring=kind).settings() for kind in ("none", "ram")
    )
    assert anchored["epochs"] == plain["epochs"] + 20 and "alpha" not in plain
    sizes = [Training(arch="small").settings(images)["batch_size"] for images in (225, 2200, 50_000)]
    assert sizes == [16, 68, 128] and Training(arch="x", batch_size=200).settings(225)["batch_size"] == 200


def test_label_noise_flips_an_exact_seeded_share_to_other_classes():
    labels = np.arange(1000) % 4
    flipped = flip_labels(labels, 4, 0.3, 0)
    assert (flipped != labels).sum() == 300 and set(flipped) == {0, 1, 2, 3}
    assert (flipped == flip_labels(labels, 4, 0.3, 0)).all() and (
        flipped != flip_labels(labels, 4, 0.3, 1)
    ).any()


def trainer(device="cpu", **settings):
    config = {"input_size": [3, 24, 24], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0}
    card = NetworkCard("small", list("abc"), config, True)
    torch.manual_seed(0)
    full = Training(arch="small", anchoring="ram", epochs=3, batch_size=8, **settings).settings()
    return Trainer(
        build(card),
        card,
        full,
        lambda rows: [draw(row, row % 3) for row in rows],
        np.arange(26) % 3,
        torch.device(device),
    )


@pytest.mark.parametrize("recipe", ["cifar", "imagenet"])
def test_a_resumed_run_equals_an_uninterrupted_one(recipe):
    whole, first = trainer(recipe=recipe), trainer(recipe=recipe)
    while not whole.finished:
        whole.run_epoch()
    first.run_epoch()
    resumed = trainer(recipe=recipe)
    resumed.resume(first.checkpoint())
    while not resumed.finished:
        resumed.run_epoch()
    assert resumed.weights() == whole.weights() != first.weights()
    assert [epoch["loss"] for epoch in resumed.curve] == [epoch["loss"] for epoch in whole.curve]


def test_a_small_set_is_decoded_once_and_augmented_on_the_device():
    """A tensor on torch's `meta` device has no values, so any step that fetched one would raise."""
    opened, meta = [], torch.device("meta")

    def open_images(rows):
        opened.extend(rows)
        return [draw(row, 0) for row in rows]

    config = {"input_size": [3, 24, 24], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0}
    data = Augmented(open_images, 12, "cifar", config, meta)
    model = Anchored(tiny(), alpha=0.5, masking="sample")
    model(IMAGES)
    model.to(meta)
    for images in data.batches(np.arange(12).reshape(3, 4), (0,), workers=2):
        assert images.is_meta and images.shape == (4, 3, 24, 24)
        model(images).sum().backward()
    assert opened == list(range(12))


class Transfers(TorchDispatchMode):
    """Takes the `meta` device for a GPU, and records each `copy` to it and each `wait` for its values."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, aten = keywords or {}, torch.ops.aten
        inputs = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in inputs):
            if operation is aten._local_scalar_dense.default:
                self.events.append("wait")
                return 0
            if operation is aten._to_copy.default and keywords.get("device") == torch.device("cpu"):
                self.events.append("wait")
                return torch.zeros(inputs[0].shape)
        result = operation(*arguments, **keywords)
        if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(result)):
            is_copy = operation in (aten._to_copy.default, aten.copy_.default)
            from_host = any(tensor.is_cpu and (tensor.ndim or is_copy) for tensor in inputs)
            if from_host or operation is aten.lift_fresh.default:
                self.events.append("copy")
        return result


def test_the_transfers_are_noticed():
    values = torch.zeros(3, device="meta")
    with Transfers() as transfers:
        torch.ones(3).to("meta"), values[torch.tensor([0])], float(values[0]), values.tolist(), values + 1
    assert transfers.events == ["copy", "copy", "wait", "wait"]


@pytest.mark.parametrize(
    ("settings", "each_step"),
    [({}, []), ({"masking": "sample", "optimizer": "adamw"}, []), ({"recipe": "imagenet"}, ["copy"])],
)
def test_a_step_waits_for_nothing_and_copies_only_images_that_the_device_lacks(
    settings, each_step, monkeypatch
):
    monkeypatch.setattr("farfield.anchoring.trainer._STEPS_BETWEEN_CHECKS", 1)
    training = trainer("meta", **settings)
    with Transfers() as transfers:
        training.run_epoch(lambda _: transfers.events.append("step"))
    ends = [number for number, event in enumerate(transfers.events) if event == "step"]
    assert transfers.events[ends[0] + 1 : ends[-1] + 1] == [*each_step, "step"] * 2
    assert "wait" not in transfers.events[: ends[0]]


def open_unless_forked(log, rows):
    """Open images as from S3, whose client would hang in a fork of a process that has used it."""
    assert "FARFIELD_USED_S3" not in vars(os), "a forked worker"
    with log.open("a") as file:
        file.write(f"{os.getpid()}\n")
    if 8 in rows:
        raise InputError("8.png is cut short.")
    return [draw(row, 0) for row in rows]


def test_loader_workers_are_not_forked_and_serve_every_epoch(tmp_path, monkeypatch):
    config = {"input_size": [3, 24, 24], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0}
    data = Augmented(
        functools.partial(open_unless_forked, tmp_path / "log"), 8, "imagenet", config, torch.device("cpu")
    )
    epochs = [(np.arange(8).reshape(2, 4), (0,)), (np.arange(8).reshape(4, 2).T, (1,))]
    expected = [list(data.batches(*epoch, workers=0)) for epoch in epochs]
    monkeypatch.setattr(os, "FARFIELD_USED_S3", True, raising=False)
    torch.testing.assert_close([list(data.batches(*epoch, workers=1)) for epoch in epochs], expected)
    assert len(set((tmp_path / "log").read_text().split())) == 2
    with pytest.raises(InputError, match=r"^8\.png is cut short\.$"):
        list(data.batches(np.array([[7, 8]]), (2,), workers=1))


def test_the_trainer_masks_every_fifth_batch_and_anchors_on_other_images():
    training, seen = trainer(), []
    training._model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].split(3, 1)))
    while not training.finished:
        training.run_epoch()
    assert len(seen) == 9 and [step for step, (shown, _) in enumerate(seen) if not shown.any()] == [4]
    for shown, residuals in seen[:4] + seen[5:]:
        gaps = torch.cdist(shown.flatten(1), (shown + residuals).flatten(1))
        assert (gaps.amin(1) < 1e-3).all() and (gaps.diagonal() > 1).all()


def test_divergence_stops_clearly():
    wild = trainer(learning_rate=1e30)
    with pytest.raises(InputError, match=r"diverged in epoch 1.*learning_rate"):
        wild.run_epoch()


def test_sensitivity_of_a_planted_classifier():
    def classify(batch):  # sure and right until the pixels move
        return torch.stack(
            [20 * (1 - batch.flatten(1).std(1)).clamp(min=0) - 1e-3, torch.zeros(len(batch))], 1
        )

    curves = sensitivity(classify, torch.zeros(4, 3, 64, 64), torch.zeros(4), directions=2)
    assert len(curves) == 40 and (
        curves.query("strength == 0")[["entropy", "accuracy"]].round(4) == [0, 1]
    ).all(axis=None)
    assert curves.query("strength == 1")["entropy"].min() > 0.65
