"""A store and exports that release 0.1.0 made under transformers 5.17, some of them with wrong features."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch

import farfield
from farfield.errors import InputError
from support import ROOT

RIGHT = ["dino", "swiglu", "vit", "logits"]
WRONG = ["wrong-jepa", "wrong-head"]


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/transformers-5.17.tar.xz", tmp_path, filter="data")
    return tmp_path


def scores(export, folder):
    return [verdict.score for verdict in farfield.load_detector(export).score(sorted(folder.glob("odd/*/*")))]


@pytest.mark.parametrize("name", RIGHT + WRONG)
def test_an_old_export_embeds_as_it_was_fitted(folder, name):
    expected = json.loads((folder / "scores.json").read_text())[name]
    np.testing.assert_allclose(scores(folder / "exports" / name, folder), expected, rtol=1e-3)


def test_the_same_values_in_other_places_are_refused(folder):
    file = folder / "exports/dino/backbone/model.safetensors"
    tensors = safetensors.torch.load_file(file)
    query, key = (f"encoder.layer.0.attention.attention.{part}.weight" for part in ("query", "key"))
    safetensors.torch.save_file(tensors | {query: tensors[key], key: tensors[query]}, file)
    with pytest.raises(InputError, match="other weights"):
        scores(folder / "exports/dino", folder)
