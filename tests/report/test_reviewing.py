"""Marking images on a page, in a real browser, and what the saved file then does."""

import csv

import numpy as np

import farfield
from support import messy_images

ODD = '=1,"<b>.png'


def save(page, file):
    with page.expect_download() as download:
        page.click("#review .save")
    assert download.value.suggested_filename == "reviews.csv"
    download.value.save_as(file)
    with file.open(newline="") as stream:
        return {
            row["path"].rsplit("/", 1)[1]: (row["verdict"], row["label"]) for row in csv.DictReader(stream)
        }


def test_marks_on_the_audit_survive_a_reload_and_settle_its_flags(tmp_path, open_page):
    study = messy_images(tmp_path)
    (tmp_path / "data/train/cat/0001.png").rename(tmp_path / "data/train/dog" / ODD)
    farfield.audit(study.file, output=tmp_path / "audit.html", workers=1)
    page = open_page(tmp_path / "audit.html")
    assert page.is_disabled("#review .save")

    page.click("#label button:text-is('accept')")
    page.locator("#duplicate button:text-is('keep first')").first.click()
    page.locator("#leak .tile[data-file]").focus()  # the exact copy has left val, and needs no mark
    page.keyboard.press("d")
    junk = page.locator("#outlier .tile", has_text="junk.png")
    junk.focus()
    page.keyboard.press("c")
    page.keyboard.type("=odd")
    page.keyboard.press("Enter")
    page.reload()
    marks = save(page, tmp_path / "reviews.csv")
    dropped = (marks.keys() & {"0003.png", "again.jpg"}).pop()
    assert marks == {
        ODD: ("in", "cat"),
        dropped: ("drop", ""),
        "resaved.jpg": ("drop", ""),
        "junk.png": ("in", "'=odd"),
    }

    junk.locator("button:text-is('in')").click()  # a second click undoes it
    assert page.inner_text("#review output") == "3 marked"
    junk.locator("button:text-is('out')").click()
    assert save(page, tmp_path / "reviews.csv")["junk.png"] == ("out", "")

    issues = farfield.audit(study.edit(reviews="reviews.csv").file, workers=1).query("flagged")
    assert set(issues.query("issue != 'outlier'")["path"]) == {"cat/exact.png"}
    assert "cat/junk.png" not in set(issues["path"])
    study.run()
    train = study.results().features("tiny", "train")
    assert train.sel(path=f"dog/{ODD}").label == "cat" and len(train.path) == 60


def test_a_row_that_is_marked_in_is_no_longer_a_stray(arrays, open_page):
    rows = dict(np.load(arrays.folder / "m0-train.npz"))
    rows["embedding"][5] = np.eye(8)[0] - np.eye(8)[1] * 3
    np.savez(arrays.folder / "m0-train.npz", **rows)
    farfield.audit(arrays.file, output=arrays.folder / "audit.html")
    page = open_page(arrays.folder / "audit.html")
    page.locator("#outlier .tile[data-file]").first.focus()
    page.keyboard.press("Shift+I")
    assert save(page, arrays.folder / "reviews.csv")["5"] == ("in", "")
    assert not [note for note in arrays.edit(reviews="reviews.csv").run()["notes"] if "stray" in note]
    assert not len(farfield.audit(arrays.file).query("flagged and issue == 'outlier'"))
