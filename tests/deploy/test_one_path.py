"""Studies, `embed`, `score` and `monitor` take images to rows in one way, and do no work twice."""

import json
import os

import numpy as np
import pytest

import farfield
from farfield.features.data import decoding
from farfield.features.data.files import MAX_IMAGE_BYTES
from farfield.features.extraction import extractor_group, loader
from support import TINY, cli, draw, write_images

QUIET = {"workers": 1, "quiet": True}


@pytest.fixture
def screened(monkeypatch):
    """The size of each file that `screen` has decoded."""
    sizes, decode = [], decoding.decode

    def counted(data, *rest, **for_a_network):
        if not for_a_network:
            sizes.append(len(data))
        return decode(data, *rest, **for_a_network)

    monkeypatch.setattr(decoding, "decode", counted)
    return sizes


def test_every_way_gives_the_same_rows_and_scores(small, exported, tmp_path):
    folder, detector = small.folder / "data/odd", farfield.load_detector(exported)
    stored = small.results().features("tiny", "odd").embedding.values
    cached = farfield.embed(folder, TINY, tmp_path / "store", **QUIET)
    np.testing.assert_allclose(cached.embedding, stored, atol=1e-5)
    monitored = farfield.monitor(exported, folder, tmp_path / "store", **QUIET)
    assert monitored.images_embedded == 0
    expected = small.results().scores("tiny", "odd", "md").sel(beta=1)
    for scores in (
        [verdict.score for verdict in detector.score(sorted(folder.glob("*/*")))],
        [row["score"] for row in json.loads(cli("score", exported, folder, "--json")[1])],
        np.concatenate([monitored.verdicts(batch)["score"] for batch in ("fern", "moss")]),
    ):
        np.testing.assert_allclose(scores, expected, rtol=1e-3)


def test_only_new_images_are_screened(exported, tmp_path, screened):
    photos = write_images(tmp_path / "photos", 4)
    (photos / "cat/broken.png").write_text("no image")

    def embed():
        return farfield.embed(photos, TINY, tmp_path / "store", on_error="skip", **QUIET).sizes["sample"]

    assert (embed(), len(screened)) == (12, 13)
    draw(99).save(photos / "cat/new.png")
    assert (embed(), len(screened)) == (13, 14)
    draw(100).save(photos / "dog/new.png")
    result = farfield.monitor(exported, photos, tmp_path / "store", **QUIET)
    assert len(screened) == 15 and [batch.images for batch in result.batches] == [5, 5, 4]
    assert list(result.batches[0].unreadable) == ["broken.png"]


def test_a_change_of_pixel_range_screens_again(tmp_path, screened):
    photos = write_images(tmp_path / "photos", 1)
    for options in ({}, {"pixel_range": [0, 4095]}):
        farfield.embed({"path": photos, **options}, TINY, tmp_path / "store", on_error="skip", **QUIET)
    assert len(screened) == 6


def test_scoring_many_images_starts_each_decoder_once(exported, monkeypatch):
    started, process = [], loader.DecodingProcess
    monkeypatch.setattr(loader, "DecodingProcess", lambda *given: started.append(1) or process(*given))
    monkeypatch.setattr(extractor_group, "decoding_workers", lambda _: 2)
    monkeypatch.setattr(farfield.Detector, "block_size", 256)
    assert len(farfield.load_detector(exported).score([draw(0)] * 1024)) == 1024
    assert len(started) == 2


def test_a_loose_file_has_the_size_limit_of_an_archives_member(exported, tmp_path):
    batch = write_images(tmp_path / "new", 1, classes=["day"]) / "day"
    (huge := batch / "video.jpg").write_bytes((batch / "0000.png").read_bytes())
    os.truncate(huge, MAX_IMAGE_BYTES + 1)  # sparse, and a valid image if it were read
    status, _, err = cli("score", exported, batch)
    assert status == 2 and "video.jpg: it is over the limit" in err
    rows = json.loads(cli("score", exported, batch, "--on-error", "skip", "--json")[1])
    assert [row["error"] is None for row in rows] == [True, False]
    (result,) = farfield.monitor(exported, batch.parent, tmp_path / "store", **QUIET).batches
    assert result.images == 1 and "over the limit" in result.unreadable["video.jpg"]
