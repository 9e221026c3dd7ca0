"""`score --scheduler`, on a scheduler and workers that run in this process."""

import json
import shutil
import tarfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster, get_worker

import farfield
from farfield.deploy.detector import Detector
from farfield.deploy.shipping import PackedDetector, SentBlock
from farfield.errors import InputError
from farfield.features.data.listing import Listing
from farfield.flows.dask import cluster as cluster_module
from support import TINY, cli, draw, free_port, image_study, save_checkpoint, wait_for

FACTORY = """
import numpy, torch
from shipped_helper import SCALE

def build():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()), (
        lambda image: torch.tensor(numpy.array(image)).permute(2, 0, 1) / SCALE
    )
"""


@pytest.fixture(scope="module")
def cluster():
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **options) as local:
        yield local


@pytest.fixture
def new(tmp_path, monkeypatch):
    """24 images in the folder `new`, which are scored in blocks of 2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Detector, "block_size", 2)
    Path("new").mkdir()
    for number in range(24):
        draw(number, number % 5).save(f"new/{number:02}.png")


@pytest.fixture
def scored(monkeypatch):
    """The number of images that each worker has scored."""
    counts, scored_by = Counter(), SentBlock.scored_by

    def counting(self, score):
        counts[get_worker().address] += len(self.listing)
        return scored_by(self, score)

    monkeypatch.setattr(SentBlock, "scored_by", counting)
    return counts


def test_the_output_is_that_of_one_process_and_the_export_travels_once(
    small, exported, new, cluster, scored, monkeypatch
):
    Path("new/03.png").write_text("no image")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("new")
    farfield.export(small.file, "other", detector="fused", accept=0.7)
    arrivals = []
    monkeypatch.setattr(
        PackedDetector, "__setstate__", lambda self, state: arrivals.append(vars(self).update(state)), False
    )
    sets = "new", "gone.png", "a.tar", "new/00.png", small.folder / "data/val"
    command = "score", exported, *sets, "--on-error", "skip", "--json"
    on_cluster = cli(*command, "--scheduler", cluster.scheduler_address)
    assert on_cluster[:2] == cli(*command)[:2] and len(json.loads(on_cluster[1])) == 92
    assert len(arrivals) == len(scored) == 2 and scored.total() == 92

    compared = cli(*command, "--against", "other", "--scheduler", cluster.scheduler_address)
    assert compared[:2] == cli(*command, "--against", "other")[:2] and json.loads(compared[1])
    wait_for(lambda: not any(name.startswith("farfield") for name in cluster.scheduler.worker_plugins), 20)


def test_it_stops_at_the_same_image_and_resumes(exported, new, cluster, scored):
    for name in ("new/13.png", "new/21.png"):
        Path(name).write_text("no image")
    address = "--scheduler", cluster.scheduler_address
    status, _, err = cli("score", exported, "new", "-o", "v.csv", *address)
    expected = cli("score", exported, "new", "-o", "local.csv")
    assert status == expected[0] == 2 and err[err.index("Error") :] in expected[2] and "13.png" in err

    wait_for(lambda: not any(worker.state.executing for worker in cluster.workers.values()), 20)
    scored.clear()
    status, _, err = cli("score", exported, "new", "-o", "v.csv", "--on-error", "skip", *address)
    assert status == 0 and "13 verdicts kept" in err and scored.total() == 11
    cli("score", exported, "new", "-o", "local.csv", "--on-error", "skip")
    pd.testing.assert_frame_equal(pd.read_csv("v.csv"), pd.read_csv("local.csv"))


@pytest.mark.parametrize("kind", ["checkpoint", "factory"])
def test_workers_need_no_file_of_the_export_or_its_network(kind, new, tmp_path, cluster, monkeypatch):
    study = image_study(tmp_path / "study", train=8, val=14)
    save_checkpoint(study.folder / "best.pt")
    (study.folder / "shipped.py").write_text(FACTORY)
    (study.folder / "shipped_helper.py").write_text("SCALE = 255")
    model = (
        {"name": "own", "factory": "shipped:build"} if kind == "factory" else TINY | {"checkpoint": "best.pt"}
    )
    study.edit(models=[model]).run()
    farfield.export(study.file, study.folder / "detector", detector="md", beta=1)
    command = "score", study.folder / "detector", "new", "--json", "--trust-code"
    expected, pack = cli(*command), PackedDetector.of

    def pack_and_remove(detector):
        packed = pack(detector)
        shutil.rmtree(study.folder)
        return packed

    monkeypatch.setattr(PackedDetector, "of", pack_and_remove)
    status, out, err = cli(*command, "--scheduler", cluster.scheduler_address)
    assert (status, out) == (0, expected[1]), err


@pytest.mark.parametrize("change", [lambda file: file.write_bytes(np.zeros(9).tobytes()), Path.unlink])
def test_a_file_that_differs_on_a_worker_gets_no_verdict(new, change):
    file = Path("new/00.png")
    block = SentBlock.of(Listing.of_files(["a", "b"], [None] * 2, [str(file), "new/01.png"]))
    content = file.read_bytes()
    change(file)
    outcomes = block.scored_by(lambda _: ["a verdict"] * 2)
    assert "changed or vanished" in str(outcomes[0]) and outcomes[1] == "a verdict"
    block.check(outcomes)  # the sender sees the change too, so this is one unreadable image
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"does not see the same .*00\.png"):
        block.check(outcomes)


def test_a_worker_that_sees_other_files_stops_the_batch_despite_skip(exported, new, cluster, monkeypatch):
    scored_by = SentBlock.scored_by
    monkeypatch.setattr(
        SentBlock, "scored_by", lambda self, score: scored_by(replace(self, sizes=[0, 0]), score)
    )
    status, _, err = cli(
        "score", exported, "new", "--on-error", "skip", "--scheduler", cluster.scheduler_address
    )
    assert status == 2 and "does not see the same" in err


def test_an_unfit_cluster_is_refused(exported, new, cluster, monkeypatch):
    status, _, err = cli(
        "score", exported, "new", "--scheduler", cluster.scheduler_address, "--device", "cuda"
    )
    assert status == 2 and "has no cuda device" in err
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 0.3)
    status, _, err = cli("score", exported, "new", "--scheduler", f"tcp://127.0.0.1:{free_port()}")
    assert status == 2 and "Cannot reach a Dask scheduler" in err
