"""Reading reviews, and what they do to a study's sets. Nothing is embedded here."""

import shutil
import zipfile

import numpy as np
import pytest

from farfield._utils.hashing import digest_file
from farfield.errors import InputError
from farfield.features.data.review_files import read_reviews
from farfield.writing.destinations import input_paths
from farfield.writing.tables import write_csv
from support import draw, image_study, review, write_images


def paths(study, name):
    return list(study.scan().images[name].listing.paths)


def labels(study, name):
    listing = study.scan().images[name].listing
    return dict(zip(listing.paths, listing.labels, strict=True))


def taught(study):
    outcome = study.scan().reviewed.outcome
    return tuple(
        sorted(sample.review.path.removeprefix(f"{study.folder}/") for sample in samples)
        for samples in (outcome.joined, outcome.outliers)
    )


def digest(study, path):
    return digest_file(study.folder / path).hex()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,verdict,label\na/é.png,in,cat\nb.png,out,\n", "utf-8-sig"),
        ("sep=;\r\nPath; Verdict ;LABEL\r\na\\é.png; In ;cat\r\n;;\r\nb.png;OUT;dog\r\n", "cp1252"),
        ("label\tverdict\tpath\tdigest\ncat\tin\t./a/é.png\t1,23E+31\n\tout\tb.png\n\t\tc.png\n", "utf-16"),
    ],
)
def test_a_file_that_a_spreadsheet_saved_reads_the_same(tmp_path, text, encoding):
    (file := tmp_path / "reviews.csv").write_bytes(text.encode(encoding))
    assert [(line.path, line.verdict, line.label, line.digest) for line in read_reviews([str(file)])] == [
        (f"{tmp_path}/a/é.png", "in", "cat", None),
        (f"{tmp_path}/b.png", "out", None, None),
    ]


def test_guards_against_formulas_are_taken_off(tmp_path):
    with (file := tmp_path / "reviews.csv").open("w") as stream:
        write_csv(stream, ["path", "verdict", "label"], [["=a.png", "in", "+1 cat"], ["'b.png", "in", "'s"]])
    assert [(line.path, line.label) for line in read_reviews([str(file)])] == [
        (f"{tmp_path}/=a.png", "+1 cat"),
        (f"{tmp_path}/'b.png", "'s"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data/train/cat/0001.png,maybe", "line 3: the verdict 'maybe'"),
        ("data/train/cat/9999.png,out", "line 3: there is no image .*9999.png"),
        ("data/train/cat,out", "line 3: there is no image"),
        ("study.yaml,out", "line 3: there is no image"),
        ("data/train/cat/0001.png,in,,xyz", "line 3: the digest 'xyz'"),
        (",in", "line 3: the path is empty"),
        ("data/val/cat/5000.png,in,zebra", "no train image has the class 'zebra'"),
    ],
)
def test_a_bad_line_is_named(images, line, message):
    with pytest.raises(InputError, match=message):
        review(images, "data/train/cat/0000.png,in", line).scan()


def test_each_verdict_does_what_the_table_says(images):
    write_images(images.folder / "new", 3, 7000, ["x"])
    review(
        images,
        *("data/train/cat/0000.png,in,dog", "data/train/cat/0001.png,out", "data/train/cat/0002.png,drop"),
        *("data/val/cat/5000.png,in", "data/val/cat/5001.png,out", "data/val/cat/5002.png,drop"),
        *("data/odd/fern/6000.png,in,fern", "data/odd/fern/6001.png,out", "data/odd/fern/6002.png,drop"),
        *("new/x/7000.png,in", "new/x/7001.png,out", "new/x/7002.png,drop"),
    )
    assert list(labels(images, "train").items())[:2] == [("cat/0000.png", "dog"), ("cat/0003.png", "cat")]
    assert paths(images, "val")[:2] == ["cat/5000.png", "cat/5003.png"]
    assert paths(images, "odd")[:2] == ["fern/6002.png", "moss/6000.png"]
    assert taught(images) == (
        ["data/odd/fern/6000.png", "new/x/7000.png"],
        ["data/odd/fern/6001.png", "data/train/cat/0001.png", "data/val/cat/5001.png", "new/x/7001.png"],
    )
    assert images.scan().notes == (
        "Minor: The reviews have 12 verdicts: 1 relabelled, 2 left train, 2 left val, 1 confirmed, "
        "2 joined train, 4 known outliers. New classes: fern.",
    )
    assert str(images.folder / "reviews.csv") in input_paths(images.scan().study)


def test_a_later_file_wins(images):
    review(images, "data/train/cat/0000.png,out", "data/train/cat/0001.png,drop")
    (images.folder / "data/later.csv").write_text("path,verdict\ntrain/cat/0000.png,in\n")
    images.edit(reviews=["reviews.csv", "data/later.csv"])
    assert paths(images, "train")[:2] == ["cat/0000.png", "cat/0002.png"] and taught(images) == ([], [])


def test_a_label_finds_its_class_without_the_zeros_or_the_case(tmp_path):
    study = image_study(tmp_path, classes=("007", "true", "b"))
    review(study, "data/train/b/0000.png,in,7", "data/train/b/0001.png,in,TRUE")
    assert [labels(study, "train")[f"b/000{number}.png"] for number in range(3)] == ["007", "true", "b"]


def test_drop_removes_one_copy_and_out_removes_all(images):
    data = images.folder / "data"
    for copy in ("train/cat/copy.png", "val/cat/0000.png"):
        shutil.copy(data / "train/cat/0000.png", data / copy)
    line = f"data/train/cat/copy.png,drop,,{digest(images, 'data/train/cat/copy.png')}"
    review(images, line, "data/train/cat/0000.png,in")
    assert {"cat/0000.png", "cat/copy.png"} & set(paths(images, "train")) == {"cat/0000.png"}
    (data / "train/cat/copy.png").unlink()
    assert "cat/0000.png" in paths(review(images, line), "train")
    assert "cat/0000.png" in paths(review(images, "data/train/cat/0000.png,drop"), "val")
    review(images, "data/val/cat/0000.png,out")
    assert "cat/0000.png" not in paths(images, "train") + paths(images, "val")


def test_verdicts_follow_a_project_that_has_moved(images):
    lines = [
        f"/elsewhere/{path},{verdict},,{digest(images, path)}"
        for path, verdict in (("data/train/cat/0000.png", "drop"), ("data/train/cat/0001.png", "out"))
    ]
    assert paths(review(images, *lines), "train")[0] == "cat/0002.png"


@pytest.mark.parametrize("verdict", ["out", "drop", "in,dog"])
def test_a_verdict_is_not_applied_to_another_image_at_its_path(images, verdict):
    path = "data/train/cat/0000.png"
    review(images, f"{path},{verdict if ',' in verdict else verdict + ','},{digest(images, path)}")
    draw(99).save(images.folder / path)
    assert labels(images, "train")["cat/0000.png"] == "cat"
    assert any(digest(images, path) in note for note in images.scan().notes)


def test_a_member_of_an_archive_is_named_after_its_container(images):
    shutil.make_archive(images.folder / "train", "zip", images.folder / "data/train")
    with zipfile.ZipFile(images.folder / "new.zip", "w") as archive:
        archive.write(images.folder / "data/odd/fern/6000.png", "a.png")
    review(images.edit(train="train.zip"), "train.zip/cat/0000.png,drop", "new.zip/a.png,out")
    assert "cat/0000.png" not in paths(images, "train") and "fern/6000.png" not in paths(images, "odd")
    with pytest.raises(InputError, match="line 2: there is no image"):
        review(images, "train.zip/cat/none.png,drop").scan()


def test_reviews_never_reshuffle_or_add_to_what_calibrates(images):
    images.edit(val={"hold_out": 0.25}, calibration={"hold_out": 0.25, "seed": 1})
    train, val, calibration = (paths(images, name) for name in ("train", "val", "calibration"))
    shutil.copy(images.folder / "data/train" / calibration[1], images.folder / "seen-again.png")
    lines = [
        f"{train[0]},drop",
        f"{train[1]},out",
        f"{train[2]},in,owl",
        f"{val[0]},in",
        f"{calibration[0]},in",
    ]
    review(images, *(f"data/train/{line}" for line in lines), "seen-again.png,in", "data/val/cat/5000.png,in")
    assert [paths(images, name) for name in ("train", "val", "calibration")] == [train[2:], val, calibration]
    assert taught(images)[0] == ["data/val/cat/5000.png"]


def test_what_teaches_is_measured_nowhere(images):
    data = images.folder / "data"
    write_images(data / "known", 1, 6000, ["fern"])
    shutil.copy(data / "val/cat/5000.png", data / "known/fern")
    write_images(data / "tuning", 3, 6000, ["fern"])
    write_images(data / "tuning", 1, 8000, ["fern"])
    write_images(data / "shifted", 2, 9000)
    images.edit(
        ood={
            "odd": "data/odd",
            "known": {"path": "data/known", "role": "learn"},
            "tuning": {"path": "data/tuning", "role": "tune"},
        },
        shifted={"dim": "data/shifted"},
    )
    review(images, "data/odd/fern/6000.png,out", "data/odd/fern/6001.png,out", "data/shifted/cat/9000.png,in")
    assert paths(images, "known") == ["fern/6000.png"] and "cat/5000.png" in paths(images, "val")
    assert paths(images, "odd")[0] == "fern/6002.png" and paths(images, "tuning") == ["fern/8000.png"]
    assert paths(images, "dim")[0] == "cat/9001.png" and taught(images)[1] == ["data/odd/fern/6001.png"]
    with pytest.raises(InputError, match="Every image of odd is also in the learning set known"):
        images.edit(ood={"odd": "data/odd", "known": {"path": "data/odd", "role": "learn"}}).scan()


@pytest.mark.parametrize(
    ("line", "message"),
    [("m0-val.npz/60,out", "line 2: .* has the rows 0 to 59"), ("a.png,out", "line 2: .* is no row")],
)
def test_an_unknown_precomputed_row_is_named(arrays, line, message):
    with pytest.raises(InputError, match=message):
        review(arrays, line).run()


def test_precomputed_rows_keep_their_numbers_when_copies_are_left_out(arrays):
    train, val = (dict(np.load(arrays.folder / f"m0-{name}.npz")) for name in ("train", "val"))
    val["embedding"][3] = train["embedding"][0]
    np.savez(arrays.folder / "m0-val.npz", **val)
    assert review(arrays, "m0-val.npz/1,drop").scan().embeddings["m0"]["val"].file.dropped == (1, 3)
