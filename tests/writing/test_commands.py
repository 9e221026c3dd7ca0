"""Every command that takes `-o` writes through one path, and so keeps the same promises."""

import json
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
import typer.main
import zarr

import farfield
from farfield.cli import app
from farfield.errors import InputError
from farfield.report import page
from packing import pack
from support import TINY, cli, image_study, write_images

MODEL = json.dumps(TINY)
COMMANDS = {
    "init.yaml": ["init", "data/train", "--model", "test_resnet"],
    "results.csv": ["results", "study.yaml", "--table", "metrics"],
    "report.html": ["report", "study.yaml"],
    "export": ["export", "study.yaml", "--detector", "md", "--beta", "1"],
    "monitor.html": ["monitor", "detector", "incoming", "--study", "study.yaml"],
    "explain.html": ["explain", "detector", "incoming"],
    **{f"audit.{kind}": ["audit", "study.yaml"] for kind in ("html", "csv")},
    **{f"embed.{kind}": ["embed", "data/val", "--model", MODEL] for kind in ("parquet", "npy", "zarr")},
    **{f"score.{kind}": ["score", "detector", "data/val"] for kind in ("parquet", "csv", "jsonl")},
}
every_command = pytest.mark.parametrize("name", COMMANDS)
every_replacing_command = pytest.mark.parametrize("name", [name for name in COMMANDS if name != "init.yaml"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("finished"), train=8, val=8)
    study.run()
    farfield.export(study.file, study.folder / "detector", detector="md", beta=1)
    write_images(study.folder / "incoming/monday", 2, 5000)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(study.folder)
        for name in ("monitor.html", "embed.npy", "audit.csv"):  # so that these have nothing more to store
            assert cli(*COMMANDS[name])[0] == 0
    return study.folder


@pytest.fixture(autouse=True)
def project(finished, monkeypatch):
    """The working folder. What a test adds to it is removed."""
    monkeypatch.chdir(finished)
    monkeypatch.setattr(page, "FIGURES", dict(list(page.FIGURES.items())[:1]))
    before = set(finished.rglob("*"))
    yield finished
    for path in sorted(set(finished.rglob("*")) - before, reverse=True):
        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def contents(folder="."):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_refused(command, output, why):
    before = contents()
    status, _, err = cli(*command, "-o", output)
    assert status == 2 and str(output) in err, err
    assert why in err or (command[0] == "init" and "exists already" in err), err
    assert contents() == before


def test_no_command_with_an_output_is_missing_here():
    commands = typer.main.get_command(app).commands
    with_output = {name for name, item in commands.items() if any("-o" in p.opts for p in item.params)}
    assert with_output == {command[0] for command in COMMANDS.values()}


@every_command
def test_nothing_but_an_earlier_output_is_replaced(name):
    command, is_folder = COMMANDS[name], name in ("export", "embed.zarr")
    for target in (
        "study.yaml",
        "data/val/cat/5000.png",
        "store/farfield-store.json",
        "detector/detector.json",
    ):
        Path(name).symlink_to(target)  # whatever its suffix, a link can lead anywhere
        assert_refused(command, name, "Choose another name")
        Path(name).unlink()
    shutil.copy("study.yaml", name)
    assert_refused(command, name, "not an earlier" if is_folder else "is a study file")
    Path(name).unlink()
    assert_refused(command, f"store/manifests/{name}", "part of the store")
    assert_refused(command, f"detector/{name}", "lies in the export")
    Path(name).mkdir()
    Path(name, "notes.txt").write_text("mine")
    assert_refused(
        command,
        name,
        "not an earlier" if is_folder else "is not" if name in ("monitor.html", "explain.html") else "folder",
    )


@every_replacing_command
def test_an_earlier_output_is_replaced_and_stays_private(name):
    output = Path("new folder", name)
    assert cli(*COMMANDS[name], "-o", output)[0] == 0
    output.chmod(mode := 0o700 if output.is_dir() else 0o600)
    first, listing = output.stat().st_ino, sorted(output.parent.iterdir())
    Path(name).symlink_to(output)
    assert cli(*COMMANDS[name], "-o", output if name == "embed.npy" else name)[0] == 0
    assert output.stat().st_ino != first and stat.S_IMODE(output.stat().st_mode) == mode
    assert Path(name).is_symlink() and sorted(output.parent.iterdir()) == listing


@every_command
def test_a_full_disk_keeps_the_old_output_and_names_it(name):
    output = Path("out", name)
    assert name == "init.yaml" or cli(*COMMANDS[name], "-o", output)[0] == 0
    before, limits = contents("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status, _, err = cli(*COMMANDS[name], "-o", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status == 1 and f"{output}" in err and "Nothing was replaced" in err, err
    assert contents("out") == before and not list(Path("out").glob(".*"))


@pytest.mark.parametrize("verb", ["embed", "score"])
def test_no_data_set_or_part_of_one_is_replaced(verb):
    def command(data):
        return ["embed", data, "--model", MODEL] if verb == "embed" else ["score", "detector", data]

    table = Path(pack(write_images(Path("photos"), 2), "parquet"))
    assert_refused(command(table), table, "among the inputs")
    assert_refused(command("data/val"), table, "holds other data")
    Path("shards").mkdir()
    shutil.copy(table, "shards/0.parquet")
    for data in ("shards", "shards/*.parquet", "shards/{0..0}.parquet", "{path: shards}"):
        assert_refused(command(data), "shards/0.parquet", "input")
    for data in ("shards", "shards/*.parquet"):
        assert_refused(command(data), "shards/new.parquet", "shards")
    for _ in range(2):  # beside loose images it is no shard
        assert cli(*command("photos"), "-o", "photos/cat/out.parquet")[0] == 0
        Path("photos/cat/out.parquet").unlink()


def test_no_label_file_is_replaced_or_made():
    np.save("scans.npy", np.zeros((2, 16, 16, 3), np.uint8))
    np.save("labels.npy", np.arange(2))
    embed = ["embed", "scans.npy", "--model", MODEL]
    assert_refused(embed, "scans.npy", "among the inputs")
    assert_refused(embed, "labels.npy", "labels of")
    Path("rows.paths.txt").write_text("data/val/cat/5000.png\n")
    assert "among the inputs" in cli("embed", "rows.paths.txt", "--model", MODEL, "-o", "rows.npy")[2]
    Path("data/val/notes.csv").write_text("file,by\n")
    for command in (COMMANDS["score.csv"], COMMANDS["results.csv"], ["results", "store"]):
        assert_refused(command, "data/val/metadata.csv", "labels of")
        assert_refused(command, "data/val/notes.csv", "part of the input")
    Path("train.csv").write_text("path,label\ndata/train/cat/0000.png,cat\n")
    assert_refused(COMMANDS["score.csv"], "train.csv", "lists images")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (COMMANDS["score.csv"], "v.csv"),
        (["score", "detector", "data/val", "--against", "detector"], "v.jsonl"),
        *(
            (["results", "study.yaml", "--table", "samples"], f"t.{kind}")
            for kind in ("csv", "json", "md", "tex")
        ),
        (["results", "study.yaml"], "t.txt"),
    ],
)
def test_a_command_replaces_its_own_output_among_its_inputs(command, name):
    for _ in range(2):
        assert cli(*command, "-o", f"data/val/{name}")[0] == 0


def test_a_file_that_the_user_did_not_name_is_not_replaced():
    Path("rows.paths.txt").write_text("mine")
    assert "rows.paths.txt holds other data" in cli(*COMMANDS["embed.npy"], "-o", "rows.npy")[2]
    for _ in range(2):
        assert cli("report", "study.yaml", "--figures", "paper")[0] == 0
    (svg,) = Path("paper").glob("*.svg")
    svg.unlink()
    svg.with_suffix(".pdf").write_bytes(b"%PDF mine")
    assert ".pdf holds other data" in cli("report", "study.yaml", "--figures", "paper")[2]
    assert svg.with_suffix(".pdf").read_bytes() == b"%PDF mine"


def test_a_folder_with_anything_of_the_users_is_not_replaced():
    zarr.open_group("own.zarr", mode="w")["embedding"] = np.arange(9)
    assert_refused(COMMANDS["embed.zarr"], "own.zarr", "not an earlier folder of features")
    Path("own").mkdir()
    Path("own/detector.json").write_text('{"anchors": [8, 16]}')
    assert_refused(COMMANDS["export"], "own", "not an earlier export")
    for name, added in (("embed.zarr", "embedding/notes.txt"), ("export", "README.md")):
        assert cli(*COMMANDS[name], "-o", name)[0] == 0
        Path(name, added).write_text("mine")
        assert_refused(COMMANDS[name], name, f"Move out {added}")


def test_a_damaged_export_can_be_replaced():
    shutil.copytree("detector", "export")
    Path("export/detector.json").write_text("{")
    assert cli(*COMMANDS["export"], "-o", "export")[0] == 0
    assert farfield.load_detector("export").card.detector == "md"


def test_a_device_is_not_replaced():
    os.mkfifo("pipe.csv")
    assert_refused(COMMANDS["results.csv"], "pipe.csv", "is a device or a stream")
    assert Path("pipe.csv").is_fifo()


def test_python_functions_keep_the_same_rules():
    results, before = farfield.open_store("study.yaml"), contents()
    for write in (
        lambda: page.write_report(results, "study.yaml"),
        lambda: page.write_report(results, "report.html", figures="store/artifacts"),
        lambda: farfield.export(results, "data"),
        lambda: farfield.export("store", "store"),
        lambda: farfield.monitor("detector", "incoming", page="detector/page.html"),
    ):
        with pytest.raises(InputError, match="Choose another name"):
            write()
    assert contents() == before


def test_the_demo_leaves_a_project_alone():
    before = contents()
    status, _, err = cli("demo", ".")
    assert status == 2 and "not a demo of this release" in err and contents() == before


@pytest.mark.parametrize("name", ["report.html", "monitor.html"])
def test_a_page_can_be_without_pictures(name):
    for flags, has_pictures in (([], True), (["--no-pictures"], False)):
        assert cli(*COMMANDS[name], "-o", name, *flags)[0] == 0
        text = Path(name).read_text()
        assert ("data:image/jpeg" in text) == has_pictures and ".png" in text
