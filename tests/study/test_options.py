"""Each option of the schema, in each place where it can stand, is applied or refused.

An option is applied if it changes the jobs or the published summary. If it changes the key of a network's
rows, it must change the rows too. A new option whose type suggests no value needs one in `VALUES`.
"""

import copy
import functools
import operator
import typing

import pytest
import timm
import torch
import transformers
from pydantic import TypeAdapter

from farfield._utils.options import Options
from farfield.errors import InputError
from farfield.features.extraction.chunks import GivenPicture
from farfield.features.networks.from_timm import data_config
from farfield.flows.graph import build_graph, plan_study
from farfield.flows.publish import summarise
from farfield.steps.core.base import RunContext
from farfield.steps.embedding.planner import Embed
from farfield.steps.networks import Resolve
from farfield.steps.training import Train, train_here
from farfield.study import Study, load_study
from farfield.study.inputs import scan_inputs
from farfield.study.loading import NOT_RESULTS
from farfield.study.schema import BetaRange
from support import TINY, draw, save_checkpoint, write_embeddings, write_images

CLASSES = ["0", "1", "2"]
CODE = """
import torch, torchvision

def build(other=4):
    width = other
    layers = torch.nn.Conv2d(3, width, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    resize = torchvision.transforms.Resize((8, 8))
    transform = torchvision.transforms.Compose([resize, torchvision.transforms.ToTensor()])
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, 3)), transform

class Mine: ...
"""
FILES = {"train": {"path": "m-train.npz"}, "val": {"path": "m-val.npz"}}
TRAINING = {"arch": "small", "epochs": 1}
MODELS = {
    "random timm": TINY | {"input_size": 64},
    "timm checkpoint": {"name": "m", "timm": "test_resnet", "checkpoint": "best.pt"},
    "hf": {"name": "m", "hf": "./net"},
    "hf without normalising": {"name": "m", "hf": "./raw"},
    "factory": {"name": "m", "factory": "options_code:build"},
    "training": {"name": "m", "training": TRAINING},
    "plain anchoring": {"name": "m", "training": TRAINING | {"anchoring": "plain"}},
    "ram": {"name": "m", "training": TRAINING | {"anchoring": "ram"}},
}
IMAGES = {"train": {"path": "train"}, "val": {"path": "val"}, "betas": [0, 1]}
STUDIES = {kind: {"models": [model], **IMAGES} for kind, model in MODELS.items()} | {
    "data sets": {
        "models": [TINY],
        **IMAGES,
        "calibration": {"path": "other"},
        "ood": {"odd": {"path": "other"}},
        "shifted": {"moved": {"path": "other"}},
        "probes": {"task": {"train": {"path": "train"}, "test": {"all": {"path": "val"}}}},
        "detectors": [{"detector": "knn"}, {"detector": "options_code:Mine"}],
        "betas": {"start": 0, "stop": 2, "step": 1},
        "linear_probe": True,
    },
    "derived sets": {
        "models": [TINY],
        **IMAGES,
        "val": {"hold_out": 0.4},
        "calibration": {"hold_out": 0.3},
        "shifted": {"noisy": {"corrupt": ["gaussian_noise"], "severities": [1]}},
        "probes": {"task": {"train": {"path": "train"}, "test": {"held": {"hold_out": 0.4}}}},
        "linear_probe": True,
    },
    "embeddings": {
        "models": [
            {
                "name": "m",
                "embeddings": FILES
                | {
                    "calibration": {"path": "m-far.npz"},
                    "ood": {"near": {"path": "m-near.npz"}},
                    "shifted": {"moved": {"path": "m-far.npz"}},
                },
            }
        ],
        "betas": [0, 1],
    },
}
VALUES = {
    **dict.fromkeys(["name", "timm", "hf", "factory", "weights", "revision", "group", "subfolder"], "other"),
    **dict.fromkeys(["array", "path_column", "label_column", "group_column", "labels"], "other"),
    **dict.fromkeys(["path", "root", "train", "val", "calibration"], "other"),
    "ood": {"new": "other"},
    "shifted": {"new": "other"},
    **dict.fromkeys(["mean", "std"], (0.1, 0.2, 0.3)),
    **dict.fromkeys(["alpha", "label_noise", "warmup", "hold_out", "crop_pct", "learning_rate"], 0.5),
    **dict.fromkeys(["weight_decay", "shrinkage", "cut", "timeout"], 0.5),
    **dict.fromkeys(["seed", "anchors", "limit_per_class"], 2),
    **dict.fromkeys(["input_size", "batch_size"], 48),
    **dict.fromkeys(["class_names", "head_classes"], CLASSES[::-1]),
    "probes": {"new": {"train": "train", "test": {"all": "val"}}},
    "embeddings": FILES,
    "training": TRAINING,
    "detectors": ["knn"],
    "reviews": ["reviews.csv"],
    "checkpoint": "best.pt",
    "layer": "other",
    "pool": "max",
    "fuse": True,
    "arguments": {"other": 2},
    "grid": {"k": [1, 2]},
    "needs": ["logits"],
    "pixel_range": (0, 4095),
    "exclude": ["*1.png"],
    "where": {"other": "value"},
    "classes": CLASSES[:2],
    "group_pattern": r"\d\.png",
    "corrupt": ["gaussian_noise"],
    "severities": [2],
}
ALREADY_SO = {
    ("random timm", "use_test_size"): "these weights are tested at their training size",
    ("timm checkpoint", "use_test_size"): "these weights are tested at their training size",
    ("timm checkpoint", "pretrained"): "a checkpoint takes the place of the published weights",
    ("embeddings", "labels_from"): "it confirms labels, and these are not ambiguous",
    ("embeddings", "linear_probe"): "it is for models without logits of the train classes",
}
"""The options that ask for what these studies do anyway, each with the reason."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    for seed, name in enumerate(["train", "val", "other"]):
        write_images(folder / name, 10 if name == "train" else 3, 100 * seed, CLASSES)
    write_embeddings(folder, "m", 0, logits=True)
    draw(0, size=900).crop((0, 0, 900, 700)).save(folder / "large.jpg")
    save_checkpoint(folder / "best.pt")
    (folder / "reviews.csv").write_text("path,verdict\ntrain/0/0000.png,drop\n")
    (folder / "options_code.py").write_text(CODE)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, image_size=32, num_labels=3)
    )
    for name in ("net", "raw"):
        model.save_pretrained(folder / name)
        transformers.ViTImageProcessor(size=32, do_normalize=name == "net").save_pretrained(folder / name)
    return folder


def types_in(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from types_in(argument)


def nested_kind(kind, name):
    """The class of options that a field holds, if any."""
    if (kind, name) == (Study, "betas"):
        return BetaRange  # which validation turns into a list
    held = types_in(kind.model_fields[name].annotation)
    return next((item for item in held if isinstance(item, type) and issubclass(item, Options)), None)


def places(kind, entry, path=()):
    """Yield the path, the class and the name of every option that could stand in a study's entry."""
    for name, field in kind.model_fields.items():
        yield path, kind, name
        inner, value = nested_kind(kind, name), entry.get(name)
        if inner and value:
            many = dict(enumerate(value)) if isinstance(value, list) else value
            is_one = isinstance(value, dict) and typing.get_origin(field.annotation) is not dict
            for key, item in {(): value}.items() if is_one else (((key,), many[key]) for key in many):
                if isinstance(item, dict):
                    yield from places(inner, item, (*path, name, *key))


def another_value(kind, name):
    field = kind.model_fields[name]
    held = list(types_in(field.annotation))
    if name in VALUES:
        value = VALUES[name]
    elif bool in held:
        value = field.default is False or (field.default is None and name != "exif_rotation")
    else:
        choices = [word for word in held if isinstance(word, str) and word != field.default]
        assert choices, f"Give `{name}` of {kind.__name__} a value in VALUES."
        value = choices[-1]
    TypeAdapter(field.annotation).validate_python(value)  # so that it is not refused for its type
    return value


def varied(study, path, kind, name):
    """Copy a study, with the option removed if the study has it, and with another value if not."""
    study = copy.deepcopy(study)
    entry = functools.reduce(operator.getitem, path, study)
    if entry.pop(name, None) is None:
        entry[name] = another_value(kind, name)
    return study


def effect(study, *, train=False):
    """Resolve a study's network, and return its jobs, its summary and the backbone of its first rows."""
    inputs = scan_inputs(load_study(study))
    inputs.store.initialise()
    ctx = RunContext(inputs.store)
    for _ in range(3):  # train, resolve, and resolve the inner layer
        graph = build_graph(inputs)
        todo = [job for job in graph.jobs if job.key not in graph.done]
        todo = [job for job in todo if isinstance(job.step, (Resolve, Train) if train else Resolve)]
        if not todo:
            break
        for job in todo:
            train_here(job, ctx, print) if isinstance(job.step, Train) else Resolve.run_batch([job], ctx)
    graph = plan_study(inputs).graph
    jobs = [job for job in graph.jobs if not isinstance(job.step, Resolve)]
    keys = [(job.slot, job.key, getattr(job.step, "timeout", None)) for job in jobs]
    return keys, summarise(inputs), next((job.step.backbone for job in graph.jobs_of(Embed)), None)


def rows(backbone):
    (block,) = backbone.embed([[GivenPicture("large.jpg")]], parallel=False)
    return block.layers[0].tolist()


@pytest.mark.parametrize("kind", STUDIES)
def test_every_option_is_applied_or_refused(kind, folder, monkeypatch):
    def no_download(*_):
        raise InputError("The option made it ask the hub.")

    monkeypatch.setattr("farfield.features.networks.from_timm.pin_commit", no_download)
    monkeypatch.chdir(folder)
    study = STUDIES[kind]
    keys, summary, backbone = effect(study, train=kind == "training")
    expected_rows, unchanged = backbone and rows(backbone), []
    for path, options, name in places(Study, study):
        of_model = path[:1] == ("models",)
        if (not path and name in NOT_RESULTS) or (kind != "embeddings" and of_model != (kind in MODELS)):
            continue
        if kind in ("plain anchoring", "ram") and path[-1] != "training":
            continue
        changed = varied(study, path, options, name)
        try:
            new_keys, new_summary, new = effect(changed)
        except InputError:
            continue
        has_new_key = of_model and backbone and new and new.extractor_digest() != backbone.extractor_digest()
        if (new_keys, new_summary) == (keys, summary) or (has_new_key and rows(new) == expected_rows):
            unchanged.append((*path, name))
    assert {place[-1] for place in unchanged} == {name for of, name in ALREADY_SO if of == kind}, unchanged


def test_the_test_size_is_used_where_the_weights_have_one():
    with torch.device("meta"):
        model = timm.create_model("resnet18.a1_in1k")
    assert [data_config(model, {"use_test_size": used})["input_size"][1] for used in (False, True)] == [
        224,
        288,
    ]


def test_the_studies_reach_every_place_of_the_schema():
    reached = {(path, kind, name) for study in STUDIES.values() for path, kind, name in places(Study, study)}
    entered = {
        (kind, name)
        for path, kind, name in reached
        if any(other[: len(path) + 1] == (*path, name) for other, _, _ in reached)
    }
    assert entered == {(kind, name) for _, kind, name in reached if nested_kind(kind, name)}
