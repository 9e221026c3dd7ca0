"""Finding rows by path and by digest."""

import functools
import hashlib
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import farfield
from farfield.errors import InputError, UnknownNameError
from farfield.query.arrays import locate_samples
from farfield.storage.local import LocalBackend
from support import TINY, draw, image_study, write_images


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = write_images(tmp_path_factory.mktemp("selection") / "photos", 50)
    shutil.copy(folder / "cat/0007.png", folder / "owl/twin.png")
    return folder


@pytest.fixture(scope="module")
def features(photos):
    return farfield.embed(photos, TINY, photos.parent / "store")


def test_one_path_gives_one_row_and_many_keep_their_order(features):
    rows = features.embedding.values
    one = features.sel(path=Path("dog/0003.png"))
    assert one.label.item() == "dog" and one.logits.ndim == 1
    np.testing.assert_array_equal(one.embedding, rows[53])
    wanted = ["owl/0001.png", "cat/0002.png", "owl/0001.png"]
    for form in (list, tuple, np.array, iter):
        np.testing.assert_array_equal(features.sel(path=form(wanted)).embedding, rows[[101, 2, 101]])
    assert features.sel({"path": features.path[:2]}).sizes["sample"] == 2
    assert features.sel(path=[]).sizes["sample"] == 0
    assert features.isel(sample=slice(50, None)).sel(path="dog/0003.png", feature=5).embedding == rows[53, 5]


def test_a_digest_is_the_start_of_the_files_sha256(features, photos):
    sha256 = hashlib.sha256((photos / "owl/twin.png").read_bytes())
    assert features.sel(path="owl/twin.png").digest.item() == sha256.hexdigest()[:32]
    for digest in (sha256.hexdigest()[:32], sha256.hexdigest().upper(), sha256.digest()[:16]):
        assert features.sel(digest=digest).path.item() == "cat/0007.png"


def test_only_the_chunks_that_hold_the_rows_are_read(features, monkeypatch):
    paths, read = [], LocalBackend.read
    monkeypatch.setattr(LocalBackend, "read", lambda self, path: paths.append(path) or read(self, path))
    selected = features.sel(path=["owl/0049.png", "cat/0000.png"])
    assert not paths
    selected.embedding.load()
    assert sorted(path.split("arrays.zarr/")[1] for path in paths) == ["embedding/c/0/0", "embedding/c/2/0"]


def test_what_cannot_be_found_is_said(features, photos, compared):
    for path in ("dog/0003.jpg", str(photos / "dog/0003.png"), "/home/owl/dog/0003.png", "Dog/0003.png"):
        with pytest.raises(UnknownNameError, match=r"Did you mean 'dog/0003\.png'"):
            features.sel(path=["cat/0000.png", path])
    with pytest.raises(InputError, match="isel"):
        features.sel(path=3)
    with pytest.raises(InputError, match="precomputed"):
        compared.results().features("m0", "val").sel(path="a.png")


def test_the_nearest_path_is_found_among_many():
    paths = np.array([f"class{number % 7}/image_{number}.jpg" for number in range(30_000)], object)
    for wrong in ("clas2/image_29997.jpg", "class2/image_29997.png", "class2/imgae_29997.jpg"):
        with pytest.raises(UnknownNameError, match=r"Did you mean 'class2/image_29997\.jpg'"):
            locate_samples("path", wrong, {"path": paths}, "set")


def test_rows_still_combine_by_position_and_take_an_index_of_ones_own(features):
    difference = features.isel(sample=[0, 1]).embedding - features.isel(sample=[2, 3]).embedding
    assert difference.shape == (2, 96)
    assert features.set_coords("path").set_xindex("path").sel(path="dog/0003.png").label.item() == "dog"


def test_an_accent_is_found_in_either_unicode_form(tmp_path):
    composed, decomposed = (functools.partial(unicodedata.normalize, form) for form in ("NFC", "NFD"))
    study = image_study(tmp_path)
    stored = [decomposed("cat/möwe.png"), composed("dog/bär.png")]
    for number, path in enumerate(stored):
        draw(number).save(tmp_path / "data/train" / path)
    study.run()
    results = study.results()
    for form in (composed, decomposed):
        typed = [form(path) for path in stored]
        assert results.features("tiny", "train").sel(path=typed).path.values.tolist() == stored
        assert [results.neighbours("tiny", "train", path, k=1)["path"].item() for path in typed] == stored


def test_of_two_paths_that_differ_only_in_form_each_finds_its_own(features):
    paths = [unicodedata.normalize(form, "é.png") for form in ("NFC", "NFD")]
    both = features.isel(sample=[0, 1]).assign(path=("sample", np.array(paths, object)))
    assert both.sel(path=paths[::-1]).digest.values.tolist() == both.digest.values[::-1].tolist()


def test_a_path_that_different_images_share_is_refused(features):
    def with_one_path(rows):
        return features.isel(sample=rows).assign(path=("sample", np.array(["000.png"] * len(rows), object)))

    other_file, other_label = [0, 1], [7, 150]
    for rows in (other_file, other_label):
        with pytest.raises(InputError, match=r"2 images of \S+ have the path '000.png': the samples 0, 1"):
            with_one_path(rows).sel(path="000.png")
    with pytest.raises(InputError, match="2 images"):
        with_one_path(other_file).drop_vars("digest").sel(path="000.png")
    assert with_one_path([3, 3]).sel(path="000.png").digest == features.digest[3]
