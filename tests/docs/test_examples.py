import pandas as pd
import pytest
import torch

from farfield.anchoring.architectures import SMALL_IMAGE_NETWORKS
from farfield.features.data import published
from farfield.features.networks import from_timm
from farfield.features.networks.network import Embedder
from farfield.study import load_study
from support import ROOT

EXAMPLES = ROOT / "examples"
IMAGENET = load_study(EXAMPLES / "imagenet.yaml")


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_example_is_a_valid_study_of_known_networks(file):
    study = load_study(file)
    for model in study.models:
        source = model.source(study.folder)
        if source.kind == "timm" and source.name not in SMALL_IMAGE_NETWORKS:
            assert from_timm.canonical_name(source.name, pretrained=source.pretrained) == source.name
    probed = [dataset for probe in study.probes.values() for dataset in (probe.train, *probe.test.values())]
    for dataset in (study.train, study.val, *study.ood.values(), *probed):
        if (dataset.path or "").startswith(published.PREFIX):
            name, split = dataset.path.removeprefix(published.PREFIX).split("/")
            assert split in published.SETS[name][1]


@pytest.mark.parametrize("model", IMAGENET.models, ids=lambda model: model.name)
def test_each_imagenet_architecture_gives_an_embedding_of_its_width(model):
    """On the meta device, which checks every shape without the gigabytes of weights."""
    source = model.model_copy(update={"pretrained": False, "checkpoint": None}).source("")
    network = from_timm.adapt(
        built := from_timm.create(source, device="meta")[0],
        "",
        from_timm.data_config(built, source.preprocessing),
    )
    (embedding,) = Embedder(network, [model.feature])(
        torch.empty(1, *network.preprocessing["input_size"], device="meta")
    )
    assert embedding.shape == (1, 1024 if "large" in source.name else 384 if "small" in source.name else 768)


def test_the_published_figures_use_the_studys_names():
    figures = pd.read_csv(EXAMPLES / "imagenet-published.csv")
    assert len(IMAGENET.models) == 23 and {model.name for model in IMAGENET.models} - set(
        figures["model"]
    ) == {"DINOV3"}
    assert set(figures["dataset"]) == set(IMAGENET.ood) and len(figures) == 22 * 5 * 2
