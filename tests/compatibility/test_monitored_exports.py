"""`monitor` takes the exports of earlier releases, and scores as they did then."""

import json
import shutil

import numpy as np
import pytest

import farfield
from compatibility.fixtures import has_factory, unpack


def monitored_scores(export, batch, store):
    """The scores of one batch, and how many images it took to embed."""
    watched = export.parent / f"{export.name} watches"
    shutil.copytree(batch, watched / "batch", dirs_exist_ok=True)
    result = farfield.monitor(export, watched, store, trust_code=has_factory(export))
    return result.verdicts("batch")["score"], result.images_embedded


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("0.1.0", "own-vim"),
        ("0.1.0", "made-mmd"),
        ("0.1.0", "resized-md"),
        ("0.2.0", "own-fused"),
        ("0.2.0", "made-mmd"),
    ],
)
def test_an_old_export_scores_as_it_did_in_a_new_store(tmp_path, release, name):
    unpack(f"release-{release}", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())["exports"][name]
    scores, _ = monitored_scores(tmp_path / "exports" / name, tmp_path / "data/more", tmp_path / "new store")
    np.testing.assert_allclose(scores, expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["dino", "wrong-jepa", "wrong-head"])
def test_an_old_export_shares_the_old_rows_and_keeps_a_feature_that_was_since_corrected(tmp_path, name):
    unpack("transformers-5.17", tmp_path)
    expected = json.loads((tmp_path / "scores.json").read_text())[name]
    for store, embeds in (("store", 0), ("new store", len(expected))):
        scores, embedded = monitored_scores(tmp_path / "exports" / name, tmp_path / "odd", tmp_path / store)
        np.testing.assert_allclose(scores, expected, rtol=1e-3)
        assert embedded == embeds


def test_a_new_export_from_an_upgraded_store_shares_its_rows(tmp_path):
    unpack("transformers-5.17", tmp_path)
    farfield.run(tmp_path / "study.yaml", models=["dino"], engine="local", workers=1, quiet=True)
    farfield.export(
        tmp_path / "study.yaml", tmp_path / "new", model="dino", detector="md", beta=1, accept=0.75
    )
    assert monitored_scores(tmp_path / "new", tmp_path / "odd", tmp_path / "store")[1] == 0


def test_an_export_without_reference_rows_is_told_how_to_gain_them(tmp_path):
    unpack("release-0.2.0", tmp_path)
    result = farfield.monitor(
        tmp_path / "exports/own-fused", tmp_path / "incoming", tmp_path / "store", name="camera"
    )
    assert result.sampler.reference is None and "farfield export" in result.notes[0]
    groups = farfield.explain(
        tmp_path / "exports/own-fused", tmp_path / "incoming", tmp_path / "store", name="camera"
    ).groups
    assert (groups.query("group == 0")["batch"] == "2026-03-04").any()
