import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

from farfield.errors import InputError
from farfield.features.extraction.chunks import GivenPicture
from farfield.features.extraction.extractor import Extractor
from farfield.features.networks.loading import identify, load_expected, load_network, resolve
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TimmSource, TransformersSource
from farfield.steps.core.workers import Workers
from farfield.study import load_study
from farfield.study.inputs import scan_inputs
from support import TINY, cli, complete, draw, embed_images, save_checkpoint, steps, write_images

PICTURES = [draw(seed, seed, 48) for seed in range(7)]
CPU = torch.device("cpu")


def embed(network, *features, **options):
    return embed_images(
        Extractor(network, features or [Feature()], CPU, **options), list(map(GivenPicture, PICTURES))
    )


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_embeddings_and_logits_equal_plain_timms(tmp_path, name, freeze):
    model = timm.create_model(name, num_classes=7).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    with torch.no_grad():
        batch = torch.stack([transform(image) for image in PICTURES])
        expected, logits = model.forward_head(model.forward_features(batch), pre_logits=True), model(batch)
    source = TimmSource(name, str(tmp_path / "w.pt"))
    network = load_network(source)
    weight, bias = resolve(source, network, Feature()).head
    (rows,) = embed(network, freeze=freeze)
    np.testing.assert_allclose(rows, expected, atol=1e-4)
    np.testing.assert_allclose(rows @ weight.T + bias, logits, atol=1e-4)


def test_a_frozen_network_serves_later_batches_and_other_sizes():
    network = load_network(TimmSource("test_resnet", pretrained=False, preprocessing={"input_size": 48}))
    features = [Feature(), Feature("layer2", "max")]
    frozen, plain = (Extractor(network, features, CPU, freeze=freeze) for freeze in (True, False))
    for seed, count in enumerate([8, 8, 2, 7, 8]):
        batch = torch.randn(count, 3, 48, 48, generator=torch.Generator().manual_seed(seed))
        torch.testing.assert_close(frozen.run(batch), plain.run(batch), atol=1e-5, rtol=0)
    assert frozen._forward is not frozen._embedder and not torch.jit.onednn_fusion_enabled()


def test_pooling_and_layers():
    network = load_network(TimmSource("test_vit", pretrained=False, preprocessing={"input_size": 48}))
    batch, model = torch.stack([network.transform(image) for image in PICTURES]), network.module
    with torch.no_grad():
        tokens, early = (
            model.forward_features(batch),
            model.forward_intermediates(batch, indices=[2], intermediates_only=True)[0],
        )
    found = embed(
        network, Feature(pool="token"), Feature(pool="avg"), Feature(pool="max"), Feature("blocks.2", "avg")
    )
    for rows, expected in zip(
        found, (tokens[:, 0], tokens[:, 1:].mean(1), tokens[:, 1:].amax(1), early.mean((2, 3))), strict=True
    ):
        np.testing.assert_allclose(rows, expected, atol=1e-5)
    with pytest.raises(InputError, match=r"Did you mean 'blocks.2'"):
        embed(network, Feature("block.2", "avg"))


def test_maps_with_channels_last_and_networks_with_two_heads():
    swin = TimmSource(
        "swin_tiny_patch4_window7_224",
        pretrained=False,
        arguments={"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 8},
    )
    default, pooled = embed(load_network(swin), Feature(), Feature(pool="avg"))
    np.testing.assert_allclose(pooled, default, atol=1e-5)
    distilled = TimmSource("deit_tiny_distilled_patch16_224", pretrained=False, arguments={"depth": 1})
    found = resolve(distilled, load_network(distilled), Feature())
    assert (found.width, found.head) == (192, None)


@pytest.mark.parametrize("form", ["safetensors", "state_dict", "model", "module.", "headless"])
def test_checkpoints_as_people_save_them(tmp_path, form):
    file = tmp_path / "w"
    state = save_checkpoint(file, classes=5).state_dict()
    (expected,) = embed(load_network(TimmSource("test_resnet", str(file))))
    if form == "safetensors":
        safetensors.torch.save_file(state, file)
    elif form == "module.":
        torch.save({"state_dict": {f"module._orig_mod.{name}": value for name, value in state.items()}}, file)
    elif form == "headless":
        torch.save({name: value for name, value in state.items() if not name.startswith("fc.")}, file)
    else:
        torch.save({form: state, "epoch": 3, "args": argparse.Namespace(lr=0.1)}, file)
    network = load_network(TimmSource("test_resnet", str(file)))
    assert network.module.num_classes == (0 if form == "headless" else 5)
    np.testing.assert_array_equal(embed(network)[0], expected)


def test_weights_that_do_not_load_are_an_error(tmp_path):
    file = tmp_path / "w.pt"
    model = save_checkpoint(file)
    source = TimmSource("test_resnet", str(file))
    recorded = identify(source, load_network(source))
    save_checkpoint(file, seed=1)
    with pytest.raises(InputError, match="other weights"):
        load_expected(source, recorded, None)
    partial = {name: value for name, value in model.state_dict().items() if name != "bn1.bias"}
    for content, message in (
        (partial, r"1 missing tensor \(bn1.bias\)"),
        (model, "does not unpickle"),
        ({"epoch": 1}, "Cannot find the weights"),
    ):
        torch.save(content, file)
        with pytest.raises(InputError, match=message):
            load_network(source)


def test_a_misspelt_timm_name_is_caught_before_any_work(images):
    with pytest.raises(InputError, match=r"Did you mean 'resnet18.a1_in1k'"):
        images.edit(models=["resnet18.a1_in1j"]).run()
    assert not (images.folder / "store").exists()
    record = images.edit(models=["resnet18.a1_in1j", TINY]).run(may_fail=True)
    assert [item["model"] for item in record["failed"]] == ["resnet18.a1_in1j"] and "metrics" in steps(
        record, model="tiny"
    )


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SMALL | {"image_size": 32, "patch_size": 8}


def transformers_model(kind):
    t = transformers
    cropping = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    if kind == "dinov2":
        return (
            t.Dinov2Model(t.Dinov2Config(**VISION)),
            t.BitImageProcessor(**cropping),
            lambda m, x: m(x).pooler_output,
        )
    if kind == "vit":
        model = t.ViTForImageClassification(t.ViTConfig(**VISION, num_labels=3))
        return (
            model,
            t.ViTImageProcessor(size={"height": 32, "width": 32}),
            lambda m, x: m.vit(x).last_hidden_state[:, 0],
        )
    if kind == "resnet":
        model = t.ResNetForImageClassification(
            t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
        )
        return (
            model,
            t.ConvNextImageProcessor(size={"shortest_edge": 32}),
            lambda m, x: m.resnet(x).pooler_output.flatten(1),
        )
    model = t.CLIPModel(t.CLIPConfig(text_config=SMALL, vision_config=VISION, projection_dim=12))
    return (
        model,
        t.CLIPImageProcessor(**cropping),
        lambda m, x: m.visual_projection(m.vision_model(x).pooler_output),
    )


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet", "clip"])
def test_transformers_models_equal_plain_transformers(tmp_path, kind):
    model, processor, plain = transformers_model(kind)
    model.eval().save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = plain(model, processor(images=PICTURES, return_tensors="pt")["pixel_values"])
    source = TransformersSource(str(tmp_path))
    network = load_network(source)
    assert (resolve(source, network, Feature()).head is not None) == (kind in ("vit", "resnet"))
    np.testing.assert_allclose(embed(network)[0], expected, atol=1e-5)
    larger = load_network(TransformersSource(str(tmp_path), preprocessing={"input_size": 48}))
    assert larger.transform(PICTURES[0]).shape == (3, 48, 48) and embed(larger)[0].shape == expected.shape


FACTORY = """
import torch, torchvision

def build():
    return torch.nn.AdaptiveAvgPool2d({size}), torchvision.transforms.ToTensor()
"""


def test_a_users_own_network_and_edits_to_it(images):
    (images.folder / "my_nets.py").write_text(FACTORY.format(size=1))
    images.edit(models=[{"name": "mine", "factory": "my_nets:build"}]).run()
    expected = np.asarray(Image.open(images.folder / "data/val/cat/5000.png")).mean((0, 1)) / 255
    np.testing.assert_allclose(images.results().features("mine", "val").embedding[0], expected, atol=1e-6)
    (images.folder / "my_nets.py").write_text(FACTORY.format(size=2))
    assert (
        images.run()["images_embedded"] == 42
        and images.results().features("mine", "val").sizes["feature"] == 12
    )


def test_fetch_needs_no_images(images):
    model, processor, _ = transformers_model("dinov2")
    model.save_pretrained(images.folder / "net"), processor.save_pretrained(images.folder / "net")
    status, out, _ = cli("fetch", images.edit(models=[{"name": "local", "hf": "./net"}], train="absent").file)
    assert status == 0 and "local" in out


def test_the_threads_of_one_worker_do_not_mix_up_their_layers(images):
    class Threads(Workers):
        count = 4

        def map(self, function, calls, gpu=False):
            with ThreadPoolExecutor(4) as pool:
                yield from enumerate(pool.map(lambda call: function(*call), calls))

    write_images(images.folder / "data/train", 100)
    inputs = scan_inputs(load_study(images.edit(models=[TINY | {"layer": "layer2"}]).file))
    complete(inputs, Threads())
    threaded = images.results().features("tiny", "train").embedding.values
    images.edit(store="alone").run()
    np.testing.assert_allclose(threaded, images.results().features("tiny", "train").embedding, atol=1e-5)
