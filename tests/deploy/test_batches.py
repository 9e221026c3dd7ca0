import contextlib
import csv
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from PIL import Image

import farfield
from farfield.deploy.detector import Detector, Verdict
from farfield.deploy.journal import open_journal
from farfield.features.extraction.extractor import Extractor
from support import TINY, cli, draw, image_study, write_images

COLUMNS = ["path", "score", "p_value", "is_ood", "nearest_class", "error"]
READERS = {
    "parquet": pd.read_parquet,
    "csv": pd.read_csv,
    "jsonl": lambda file: pd.read_json(file, lines=True),
}


@pytest.fixture
def new(tmp_path, monkeypatch):
    """12 images in the folder `new`, which are scored in blocks of 4."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Detector, "block_size", 4)
    (tmp_path / "new").mkdir()
    for number in range(12):
        draw(number, number % 5).save(f"new/{number:02}.png")
    return [f"new/{number:02}.png" for number in range(12)]


@pytest.fixture
def embedded(monkeypatch):
    """The size of each batch that a network runs."""
    sizes, run = [], Extractor.run
    monkeypatch.setattr(Extractor, "run", lambda self, batch: sizes.append(len(batch)) or run(self, batch))
    return sizes


def scores_of(folder, files):
    return [verdict.score for verdict in farfield.load_detector(folder).score(files)]


@pytest.mark.parametrize("suffix", READERS)
def test_every_file_gets_a_row(exported, new, tmp_path, suffix):
    (tmp_path / "new/01-cut.png").write_bytes((tmp_path / new[0]).read_bytes()[:90])
    (tmp_path / "new/05-link.png").symlink_to("nowhere.png")
    for number in range(5):  # more than a block
        (tmp_path / f"new/z{number}.jpg").touch()
    status, out, _ = cli("score", exported, "new", "gone.png", "-o", f"out/v.{suffix}", "--on-error", "skip")
    assert status == 0 and "of 12 images as OOD. 8 more could not be read." in out
    table = READERS[suffix](f"out/v.{suffix}")
    assert list(table) == COLUMNS and len(list(tmp_path.glob("out/*"))) == 1
    assert list(table["path"]) == [
        *sorted(f"new/{file.name}" for file in (tmp_path / "new").iterdir()),
        "gone.png",
    ]
    good, bad = table[table["error"].isna()], table[table["error"].notna()]
    verdicts = pd.DataFrame(map(vars, farfield.load_detector(exported).score(new)))
    np.testing.assert_allclose(good["score"], verdicts["score"], rtol=1e-3)
    for column in ("path", "is_ood", "nearest_class"):
        assert list(good[column]) == list(verdicts[column])
    assert bad[COLUMNS[1:5]].isna().all(axis=None)
    assert all(path in error for path, error in zip(bad["path"], bad["error"], strict=True))


def test_it_takes_the_data_sets_that_a_study_does(exported, new, tmp_path):
    with tarfile.open("a.tar", "w") as archive:
        archive.add("new")
    with zipfile.ZipFile("a.zip", "w") as archive:
        for file in new:
            archive.write(file)
    np.save("a.npy", np.stack([Image.open(file) for file in new]))
    (tmp_path / "a.txt").write_text("".join(f"{file} 0\n" for file in new))
    shutil.copy(new[0], "upload")
    (tmp_path / "none").mkdir()
    sets = ["a.tar", "a.zip", "a.npy", "a.txt", "none", "{path: new, exclude: ['1*']}", "upload"]
    status, out, err = cli("score", exported, *sets, "--json")
    assert status == 0 and "none is empty" in err
    rows, expected = json.loads(out), scores_of(exported, new)
    np.testing.assert_allclose(
        [row["score"] for row in rows], expected * 4 + expected[:10] + expected[:1], 1e-3
    )
    assert len({row["path"] for row in rows[:48]}) == 48 and rows[0]["path"].endswith("a.tar/new/00.png")
    assert cli("score", exported, "none")[0] == 2


def test_file_names_stay_text(exported, new, tmp_path):
    names = ["=1+1.png", "@a.png", 'a,"b\n.png', os.fsdecode(b"caf\xe9.png")]
    for name in names:
        shutil.copy(new[0], name)
    for file in ("v.csv", "v.parquet"):
        assert cli("score", exported, *names, "-o", file)[0] == 0
    with (tmp_path / "v.csv").open(newline="", encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["path"] for row in rows] == ["'=1+1.png", "'@a.png", names[2], "caf\ufffd.png"]
    assert float(rows[0]["score"]) < 0 and pd.read_parquet("v.parquet")["path"][0] == names[0]


def test_after_a_kill_it_scores_only_what_is_left_or_changed(small, exported, new, tmp_path, embedded):
    code = """import os, signal
from farfield.cli import main
from farfield.deploy import Detector, journal
Detector.block_size = 4
add = journal.Journal.add
def add_or_die(self, verdicts):
    if len(self) == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, verdicts)
journal.Journal.add = add_or_die
main()"""
    command = ["score", str(exported), "new", "-o", "v.parquet"]
    assert subprocess.run([sys.executable, "-c", code, *command]).returncode == -signal.SIGKILL
    assert not (tmp_path / "v.parquet").exists()

    farfield.export(small.file, "other", detector="md", beta=1, accept=0.9)
    status, _, err = cli("score", "other", *command[2:])
    assert status == 2 and "begun with another detector" in err

    draw(99, 4).save(new[2])
    shutil.copy(new[7], "new/0.png")
    embedded.clear()
    status, _, err = cli(*command)
    assert status == 0 and "8 verdicts kept" in err and sum(embedded) == 4 + 2
    table = pd.read_parquet("v.parquet")
    assert list(table["path"]) == ["new/0.png", *new] and not list(tmp_path.glob("v.parquet.*"))
    np.testing.assert_allclose(table["score"], scores_of(exported, table["path"]), rtol=1e-3)


def test_a_broken_file_stops_it_but_the_work_is_kept(exported, new, tmp_path, embedded):
    (tmp_path / new[9]).write_text("no image")
    (tmp_path / "v.csv").write_text("earlier")
    status, _, err = cli("score", exported, "new", "-o", "v.csv")
    assert status == 2 and new[9] in err and "--on-error skip" in err
    assert (tmp_path / "v.csv").read_text() == "earlier"
    out = cli("score", exported, "new", "-o", "v.csv", "--on-error", "skip", "--json")[1]
    assert sum(embedded) == 11
    flagged = int(pd.read_csv("v.csv")["is_ood"].sum())
    assert json.loads(out) == {"file": "v.csv", "images": 12, "flagged": flagged, "unreadable": 1}
    assert "no known image format" in cli("score", exported, "new", "--on-error", "skip")[1]


def test_a_score_that_is_no_number_is_flagged_in_valid_json(exported, new, monkeypatch):
    verdicts = Detector.verdicts
    monkeypatch.setattr(
        Detector, "verdicts", lambda self, layers, *rest: verdicts(self, [layers[0] * np.nan], *rest)
    )
    (row,) = json.loads(cli("score", exported, new[0], "--json")[1])
    assert (row["score"], row["p_value"], row["is_ood"]) == (None, 1 / 43, True)


def test_outputs_that_are_refused(exported, new, tmp_path):
    (tmp_path / "list.csv").write_text("path\n" + "\n".join(new))
    assert "among the inputs" in cli("score", exported, "list.csv", "-o", "list.csv")[2]
    assert ".parquet, .csv or .jsonl" in cli("score", exported, "new", "-o", "v.xlsx")[2]
    assert "'skip'" in cli("score", exported, "new", "--on-error", "skp")[2]
    with open_journal(tmp_path / "v.csv", [farfield.load_detector(exported).checksum]):
        assert "Another process is writing" in cli("score", exported, "new", "-o", "v.csv")[2]
    (tmp_path / "v.csv.resume").write_text("no database" * 100)
    assert "Delete it" in cli("score", exported, "new", "-o", "v.csv")[2]


def test_against_lists_the_verdicts_that_change(small, exported, new, tmp_path):
    files = sorted(map(str, write_images(tmp_path / "more", 15, 7000).glob("*/*"))) + new
    ours = farfield.load_detector(exported).score(files)
    theirs = farfield.export(small.file, "other", detector="rmd", beta=0, accept=0.7).score(files)
    changed = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.is_ood != b.is_ood]
    only_ours = sum(a.is_ood for a, _ in changed)
    assert 0 < only_ours < len(changed)

    status, out, _ = cli("score", exported, *files, "--against", "other")
    assert status == 0 and [file for file in files if file in out] == [a.path for a, _ in changed]
    assert f"flags {only_ours}, and only other flags {len(changed) - only_ours}." in out
    cli("score", exported, *files, "--against", "other", "-o", "v.parquet")
    table = pd.read_parquet("v.parquet")
    assert list(table["is_ood"]) == list(~table["other_is_ood"]) == [a.is_ood for a, _ in changed]
    np.testing.assert_allclose(table["other_score"], [b.score for _, b in changed], rtol=1e-2)
    cli("score", exported, "new", "--against", exported, "-o", "v.parquet")
    assert pd.read_parquet("v.parquet").shape == (0, 11)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the bytes that this process writes")
def test_ten_times_the_verdicts_write_ten_times_the_bytes(tmp_path):
    def written(blocks):
        generator, before = np.random.default_rng(0), psutil.Process().io_counters().write_chars
        with open_journal(tmp_path / "v.csv", ["export"]) as journal:
            for _ in range(blocks):
                journal.add({generator.bytes(16): Verdict(None, -1.5, 0.5, False, "cat") for _ in range(256)})
        return psutil.Process().io_counters().write_chars - before

    assert written(60) < 11 * written(6)


def test_a_journal_with_an_index_of_its_own_resumes(tmp_path):
    """Release 0.2.0 wrote these."""
    with contextlib.closing(sqlite3.connect(tmp_path / "v.csv.resume")) as database:
        database.executescript("""
            CREATE TABLE owner (checksums TEXT);
            CREATE TABLE verdicts (key BLOB PRIMARY KEY, score, p_value, is_ood, nearest_class);
            INSERT INTO owner VALUES ('export');
            INSERT INTO verdicts VALUES (x'01', -1.5, 0.5, 0, 'cat');
        """)
    with open_journal(tmp_path / "v.csv", ["export"]) as journal:
        assert journal.get(b"\1") == Verdict(None, -1.5, 0.5, False, "cat") and journal.get(b"\2") is None


def test_the_module_runs_its_network_in_the_studys_precision(exported):
    module, seen = farfield.load_detector(exported).module(), []
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    expected = module(images)
    module.embedder.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    with torch.autocast("cpu"):
        torch.testing.assert_close(module(images), expected, atol=0, rtol=0)
    assert seen == [False] and torch.backends.cudnn.allow_tf32


def test_the_module_of_a_bfloat16_study_keeps_its_precision_when_compiled_or_exported(tmp_path):
    study = image_study(tmp_path, train=8, val=14).edit(models=[TINY | {"precision": "bfloat16"}])
    study.run()
    detector = farfield.export(study.file, tmp_path / "detector", detector="md", beta=1)
    pictures = [draw(seed, 0) for seed in (900, 901)]
    module, images = detector.module(), torch.stack([detector.transform(image) for image in pictures])
    expected = module(images)
    exact = module.scorer(*module.embedder(images))
    assert not torch.allclose(expected, exact, rtol=1e-4)
    torch.testing.assert_close(torch.compile(module, backend="eager")(images), expected)
    torch.testing.assert_close(torch.export.export(module, (images,)).module()(images), expected)
