"""Runs that fail, or cover only some models, do not push out the last good one."""

from datetime import timedelta

import pytest

import farfield
from farfield.storage import provenance
from farfield.storage.catalog import Catalog, Entry, PublishedRun, list_runs, write_catalog
from farfield.storage.store import Store
from farfield.storage.upkeep import gc
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.thinning import Kept, thin
from support import embedding_study, write_embeddings

STATES = {"d": "done", "f": "failed", "p": "pending"}


def history(folder, nights, keep_runs=None):
    """Publish runs such as `a:dd b:df`, with a letter for the state of each of a model's entries."""
    store = Store(str(folder))
    for night in nights:
        entries = [
            Entry("step", model or None, None, str(part), None, STATES[letter])
            for model, letters in (word.split(":") for word in night.split())
            for part, letter in enumerate(letters)
        ]
        run = PublishedRun("study", provenance.now(), "v", provenance.now())
        write_catalog(store, Catalog(run, {}, entries, {}))
        if keep_runs:
            thin(store, "study", keep_runs, Kept())
    return store


HISTORIES = {
    "failures": (["a:dd", "a:dd", "a:df", "a:df", "a:df"], [1, 4]),
    "recovered": (["a:dd", "a:df", "a:dd"], [2]),
    "one model at a time": (["a:dd b:dd", "a:dd b:pp", "a:dd b:pp", "a:pp b:dd", "a:pp b:dd"], [0, 2, 4]),
    "a model always fails": (["a:dd b:f", "a:dd b:f", "a:df b:f", "a:df b:f"], [1, 3]),
    "a detector always fails": (["a:dddf", "a:dddf", "a:dfpp", "a:dfpp"], [1, 3]),
    "the comparison fails": (["a:dd :d", "a:dd :f", "a:dd :f"], [0, 2]),
    "a model has left the study": (["a:dd b:f", "c:dd b:f", "c:dd b:f"], [2]),
    "a model has come back": (["a:dd b:dd", "a:dd b:dd c:f", "a:dd b:df c:f", "a:dd b:df c:f"], [0, 1, 3]),
}


@pytest.mark.parametrize(("nights", "kept"), HISTORIES.values(), ids=HISTORIES)
def test_thinning_and_age_leave_the_last_good_runs_and_no_others(tmp_path, nights, kept):
    store = history(tmp_path / "thinned", nights, keep_runs=1)
    assert [night for night, run in enumerate(list_runs(store)) if not run.thinned] == kept
    store = history(tmp_path / "aged", nights)
    runs = list_runs(store)
    collect(store, delete=True, older_than=timedelta(0))
    assert list_runs(store) == [runs[night] for night in kept]


def test_a_last_good_run_can_be_dropped_by_name_and_the_one_before_it_then_stays(tmp_path):
    store = history(tmp_path, ["a:d", "a:d", "a:d", "a:f"])
    runs = list_runs(store)
    collect(store, delete=True, drop=[runs[2].id], older_than=timedelta(0))
    assert list_runs(store) == [runs[1], runs[3]]


@pytest.mark.parametrize(("nights", "reads"), [(["a:d"] * 12, 0), (["a:d"] + ["a:f"] * 11, 4)])
def test_the_catalogs_that_an_idle_run_reads_do_not_grow_with_the_history(
    tmp_path, monkeypatch, nights, reads
):
    store = history(tmp_path, nights, keep_runs=3)
    read, real = [], gc.read_catalog
    monkeypatch.setattr(gc, "read_catalog", lambda *arguments: read.append(1) or real(*arguments))
    assert thin(store, "study", 3, Kept()) == [] and len(read) == reads


def test_the_last_good_run_still_exports_after_failed_nights(arrays):
    good = arrays.edit(keep_runs=1).run()["run"]
    entries = [*arrays.fields["models"], write_embeddings(arrays.folder, "m1", 1)]
    (arrays.folder / "m1-val.npz").write_bytes(b"not an array")
    for night in (5, 6):
        write_embeddings(arrays.folder, "m0", night)
        assert arrays.edit(models=entries).run(may_fail=True)["failed"]
    assert [run.thinned for run in list_runs(arrays.store)] == [False, True, False]
    detector = farfield.export(arrays.results(run=good), arrays.folder / "detector", detector="md", beta=0)
    assert (
        len(detector.score_embeddings(arrays.results(run=good).features("m0", "val").embedding.values)) == 60
    )


def test_runs_of_one_model_leave_the_results_of_the_other(tmp_path):
    study = embedding_study(tmp_path, models=2).edit(keep_runs=1)
    first = study.run(models=["m1"])["run"]
    write_embeddings(tmp_path, "m1", 9)
    for night in (5, 6):
        write_embeddings(tmp_path, "m0", night)
        study.run(models=["m0"])
    assert [run.thinned for run in list_runs(study.store)] == [False, True, False]
    assert study.results(run=first).scores("m1", "far").sizes["sample"] == 25
