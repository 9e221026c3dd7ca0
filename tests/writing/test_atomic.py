"""An output is the old one or the new one, wherever its writer is killed."""

import itertools
import subprocess
import sys

import pytest

from farfield.writing import atomic

pytestmark = pytest.mark.usefixtures("real_fsync")

# The module is loaded from its file, so that each of the many processes starts quickly.
WRITER = """
import os, runpy, sys
from pathlib import Path

module, folder, layout, left = sys.argv[1:]
replacing, left = runpy.run_path(module)["replacing"], int(left)
if layout == "folder without swap":
    replacing.__wrapped__.__globals__["_swap_folders"] = lambda *_: False

def count_down(event, _):
    global left
    if event in ("os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir") and not (left := left - 1):
        os._exit(9)

names = ["a", "b"] if layout == "pair" else ["a"]
sys.addaudithook(count_down)
with replacing([Path(folder, name) for name in names]) as staged:
    for path in staged:
        if layout.startswith("folder"):
            path.mkdir()
        for file in [path / "x", path / "y"] if path.is_dir() else [path]:
            file.write_text("new")
"""
FILES = {"file": ["a"], "pair": ["a", "b"], "folder": ["a/x", "a/y"], "folder without swap": ["a/x", "a/y"]}


@pytest.mark.parametrize("layout", FILES)
def test_a_kill_at_any_step_leaves_one_whole_output(tmp_path, layout):
    seen = set()
    for step in itertools.count(1):
        folder = tmp_path / str(step)
        files = [folder / name for name in FILES[layout]]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("old")
        status = subprocess.run([sys.executable, "-c", WRITER, atomic.__file__, folder, layout, str(step)])
        assert status.returncode in (0, 9)
        if layout != "folder without swap":
            assert {file.read_text() for file in files} in ({"old"}, {"new"})

        targets = [atomic.follow_links(folder / name) for name in sorted({n[0] for n in FILES[layout]})]
        with pytest.raises(KeyError), atomic.replacing(targets):  # a later write tidies up, even if it fails
            raise KeyError
        (content,) = {file.read_text() for file in files}
        assert sorted(folder.iterdir()) == targets and not any(file.is_symlink() for file in files)
        seen.add(content)
        if status.returncode == 0:
            break
    assert content == "new" and step > 3 and (layout == "folder" or "old" in seen)


def test_a_writer_leaves_the_work_of_a_live_one_alone(tmp_path):
    with atomic.replacing([tmp_path / "a"]) as (first,):
        first.write_text("first")
        with atomic.replacing([tmp_path / "a"]) as (second,):
            second.write_text("second")
    assert (tmp_path / "a").read_text() == "first" and len(list(tmp_path.iterdir())) == 1
