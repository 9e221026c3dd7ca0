"""`strengths: cifar-10-c`, against the published constants."""

import colorsys
import io

import numpy as np
import pytest
from PIL import Image

from farfield import report
from farfield._utils.names import CORRUPTIONS
from farfield.errors import RunFailedError
from farfield.features.data.cifar_corruptions import _trail, corrupt_as_cifar
from support import draw

IMAGE = draw(0, size=32)
GREY = Image.new("RGB", (32, 32), (128,) * 3)


def corrupted(kind, severity, image=IMAGE, seed=b"a"):
    return np.asarray(corrupt_as_cifar(image, kind, severity, seed)) / 255


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_each_kind_is_seeded_and_grows_with_severity(kind):
    changes = [
        np.mean(
            [
                np.abs(corrupted(kind, level, seed=bytes([seed])) - np.asarray(IMAGE) / 255)
                for seed in range(5)
            ]
        )
        for level in (1, 3, 5)
    ]
    assert 0 < changes[0] < changes[1] < changes[2]
    np.testing.assert_array_equal(corrupted(kind, 2), corrupted(kind, 2))


def test_the_noises_have_the_published_spread():
    def samples(kind):
        return np.stack([corrupted(kind, 5, GREY, bytes([seed])) for seed in range(10)])

    assert samples("gaussian_noise").std() == pytest.approx(0.1, rel=0.02)
    assert samples("shot_noise").std() == pytest.approx((128 / 255 / 50) ** 0.5, rel=0.02)
    assert (samples("impulse_noise") != 128 / 255).mean() == pytest.approx(0.07, rel=0.06)


def test_the_kinds_without_chance():
    pixels = np.asarray(IMAGE) / 255
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3)]
    brighter = np.reshape([colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv], pixels.shape)
    np.testing.assert_allclose(corrupted("brightness", 5), brighter, atol=1.001 / 255)
    np.testing.assert_allclose(corrupted("contrast", 5).std((0, 1)), 0.15 * pixels.std((0, 1)), rtol=0.03)
    IMAGE.save(file := io.BytesIO(), "JPEG", quality=40)
    np.testing.assert_array_equal(corrupted("jpeg", 5), np.asarray(Image.open(file)) / 255)
    assert len(np.unique(corrupted("pixelate", 5), axis=0)) == 20


def test_a_point_leaves_half_a_gaussian_behind_it():
    point = np.zeros((32, 32, 1))
    point[16, 16] = 1
    weights = np.exp(-(np.arange(13) ** 2) / 8)
    np.testing.assert_allclose(_trail(point, 6, 2, 0)[16, 16:3:-1, 0], weights / weights.sum())


def test_a_study_embeds_these_apart_from_its_own_and_refuses_other_sizes(images):
    shifted = {"corrupt": ["fog"], "severities": [5]}
    images.edit(shifted={"own": shifted, "published": shifted | {"strengths": "cifar-10-c"}})
    with pytest.raises(RunFailedError, match="32 by 32 pixels, and one has 24 by 24"):
        images.run()
    for file in images.folder.glob("data/val/*/*"):
        Image.open(file).resize((32, 32)).save(file)
    assert images.run()["images_embedded"] == 3 * 12
    own, published = (images.results().features("tiny", f"{name}/fog/5") for name in ("own", "published"))
    assert not np.allclose(own.embedding, published.embedding)
    titles = ["own (farfield's corruptions)", "published (strengths of CIFAR-10-C)"]
    measures = set(images.results().safety_summary()["measure"])
    assert {f"accuracy, {title}, severity 5" for title in titles} <= measures
    figure = report.accuracy_by_severity(images.results())
    assert [" ".join(axes.get_title().split()) for axes in figure.axes] == titles
