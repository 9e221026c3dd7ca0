"""Runs from machines whose clocks are wrong."""

import contextlib
import dataclasses
import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from farfield.storage import provenance
from farfield.storage.catalog import current, list_runs
from farfield.storage.provenance import format_time, parse_time
from farfield.storage.upkeep.gc import collect
from support import Study

DAY = timedelta(days=1)


@contextlib.contextmanager
def clock_off_by(offset):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provenance, "now", lambda: format_time(datetime.now(UTC) + offset))
        yield


def misdate(store, run, offset):
    """Date a run as release 0.1.0 did on a machine whose clock was off."""
    times = {
        name: format_time(parse_time(getattr(run, name)) + offset) for name in ("read_at", "published_at")
    }
    moved = dataclasses.replace(run, **times)
    return Path(store.location, run.path).rename(Path(store.location, moved.path))


@pytest.mark.parametrize("offsets", [(DAY, timedelta(0)), (timedelta(0), -DAY)], ids=["ahead", "behind"])
def test_runs_are_dated_by_the_storage_whatever_their_machines_say(arrays, offsets):
    ids = []
    for beta, offset in zip((2, 3), offsets, strict=True):
        with clock_off_by(offset):
            ids.append(arrays.edit(betas=[beta]).run()["run"])
    runs = arrays.results().runs()
    assert runs["run"].tolist() == ids and arrays.results().run == ids[1]
    assert (abs(runs["published"] - datetime.now(UTC)) < timedelta(hours=1)).all()
    with clock_off_by(DAY):
        assert not collect(arrays.store, delete=True, older_than=DAY / 2).runs
    assert [run.id for run in collect(arrays.store, delete=True, older_than=timedelta(0)).runs] == ids[:1]


def test_a_run_dated_in_the_future_hides_no_later_one_even_in_a_copy(arrays, tmp_path_factory):
    arrays.run()
    file = misdate(arrays.store, list_runs(arrays.store)[0], DAY)
    os.utime(file, (file.stat().st_mtime + DAY.total_seconds(),) * 2)  # the disk's clock was ahead too
    later = arrays.edit(betas=[2]).run()["run"]
    copy = tmp_path_factory.mktemp("copy") / "study"
    shutil.copytree(arrays.folder, copy, copy_function=shutil.copy)
    for study in (arrays, Study(copy / "study.yaml")):
        collect(study.store, delete=True, older_than=timedelta(0))
        assert study.results().run == later


def test_age_spares_a_run_that_a_misdated_one_already_hides(arrays):
    for beta in (2, 3, 4):
        arrays.edit(betas=[beta]).run()
    oldest, misdated, newest = list_runs(arrays.store)
    misdate(arrays.store, misdated, DAY)
    assert current(list_runs(arrays.store)) != newest
    assert collect(arrays.store, delete=True, older_than=timedelta(0)).runs == [oldest]
    assert arrays.run()["computed"] == [] and 4 in set(arrays.results().metrics()["beta"])
