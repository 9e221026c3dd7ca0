"""A copy of a study file cannot take over its name, and a study that moves keeps it."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import farfield
from farfield.errors import InputError
from farfield.flows.study import open_study
from farfield.steps.core.workers import Compute
from farfield.storage.catalog import list_runs
from farfield.storage.local import LocalBackend
from farfield.storage.owners import read_owner, write_owner
from farfield.storage.store import MARKER, OWNERS, Store
from farfield.study.ownership import recorded_owner
from support import (
    TINY,
    Study,
    cli,
    embedding_study,
    image_study,
    save_checkpoint,
    write_embeddings,
    write_images,
)

QUICK = {"engine": "local", "workers": 1, "quiet": True}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "project"
    folder.mkdir()
    study = embedding_study(folder).edit(name="study", store="../store", keep_runs=3)
    study.run()
    return study


@pytest.fixture
def original(finished, tmp_path):
    """A study that has run, in a copy of its whole project and store."""
    return Study(shutil.copytree(finished.folder.parent, tmp_path / "all") / "project/study.yaml")


def copy_of(study, name="other.yaml"):
    return Study(Path(shutil.copy(study.file, study.folder / name)))


def checkout_of(study):
    return Study(shutil.copytree(study.folder, study.folder.parent / "second") / study.file.name)


def owner_file(store, name):
    owner = recorded_owner(store, name)
    return owner and owner.file


def assert_kept_apart(study, owner, name="study (copy 1)"):
    before = list_runs(owner.store, "study")
    record = study.run()
    assert (record["study"], record["run"]) == (name, study.results().run) == (name, study.run()["run"])
    assert list_runs(owner.store, "study") == before and owner_file(owner.store, name) == study.file


def as_format_1(study):
    shutil.rmtree(Path(study.store.location, OWNERS))
    Path(study.store.location, MARKER).write_text('{"format": 1}')


def test_an_edited_copy_gets_runs_of_its_own_and_the_original_keeps_its(original, tmp_path):
    own_run, copy = original.results().run, copy_of(original)
    for beta in (2, 3, 4, 5):  # more runs than `keep_runs`
        assert_kept_apart(copy.edit(betas=[beta]), original)
    assert farfield.export(original.file, tmp_path / "a").card.origin["run"] == own_run
    assert farfield.export(copy.file, tmp_path / "b").card.origin["run"] == copy.results().run != own_run
    status, out, err = cli("plan", copy.file)
    assert status == 0 and "Nothing to do" in out and "kept apart, as 'study (copy 1)'" in err
    assert_kept_apart(copy_of(original, "third.yaml").edit(betas=[6]), original, "study (copy 2)")

    second = Study(checkout_of(original).folder / "other.yaml")
    assert second.run()["run"] == second.results().run == copy.results().run
    assert copy.edit(name="other").run()["study"] == "other"
    assert owner_file(original.store, "study") == original.file and not owner_file(original.store, "none")


def test_a_copy_that_first_runs_unedited_gains_nothing(original):
    copy = copy_of(original)
    write_embeddings(original.folder, "m0", 5)
    assert copy.run()["computed"]
    assert_kept_apart(copy.edit(betas=[2]), original)
    assert original.edit(betas=[3]).run()["computed"]


def test_another_file_may_say_what_the_owner_does_or_what_the_latest_run_did(original):
    behind = copy_of(original)
    original.edit(betas=[2])
    assert behind.run()["computed"] == []
    assert copy_of(original, "ahead.yaml").run()["computed"]
    assert_kept_apart(behind, original)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_copy_with_a_lower_keep_runs_thins_nothing(original, recorded):
    original.edit(betas=[2]).run()
    if not recorded:
        as_format_1(original)
    copy_of(original).edit(keep_runs=1).run()
    assert [run.thinned for run in list_runs(original.store)] == [False, False]


@pytest.mark.parametrize("edits", [{}, {"betas": [2]}], ids=["as it is", "edited"])
def test_a_study_that_moves_keeps_its_results_and_its_name(original, edits):
    moved = Study(original.file.rename(original.folder / "moved.yaml")).edit(**edits)
    assert "import" not in {item["step"] for item in moved.run()["computed"]}
    assert owner_file(moved.store, "study") == moved.file
    assert_kept_apart(checkout_of(moved).edit(betas=[3]), moved)


def test_a_project_that_is_copied_with_its_store_is_independent(original, tmp_path):
    write_owner(original.store, "study", original.file, replace=True)
    twin = Study(shutil.copytree(tmp_path / "all", tmp_path / "twin") / "project/study.yaml")
    original.file.write_text("models: [")
    renamed = Study(twin.file.rename(twin.folder / "renamed.yaml"))
    assert renamed.edit(betas=[2]).run()["computed"]


def test_a_store_that_moves_alone_keeps_its_owner(original, tmp_path):
    write_owner(original.store, "study", original.file, replace=True)
    original.edit(store=str(Path(original.store.location).rename(tmp_path / "elsewhere")))
    assert_kept_apart(checkout_of(original).edit(betas=[2]), original)


def test_a_name_is_free_once_its_owner_has_taken_another(original):
    copy = copy_of(original).edit(betas=[2])
    original.edit(name="first")
    assert copy.run()["computed"] and owner_file(copy.store, "study") == copy.file


def test_the_same_text_is_kept_apart_only_on_unrelated_rows(original):
    second = checkout_of(original)
    assert second.run()["computed"] == []
    given = dict(np.load(original.folder / "m0-train.npz"))
    for night in (1, 2):  # by the second night, it shares most rows only with the latest run
        given["embedding"][20 * night - 20 : 20 * night] += 1
        np.savez(second.folder / "m0-train.npz", **given)
        assert second.run()["computed"]
    write_embeddings(second.folder, "m0", 7)
    assert_kept_apart(second, original)


@pytest.fixture(scope="module")
def with_images(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("with-images") / "first", train=4, val=4)
    save_checkpoint(study.folder / "best.pt")
    study.edit(store="../store", models=[TINY | {"checkpoint": "best.pt"}]).run()
    return study


CHANGES = {
    "other weights": lambda folder: save_checkpoint(folder / "best.pt", seed=1),
    "a class less": lambda folder: [shutil.rmtree(owls) for owls in folder.glob("data/*/owl")],
    "a small sample": lambda folder: [file.unlink() for file in folder.glob("data/train/*/000[01].png")],
    "other images": lambda folder: write_images(folder / "data/train", 4, 200),
    "other labels": lambda folder: [
        (folder / "data/train" / old).rename(folder / "data/train" / new)
        for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog"))
    ],
}


@pytest.mark.parametrize("change", [*CHANGES, None])
def test_the_same_text_shares_the_name_only_on_nearly_the_same_inputs(with_images, tmp_path, change):
    first = Study(shutil.copytree(with_images.folder.parent, tmp_path / "all") / "first/study.yaml")
    second, options = checkout_of(first), {"detector": "md", "beta": 1, "accept": 0.8}
    if change is None:
        write_images(second.folder / "data/train", 1, 100)
        assert (
            farfield.export(second.file, tmp_path / "d", **options).card.origin["run"] == first.results().run
        )
        assert (second.run()["images_embedded"], first.results().run) == (3, second.results().run)
        return
    CHANGES[change](second.folder)
    with pytest.raises(InputError, match="has not been run"):
        farfield.export(second.file, tmp_path / "d", **options)
    assert_kept_apart(second, first)


def test_a_mapping_may_use_an_owned_name_only_for_the_same_study(original, monkeypatch):
    monkeypatch.chdir(original.folder)
    assert farfield.run(original.fields, **QUICK)["computed"] == []
    with pytest.raises(InputError, match=f"belongs to {original.file}.* differs from it in betas"):
        farfield.run(original.fields | {"betas": [2]}, **QUICK)
    for beta in (2, 3):
        assert farfield.run(original.fields | {"name": "free", "betas": [beta]}, **QUICK)["computed"]
    assert read_owner(original.store, "free") is None


@pytest.mark.parametrize("stem", ["study", "pets"])
def test_in_a_store_of_format_1_the_file_that_made_the_latest_run_is_the_owner(original, stem):
    original = Study(original.file.rename(original.folder / f"{stem}.yaml"))
    as_format_1(original)
    copy = copy_of(original).edit(betas=[2])
    assert_kept_apart(copy, original)
    write_embeddings(original.folder, "m0", 5)
    assert copy_of(original, "unedited.yaml").run()["computed"]
    assert owner_file(original.store, "study") == original.file


def test_in_a_store_of_format_1_a_backup_does_not_lock_out_the_original(original):
    as_format_1(original)
    copy_of(original, "backup.yaml")
    assert original.edit(betas=[2]).run()["computed"]


def test_a_link_to_the_study_file_or_to_its_project_is_that_file(original, tmp_path):
    (original.folder / "link.yaml").symlink_to("study.yaml")
    (tmp_path / "link").symlink_to("all")
    for beta, link in ((2, original.folder / "link.yaml"), (3, tmp_path / "link/project/study.yaml")):
        original.edit(betas=[beta])
        assert Study(link).run()["computed"]
    assert owner_file(original.store, "study") == original.file


@pytest.mark.parametrize("text", ["models: [", ""])
def test_an_owner_that_is_invalid_for_a_moment_keeps_its_name(original, text):
    copy, valid = copy_of(original), original.file.read_text()
    original.file.write_text(text)
    assert copy.run()["computed"] == []
    assert copy.edit(betas=[2]).run()["study"] == "study (copy 1)"
    original.file.write_text(valid)
    assert owner_file(original.store, "study") == original.file


def test_of_two_first_runs_the_one_that_starts_work_first_owns_the_name(arrays):
    copy = copy_of(arrays.edit(name="study")).edit(betas=[2])
    with open_study(copy.file, Compute()) as late, open_study(arrays.file, Compute()) as early:
        early.claim_name()
        with pytest.raises(InputError, match="belongs to"):
            late.claim_name()
    assert_kept_apart(copy, arrays)


def test_a_moved_study_with_nothing_to_do_runs_on_a_read_only_store(original, monkeypatch):
    def read_only(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(LocalBackend, "_staged", read_only)
    assert Study(original.file.rename(original.folder / "moved.yaml")).run()["computed"] == []


def test_a_damaged_record_is_replaced(original):
    (record,) = Path(original.store.location, OWNERS).iterdir()
    record.write_text("damaged")
    assert_kept_apart(copy_of(original).edit(betas=[2]), original)
    original.run()
    assert owner_file(Store(original.store.location), "study") == original.file
