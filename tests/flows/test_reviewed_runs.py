"""Runs of studies with reviews or learning sets."""

import shutil
from datetime import timedelta

import numpy as np
import pytest

import farfield
from farfield._utils.hashing import digest_file
from farfield.detectors import Mahalanobis
from farfield.errors import InputError
from farfield.flows import graph
from farfield.storage.upkeep.gc import collect
from support import TINY, draw, image_study, review, steps, write_images


def handed_over(study, monkeypatch):
    """The sets that each model's analysis starts from."""
    sets = {}
    with monkeypatch.context() as patch:
        patch.setattr(graph, "add_analysis", lambda model: sets.update({model.name: model.sets}))
        graph.build_graph(study.scan())
    return sets


def test_reviewed_images_join_train_or_teach_and_outlive_their_files(tmp_path, monkeypatch):
    study = image_study(tmp_path, val=14).edit(keep_runs=1)
    write_images(tmp_path / "incoming/monday", 2, 7000, ["owl", "fern"])
    study.run()
    farfield.export(study.file, tmp_path / "detector")
    farfield.monitor(
        tmp_path / "detector", tmp_path / "incoming", store=tmp_path / "store", workers=1, quiet=True
    )
    shutil.rmtree(tmp_path / "incoming/monday")
    lines = ["owl/7000.png,in", "owl/7001.png,in,barn owl", "fern/7000.png,out"]
    review(study, *(f"incoming/monday/{line}" for line in lines), "data/val/cat/5001.png,in")
    assert study.causes() <= {"the reviews changed", "after nearest_class (the reviews changed)"}
    assert study.run()["images_embedded"] == 0

    train = study.results().features("tiny", "train")
    rows, labels = train.embedding.values, train.label.values
    joined = {path[-8:]: row for row, path in enumerate(train.path.values) if path.startswith("incoming/")}
    others = np.arange(26) != joined["7000.png"]
    nearest = Mahalanobis(beta=1).fit(rows[others], labels[others]).nearest_class(rows[~others])
    assert (labels[joined["7000.png"]], labels[joined["7001.png"]]) == (nearest[0], "barn owl")
    sets = handed_over(study, monkeypatch)["tiny"]
    assert (sets["train"].confirmed, sets["val"].confirmed) == ((24, 25), (1,))
    assert sets["reviewed"].info.role == "learn" and set(study.results().metrics()["dataset"]) == {"odd"}

    # Only the study's own run now keeps the rows, and knows the paths.
    shutil.rmtree(tmp_path / "store/pinned")
    collect(study.store, delete=True, embeddings=True, older_than=timedelta(0))
    assert study.run()["computed"] == []
    write_images(tmp_path / "data/train", 1, 100, ["cat"])
    study.edit(models=[TINY, TINY | {"name": "other", "input_size": 40}])
    record = study.run()
    assert [len(study.results().features(model, "train").path) for model in ("tiny", "other")] == [27, 25]
    assert [note for note in record["notes"] if "skips" in note] == [
        "other: it skips 3 reviewed images that it has not embedded and cannot read."
    ]
    assert study.results().features("tiny", "reviewed").path.values == ["incoming/monday/fern/7000.png"]


def test_each_image_is_embedded_once_with_its_inner_layer_from_any_container(images):
    shutil.make_archive(images.folder / "train", "zip", images.folder / "data/train")
    write_images(images.folder / "new", 2, 7000, ["owl"])
    write_images(images.folder / "known", 2, 7000, ["moss"])
    (images.folder / "new/broken.png").write_bytes(b"no image")
    ood = {"odd": "data/odd", "known": {"path": "known", "role": "learn"}}
    images.edit(train="train.zip", models=[TINY | {"fuse": True}], ood=ood, on_error="skip")
    lines = ("train.zip/cat/0000.png,out", "new/owl/7000.png,in", "new/owl/7001.png,out", "new/broken.png,in")
    record = review(images, *lines).run()
    assert record["images_embedded"] == 24 + 12 + 6 + 2 + 2
    assert any("skips 1 reviewed image" in note for note in record["notes"])
    results = images.results()
    inner = {entry.dataset for entry in results.view.catalog.entries if entry.slot[::3] == ("embed", "inner")}
    assert inner == {"train", "val", "odd"}
    assert (
        set(results.metrics()["dataset"]) == {"odd"}
        and results.provenance()
        and not len(results.unfinished())
    )
    alone = farfield.embed(images.folder / "new/owl", model=TINY, store=images.folder / "apart", quiet=True)
    np.testing.assert_allclose(results.features("tiny", "train").embedding[-1], alone.embedding[0], atol=1e-5)
    assert images.run()["computed"] == []
    farfield.report.write_report(results, images.folder / "report.html")


def test_an_outlier_without_inner_rows_still_teaches(images):
    write_images(images.folder / "new", 2, 7000, ["owl"])
    review(images, "new/owl/7000.png,in,owl", "new/owl/7001.png,out").run()
    shutil.rmtree(images.folder / "new")
    record = images.edit(models=[TINY | {"fuse": True}]).run()
    assert any("skips 1 reviewed image" in note for note in record["notes"])
    assert [len(images.results().features("tiny", name).path) for name in ("train", "reviewed")] == [24, 1]


def test_an_edit_outdates_the_run_and_recomputes_only_what_it_touches(tmp_path):
    study = review(image_study(tmp_path, val=14), "data/train/cat/0000.png,out")
    study.run()
    seen = digest_file(tmp_path / "data/train/cat/0000.png")
    (tmp_path / "reviews.csv").write_text("Verdict;Path\r\nOUT;data/train/cat/0000.png\r\n")
    assert study.results().changed_keys == [] and study.plan() == []
    review(study, "data/train/cat/0000.png,out", "data/odd/fern/6000.png,out")
    with pytest.raises(InputError, match="changed since its last run, in reviews"):
        farfield.export(study.file, tmp_path / "detector")
    record = study.run()
    assert record["images_embedded"] == 0 and not steps(record, dataset="train")

    draw(99).save(tmp_path / "data/train/cat/0000.png")
    study.run()
    assert "cat/0000.png" in study.results().features("tiny", "train").path.values
    assert seen.hex() in study.results().features("tiny", "reviewed").digest.values


def test_precomputed_rows_are_reviewed_by_their_numbers(arrays, monkeypatch):
    train, val, near, far = (
        np.load(arrays.folder / f"m0-{name}.npz")["embedding"] for name in ("train", "val", "near", "far")
    )
    models = arrays.fields["models"]
    models[0]["embeddings"]["ood"]["far"]["role"] = "learn"
    review(
        arrays.edit(models=models),
        *("m0-train.npz/0,drop", "m0-train.npz/1,in,2", "m0-train.npz/2,out", "m0-val.npz/5,out"),
        *("m0-val.npz/6,in", "m0-near.npz/3,in", "m0-far.npz/4,in,new"),
    ).run()
    results = arrays.results()
    stored = {name: results.features("m0", name) for name in results.datasets}
    expected = {
        "train": np.r_[train[1:2], train[3:], near[3:4], far[4:5]],
        "val": np.delete(val, 5, 0),
        "near": np.delete(near, 3, 0),
        "far": np.delete(far, 4, 0),
        "reviewed": np.r_[train[2:3], val[5:6]],
    }
    np.testing.assert_equal({name: features.embedding.values for name, features in stored.items()}, expected)
    labels, others = stored["train"].label.values, np.arange(90) != 88
    nearest = Mahalanobis(beta=1).fit(expected["train"][others], labels[others]).nearest_class(near[3:4])
    assert list(labels[[0, -2, -1]]) == ["2", nearest[0], "new"]
    assert set(results.metrics()["dataset"]) == {"near"}
    sets = handed_over(arrays, monkeypatch)["m0"]
    assert (sets["train"].confirmed, sets["val"].confirmed) == ((0, 88, 89), (5,))
    assert [name for name, item in sets.items() if item.info.role == "learn"] == ["far", "reviewed"]
    assert arrays.run()["computed"] == []
