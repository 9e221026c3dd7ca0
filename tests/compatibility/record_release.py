"""Records what a release stores and offers: `python record_release.py OUTPUT.tar.xz`.

Run it with that release installed. It uses only the public interface. A fixture is never rewritten.
"""

import inspect
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import timm
import torch
import transformers
import yaml
from PIL import Image

import farfield

CLASSES = ["cat", "dog", "owl"]
RIVALS = ["msp", "max_logit", "energy", "gen", "knn", "vim", "nnguide", "scale"]
PACKAGES = ["", "anchoring", "detectors", "evaluation", "geometry", "report"]
TABLES = """metrics intervals beta_targets beta_predictions gains regression id_only_betas geometry spectra
ratios shifts separation ablation correlations ranking accuracy safety safety_summary reliability sensitivity
learning_curves skipped unfinished"""
NARROW = {"channels": [4, 4, 8, 8], "stem_width": 4}
USER_CODE = """
import torch, torchvision

def build(width):
    nn = torch.nn
    layers = [nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return torch.nn.Sequential(*layers), torchvision.transforms.ToTensor()

class Length:
    def __init__(self, power):
        self.power = power

    def fit(self, X, y):
        return self

    def score_samples(self, X):
        return X.sum(1) ** self.power
"""


def write_images(folder):
    sets = {"train": (CLASSES, 8), "val": (CLASSES, 4), "cal": (CLASSES, 3), "odd": (["fern", "moss"], 3)}
    for seed, (name, (classes, count)) in enumerate((sets | {"more": (["rock"], 4)}).items()):
        for label in classes:
            colour = np.random.default_rng(sum(label.encode())).integers(40, 215, 3)
            (folder / name / label).mkdir(parents=True)
            for number in range(count):
                noise = np.random.default_rng([seed, number, *label.encode()]).normal(0, 25, (16, 16, 3))
                pixels = (colour + noise).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / name / label / f"{number}.png")
    (folder / "odd/fern/broken.png").write_bytes(b"not an image")
    train, val = (sorted(folder.glob(f"{name}/*/*")) for name in ("train", "val"))
    lines = [f"{file.relative_to(folder)},{CLASSES.index(file.parent.name)},{file.stem}" for file in train]
    (folder / "train.csv").write_text("\n".join(["path,label,patient", *lines]))
    shutil.make_archive(folder / "odd", "zip", folder, "odd")
    shutil.make_archive(folder / "more", "tar", folder, "more")
    columns = {"image": [file.read_bytes() for file in val], "label": [file.parent.name for file in val]}
    pq.write_table(pa.table(columns), folder / "val.parquet")
    np.save(folder / "pixels.npy", np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8))


def write_networks(folder):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=3, **NARROW).state_dict(), folder / "best.pt")
    (folder / "user_code.py").write_text(USER_CODE)
    torch.save({"0.weight": torch.randn(6, 3, 3, 3), "0.bias": torch.randn(6)}, folder / "factory.pt")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"image_size": 16, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder / "dino")
    config = transformers.ViTConfig(**sizes, id2label=dict(enumerate(CLASSES)))
    transformers.ViTForImageClassification(config).save_pretrained(folder / "vit")
    for name in ("dino", "vit"):
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder / name)


def write_embeddings(folder):
    generator = np.random.default_rng(0)
    centres = np.abs(generator.normal(0, 2, (3, 6)))
    for name, count in {"train": 60, "val": 45, "cal": 24, "odd": 20, "more": 20, "moved": 12}.items():
        labels = np.arange(count) % 3
        means = 0.5 if name in ("odd", "more") else centres[labels]
        rows = np.abs(generator.normal(means, 1, (count, 6))).astype(np.float32)
        np.savez(folder / f"{name}.npz", embedding=rows, label=labels, logits=rows @ centres.T)
    ood = {name: f"{name}.npz" for name in ("odd", "more")}
    files = {"train": "train.npz", "val": "val.npz", "calibration": "cal.npz"}
    return files | {"ood": ood, "shifted": {"moved": "moved.npz"}}


def studies(embeddings):
    own = {
        "name": "own",
        "timm": "test_resnet",
        "checkpoint": "best.pt",
        "arguments": NARROW,
        "input_size": 32,
    }
    resized = {"crop_pct": 0.9, "crop_mode": "squash", "interpolation": "bilinear", "use_test_size": True}
    resized |= {"mean": [0.5, 0.5, 0.5], "std": [0.2, 0.2, 0.2], "layer": "layer2", "pool": "max"}
    training = {"arch": "small", "anchoring": "ram", "anchors": 2, "epochs": 1, "label_noise": 0.1}
    plugin = {"detector": "user_code:Length", "arguments": {"power": 2}}
    yield {
        "name": "sources",
        "models": [
            own | {"head_classes": CLASSES},
            {"name": "dino", "hf": "./dino", "input_size": 24},
            {"name": "vit", "hf": "./vit"},
            {
                "name": "made",
                "factory": "user_code:build",
                "arguments": {"width": 6},
                "checkpoint": "factory.pt",
            },
            {"name": "given", "embeddings": embeddings},
        ],
        "train": "data/train",
        "val": "data/val",
        "calibration": "data/cal",
        "ood": {"odd": {"path": "data/odd", "group": "far", "on_error": "skip"}, "more": "data/more.tar"},
        "betas": [],
        "detectors": [
            "vim",
            "nnguide",
            "scale",
            {"name": "knn-3", "detector": "knn", "arguments": {"k": 3}},
            plugin,
        ],
        "sensitivity": True,
    }
    yield {
        "name": "options",
        "models": [
            own | resized | {"name": "resized", "precision": "bfloat16"},
            {"name": "ram", "input_size": 16, "training": training},
        ],
        "train": {"path": "data/train.csv", "class_names": CLASSES, "limit_per_class": 7, "seed": 3},
        "val": {"hold_out": 0.3, "group_column": "patient"},
        "ood": {"odd": "data/odd.zip", "pixels": "data/pixels.npy"},
        "shifted": {"fog": {"corrupt": ["fog"], "severities": [2]}, "table": "data/val.parquet"},
        "probes": {
            "p": {
                "train": {"path": "data/train", "classes": ["cat", "owl"]},
                "test": {"t": {"hold_out": 0.25}},
            }
        },
        "betas": [-0.5],
        "shrinkage": 0.1,
        "cut": "sklearn",
        "whiten_first": True,
        "metric": "fpr95_openood",
        "linear_probe": True,
        "on_error": "skip",
        "exif_rotation": False,
    }


def record_study(folder, fields):
    name = fields["name"]
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))
    farfield.run(file)
    results = farfield.open_store(file)
    (folder / "tables" / name).mkdir(parents=True)
    for table in TABLES.split():
        getattr(results, table)().to_parquet(folder / "tables" / name / f"{table}.parquet")
    (catalog,) = folder.glob(f"store/runs/{name}/*.json")
    entries = json.loads(catalog.read_text())["entries"]
    keys = [[entry[field] for field in ("step", "model", "dataset", "part", "key")] for entry in entries]
    return {"run": results.run, "keys": keys, "recommendation": vars(results.recommendation())}


def record_exports(folder):
    chosen = [("sources", "own", name) for name in ("rmd", "vim", "nnguide", "knn-3")]
    chosen += [("sources", "dino", "md"), ("sources", "vit", "energy"), ("sources", "made", "mmd")]
    scores = {}
    for study, model, name in [*chosen, ("options", "resized", "md")]:
        beta = 1 if name.endswith("md") else None
        target = folder / "exports" / f"{model}-{name}"
        detector = farfield.export(
            folder / f"{study}.yaml", target, model=model, detector=name, beta=beta, accept=0.75, weights=True
        )
        scores[target.name] = [
            verdict.score for verdict in detector.score(sorted(folder.glob("data/more/*/*")))
        ]
    return scores


def record_estimators(folder):
    train, odd = np.load(folder / "train.npz"), np.load(folder / "odd.npz")["embedding"]
    head, kinds = farfield.evaluation.linear_probe(train["embedding"], train["label"]), farfield.detectors
    estimators = [kinds.Mahalanobis("rmd", 0.5, whiten_first=True), kinds.KNN(k=3)]
    for name in ("MaxSoftmax", "MaxLogit", "Energy", "GEN", "ViM", "NNGuide", "SCALE"):
        estimators.append(getattr(kinds, name)(head))
    fitted = [estimator.fit(train["embedding"], train["label"]) for estimator in estimators]
    (folder / "estimators.pickle").write_bytes(pickle.dumps(fitted))
    return [estimator.score_samples(odd).tolist() for estimator in fitted]


def interface():
    """The parameters of every public function, the flags of every command, and the study's keys."""
    import typer.main

    from farfield.cli import app
    from farfield.flows.pipeline import refresh, verify

    functions = {"refresh": refresh.fn, "verify": verify.fn}
    for package in PACKAGES:
        module = getattr(farfield, package) if package else farfield
        for name in module.__all__:
            value = functions[f"{package}.{name}"] = getattr(module, name)
            members = inspect.getmembers(value) if inspect.isclass(value) else []
            for member, method in members:
                if member[0] != "_" and getattr(method, "__module__", "").startswith("farfield"):
                    functions[f"{package}.{name}.{member}"] = method
    names = {
        name: [f"{item.name} {item.kind.name}" for item in inspect.signature(function).parameters.values()]
        for name, function in functions.items()
        if callable(function)
    }
    commands = typer.main.get_command(app).commands
    for name, command in (commands | commands["store"].commands).items():
        names[f"farfield {name}"] = [flag for item in command.params for flag in item.opts if flag[0] == "-"]
    command = [sys.executable, "-m", "farfield", "schema"]
    schema = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    sections = {"Study": schema, **schema["$defs"]}
    return names | {f"keys of {name}": list(section["properties"]) for name, section in sections.items()}


def record(folder):
    write_images(folder / "data")
    write_networks(folder)
    runs = {fields["name"]: record_study(folder, fields) for fields in studies(write_embeddings(folder))}
    expected = {"studies": runs, "exports": record_exports(folder), "estimators": record_estimators(folder)}
    (folder / "expected.json").write_text(json.dumps(expected | {"interface": interface()}))
    for large_and_done_with in [
        *folder.glob("store/artifacts/*/shared/checkpoints"),
        *folder.rglob("__pycache__"),
    ]:
        shutil.rmtree(large_and_done_with)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.make_archive(sys.argv[1].removesuffix(".tar.xz"), "xztar", scratch)
