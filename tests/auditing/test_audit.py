"""`farfield audit`, on rows and on images with planted faults."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import farfield
from support import TINY, cli, clustered_rows, junk_rows, messy_images

ODD = "<b>=x"


def flagged(issues, kind, dataset=None):
    rows = issues[issues["flagged"] & (issues["issue"] == kind)]
    return rows if dataset is None else rows[rows["dataset"] == dataset]


def stored(folder):
    return {
        file: file.stat().st_mtime_ns for file in (folder / "store/manifests").rglob("*") if file.is_file()
    }


def test_precomputed_rows_go_by_their_numbers_in_the_users_arrays(tmp_path, capsys):
    (X, y), (V, v) = clustered_rows(300), clustered_rows(90, seed=1)
    X[10], X[20], y[30] = junk_rows(1)[0], X[23] * 1.01, 1
    V[0], V[5] = X[3], X[8] + 0.01
    sets = {"train": (X, y), "val": (V, v)}
    issues = farfield.audit(
        {"name": "s", "store": tmp_path / "store", "models": [{"name": "m", "embeddings": sets}]}
    )
    assert flagged(issues, "outlier")["sample"].tolist()[0] == 10
    assert flagged(issues, "label")[["dataset", "sample", "label", "suggested_label"]].values.tolist() == [
        ["train", 30, "1", "0"]
    ]
    pairs = flagged(issues, "duplicate").sort_values("sample")
    assert pairs[["sample", "other_sample", "group"]].values.tolist() == [[20, 23, 0], [23, 20, 0]]
    leaks = flagged(issues, "leak")[["dataset", "sample", "other_dataset", "other_sample"]]
    assert leaks.values.tolist() == [["val", 0, "train", 3], ["val", 5, "train", 8]]
    assert issues["issue"].value_counts().to_dict() == {
        "label": 389,
        "duplicate": 389,
        "outlier": 389,
        "leak": 90,
    }
    assert "There are no pixels" in capsys.readouterr().err


def test_one_array_without_labels_gets_the_other_checks(tmp_path, capsys):
    X = np.r_[clustered_rows(200)[0], junk_rows(2)]
    issues = farfield.audit(X, store=tmp_path / "store")
    assert (
        set(issues["issue"]) == {"duplicate", "outlier"}
        and "no labels were checked" in capsys.readouterr().err
    )
    assert {200, 201} <= set(flagged(issues, "outlier")["sample"])


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_tiny_set_flags_nothing(count, tmp_path):
    assert not farfield.audit(clustered_rows(count), store=tmp_path / "store")["flagged"].any()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = messy_images(tmp_path_factory.mktemp("messy"))
    (study.folder / "data/train/cat/0001.png").rename(study.folder / f"data/train/dog/{ODD}.png")
    return study


def test_images_are_audited_from_the_cache_and_a_second_call_computes_nothing(study):
    issues = farfield.audit(study.file, workers=1)
    assert flagged(issues, "label")[["path", "suggested_label"]].values.tolist() == [
        [f"dog/{ODD}.png", "cat"]
    ]
    assert set(flagged(issues, "duplicate")["path"]) == {"owl/0003.png", "owl/again.jpg"}
    leaks = flagged(issues, "leak")
    assert leaks[["path", "other_path"]].values.tolist() == [
        ["cat/exact.png", "cat/0004.png"],
        ["dog/resaved.jpg", "dog/0005.png"],
    ]
    assert leaks["sample"].isna().tolist() == [True, False]  # the study has left the exact copy out
    assert flagged(issues, "outlier")["path"].tolist()[0] == "cat/junk.png"

    before = stored(study.folder)
    pd.testing.assert_frame_equal(farfield.audit(study.file, "tiny", workers=1), issues)
    assert before and stored(study.folder) == before
    assert {line.dataset for line in study.plan() if line.step == "embed"} == {"odd"}
    assert "strays" not in {line.step for line in study.plan()}

    alone = farfield.audit(study.folder / "data/train", TINY, study.folder / "store", workers=1)
    assert set(alone["dataset"]) == {"train"} and "leak" not in set(alone["issue"])
    assert flagged(alone, "label")["path"].tolist() == [f"dog/{ODD}.png"]


def test_the_command_prints_counts_and_writes_the_flagged_rows(study, tmp_path):
    for name in ("a.csv", "a.parquet", "a.parquet", "a.jsonl"):  # an earlier table is replaced
        status, out, err = cli("audit", study.file, "-o", tmp_path / name, "--workers", 1)
        assert status == 0 and "A linear probe on tiny predicts" in out, err
    table = pd.read_csv(tmp_path / "a.csv")
    assert (
        table["flagged"].all()
        and table["path"].tolist() == pd.read_parquet(tmp_path / "a.parquet")["path"].tolist()
    )
    counts = json.loads(cli("audit", study.file, "--json")[1])["counts"]
    assert (
        counts["val"]["leaks"] == 2
        and counts["train"]["near duplicates"] == 2
        and "leaks" not in counts["train"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study.yaml", "--model", "tinny"], "Did you mean 'tiny'"),
        (["study.yaml", "--store", "other"], "names its own"),
        (["study.yaml", "-o", "audit.txt"], "must end in .html"),
        (["data/train"], "say which model"),
        (["missing.yaml"], "missing.yaml"),
    ],
)
def test_bad_input_is_refused(study, arguments, message, monkeypatch):
    monkeypatch.chdir(study.folder)
    status, _, err = cli("audit", *arguments)
    assert status == 2 and message in err


def test_a_fixed_camera_does_not_make_every_picture_a_copy(tmp_path):
    generator = np.random.default_rng(0)
    scene = generator.integers(0, 256, (8, 8, 3)).repeat(4, 0).repeat(4, 1)
    (tmp_path / "frames").mkdir()
    for number in range(40):
        frame = (scene + generator.normal(0, 12, scene.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(frame).save(tmp_path / f"frames/{number}.png")
    shutil.copy(tmp_path / "frames/7.png", tmp_path / "frames/again.png")
    issues = farfield.audit(tmp_path / "frames", TINY, tmp_path / "store", workers=1)
    assert set(flagged(issues, "duplicate")["path"]) == {"7.png", "again.png"}


def test_the_page_in_a_browser(study, tmp_path, open_page):
    farfield.audit(study.file, output=tmp_path / "audit.html", workers=1)
    page = open_page(tmp_path / "audit.html")
    assert page.locator("section").first.get_attribute("id") == "counts" and "probe" in page.inner_text(
        "#trust"
    )
    (wrong,) = page.locator("#label .case").all()
    assert f"dog/{ODD}.png" in wrong.inner_text() and "suggested: cat" in wrong.inner_text()
    assert not page.locator("b").count() and wrong.locator("img").count() == 2
    assert page.locator("#duplicate .case img").count() == 2 and page.locator("#leak .case img").count() == 4
    assert "already left out" in page.locator("#leak .case").first.inner_text()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    assert cli("audit", study.file, "-o", tmp_path / "audit.html", "--no-pictures")[0] == 0
    assert "data:image" not in (tmp_path / "audit.html").read_text()


def test_a_run_after_an_audit_does_not_embed_its_images_again_for_the_inner_layer(images):
    images.edit(models=[TINY | {"fuse": True}])
    farfield.audit(images.file, workers=1, quiet=True)
    assert images.run()["images_embedded"] == 6  # the OOD set
