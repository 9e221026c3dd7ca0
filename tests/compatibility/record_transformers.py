"""Records a store and exports made under an old transformers: `python record_transformers.py OUT.tar.xz`.

Run it with release 0.1.0 and transformers 5.17, which names DINOv2's tensors as its checkpoints do. Later
versions rename them, and split those of the SwiGLU variant. The models whose names start with `wrong` are
read wrongly by that release. A fixture is never rewritten.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from PIL import Image

import farfield

SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
CLASSES = ["cat", "dog"]
SHAPES = {"0.weight": (5, 3, 3, 3), "0.bias": (5,), "3.weight": (2, 5), "3.bias": (2,)}
FACTORY = """
import torch, torchvision

def build():
    nn = torch.nn
    layers = [nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 2)]
    return nn.Sequential(*layers), torchvision.transforms.ToTensor()
"""


def write_inputs(folder):
    generator = np.random.default_rng(0)
    for name, count in {"train": 6, "val": 5, "odd": 2}.items():
        for shade, label in enumerate(CLASSES):
            (folder / name / label).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 150, (8, 8, 3), np.uint8) + 100 * shade
                Image.fromarray(pixels).save(folder / name / label / f"{number}.png")
    torch.manual_seed(0)
    networks = {
        "dino": transformers.Dinov2Model(transformers.Dinov2Config(**SIZES)),
        "swiglu": transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, use_swiglu_ffn=True)),
        "vit": transformers.ViTModel(transformers.ViTConfig(**SIZES, intermediate_size=8)),
        "wrong-jepa": transformers.IJepaModel(transformers.IJepaConfig(**SIZES, intermediate_size=8)),
    }
    for name, network in networks.items():
        network.save_pretrained(folder / name)
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder / name)
    (folder / "classifier.py").write_text(FACTORY)
    torch.save({name: torch.randn(shape) for name, shape in SHAPES.items()}, folder / "classifier.pt")
    factory = {"factory": "classifier:build", "checkpoint": "classifier.pt"}
    return [
        *({"name": name, "hf": f"./{name}"} for name in networks),
        {"name": "logits", **factory},
        {"name": "wrong-head", **factory, "head_classes": CLASSES},
    ]


def record(folder):
    models = write_inputs(folder)
    sets = {"train": "train", "val": "val", "ood": {"odd": "odd"}}
    (study := folder / "study.yaml").write_text(yaml.safe_dump({"models": models, "betas": [], **sets}))
    farfield.run(study)
    scores = {}
    for name in (model["name"] for model in models):
        target = folder / "exports" / name
        detector = farfield.export(
            study, target, model=name, detector="md", beta=0, accept=0.75, weights=True
        )
        scores[name] = [verdict.score for verdict in detector.score(sorted(folder.glob("odd/*/*")))]
    (folder / "scores.json").write_text(json.dumps(scores))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)


if __name__ == "__main__":
    assert transformers.__version__.startswith("5.17.")
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.make_archive(sys.argv[1].removesuffix(".tar.xz"), "xztar", scratch)
