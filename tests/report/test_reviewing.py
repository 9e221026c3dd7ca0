"""Marking images on a page, in a real browser, and what the saved file then does."""

import csv
import json
import re
import shutil

import numpy as np

import farfield
from support import cli, image_study, messy_images, write_images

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


def test_from_an_alarm_to_a_detector_that_has_learnt_from_it(tmp_path, open_page, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = image_study(tmp_path, train=30, val=20).edit(ood=None)
    study.run()
    farfield.export(study.file, "old", accept=0.9)
    for day, seed in (("2026-03-01", 100), ("2026-03-02", 200)):
        write_images(tmp_path / "new" / day, 4, seed)
        write_images(tmp_path / "new" / day, 15, seed, ["fern"])
    write_images(tmp_path / "new/2026-03-01", 1, 300, ["moss"])
    assert len(farfield.monitor("old", "new", page="pages/monitor.html", workers=1).alarms) == 2
    farfield.explain("old", "new", page="pages/explain.html")
    assert not any(str(tmp_path) in page.read_text() for page in tmp_path.glob("pages/*.html"))

    page = open_page(tmp_path / "pages/explain.html")
    for tile in page.locator(".tile", has_text="2026-03-01/fern").all():
        tile.locator("input").fill("fern")
        tile.locator("button:text-is('in')").click()
    page.locator(".tile", has_text="moss").locator("button:text-is('out')").click()
    assert len(save(open_page(tmp_path / "pages/monitor.html"), tmp_path / "reviews.csv")) == 16
    shutil.rmtree(tmp_path / "new/2026-03-01")
    assert study.edit(reviews="reviews.csv").run()["images_embedded"] == 0
    assert farfield.export(study.file, "reviewed", accept=0.9).card.detector == "few_shot"

    status, out, err = cli("score", "reviewed", "new", "--against", "old", "--study", study.file, "--json")
    changed = {row["path"]: row for row in json.loads(out) if "fern" in row["path"]}
    assert status == 0 and "Left out 16 reviewed images" in err
    assert len(changed) >= 10 and all(path.startswith("new/2026-03-02/") for path in changed)
    assert all(row["other_is_ood"] and row["nearest_class"] == "fern" for row in changed.values())
    assert re.search(
        r"2026-03-02 +27 ", cli("score", "reviewed", "new", "--against", "old", "--study", study.file)[1]
    )
    again = farfield.monitor("reviewed", "new", workers=1)
    assert (again.images_embedded, again.alarms, len(again.batches)) == (0, [], 2)
    assert cli("score", "reviewed", "data", "--against", "old", "--study", study.file)[0] == 2
