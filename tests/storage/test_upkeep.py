"""Raising a store's format, and gc on a full disk or among a user's own files."""

import errno
import json
import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import farfield
from farfield.errors import InputError
from farfield.storage.backend import scratch_path
from farfield.storage.catalog import list_runs
from farfield.storage.leases import StoreBusyError, job_lease
from farfield.storage.local import LocalBackend
from farfield.storage.store import MARKER, OWNERS, Store
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.verify import verify
from support import TINY, Study, cli, embedding_study, python, write_embeddings, write_images


@pytest.fixture(scope="module")
def twice_run(tmp_path_factory):
    study = embedding_study(tmp_path_factory.mktemp("twice"))
    study.run()
    write_embeddings(study.folder, "m0", 5)
    study.run()
    return study


@pytest.fixture
def old(twice_run, tmp_path):
    """A study with two runs in a store of format 1."""
    study = Study(shutil.copytree(twice_run.folder, tmp_path / "old") / "study.yaml")
    shutil.rmtree(study.folder / "store" / OWNERS)
    as_format_1(study.store)
    return study


def as_format_1(store):
    Path(store.location, MARKER).write_text('{"format": 1}')


def format_of(store):
    return json.loads(Path(store.location, MARKER).read_text())["format"]


def contents(store):
    return {path: path.read_bytes() for path in Path(store.location).rglob("*") if path.is_file()}


WRITERS = {
    "run": lambda study: study.edit(betas=[2]).run(),
    "a run that only publishes": lambda study: study.edit(name="renamed").run(),
    "thinning": lambda study: study.edit(keep_runs=1).run(),
    "gc": lambda study: collect(study.store, delete=True),
    "repair": lambda study: verify(study.store, repair=True),
    "create": lambda study: study.store.backend.create("extractors/a/b", b""),
    "replace": lambda study: study.store.backend.replace("extractors/a/b", b""),
    "delete": lambda study: study.store.backend.delete(list_runs(study.store)[0].path),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_the_format_rises_before_any_other_change(old, monkeypatch, write):
    store = old.store

    def checked(real):
        def method(self, path, *data):
            assert path == MARKER or path.startswith("leases/") or format_of(store) == 2
            return real(self, path, *data)

        return method

    for name in ("create", "replace", "touch", "delete"):
        monkeypatch.setattr(LocalBackend, name, checked(getattr(LocalBackend, name)))
    write(old)
    assert format_of(store) == 2


def test_embed_raises_the_format_only_if_it_writes(tmp_path):
    photos, store = write_images(tmp_path / "photos", 1), Store(str(tmp_path / "store"))
    farfield.embed(photos, TINY, store.location, workers=1, quiet=True)
    assert format_of(store) == 2
    as_format_1(store)
    farfield.embed(photos, TINY, store.location, workers=1, quiet=True)
    assert format_of(store) == 1
    assert cli("embed", photos, "--model", json.dumps(TINY), "--store", store.location, "--forget")[0] == 0
    assert format_of(store) == 2


def test_reading_and_refused_upkeep_change_nothing(old):
    before = contents(old.store)
    for command in (["plan"], ["run"], ["results"], ["store", "ls"], ["store", "verify"], ["store", "gc"]):
        assert cli(*command, old.file)[0] == 0
    farfield.export(old.file, old.folder / "detector", detector="md", beta=0)
    assert cli("store", "gc", old.file, "--delete", "--drop", "unknown")[0] == 2
    lease = old.folder / f"store/leases/job-{uuid.uuid4().hex}.json"  # as a release of format 1 names it
    lease.write_text("{}")
    with pytest.raises(StoreBusyError):
        collect(old.store, delete=True)
    lease.unlink()
    assert contents(old.store) == before


def test_racing_migrations_move_no_data_and_readers_see_a_whole_marker(old):
    before, location = contents(old.store), old.store.location
    with ThreadPoolExecutor(8) as pool:
        acts = [Store(location).raise_format if turn % 2 else Store(location).format for turn in range(32)]
        assert set(pool.map(lambda act: act(), acts)) <= {None, 1, 2}
    assert contents(old.store) == before | {Path(location, MARKER): b'{"format": 2}'}


def test_a_newer_format_is_never_lowered(old):
    Path(old.store.location, MARKER).write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade"):
        old.store.backend.create("extractors/a/b", b"")
    assert format_of(old.store) == 3


def test_gc_frees_space_where_no_byte_can_be_written(old):
    before = old.store.keys()
    code = """import resource
from farfield.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
main()"""
    arguments = ("store", "gc", old.file, "--delete", "--embeddings", "--older-than", "0s")
    assert "Removed 1 run" in python(code, *arguments, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert old.store.keys() < before and format_of(old.store) == 2 and not verify(old.store).damage


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_gc_on_a_full_disk_needs_no_new_block_and_still_yields_to_jobs(old, monkeypatch, code):
    def no_room(*arguments):
        raise OSError(code, os.strerror(code))

    def fill_disk(patch):
        patch.setattr(os, "mkdir", no_room)
        patch.setattr(LocalBackend, "_staged", no_room)

    first = list_runs(old.store)[0]
    with job_lease(old.store), monkeypatch.context() as patch:
        fill_disk(patch)
        with pytest.raises(StoreBusyError):
            collect(old.store, delete=True, drop=[first.id])
    as_format_1(old.store)
    fill_disk(monkeypatch)
    assert collect(old.store, delete=True, embeddings=True, drop=[first.id]).size > 0
    assert first not in list_runs(old.store) and format_of(old.store) == 2


def test_upkeep_leaves_a_users_files_in_the_stores_folders(arrays):
    arrays.edit(store=".", keep_runs=1).run()
    hexadecimal = uuid.uuid4().hex
    names = (
        *(".scratch/notes.txt", ".scratch/deep/draft.md", f".scratch/{hexadecimal}", "leases/office.json"),
        *("artifacts/model1/shared/weights.pt", f"artifacts/{hexadecimal}/artifacts/model.pkl"),
        *("manifests/deployment.json", "runs/board/a_b_c.json", "thinned/trees/a_b_c.zip"),
        *("pinned/list.json", "set-aside/later/idea.txt", "extractors/mine.py"),
    )
    files, leftover = [arrays.folder / name for name in names], arrays.folder / scratch_path()
    for file in (*files, leftover):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("precious")
        os.utime(file, (0, 0))
    arrays.edit(betas=[2]).run()
    assert not verify(arrays.store, repair=True).damage
    assert cli("store", "gc", arrays.file, "--delete", "--embeddings", "--older-than", "0s")[0] == 0
    assert {file.read_text() for file in files} == {"precious"} and not leftover.exists()
