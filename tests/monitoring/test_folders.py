"""Folders as cameras write them."""

import os
import shutil
from pathlib import Path

import pytest

import farfield
from farfield.errors import InputError
from farfield.features.data.options import Decoding
from farfield.monitoring.batches import scan_batches
from farfield.monitoring.dates import date_batches, require_order
from support import draw, write_images

ODD = ("fern", "moss")


def monitor(**options):
    return farfield.monitor("detector", "new", workers=1, quiet=True, **options)


def alarms(result):
    return [batch.batch for batch in result.alarms]


@pytest.mark.parametrize(
    "names",
    [
        "29-06-2026 30-06-2026 01-07-2026",
        "06-29-2026 06-30-2026 07-01-2026",
        "31.12.2025 1.1.2026 2.1.2026",
        "31122025 01012026",
        "20251231 20260101_0800 20260101_1600",
        "30Jan2026 2Feb2026 1Apr2026",
        "January_30th_2026 Feb-2-2026 2026/April/01",
        "December-2025 January-2026 April-2026",
        "Jan-30 Feb-02 Apr-01",
        "26-03-30 26-03-31 26-04-01",
        "30-03-26 31-03-26 01-04-26",
        "01-07-2026 02-07-2026",
        "b/2026-03-01 a/2026-03-02 2026/3/10 current",
        "day-2 day-10 market",
    ],
)
def test_batches_are_in_order_of_date(names):
    require_order(names.split())
    assert list(date_batches(names.split()[::-1])) == names.split()


def test_an_order_that_depends_on_the_reading_is_refused():
    with pytest.raises(InputError, match="day or the month"):
        require_order(["11-06-2026", "12-06-2026", "01-07-2026"])
    require_order(["11-06-2026", "12-06-2026", "01-07-2026"], earlier=["31-05-2026"])


def test_days_are_found_at_any_depth_and_links_to_them_count_once(tmp_path):
    days = ["2026/03/31", "2026/04/01", "2026/May/2", "gate/2026-06-01", "plain"]
    for number, day in enumerate(days):
        (tmp_path / day / "07").mkdir(parents=True)
        draw(number).save(tmp_path / day / "07/0.png")
    (tmp_path / "2026/06").mkdir()
    (tmp_path / "latest").symlink_to("2026/04/01")
    (tmp_path / "a-month").symlink_to("2026/04")
    scanned = scan_batches(tmp_path, Decoding())
    assert {name: len(batch.listing) for name, batch in scanned.batches.items()} == dict.fromkeys(days, 1)


def test_names_that_are_not_utf_8_are_kept_apart(tmp_path):
    for number, name in enumerate((b"\xe0\xe1", b"\xf0\xf1")):
        write_images(tmp_path / os.fsdecode(name), 1, number)
    assert list(scan_batches(tmp_path, Decoding()).batches) == [r"\xe0\xe1", r"\xf0\xf1"]


def test_archives_are_batches_and_parts_of_batches(project):
    write_images(project / "new/2026/03/01", 5, 100)
    shutil.make_archive("new/2026/03/02", "gztar", write_images(project / "odd", 8, 200, ODD))
    write_images(project / "new/2026/03/03", 2, 300)
    for seed in (400, 500):
        shutil.make_archive(f"new/2026/03/03/{seed}", "zip", write_images(project / str(seed), 3, seed))
    result = monitor(page="page.html")
    assert [(batch.batch, batch.images) for batch in result.batches] == [
        ("2026/03/01", 15),
        ("2026/03/02", 16),
        ("2026/03/03", 24),
    ]
    assert alarms(result) == ["2026/03/02"] and result.images_embedded == 55
    assert not any("Left out" in note for note in result.batches[2].notes)
    zipped = result.verdicts("2026/03/03").set_index("path")["score"]["500.zip/cat/0500.png"]
    assert zipped == pytest.approx(
        farfield.load_detector("detector").score("500/cat/0500.png")[0].score, 1e-3
    )
    assert Path("page.html").read_text().count("image/jpeg") == 12

    shutil.make_archive("new/2026/03/01", "zip", "new/2026/03/01")
    shutil.rmtree("new/2026/03/01")
    assert [batch.new for batch in monitor().batches] == [False] * 3


def test_a_renamed_or_copied_batch_counts_once(project):
    write_images(project / "new/current", 8, 200, ODD)
    assert alarms(monitor()) == ["current"]
    Path("new/current").rename("new/2026-03-01")
    write_images(project / "new/current", 5, 100)
    result = monitor()
    assert [(batch.batch, batch.images, batch.alarm) for batch in result.batches] == [
        ("2026-03-01", 16, True),
        ("current", 15, False),
    ]
    assert not result.alarms and result.images_embedded == 15

    write_images(project / "new/current", 1, 300)
    Path("new/current").rename("new/2026-03-02")
    shutil.copytree("new/2026-03-01", "new/copy")
    result = monitor()
    assert [batch.images for batch in result.batches] == [16, 18, 16] and not result.alarms
    assert result.headline == "1 alarm in 3 batches" and "same images" in result.batches[2].notes[-1]


def test_a_late_file_leaves_a_cleared_batch_its_alarm_and_verdicts(project):
    write_images(project / "new/a", 8, 200, ODD)
    before = monitor()
    shutil.rmtree("new/a")
    write_images(project / "new/a", 1, 100, ["cat"])
    after = monitor()
    assert (after.batches[0].alarm, after.batches[0].images, after.images_embedded) == (True, 17, 1)
    assert list(after.verdicts("a")["score"][:16]) == pytest.approx(list(before.verdicts("a")["score"]), 1e-5)


def test_unreadable_days_and_those_that_never_had_an_image_raise_alarms(project):
    for day in (1, 3, 4):
        write_images(project / f"new/2026-03-0{day}", 4, 100 * day, ["cat"])
    for file in Path("new/2026-03-03").rglob("*.png"):
        file.write_bytes(file.read_bytes()[:50])
    for file in list(Path("new/2026-03-04").rglob("*.png")):
        file.rename(file.with_suffix(".dng"))
    Path("new/2026-03-05").mkdir()
    write_images(project / "new/samples", 2, 900)
    result = monitor()
    assert [batch.reasons for batch in result.alarms] == [
        ["4 of its 4 files cannot be read."],
        ["None of its files is an image that can be read."],
    ]
    for day in (1, 3, 4):
        shutil.rmtree(f"new/2026-03-0{day}/cat")
    write_images(project / "new/2026-03-07", 2, 700)
    Path("new/2026-03-08").mkdir()
    result = monitor()
    assert alarms(result) == ["2026-03-05"] and "No image arrived" in result.alarms[0].describe()
    assert [batch.alarm for batch in result.batches] == [False, True, True, True, False, False, False]


def test_a_frozen_camera_raises_an_alarm_each_day(project):
    for day in ("a", "b"):
        (project / "new" / day).mkdir(parents=True)
        for number in range(20):
            draw(0, sum(b"fern")).save(f"new/{day}/{number}.png")
        assert alarms(monitor()) == [day]


def test_a_batch_is_read_again_only_once_a_file_has_changed(project, monkeypatch):
    monkeypatch.setattr("farfield.monitoring.batches._COARSEST_CLOCK", 0)
    write_images(project / "new/a", 2, 100)
    monitor()
    assert (
        list(monitor(page="page.html").at_hand.settled) == ["a"]
        and "image/jpeg" in Path("page.html").read_text()
    )
    draw(7).save("new/a/cat/0100.png")
    result = monitor()
    assert (result.batches[0].new, result.batches[0].images, result.images_embedded) == (True, 6, 1)


def test_a_damaged_archive_raises_an_alarm_and_is_tested_once_it_is_whole(project):
    archive = Path(shutil.make_archive("new/2026-03-01", "zip", write_images(project / "day", 5, 100)))
    whole = archive.read_bytes()
    archive.write_bytes(whole[: len(whole) // 2])
    assert alarms(monitor()) == ["2026-03-01"]
    archive.write_bytes(whole)
    (batch,) = monitor().batches
    assert (batch.images, batch.alarm, batch.unreadable) == (15, False, {})


def test_a_batch_that_grows_leaves_no_copies_of_its_rows(project):
    sizes = []
    for hour in range(4):
        write_images(project / "new/2026-03-01", 2, 100 + 2 * hour)
        monitor()
        sizes.append(len(list(project.glob("store/artifacts/**/embedding/zarr.json"))))
    assert sizes == [4] * 4  # train, val, the OOD set and the batch
