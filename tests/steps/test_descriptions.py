"""What `init` and `plan` say of each model, and where its notes go."""

import json

import numpy as np
import pytest
import torch

import farfield
from farfield.features.networks.description import match_head
from support import CLASSES, cli, embedding_study, python, save_checkpoint

OWN = {"name": "own", "timm": "test_resnet", "checkpoint": "best.pt", "input_size": 32}


def test_plan_describes_a_model_from_its_record_and_its_notes_stay_with_the_run(images):
    averaged = save_checkpoint(images.folder / "best.pt", seed=1).state_dict()
    raw = save_checkpoint(images.folder / "best.pt").state_dict()
    torch.save({"state_dict": raw, "state_dict_ema": averaged}, images.folder / "best.pt")
    chosen = OWN | {"name": "ema", "weights": "state_dict_ema", "head_classes": list(CLASSES)}
    images.edit(models=[OWN, chosen, OWN | {"name": "inner", "layer": "layer2", "weights": "state_dict"}])
    assert "width          known after the first run" in cli("plan", images.file)[1]

    ema_note, head_note = [note for note in images.run()["notes"] if note.startswith("own: ")]
    assert "`weights: state_dict_ema`" in ema_note and '`head_classes: ["cat", "dog", "owl"]`' in head_note
    results = cli("results", images.file)[1]
    assert ema_note in results and head_note in results and "ema: " not in results
    assert cli("report", images.file, "-o", images.folder / "report.html")[0] == 0
    assert "weights: state_dict_ema" in (images.folder / "report.html").read_text()

    code = (
        "import sys, farfield.cli.run_commands as c; c.plan(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    plan = python(code, images.file)
    for fact in (
        "weights        `state_dict_ema` of best.pt, in test_resnet (digest ",
        "preprocessing  32 x 32, bilinear, center crop of 0.95, mean 0.5 0.5 0.5, std 0.5 0.5 0.5",
        "embedding      the classifier's input\n  width          96\n  head           3 logits, all "
        "of them train",
        "embedding      the mean of `layer2` over 16 positions\n  width          48\n  head          "
        " none: with",
    ):
        assert fact in plan

    folder = images.folder / "exported"
    detector = farfield.export(images.file, folder, model="ema", detector="energy", accept=0.75, weights=True)
    scores = [verdict.score for verdict in detector.score(sorted(images.folder.glob("data/odd/*/*")))]
    np.testing.assert_allclose(scores, images.results().scores("ema", "odd", "energy"), atol=1e-4)


def test_logits_beside_named_labels_are_a_note_until_head_classes_names_them(tmp_path):
    study = embedding_study(tmp_path, logits=True)
    for file in tmp_path.glob("m0-*.npz"):
        arrays = dict(np.load(file))
        np.savez(file, **arrays | {"label": np.array(CLASSES)[arrays["label"]]})
    (note,) = [note for note in study.run()["notes"] if "head" in note]
    classes = json.loads(note.split("`head_classes: ")[1].split("`")[0])
    study.edit(models=[study.fields["models"][0] | {"head_classes": classes}])
    assert not [note for note in study.run()["notes"] if "head" in note]
    assert study.results().accuracy()["source"].tolist() == ["logits"]


@pytest.mark.parametrize(
    ("logit_classes", "columns", "is_surprising", "words"),
    [
        (["owl", "fox", "cat", "dog"], [2, 3, 0], False, "4 logits, 3 of them train classes"),
        (["owl", "fox", "cat", "elk"], None, True, "lack 1 of the 3 train classes: dog"),
        (["Cat", "Dog", "Owl"], None, True, "name other classes: Cat, Dog, Owl"),
        (["cat", "dog", "owl", "dog"], None, True, "share the name of a train class: dog"),
        (["a", "b", "c", "d"], None, False, "name other classes"),
    ],
)
def test_a_head_that_nearly_fits_is_a_surprise(logit_classes, columns, is_surprising, words):
    match = match_head(len(logit_classes), logit_classes, CLASSES)
    assert (match.columns, match.is_surprising) == (columns, is_surprising) and words in match.description


def test_init_describes_its_models_without_their_weights(images):
    models = ["--model", "resnet50.a1_in1k", "--model", "resnet18.a1_in1j"]
    status, out, err = cli("init", images.folder / "data/train", *models, "-o", images.folder / "new.yaml")
    assert status == 0 and "Did you mean 'resnet18.a1_in1k'" in err
    assert "224 x 224" in out and "width          2048" in out and "1,000 logits name other classes" in out
