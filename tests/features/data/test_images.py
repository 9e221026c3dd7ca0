import io

import numpy as np
import pytest
from PIL import Image

from farfield._utils.names import CORRUPTIONS
from farfield.features.data import decoding
from farfield.features.data.corruptions import corrupt
from farfield.features.data.decoding import UndecodableError, decode
from farfield.features.data.options import Decoding
from support import TINY, draw, image_study

RAMP = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (20, 1))
COLOUR = Image.fromarray(np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2]))


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def decoded(data, **options):
    return np.asarray(decode(data, "x", **options)).astype(int)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("RGB", "WEBP"),
        ("RGB", "TIFF"),
        ("RGB", "BMP"),
    ],
)
def test_modes_and_formats(mode, kind):
    image = COLOUR.quantize() if mode == "P" else COLOUR.convert(mode)
    assert (
        np.abs(
            decoded(saved(image, kind, quality=98) if kind != "TIFF" else saved(image, kind))
            - np.asarray(image.convert("RGB"))
        ).mean()
        < 3
    )


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "<i4")]
)
def test_16_bits_decode_like_their_8_bit_twin(kind, dtype):
    deep = Image.fromarray((RAMP.astype(int) * 257).astype(dtype))
    np.testing.assert_array_equal(decoded(saved(deep, kind)), decoded(saved(Image.fromarray(RAMP), "PNG")))


def test_a_drawing_on_a_transparent_ground_stays_visible():
    black_ink = Image.fromarray(np.dstack([np.zeros((20, 32, 3), np.uint8), RAMP]))
    np.testing.assert_array_equal(decoded(saved(black_ink, "PNG"))[..., 0], 255 - RAMP)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_and_its_switch(orientation):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(COLOUR, "PNG", exif=exif)
    np.testing.assert_array_equal(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(decoded(data, decoding=Decoding(exif_rotation=False)), COLOUR)


def test_broken_metadata_is_ignored():
    assert decoded(saved(COLOUR, "JPEG", exif=b"Exif\0\0nonsense", xmp=b"\xff<x")).shape == (20, 32, 3)


def test_what_cannot_be_used_is_named(monkeypatch):
    cases = {
        "is empty": b"",
        "no known image format": b"<html>404</html>",
        "truncated": saved(draw(0, size=99), "JPEG")[:1500],
        "1000 to 1": saved(Image.new("L", (2000, 1)), "PNG"),
        "not within 0 to 1": saved(Image.new("F", (4, 4), 300), "TIFF"),
    }
    for message, data in cases.items():
        with pytest.raises(UndecodableError, match=f"Cannot decode x: .*{message}"):
            decode(data, "x")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    with pytest.raises(UndecodableError, match="32 x 20 pixels"):
        decode(saved(COLOUR, "PNG")[:60], "x")  # from the header alone


def test_an_undecodable_image_fails_by_name_keeps_blocks_and_can_be_skipped(tmp_path):
    study = image_study(tmp_path, train=30)
    (tmp_path / "data/train/owl/zz.png").write_text("not an image")
    (failure,) = study.run(may_fail=True)["failed"]
    assert "train/owl/zz.png" in failure["error"] and "on_error: skip" in failure["error"]
    study.edit(on_error="skip")
    assert any(why.startswith("after screen") for why in study.causes())
    assert study.run()["images_embedded"] == 90 - 64
    study.edit(models=[TINY, TINY | {"name": "other", "input_size": 40}]).run()
    assert {study.results().features(model, "train").sizes["sample"] for model in ("tiny", "other")} == {90}
    assert study.results().skipped()[["dataset", "path"]].to_numpy().tolist() == [["train", "owl/zz.png"]]


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corruptions_are_seeded_by_image_and_grow_with_severity(kind):
    from sklearn.datasets import load_sample_image

    image = Image.fromarray(load_sample_image("china.jpg")).resize((64, 48))
    changes = [
        np.abs(np.asarray(corrupt(image, kind, level, b"a"), float) - image).mean() for level in (1, 3, 5)
    ]
    assert 0 < changes[0] < changes[1] < changes[2]
    assert corrupt(image, kind, 2, b"a") == corrupt(image, kind, 2, b"a")
    assert "noise" not in kind or corrupt(image, kind, 2, b"a") != corrupt(image, kind, 2, b"b")
