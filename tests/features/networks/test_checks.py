"""What `resolve` measures and refuses. Expected rows come from the libraries' own outputs."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import transforms

from farfield.errors import InputError
from farfield.features.networks.description import describe_preprocessing
from farfield.features.networks.loading import load_network, resolve
from farfield.features.networks.network import Embedder, Network
from farfield.features.networks.options import INNER, Feature
from farfield.features.networks.sources import FactorySource, TimmSource, TransformersSource
from support import draw

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIZES |= {"image_size": 32, "patch_size": 16}
AVERAGE = Feature(pool="avg")


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def resolve_and_embed(source, feature=Feature(), network=None):  # noqa: B008
    """The record, the network, a batch of images and their rows."""
    network = network or load_network(source)
    resolved = resolve(source, network, feature)
    images = torch.stack([network.transform(draw(seed, seed, 32)) for seed in range(3)])
    return resolved, network.module, images, Embedder(network, [resolved.feature])(images)[0]


def output_of(model, layer, images):
    outputs = []
    with model.get_submodule(layer).register_forward_hook(
        lambda _, __, output: outputs.append(output.clone())
    ):
        model(images)
    return outputs[0]


def saved(model, folder, processor=None, **options):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **processor or {}).save_pretrained(
        folder
    )
    return TransformersSource(str(folder), **options)


def random_timm(name, size, **arguments):
    return TimmSource(name, pretrained=False, arguments=arguments, preprocessing={"input_size": size})


def from_factory(module, feature=Feature(), transform=None, **options):  # noqa: B008
    transform = transform or transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    network = Network(module.eval(), lambda images: (None, module(images)), transform, "build", {})
    return resolve_and_embed(FactorySource("mine:build", **options), feature, network)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_class_names_follow_their_numbers_not_their_order_in_the_config(tmp_path):
    names = [f"moth{number}" for number in range(12)]
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, num_labels=12))
    model.config.id2label = {str(number): name for number, name in enumerate(names)}
    source = saved(model, tmp_path)
    config = (tmp_path / "config.json").read_text()
    assert config.index('"10": "moth10"') < config.index('"2": "moth2"')
    assert resolve_and_embed(source)[0].head_classes == names


def test_a_masked_autoencoder_is_refused_with_advice_that_works(tmp_path):
    source = saved(transformers.ViTMAEModel(transformers.ViTMAEConfig(**SIZES)), tmp_path)
    with pytest.raises(InputError, match=r"Two passes.*differ.*`arguments: {mask_ratio: 0}`"):
        resolve_and_embed(source)
    _, model, images, rows = resolve_and_embed(TransformersSource(source.name, arguments={"mask_ratio": 0}))
    torch.testing.assert_close(rows, model(images).last_hidden_state[:, 0])
    assert model(images).last_hidden_state.shape[1] == 5


@pytest.mark.parametrize(
    ("last", "transform", "message"),
    [
        (Apply(lambda rows: nn.functional.dropout(rows, 0.1)), None, "Two passes"),
        (Apply(lambda rows: rows - rows.mean(0)), None, "other images in its batch"),
        (Apply(lambda rows: rows / 0), None, "NaN or infinity"),
        (nn.Conv2d(1, 2, 1), None, "fails on a test image"),
        (
            nn.Identity(),
            transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()]),
            "random crops",
        ),
        (nn.Identity(), np.asarray, "must return a tensor"),
    ],
)
def test_networks_whose_rows_would_mean_nothing_are_refused(last, transform, message):
    with pytest.raises(InputError, match=message):
        from_factory(nn.Sequential(nn.Flatten(), last), transform=transform)


def test_without_a_class_token_the_embedding_is_the_mean(tmp_path):
    jepa = transformers.IJepaModel(transformers.IJepaConfig(**SIZES))
    resolved, model, images, rows = resolve_and_embed(saved(jepa, tmp_path / "jepa"))
    torch.testing.assert_close(rows, model(images).last_hidden_state.mean(1))
    assert "no class token" in resolved.correction
    sizes = {"depths": [1] * 4, "hidden_sizes": [4, 4, 8, 12], "num_attention_heads": [1] * 4}
    segformer = transformers.SegformerModel(transformers.SegformerConfig(**sizes))
    _, model, images, rows = resolve_and_embed(saved(segformer, tmp_path / "segformer"))
    torch.testing.assert_close(rows, model(images).last_hidden_state.mean((2, 3)))


@pytest.mark.parametrize(
    ("kind", "options", "prefix", "is_corrected"),
    [
        ("ViT", {}, 1, False),
        ("DeiT", {}, 2, True),
        ("Dinov2WithRegisters", {"num_register_tokens": 4}, 5, False),
        ("DINOv3ViT", {"num_register_tokens": 4}, 5, None),  # 9 tokens, which could pass for 3 x 3 patches
    ],
)
def test_the_mean_leaves_out_every_prefix_token(tmp_path, kind, options, prefix, is_corrected):
    config = getattr(transformers, f"{kind}Config")(**SIZES, **options)
    source = saved(getattr(transformers, f"{kind}Model")(config), tmp_path)
    resolved, model, images, rows = resolve_and_embed(source, AVERAGE)
    tokens = model(images).last_hidden_state
    torch.testing.assert_close(rows, tokens[:, prefix:].mean(1))
    assert is_corrected is None or (resolved.feature != AVERAGE) == is_corrected
    resolved, _, _, rows = resolve_and_embed(source, Feature(pool="token"))
    torch.testing.assert_close(rows, tokens[:, 0])
    assert resolved.correction is None


def test_a_transformers_model_with_one_channel_and_folders_that_lack_a_file(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(**SIZES, num_channels=1))
    source = saved(model, tmp_path, {"image_mean": [0.5], "image_std": [0.5]})
    images = resolve_and_embed(source)[2]
    np.testing.assert_allclose(images[0, 0], np.asarray(draw(0, 0, 32).convert("L")) / 127.5 - 1, atol=1e-6)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        load_network(source)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="no image processor"):
        load_network(source)


def vit():
    return transformers.ViTModel(transformers.ViTConfig(**SIZES))


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        ("do_normalize", {"mean": [0.4] * 3}),
        ("do_normalize", {"std": [0.2] * 3}),
        ("do_resize", {"input_size": 48}),
    ],
)
def test_preprocessing_that_the_processor_leaves_out_is_refused(tmp_path, step, changes):
    with pytest.raises(InputError, match=f"`{min(changes)}:` has no effect.*`{step}`"):
        resolve_and_embed(saved(vit(), tmp_path, {step: False}, preprocessing=changes))


def test_an_adapter_is_refused_beside_its_network_and_alone(tmp_path):
    source = saved(vit(), tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match=r"adapter beside its network\. Merge it"):
        resolve_and_embed(source)
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match=r"adapter, and no network\. Merge it"):
        resolve_and_embed(source)


def test_a_processor_loads_under_its_old_name_and_no_other_stands_in_for_it(tmp_path):
    source, file = saved(vit(), tmp_path), tmp_path / "preprocessor_config.json"
    expected, settings = resolve_and_embed(source)[3], json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"image_processor_type": "ViTFeatureExtractor"}))
    assert resolve_and_embed(source)[3].equal(expected)
    file.write_text(json.dumps(settings | {"image_processor_type": "MyImageProcessor"}))
    with pytest.raises(InputError, match="is a MyImageProcessor, which transformers does not have"):
        load_network(source)


@pytest.mark.parametrize("kind", ["TimmWrapperForImageClassification", "TimmWrapperModel"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_network_that_transformers_saved(tmp_path, kind, name):
    settings = timm.get_pretrained_cfg(name).to_dict() | {"mean": [0.25] * 3}
    config = transformers.TimmWrapperConfig(architecture=name, num_labels=3, pretrained_cfg=settings)
    getattr(transformers, kind)(config).save_pretrained(tmp_path)
    source = TransformersSource(str(tmp_path))
    network = load_network(source)
    resolved, model, images, rows = resolve_and_embed(source, network=network)
    last_map = model.timm_model.forward_features(images)
    torch.testing.assert_close(rows, model.timm_model.forward_head(last_map, pre_logits=True))
    assert (resolved.head is not None) == kind.endswith("Classification")
    assert "mean 0.25 0.25 0.25" in describe_preprocessing(network.preprocessing)
    mean = last_map[:, 1:].mean(1) if name == "test_vit" else last_map.mean((2, 3))
    torch.testing.assert_close(resolve_and_embed(source, AVERAGE, network)[3], mean)


@pytest.mark.parametrize("kind", ["CvtModel", "CvtForImageClassification"])
def test_a_class_token_that_comes_apart_from_the_last_map(tmp_path, kind):
    config = transformers.CvtConfig(embed_dim=[4, 8, 12], num_heads=[1, 1, 1], depth=[1, 2, 3])
    source = saved(getattr(transformers, kind)(config), tmp_path)
    _, model, images, rows = resolve_and_embed(source, Feature(pool="token"))
    output = model.base_model(images)
    torch.testing.assert_close(rows, output.cls_token_value[:, 0])
    torch.testing.assert_close(resolve_and_embed(source, AVERAGE)[3], output.last_hidden_state.mean((2, 3)))
    resolved, _, _, default = resolve_and_embed(source)
    assert default.equal(rows) if kind == "CvtModel" else resolved.head


def test_a_network_that_takes_patches_is_refused_with_its_inputs(tmp_path):
    config = transformers.Siglip2VisionConfig(**SIZES, num_patches=4)
    transformers.Siglip2VisionModel(config).save_pretrained(tmp_path)
    transformers.Siglip2ImageProcessor(patch_size=16, max_num_patches=4).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"needs pixel_values, .*spatial_shapes.*`factory:`"):
        resolve_and_embed(TransformersSource(str(tmp_path)))


def test_the_channels_of_a_cube_are_measured_or_it_is_refused():
    layers = nn.Conv2d(3, 8, 1), Apply(lambda maps: maps.movedim(1, 3)), nn.Flatten(), nn.Linear(512, 2)
    _, model, images, rows = from_factory(nn.Sequential(*layers), Feature("1", "avg"))
    torch.testing.assert_close(rows, model[0](images).mean((2, 3)))
    with pytest.raises(InputError, match="cannot tell the channels from the positions"):
        from_factory(nn.Sequential(nn.AdaptiveAvgPool2d(8), *layers), Feature("2", "avg"))


def test_pooling_a_vector_is_refused():
    with pytest.raises(InputError, match="`pool: max` has no effect"):
        from_factory(classifier(), Feature("2", "max"))


SWIN = random_timm("swin_tiny_patch4_window7_224", 56, depths=[1, 1], num_heads=[1, 2], embed_dim=8)


@pytest.mark.parametrize(
    ("source", "layer", "positions", "is_corrected"),
    [
        (random_timm("test_convnext", 64), "stages.2.blocks.0.mlp", (1, 2), True),
        (random_timm("test_convnext", 64), "stages.2.blocks.0", (2, 3), False),
        (random_timm("test_convnext", 64, dims=[16] * 4), "stages.0.blocks.0.mlp", (1, 2), True),  # a cube
        (random_timm("test_convnext", 64, dims=[16] * 4), "stages.0", (2, 3), False),
        (SWIN, "patch_embed.proj", (2, 3), True),
        (SWIN, "layers.0", (1, 2), False),
        (
            random_timm("deit_tiny_patch16_224", 32, depth=1),
            "patch_embed",
            1,
            True,
        ),  # before the class token joins
        (random_timm("mixer_s16_224", 48), "blocks.0.mlp_tokens", 2, True),
    ],
)
def test_positions_are_pooled_and_channels_kept(source, layer, positions, is_corrected):
    resolved, model, images, rows = resolve_and_embed(source, Feature(layer, "avg"))
    torch.testing.assert_close(rows, output_of(model, layer, images).mean(positions))
    assert (resolved.feature != Feature(layer, "avg")) == is_corrected == bool(resolved.correction)


def test_layers_that_cannot_be_pooled_are_refused():
    with pytest.raises(InputError, match="first axis is not the batch"):
        resolve_and_embed(SWIN, Feature("layers.0.blocks.0.attn", "avg"))
    registers_only = random_timm("test_vit", 32, class_token=False, reg_tokens=1, global_pool="avg")
    with pytest.raises(InputError, match="needs a class token"):
        resolve_and_embed(registers_only, Feature(pool="token"))


def classifier(*last):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 2), *last)


@pytest.mark.parametrize("last", [nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1)])
def test_with_head_classes_a_factorys_embedding_is_its_heads_input(last):
    resolved, model, images, rows = from_factory(classifier(last), returns_logits=True)
    torch.testing.assert_close(rows, model[:3](images))
    weight, bias = resolved.head
    np.testing.assert_allclose(rows.numpy() @ weight.T + bias, model[:4](images), atol=1e-6)
    assert resolved.width == 8 and not resolved.notes
    assert from_factory(classifier(last), Feature("2", "avg"), returns_logits=True)[0].head


def test_a_network_for_one_size_needs_no_resizing_transform():
    module = nn.Sequential(nn.Conv2d(3, 6, 1), nn.AvgPool2d(32), nn.Flatten(), nn.Linear(6, 2))
    resolved, model, images, rows = from_factory(module, transform=transforms.ToTensor(), returns_logits=True)
    torch.testing.assert_close(rows, model[:3](images))
    assert resolved.width == 6 and resolved.head


def test_otherwise_a_factorys_output_stays_its_embedding_with_a_note():
    resolved, model, images, rows = from_factory(classifier())
    torch.testing.assert_close(rows, model(images))
    assert resolved.feature == Feature() and resolved.head is None and "`head_classes:`" in resolved.notes[0]
    with pytest.raises(InputError, match="Name the embedding with `layer:`"):
        from_factory(classifier(Apply(lambda logits: logits * 2)), returns_logits=True)


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        (random_timm("test_resnet", 32), "layer3"),
        (random_timm("test_convnext", 32), "stages.2"),
        (random_timm("test_vit", 32, depth=12), "blocks.8"),
        (SWIN, "layers.0"),
    ],
)
def test_the_inner_layer_of_timm_models(source, layer):
    assert resolve_and_embed(source, INNER)[0].feature == Feature(layer, "avg")


def test_the_inner_layer_of_transformers_models_and_factories(tmp_path):
    deep = SIZES | {"num_hidden_layers": 12}
    text = {name: value for name, value in SIZES.items() if name not in ("image_size", "patch_size")}
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 8, 32], depths=[1, 1, 1, 2])
    clip = transformers.CLIPConfig(text_config=text | {"num_hidden_layers": 14}, vision_config=deep)
    models = {
        "encoder.layer.8": transformers.Dinov2Model(transformers.Dinov2Config(**deep)),
        "resnet.encoder.stages.2": transformers.ResNetForImageClassification(resnet),
        "vision_model.encoder.layers.8": transformers.CLIPModel(clip),
    }
    for layer, model in models.items():
        assert resolve_and_embed(saved(model, tmp_path / layer), INNER)[0].feature == Feature(layer, "avg")
    with pytest.raises(InputError, match=r"Name a layer.*`fuse: layer3`"):
        from_factory(classifier(), INNER)
