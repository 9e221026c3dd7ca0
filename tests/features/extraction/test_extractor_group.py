"""Several networks on one loader, outside any study."""

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from farfield.errors import InputError
from farfield.features.extraction.chunks import GivenPicture
from farfield.features.extraction.extractor import Extractor
from farfield.features.extraction.extractor_group import ExtractorGroup
from farfield.features.networks.loading import load_network
from farfield.features.networks.network import Network
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import TimmSource
from support import draw, embed_images

CPU = torch.device("cpu")
IMAGES = [draw(seed, seed % 3, 48) for seed in range(11)]
PICTURES = [GivenPicture(image) for image in IMAGES]


def timm_network(name, size):
    return load_network(TimmSource(name, pretrained=False, preprocessing={"input_size": size}))


def plain_network(run, transform=to_tensor):
    return Network(torch.nn.Identity(), lambda images: (None, run(images)), transform, "plain", {})


def extractor(network):
    made = Extractor(network, [Feature()], CPU)
    made.batch_size = 4
    return made


def expected_rows(network, images):
    with torch.no_grad():
        return network.run(torch.stack([network.transform(image) for image in images]))[1]


@pytest.mark.parametrize("workers", [0, 3])
def test_each_network_gets_its_own_rows_and_unreadable_images_are_named(tmp_path, workers):
    networks = {
        "resnet": timm_network("test_resnet", 32),
        "same view": timm_network("test_efficientnet", 32),
        "vit": timm_network("test_vit", 48),
        "plain": plain_network(lambda images: images.mean((2, 3))),
    }
    broken = [GivenPicture(tmp_path / "absent.png"), GivenPicture(b"text")]
    with ExtractorGroup({name: extractor(item) for name, item in networks.items()}, workers) as group:
        first, none, empty, last = group.embed(
            [[*PICTURES[:2], *broken, *PICTURES[2:]], broken, [], PICTURES]
        )
    assert first.rows.tolist() == [0, 1, *range(4, 13)] and not first.failures
    assert "absent.png" in str(first.unreadable[2]) and "Cannot decode" in str(first.unreadable[3])
    assert list(none.unreadable) == [0, 1] and not len(none.embeddings["vit"][0]) and not len(empty.rows)
    for name, network in networks.items():
        for block in (first, last):
            np.testing.assert_allclose(block.embeddings[name][0], expected_rows(network, IMAGES), atol=1e-5)


def test_one_networks_failure_leaves_the_others_going():
    calls = []

    def tires(images):
        calls.append(len(images))
        if len(calls) > 3:
            raise ValueError("tired")
        return images.mean((2, 3))

    def fussy(image):
        return to_tensor(image) if image.width != 48 else 1 / 0

    good = timm_network("test_resnet", 32)
    networks = {"tires": plain_network(tires), "fussy": plain_network(torch.flatten, fussy), "good": good}
    with ExtractorGroup({name: extractor(item) for name, item in networks.items()}, 2) as group:
        blocks = list(group.embed([PICTURES] * 3))
    assert [sorted(block.embeddings) for block in blocks] == [["good", "tires"], ["good"], ["good"]]
    assert "ZeroDivisionError" in str(blocks[2].failures["fussy"]) and len(calls) == 4
    assert str(blocks[2].failures["tires"]) == "tired"
    np.testing.assert_allclose(blocks[2].embeddings["good"][0], expected_rows(good, IMAGES), atol=1e-5)


def test_a_network_or_a_transform_that_writes_into_its_input_spoils_no_other():
    def scribbles(image):
        image.paste("red", (0, 0, 48, 48))
        return to_tensor(image)

    good = timm_network("test_resnet", 32)
    eraser = plain_network(lambda images: images.zero_().flatten(1), good.transform)
    networks = {"scribbler": plain_network(lambda x: x.flatten(1), scribbles), "eraser": eraser, "good": good}
    expected = expected_rows(good, IMAGES)
    with ExtractorGroup({name: extractor(item) for name, item in networks.items()}, 0) as group:
        (block,) = group.embed([PICTURES])
    np.testing.assert_allclose(block.embeddings["good"][0], expected, atol=1e-5)


def test_a_transform_that_leaves_images_in_two_sizes_is_explained():
    pictures = [GivenPicture(draw(0, 0, side)) for side in (8, 9)]
    with pytest.raises(InputError, match=r"one shape, but gave \(3, 8, 8\) and \(3, 9, 9\)"):
        embed_images(extractor(plain_network(torch.flatten)), pictures)
