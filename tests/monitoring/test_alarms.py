"""Alarms arrive once, histories pass from export to export, and `explain` says what happened."""

import itertools
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

import farfield
from farfield.errors import InputError
from farfield.evaluation.sequence import Assessment, SequenceTest
from farfield.monitoring.result import Monitoring
from farfield.storage.local import LocalBackend
from farfield.storage.store import Store
from farfield.storage.upkeep.gc import collect
from support import cli, write_images

ODD = ("fern", "moss")
COMMAND = "monitor", "detector", "new", "--workers", "1"


def monitor(folder="new", **options):
    return farfield.monitor("detector", folder, workers=1, quiet=True, **options)


def export(folder="detector", **options):
    farfield.export("study.yaml", folder, **{"detector": "md", "beta": 1, "accept": 0.9} | options)


class Killed(BaseException):
    pass


def test_no_kill_point_loses_an_alarm(project, monkeypatch):
    write_images(project / "new/a", 8, 200, ODD)
    (project / "new/b").mkdir()
    write_images(project / "new/c", 2, 100)
    monitor(name="warm")  # so that only the history's own writes are left

    def dying(method, writes_left):
        def write(backend, path, *data):
            if not path.startswith(("leases", ".scratch", "artifacts")) and next(writes_left) <= 0:
                raise Killed
            return method(backend, path, *data)

        return write

    for point in itertools.count():
        arguments, writes_left = (*COMMAND, "--json", "--name", point), itertools.count(point, -1)
        with monkeypatch.context() as patch:
            for name in ("create", "replace", "touch", "delete"):
                patch.setattr(LocalBackend, name, dying(getattr(LocalBackend, name), writes_left))
            try:
                status, out, _ = cli(*arguments)
                break
            except Killed:
                pass
        status, out, _ = cli(*arguments)
        assert (status, json.loads(out)["alarms"]) == (3, ["a", "b"]), point
    assert point >= 6 and (status, cli(*arguments)[0]) == (3, 0)


def test_an_alarm_is_raised_until_a_call_returns_it(project, monkeypatch):
    write_images(project / "new/a", 8, 200, ODD)
    with monkeypatch.context() as patch:
        patch.setattr("farfield.report.monitor_page.write_page", mock.Mock(side_effect=OSError("unmounted")))
        with pytest.raises(OSError, match="unmounted"):
            monitor(page="page.html")
    farfield.explain("detector", "new")
    (batch,) = monitor().alarms
    assert batch.reasons and not batch.new and not monitor().alarms


def test_a_new_export_takes_over_the_batches_without_embedding_or_alarming_again(project):
    write_images(project / "new/a", 5, 100)
    write_images(project / "new/b", 8, 200, ODD)
    first = monitor()
    shutil.rmtree("new/b")
    shutil.rmtree("new/a/cat")
    export(beta=0)
    second = monitor()
    assert second.history != first.history and second.images_embedded == 0 and not second.alarms
    assert [(batch.images, batch.alarm) for batch in second.batches] == [(15, False), (16, True)]
    assert len(second.stored["b"].appearance) == 16

    stored, _ = first.history.read()
    assert sorted(stored) == ["a", "b"]
    for name, batch in stored.items():
        images, layers = batch.verdicts, [layer.load(first.history.store).values[:] for layer in batch.layers]
        scores = [verdict.score for verdict in farfield.Detector("detector").verdicts(layers)]
        expected = second.verdicts(name).set_index("path")["score"][images["path"]]
        np.testing.assert_allclose(scores, expected, rtol=1e-4)


def test_earlier_histories_can_be_listed_and_dropped(project):
    write_images(project / "new/a", 2, 100)
    for folder, accept in (("detector", 0.9), ("detector", 0.8), ("other", 0.7)):
        export(folder, accept=accept)
        other = farfield.monitor(folder, "new", "watched", workers=1, quiet=True).history.detector[:8]
    command = *COMMAND, "--store", "watched"
    assert cli(*command, "--histories")[1].count("md at beta 1") == 3
    out = cli(*command, "--forget")[1]
    assert out.count("md at beta 1") == 1 and other in out
    assert cli(*command, "--forget-history", "nothing")[0] == 2
    assert cli(*command, "--forget-history", other)[0] == 0
    collect(store := Store(str(project / "watched")), delete=True, embeddings=True)
    assert not store.keys() and not store.backend.list("monitors")


def test_the_work_grows_in_step_with_the_batches(project, monkeypatch):
    reads, assessed = [], []
    read, assess = LocalBackend.read, SequenceTest._assess
    monkeypatch.setattr(LocalBackend, "read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(SequenceTest, "_assess", lambda *given: assessed.append(1) or assess(*given))
    counts = {}
    for batches in (5, 20):
        for day in range(batches):
            write_images(project / f"new{batches}/{day}", 2, 1000 + 2 * day, ["cat"])
        reads.clear()
        monitor(f"new{batches}", store=f"store{batches}")
        counts[batches] = len(reads)
    assert counts[20] < 4.4 * counts[5]
    write_images(project / "new20/20", 2, 100, ["cat"])
    assessed.clear()
    monitor("new20", store="store20")
    assert len(assessed) == 1


def test_newcomers_are_found_and_explained_however_the_batches_came(project):
    for day in range(1, 6):
        write_images(project / f"new/{day}", 10, 100 * day)
        write_images(project / f"new/{day}", 9, 100 * day, ["fern"] if day > 3 else [])
        stepwise = monitor()
    at_once = monitor(store="another store")
    assert [batch.reasons for batch in at_once.batches] == [batch.reasons for batch in stepwise.batches]
    assert [batch.alarm for batch in at_once.batches] == [False, False, False, True, True]
    assert not any(batch.alarm for batch in monitor(min_share=0.5).batches)

    before = Store("store").keys()
    explanation = farfield.explain("detector", "new")
    first = explanation.groups.query("group == 0")
    assert len(first) == 18 and first["path"].str.startswith("fern/").all()
    assert (explanation.since, explanation.summary[0].first_batch) == ("4", "4") and Store(
        "store"
    ).keys() == before
    assert set(farfield.explain("detector", "new", since="5").groups["batch"]) == {"5"}
    status, out, _ = cli("explain", "detector", "new", "--json")
    assert status == 0 and json.loads(out)["summary"][0]["images"] == 18
    with pytest.raises(InputError, match="no batch named '9'"):
        farfield.explain("detector", "new", since="9")
    with pytest.raises(InputError, match="farfield monitor"):
        farfield.explain("detector", "data/val")


@pytest.mark.parametrize(
    ("change", "measures"),
    [
        (lambda image: ImageEnhance.Brightness(image).enhance(0.3), {"brightness"}),
        (lambda image: image.filter(ImageFilter.GaussianBlur(1.5)), {"sharpness"}),
        (lambda image: ImageEnhance.Color(image).enhance(0), {"saturation"}),
        (lambda image: Image.fromarray(np.tile(image, (1, 2, 1))), {"width"}),
    ],
    ids=["dark", "blurred", "grey", "wide"],
)
def test_explain_says_how_the_look_changed_after_the_files_are_gone(project, change, measures):
    write_images(project / "new/1", 10, 100)
    for file in write_images(project / "new/2", 10, 200).rglob("*.png"):
        change(Image.open(file)).save(file)
    monitor()
    shutil.rmtree("new")
    changed = set(farfield.explain("detector", "new", since="2").changes.query("changed")["measure"])
    assert changed - ({"red", "green", "blue"} if "saturation" in measures else set()) == measures


def test_an_alarm_outlasts_the_growth_that_hides_it(project):
    write_images(project / "new/a", 3, 200, ODD)
    with mock.patch.object(Monitoring, "mark_reported"):  # as after a kill
        assert len(monitor().alarms) == 1
    write_images(project / "new/a", 2, 100)
    with mock.patch.object(SequenceTest, "_assess", lambda *_: Assessment([], 12, 12, comparable=True)):
        (alarm,) = monitor().alarms
        assert alarm.reasons[0].startswith("Before it grew, when it had 6 images:")
        again = monitor()
    assert again.batches[0].alarm and not again.alarms


def test_a_camera_that_stays_dead_raises_alarms_but_one_that_is_late_today_does_not(project):
    for day in ("a/2026-03-01", "b/2026-03-01", "b/2026-03-02"):
        write_images(project / "new" / day, 2, 100 + 10 * len(list(project.glob("new/*/*"))))
    for day in ("a/2026-03-02", "a/2099-01-01"):
        (project / "new" / day).mkdir()
    assert not monitor().alarms
    (project / "new/a/2026-03-03").mkdir()
    assert [batch.batch for batch in monitor().alarms] == ["a/2026-03-02"]
