"""Records what a release stores: `python record_release.py OUTPUT.tar.xz`.

Run it with that release installed. It uses only the public interface and the stored formats. A fixture is
never rewritten.
"""

import contextlib
import json
import logging
import pickle
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import record_datasets as datasets
import timm
import torch
import transformers
import yaml
from record_datasets import CLASSES, write_classes

import farfield

RIVALS = ["vim", "nnguide", "scale", "react", "ash", "fdbd", "nci", "neco", "she"]
ESTIMATORS = "MaxSoftmax MaxLogit Energy GEN ViM NNGuide SCALE ReAct ASH FDBD NCI NECO SHE"
TABLES = """metrics intervals beta_targets beta_predictions gains regression id_only_betas geometry spectra
ratios shifts separation ablation correlations ranking accuracy safety safety_summary reliability sensitivity
learning_curves skipped unfinished leaderboard tuning inputs"""
NARROW = {"channels": [4, 4, 8, 8], "stem_width": 4}
OWN = {"name": "own", "timm": "test_resnet", "checkpoint": "best.pt", "arguments": NARROW, "input_size": 32}
MADE = {"name": "made", "factory": "user_code:build", "arguments": {"width": 6}, "checkpoint": "factory.pt"}
SETS = {"train": "data/train", "val": "data/val", "betas": []}
QUIETLY = {"workers": 1, "quiet": True}
USER_CODE = """
import torch, torchvision

def build(width):
    nn, transforms = torch.nn, torchvision.transforms
    layers = [nn.Conv2d(3, width, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers), transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])

class Length:
    def __init__(self, power):
        self.power = power

    def fit(self, X, y):
        return self

    def score_samples(self, X):
        return X.sum(1) ** self.power

class Margin:
    def fit(self, X, y):
        return self

    def score_samples(self, X, logits):
        return logits.max(1) - logits.mean(1)
"""


def fitted_resnet():
    """Train a narrow ResNet briefly, since one with random weights has dead channels and detects nothing."""
    resnet = timm.create_model("test_resnet", num_classes=3, zero_init_last=False, **NARROW)
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config({"input_size": (3, 32, 32)}, model=resnet)
    )
    targets = torch.arange(96) % 3
    images = torch.stack([transform(datasets.draw(CLASSES[n % 3], 99, n)) for n in range(96)])
    optimizer = torch.optim.Adam(resnet.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(resnet(images), targets).backward()
        optimizer.step()
    resnet.fc.bias.data += 10
    return resnet


def write_networks(folder):
    """Write each network's weights, since seeded ones may differ on another CPU. All logits are positive."""
    torch.manual_seed(0)
    torch.save(fitted_resnet().state_dict(), folder / "best.pt")
    (folder / "user_code.py").write_text(USER_CODE)
    torch.save({"0.weight": torch.randn(6, 3, 3, 3) / 4, "0.bias": torch.randn(6) / 4}, folder / "factory.pt")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"image_size": 16, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder / "dino")
    config = transformers.ViTConfig(**sizes, id2label=dict(enumerate(CLASSES)))
    vit = transformers.ViTForImageClassification(config)
    torch.nn.init.constant_(vit.classifier.bias, 5)
    vit.save_pretrained(folder / "vit")
    for name in ("dino", "vit"):
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder / name)


def trained(epochs):
    """Return a model with one step in an epoch. Its first is the same for any `epochs`, so they compress."""
    training = {"arch": "test_efficientnet", "anchoring": "ram", "anchors": 2, "label_noise": 0.1}
    training |= {"epochs": epochs, "batch_size": 12, "learning_rate": 0.01, "weight_decay": 0}
    return {"name": "ram", "input_size": 16, "layer": "blocks.0", "training": training}


HELD_OUT = {
    "train": {"path": "data/train.csv", "class_names": CLASSES, "limit_per_class": 7, "seed": 3},
    "val": {"hold_out": 0.3, "group_column": "patient"},
    "exif_rotation": False,
}


def studies(folder):
    embeddings = datasets.write_embeddings(folder)
    resized = {"crop_pct": 0.9, "crop_mode": "squash", "interpolation": "bilinear", "use_test_size": True}
    resized |= {"mean": [0.5, 0.5, 0.5], "std": [0.2, 0.2, 0.2], "layer": "layer2", "pool": "max"}
    yield SETS | {
        "name": "sources",
        "models": [
            OWN | {"head_classes": CLASSES, "fuse": True},
            {"name": "dino", "hf": "./dino", "input_size": 16},  # no resize, whose pixels depend on the CPU
            {"name": "vit", "hf": "./vit"},
            MADE,
            {"name": "given", "embeddings": embeddings},
        ],
        "calibration": "data/cal",
        "ood": {"odd": {"path": "data/odd", "group": "far", "on_error": "skip"}, "more": "data/more.tar"},
        "detectors": [
            *RIVALS,
            {"name": "knn-3", "detector": "knn", "arguments": {"k": 3}},
            {"detector": "user_code:Length", "arguments": {"power": 2}},
            {"detector": "user_code:Margin", "needs": ["logits"]},
        ],
        "shrinkage": 0.2,  # so that no thin direction magnifies a CPU's rounding
        "sensitivity": True,
    }
    yield HELD_OUT | {
        "name": "options",
        "models": [
            OWN | resized | {"name": "resized", "precision": "bfloat16", "decoding": "fast"},
            trained(1),
        ],
        "ood": {
            "odd": "data/odd.zip",
            "pixels": "data/pixels.npy",
            "tune": {"path": "data/tune", "role": "tune"},
        },
        "shifted": {"fog": {"corrupt": ["fog"], "severities": [2]}},
        "probes": {
            "p": {
                "train": {"path": "data/train", "classes": ["cat", "owl"]},
                "test": {"t": {"hold_out": 0.25}},
            }
        },
        "detectors": [{"detector": "knn", "grid": {"k": [1, 3]}}],
        "betas": [-0.5],
        "shrinkage": 0.1,
        "cut": "sklearn",
        "metric": "fpr95_openood",
        "linear_probe": True,
        "on_error": "skip",
    }
    labelled = datasets.write_labelled(folder / "labelled")
    yield SETS | {
        "name": "containers",
        "models": [MADE],
        "shifted": {name: entry | {"as_id": False} for name, entry in labelled.items()},
        "ood": datasets.write_unlabelled(folder / "unlabelled"),
    }
    files = datasets.write_embedding_files(folder / "precomputed")
    yield {"name": "precomputed", "models": [{"name": "files", "embeddings": files}], "betas": []}


def write_study(folder, fields):
    (file := folder / f"{fields['name']}.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))
    return file


def record_tables(results, folder):
    folder.mkdir(parents=True)
    for table in TABLES.split():
        getattr(results, table)().to_parquet(folder / f"{table}.parquet")


def samples(features):
    return {name: features[name].values.tolist() for name in ("path", "label", "digest")}


def record_study(folder, fields):
    name, file = fields["name"], write_study(folder, fields)
    farfield.run(file, engine="local", **QUIETLY)
    results = farfield.open_store(file)
    record_tables(results, folder / "tables" / name)
    (catalog,) = folder.glob(f"store/runs/{name}/*.json")
    entries = json.loads(catalog.read_text())["entries"]
    keys = [[entry[field] for field in ("step", "model", "dataset", "part", "key")] for entry in entries]
    return {"run": results.run, "keys": keys, "recommendation": vars(results.recommendation())}


def record_nights(folder):
    """Run a study on three nights. Each one, an image joins its OOD set and another moves to `departed`."""
    fields = SETS | {"name": "nightly", "keep_runs": 1, "models": [MADE], "ood": {"rolling": "data/rolling"}}
    rolling, departed, thinned = folder / "data/rolling", folder / "data/departed", []
    departed.mkdir()
    for night in range(2):
        write_classes(rolling, ["sand"], range(night, night + 5), 20)
        thinned.append(farfield.run(write_study(folder, fields), engine="local", **QUIETLY)["run"])
        record_tables(farfield.open_store(folder / "nightly.yaml"), folder / "tables" / thinned[-1])
        shutil.move(rolling / f"sand/{night}.png", departed)
    write_classes(rolling, ["sand"], [6], 20)
    return record_study(folder, fields), thinned


def record_embed(folder):
    """Cache a set that no study has. It then loses an image, whose row only a pin keeps."""
    photos = folder / "data/photos"
    write_classes(photos, ["ash", "oak"], range(3), 30)
    farfield.embed(photos, OWN, "store", **QUIETLY)
    shutil.move(photos / "ash/0.png", folder / "data/left-photos.png")
    write_classes(photos, ["oak"], [3], 30)
    features = farfield.embed(photos, OWN, "store", **QUIETLY)
    return {"model": OWN, "samples": samples(features), "rows": features.embedding.values.tolist()}


def record_exports(folder):
    chosen = [("sources", "own", name) for name in ("rmd", "knn-3", "fused", *RIVALS)]
    chosen += [("sources", "dino", "md"), ("sources", "vit", "energy"), ("sources", "made", "mmd")]
    scores = {}
    for study, model, name in [*chosen, ("options", "resized", "md"), ("options", "ram", "md")]:
        target = folder / "exports" / f"{model}-{name}"
        options = {"beta": 1 if name.endswith("md") else None, "onnx": name == "fused", "weights": True}
        options |= {"accept": 0.8, "confidence": 0.8} if study == "sources" else {"accept": 0.75}
        detector = farfield.export(folder / f"{study}.yaml", target, model=model, detector=name, **options)
        verdicts = detector.score(sorted(folder.glob("data/more/*/*")))
        scores[target.name] = [verdict.score for verdict in verdicts]
    return scores


def record_monitor(folder):
    """Watch four days. The first and the last raise an alarm, the first is cleared, and the second grows."""
    incoming = folder / "incoming"

    def monitor():
        return farfield.monitor("exports/own-fused", incoming, "store", name="camera", **QUIETLY)

    write_classes(incoming / "2026-03-01", ["ash"], range(16), 41)
    write_classes(incoming / "2026-03-02", CLASSES, range(4), 42)
    assert [batch.batch for batch in monitor().alarms] == ["2026-03-01"]
    shutil.rmtree(incoming / "2026-03-01")
    write_classes(incoming / "2026-03-02", CLASSES, range(4, 6), 42)
    write_classes(incoming / "2026-03-03", CLASSES, range(4), 43)
    (incoming / "2026-03-03/broken.png").write_bytes(b"not an image")
    write_classes(incoming / "2026-03-04", ["ash"], range(16), 44)
    assert [batch.batch for batch in monitor().alarms] == ["2026-03-04"]
    result = monitor()
    batches = result.record()["batches"]
    verdicts = {batch["batch"]: result.verdicts(batch["batch"]).to_dict("list") for batch in batches}
    return {"batches": batches, "verdicts": verdicts}


class Interrupt(logging.Handler):
    """Acts as Ctrl-C once the first epoch is reported."""

    def emit(self, record):
        if "epoch 1," in record.getMessage():
            raise KeyboardInterrupt


def record_unfinished_training(folder):
    """Stop a training after the first of its two epochs, and return the checkpoint that it leaves."""
    file = write_study(folder, HELD_OUT | {"name": "unfinished", "models": [trained(2)], "betas": []})
    pattern = "store/artifacts/*/shared/checkpoints/*"
    earlier = set(folder.glob(pattern))
    with (
        mock.patch.object(sys, "argv", ["farfield", "train", str(file), "--model", "ram"]),
        contextlib.suppress(SystemExit),
    ):
        logging.getLogger("farfield").addHandler(Interrupt())
        runpy.run_module("farfield", run_name="__main__")
    (checkpoint,) = set(folder.glob(pattern)) - earlier
    return str(checkpoint.relative_to(folder))


def record_estimators(folder):
    train, odd = np.load(folder / "train.npz"), np.load(folder / "odd.npz")["embedding"]
    rows, labels = train["embedding"], train["label"]
    head, kinds = farfield.evaluation.linear_probe(rows, labels), farfield.detectors
    estimators = [kinds.Mahalanobis("rmd", 0.5, whiten_first=True), kinds.KNN(k=3)]
    estimators += [getattr(kinds, name)(head) for name in ESTIMATORS.split()]
    fitted = [estimator.fit(rows, labels) for estimator in estimators]
    (folder / "estimators.pickle").write_bytes(pickle.dumps(fitted))
    fused = kinds.Fused().fit(rows, labels, inner=rows[:, :4] ** 2)
    (folder / "fused.pickle").write_bytes(pickle.dumps(fused))
    return {
        "estimators": [estimator.score_samples(odd).tolist() for estimator in fitted],
        "fused": fused.score_samples(odd, inner=odd[:, :4] ** 2).tolist(),
    }


def record(folder):
    datasets.write_images(folder / "data")
    write_networks(folder)
    runs = {fields["name"]: record_study(folder, fields) for fields in studies(folder)}
    runs["nightly"], thinned = record_nights(folder)
    containers = farfield.open_store(folder / "containers.yaml")
    expected = {
        "studies": runs,
        "thinned": thinned,
        "samples": {name: samples(containers.features("made", name)) for name in containers.datasets},
        "embed": record_embed(folder),
        "exports": record_exports(folder),
        "monitor": record_monitor(folder),
        "checkpoint": record_unfinished_training(folder),
    }
    (folder / "expected.json").write_text(json.dumps(expected | record_estimators(folder)))


def without_caches(member):
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    output = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(Path(scratch))
        with tarfile.open(output, "x:xz", preset=9, format=tarfile.GNU_FORMAT) as archive:
            archive.add(".", filter=without_caches)
