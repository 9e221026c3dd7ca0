import json
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

import farfield
from farfield.errors import InputError, RunFailedError
from farfield.monitoring import watch
from farfield.storage.store import Store
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.verify import verify
from support import TINY, cli, flip_bit, image_study, save_checkpoint, write_images

ODD = ("fern", "moss")


@pytest.fixture
def here(project):
    """The project, with one batch like its val and one of other classes."""
    write_images(project / "new/day-2", 10, 100)
    write_images(project / "new/day-10", 8, 200, ODD)
    return project


def monitor(*arguments, status, folder="new"):
    code, out, err = cli("monitor", "detector", folder, "--store", "store", "--json", *arguments)
    assert code == status, err
    record = json.loads(out)
    return record, {batch["batch"]: batch for batch in record["batches"]}, err


def assert_scores_as_the_export(result, export, batch):
    table = result.verdicts(batch.name)
    verdicts = farfield.load_detector(export).score([batch / path for path in table["path"]])
    np.testing.assert_allclose(table["score"], [verdict.score for verdict in verdicts], rtol=1e-3)
    assert list(table["nearest_class"]) == [verdict.nearest_class for verdict in verdicts]
    assert result.batches[0].flagged == sum(verdict.is_ood for verdict in verdicts)


def test_only_new_images_are_embedded_and_only_new_alarms_set_the_status(here, monkeypatch):
    record, batches, _ = monitor(status=3)
    assert record["images_embedded"] == 46 and list(batches) == ["day-2", "day-10"]
    assert (record["calibration"], record["rank"]) == (60, 4)
    assert not batches["day-2"]["alarm"] and batches["day-2"]["ood_share_at_least"] == 0
    odd = batches["day-10"]
    assert (odd["images"], odd["flagged"], odd["alarm"]) == (16, 16, True)
    assert odd["p_value"] < 1e-9 and 0.5 < odd["ood_share_at_least"] < 1

    with monkeypatch.context() as patch:
        patch.setattr(watch, "score_batches", None)  # nothing is planned, so nothing is loaded or written
        again, batches, _ = monitor(status=0)
    assert again["images_embedded"] == 0 and batches["day-10"] == odd | {"new": False}
    assert not monitor("--min-share", "0.9", status=0)[1]["day-10"]["alarm"]

    write_images(here / "new/day-2", 1, 300)
    shutil.copytree(here / "data/val", here / "new/seen-by-the-study")
    record, batches, _ = monitor(status=0)
    assert record["images_embedded"] == 3 and batches["day-2"]["images"] == 33
    assert batches["seen-by-the-study"]["flagged"] in (3, 4)  # the fourth lowest is the threshold itself
    write_images(here / "new/day-10", 1, 300, ODD)
    code, out, _ = cli("monitor", "detector", "new")
    assert code == 3 and "ALARM in day-10: 18 of 18 images flagged" in out and "embedded 2 images" in out
    assert (
        json.loads(cli("embed", "new/day-2", "--model", json.dumps(TINY), "--json")[1])["images_embedded"]
        == 0
    )


def test_the_history_outlives_the_images_gc_and_thinning(here):
    before = monitor(status=3)[1]
    write_images(here / "data/train", 1, 900)
    farfield.run("study.yaml", engine="local", workers=1, quiet=True)
    collect(Store(str(here / "store")), delete=True, embeddings=True)
    shutil.rmtree(here / "new/day-10")
    for image in here.glob("new/day-2/cat/*"):
        image.unlink()
    _, after, _ = monitor(status=0)
    assert [(item["images"], item["flagged"]) for item in after.values()] == [
        (item["images"], item["flagged"]) for item in before.values()
    ]
    assert after["day-2"]["notes"] == ["It has lost 10 images since this test, which stands."]
    write_images(here / "new/day-2", 11, 100)
    assert monitor(status=0)[0]["images_embedded"] == 3
    assert "(monitor)" in cli("store", "ls", "store")[1] and not verify(Store(str(here / "store"))).damage

    (here / "new").rename(here / "moved")
    assert list(monitor("--name", here / "new", folder="moved", status=0)[1]) == list(before)
    assert cli("monitor", "detector", "new", "--forget")[1].startswith("Forgot 2 batches.")
    assert cli("monitor", "detector", "new", "--forget")[0] == 2
    collect(Store(str(here / "store")), delete=True, embeddings=True)
    assert monitor(folder="moved", status=0)[0]["images_embedded"] == 33


def test_each_detector_has_its_own_history_which_a_second_export_keeps(here):
    monitor(status=3)
    farfield.export("study.yaml", "detector", detector="md", beta=1, accept=0.9)
    monitor(status=0)
    farfield.export("study.yaml", "detector", detector="md", beta=1, accept=0.8)
    record, batches, _ = monitor(status=0)
    assert batches["day-10"]["alarm"] and batches["day-10"]["reasons"] and not batches["day-2"]["reasons"]
    assert (record["images_embedded"], record["rank"], batches["day-2"]["new"]) == (0, 9, True)


def test_what_cannot_be_read_or_tested_is_said_and_the_rest_goes_on(here):
    new = here / "new"
    (new / "day-2/broken.jpg").write_bytes(b"not an image")
    (new / "day-2/gone.png").symlink_to(here / "nothing.png")
    (new / "day-2/scan.dcm").touch()
    shutil.copy(new / "day-2/cat/0100.png", new / "day-2/again.png")
    shutil.copy(new / "day-2/cat/0100.png", new / "loose.png")
    write_images(new / "one", 1, 400, ["fern"])
    write_images(new / "few", 6, 400, ["cat"])
    for name in ("empty", "all-broken", "shards", "bad-shards"):
        (new / name).mkdir()
    (new / "all-broken/a.png").touch()
    (new / "bad-shards/0.tar").write_bytes(b"not a tar" * 100)
    with tarfile.open(new / "shards/0.tar", "w") as shard:
        shard.add(new / "day-2/dog", "dog")

    record, batches, err = monitor(status=3)
    assert batches["day-2"]["images"] == 31 and set(batches["day-2"]["unreadable"]) == {
        "broken.jpg",
        "gone.png",
    }
    for said in (
        "broken.jpg: Cannot decode",
        "scan.dcm",
        "1 duplicate",
        "loose.png",
        "one: Too small to test",
    ):
        assert said in err
    assert "few: Too small to test for all but gross drift" in err and batches["shards"]["images"] == 10
    assert {name for name, batch in batches.items() if batch["too_small"]} == {"one", "empty", "all-broken"}
    assert [item["batch"] for item in record["failed"]] == ["bad-shards"] and "bad-shards failed" in err
    with pytest.raises(RunFailedError, match="bad-shards"):
        farfield.monitor("detector", "new")
    shutil.rmtree(new / "bad-shards")
    assert not any(batch["new"] for batch in monitor(status=0)[1].values())
    shutil.copy(here / "data/val/cat/5000.png", new / "day-2/broken.jpg")
    assert list(monitor(status=0)[1]["day-2"]["unreadable"]) == ["gone.png"]


def test_a_file_that_is_still_being_written_fails_only_its_batch_and_only_once(here, monkeypatch):
    start = watch.score_batches

    def append_first(*arguments):
        with (here / "new/day-10/fern/0200.png").open("ab") as file:
            file.write(b"more")
        return start(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(watch, "score_batches", append_first)
        record, batches, _ = monitor(status=1)
    assert list(batches) == ["day-2"] and "changed after it was indexed" in record["failed"][0]["error"]
    assert monitor(status=3)[0]["images_embedded"] == 16


def test_verdicts_that_a_repair_took_are_computed_again(here):
    result = farfield.monitor("detector", "new")
    flip_bit(here / "store" / result.stored["day-2"].artifact.folder / "verdicts.parquet")
    assert verify(result.history.store, repair=True).damage
    record, batches, err = monitor(status=0)
    assert record["images_embedded"] == 0 and batches["day-2"]["images"] == 30 and "repair" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["detector", "missing"], "does not exist"),
        (["detector", "data/val/cat"], "no subfolders"),
        (["data", "new"], "not an exported detector"),
        (["detector", "new", "--level", "5"], "between 0 and 1"),
        (["detector", "new", "-o", "page.pdf"], "ends in .html"),
        (["detector", "new", "--checkpoint", "other.pt"], "other weights"),
        (["detector", "new", "--cron", "hourly"], "five cron fields"),
        (["detector", "missing", "--cron", "0 * * * *"], "does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_work(here, arguments, cause):
    save_checkpoint(here / "other.pt", seed=1, classes=1000)
    status, _, err = cli("monitor", *arguments, "--store", "fresh")
    assert status == 2 and cause in err and not (here / "fresh").exists()


def test_an_export_without_a_network_is_refused(compared, tmp_path):
    farfield.export(compared.file, tmp_path / "detector", model="m0", detector="md", beta=1)
    with pytest.raises(InputError, match="no network"):
        farfield.monitor(tmp_path / "detector", tmp_path, tmp_path / "store")


@pytest.mark.parametrize(
    ("model", "detector"),
    [
        (TINY | {"fuse": True}, "fused"),
        (TINY | {"decoding": "fast"}, "knn"),
        (
            {"name": "ram", "input_size": 24, "training": {"arch": "small", "anchoring": "ram", "epochs": 1}},
            "rmd",
        ),
    ],
    ids=["fused", "fast", "trained"],
)
def test_an_export_embeds_as_it_was_fitted(tmp_path, model, detector):
    study = image_study(tmp_path, train=20, val=8).edit(
        models=[model], detectors=["knn"], pixel_range=[0, 4095]
    )
    study.run()
    export = tmp_path / "detector"
    farfield.export(study.file, export, detector=detector, beta=1 if detector == "rmd" else None, accept=0.8)
    batch = shutil.copytree(tmp_path / "data/val", tmp_path / "new/a")
    generator = np.random.default_rng(0)
    Image.fromarray(generator.integers(0, 256, (400, 400, 3), np.uint8)).save(batch / "large.jpg")
    Image.fromarray(generator.integers(0, 4096, (24, 24), np.uint16)).save(batch / "twelve-bits.png")
    shared = farfield.monitor(export, tmp_path / "new", tmp_path / "store")
    assert shared.images_embedded == 2
    assert_scores_as_the_export(shared, export, batch)
    alone = farfield.monitor(export, tmp_path / "new", tmp_path / "another store")
    assert alone.images_embedded == 26
    np.testing.assert_allclose(alone.verdicts("a")["score"], shared.verdicts("a")["score"], rtol=1e-3)


def test_copies_of_a_flagged_image_count_once(here):
    shutil.copy(here / "new/day-10/fern/0200.png", here / "new/day-2/odd.png")
    before = monitor(status=3)[1]["day-2"]
    for number in range(30):
        shutil.copy(here / "new/day-2/odd.png", here / f"new/day-2/copy-{number}.png")
    after = monitor(status=0)[1]["day-2"]
    assert after["flagged"] == before["flagged"] + 30
    assert (after["p_value"], after["alarm"]) == (before["p_value"], False)
