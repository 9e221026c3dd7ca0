"""The fused detector in a study, and as an export."""

import shutil

import numpy as np
import pytest
import torch

import farfield
from farfield.detectors.recommendation import halves
from farfield.errors import InputError, NotComputedError
from farfield.steps.embedding.planner import Embed
from farfield.study import load_study
from reference import features, plain_fused
from support import TINY, Study, cli, embedding_study, image_study, write_images

COMPARING = {"shortlist", "selection", "recommend"}


def keys(results):
    return {entry.slot: entry.key for entry in results.view.catalog.entries}


def layers(results, dataset):
    return [results.view.load(Embed, "tiny", dataset, part).values[:] for part in (None, "inner")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("fused"), train=20, val=14)
    record = study.edit(models=[TINY | {"fuse": True}]).run()
    assert record["images_embedded"] == 60 + 42 + 6  # one pass gives both layers
    return study


@pytest.fixture
def copy(study, tmp_path):
    return Study(shutil.copytree(study.folder, tmp_path / "copy") / "study.yaml")


def test_its_scores_are_those_of_the_plain_formula(study):
    results = study.results()
    scale_rows = [rows[halves(42)[0]] for rows in layers(results, "val")]
    labels = results.features("tiny", "train").label.values
    expected = plain_fused(layers(results, "train"), labels, scale_rows, layers(results, "odd"))
    np.testing.assert_allclose(results.scores("tiny", "odd", "fused"), expected, atol=1e-4, rtol=0)
    assert len(results.metrics().query("detector == 'fused'")) == 1
    assert results.provenance()["models"]["tiny"]["inner_layer"] == "layer3"


def test_the_other_results_keep_their_keys_with_or_without_it(copy):
    with_fuse = keys(copy.results())
    record = copy.edit(models=[TINY]).run()
    assert {item["step"] for item in record["computed"]} <= COMPARING
    without = keys(copy.results())
    assert {slot[0] for slot, key in without.items() if with_fuse[slot] != key} <= COMPARING
    with pytest.raises(InputError, match="no detector named 'fused'"):
        copy.results().scores("tiny", "val", "fused")


def test_other_ood_sets_change_no_fused_score_of_val(study, copy):
    write_images(copy.folder / "other", 4, 7000, ("rock", "sand"))
    copy.edit(ood={"odd": "other"}, store="fresh").run()
    before, after = (each.results().scores("tiny", "val", "fused") for each in (study, copy))
    np.testing.assert_array_equal(before, after)


def test_a_named_layer_shares_the_rows_of_the_chosen_one_and_a_wrong_name_fails_alone(copy):
    assert copy.edit(models=[TINY | {"fuse": "layer3"}]).run()["images_embedded"] == 0
    (failure,) = copy.edit(models=[TINY | {"fuse": "layer9"}]).run(may_fail=True)["failed"]
    assert "no layer 'layer9'" in failure["error"] and "md" in set(copy.results().metrics()["detector"])
    with pytest.raises(NotComputedError, match="layer9"):
        copy.results().scores("tiny", "val", "fused")


def test_an_export_reproduces_the_stored_scores(study, tmp_path):
    results = study.results()
    farfield.export(results, tmp_path / "d", detector="fused")
    detector, stored = farfield.load_detector(tmp_path / "d"), results.scores("tiny", "odd", "fused").values
    rows, inner = layers(results, "odd")
    files = sorted(study.folder.glob("data/odd/*/*"))
    np.testing.assert_allclose([v.score for v in detector.score_embeddings(rows, inner=inner)], stored)
    np.testing.assert_allclose(
        detector.module(backbone=False)(torch.tensor(rows), torch.tensor(inner)), stored
    )
    np.testing.assert_allclose([verdict.score for verdict in detector.score(files)], stored, rtol=1e-3)
    batch = torch.stack([detector.transform(file) for file in files])
    np.testing.assert_allclose(detector.module()(batch), stored, rtol=1e-3)
    with pytest.raises(InputError, match="also needs `inner`: the mean of the layer layer3"):
        detector.score_embeddings(rows)


def test_the_rows_that_set_the_scales_never_calibrate(study, tmp_path):
    val = study.results().scores("tiny", "val", "fused").values
    detector = farfield.export(study.file, tmp_path / "d", detector="fused")
    np.testing.assert_array_equal(np.sort(detector.threshold.scores), np.sort(val[halves(42)[1]]))


def test_without_ood_sets_it_is_recommended_reported_and_exported(copy, tmp_path):
    copy.edit(ood=None).run()
    assert copy.results().recommendation().detector == "fused"
    assert farfield.export(copy.file, tmp_path / "d").card.kind == "fused"
    assert farfield.export(copy.file, tmp_path / "d", beta=1).card.kind == "md"
    assert cli("report", copy.file, "-o", tmp_path / "r.html")[0] == 0
    assert "fused on tiny" in (tmp_path / "r.html").read_text()


def test_precomputed_rows_fuse_one_layer_and_ignore_whitening(tmp_path):
    study = embedding_study(tmp_path, models=2)
    train, labels, queries = features("layernorm", 300)
    for name, rows in {"train": train, "val": queries[20:70], "near": queries, "far": queries[70:]}.items():
        np.savez(tmp_path / f"m0-{name}.npz", embedding=rows, label=labels[: len(rows)])
    first, second = study.fields["models"]
    record = study.edit(models=[first | {"fuse": True}, second], whiten_first=True).run()
    assert any("no inner layer" in note for note in record["notes"])
    expected = plain_fused([train], labels, [queries[20:70][halves(50)[0]]], [queries])
    np.testing.assert_allclose(study.results().scores("m0", "near", "fused"), expected, atol=1e-4, rtol=0)
    verdicts = farfield.export(study.file, tmp_path / "d", detector="fused").score_embeddings(queries)
    np.testing.assert_allclose([verdict.score for verdict in verdicts], expected, atol=1e-4, rtol=0)
    with pytest.raises(NotComputedError, match="Give it `fuse: true`"):
        study.results().scores("m1", "val", "fused")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("models: [{name: a, factory: 'mine:build', fuse: true}]", "as in `fuse: layer3`"),
        ("models: [{name: a, embeddings: {train: a.npz, val: b.npz}, fuse: layer3}]", "have no layers"),
        ("models: [resnet18]\ndetectors: [fused]", "Give a model `fuse: true`"),
        ("models: [{timm: resnet18, fuse: true}]\ndetectors: [{name: fused, detector: knn}]", "repeated"),
    ],
)
def test_what_cannot_be_fused_is_refused_with_the_remedy(tmp_path, fields, message):
    (tmp_path / "s.yaml").write_text(f"train: a\nval: b\n{fields}")
    with pytest.raises(InputError, match=message):
        load_study(tmp_path / "s.yaml")


@pytest.mark.parametrize(
    ("text", "value"), [("true", True), ("false", False), ("1", "1"), ("blocks.8", "blocks.8")]
)
def test_fuse_is_a_flag_or_a_layer(tmp_path, text, value):
    (tmp_path / "s.yaml").write_text(f"train: a\nval: b\nmodels: [{{timm: resnet18, fuse: {text}}}]")
    fuse = load_study(tmp_path / "s.yaml").models[0].fuse
    assert fuse == value and type(fuse) is type(value)
