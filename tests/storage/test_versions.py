"""A set that changes between calls of `embed` costs about one copy of its rows."""

import gc
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr

import farfield
from farfield.errors import NotComputedError, StoreError
from farfield.flows.embed import EmbedRequest, cache_features, forget
from farfield.steps.core.workers import Compute
from farfield.storage.blocks import Blocks
from farfield.storage.leases import job_lease
from farfield.storage.pins import list_pins
from farfield.storage.store import Store
from farfield.storage.upkeep import versions
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.inventory import stored_keys
from farfield.storage.upkeep.verify import verify
from farfield.storage.zarrs import Layout, encode_group
from support import TINY, draw, image_study, write_images


class Photos:
    """A folder of numbered images, and the store that they are embedded into."""

    def __init__(self, folder, store):
        self.folder, self.store = folder, store
        self.request = EmbedRequest.parse(folder, TINY, store.location)
        folder.mkdir()

    def show(self, numbers):
        for file in self.folder.iterdir():
            file.unlink()
        for number in numbers:
            draw(number).save(self.folder / f"{number:03}.png")

    def embed(self, numbers):
        """Embed these images, and return how many went through the network."""
        self.show(numbers)
        return cache_features(self.request, Compute(workers=1)).images_embedded

    def stored_rows(self):
        embeddings = (Blocks.find(self.store, key) for key in stored_keys(self.store))
        return sorted(blocks.layout.shape[0] for blocks in embeddings if blocks)


@pytest.fixture
def photos(tmp_path):
    return Photos(tmp_path / "photos", Store(str(tmp_path / "store")))


def test_a_rolling_set_pins_one_copy_and_the_rows_that_left(photos):
    first = (
        photos.embed(range(10)),
        farfield.embed(photos.folder, TINY, photos.store.location).embedding.values,
    )
    gc.collect()
    assert [photos.embed(range(night, night + 10)) for night in range(1, 5)] == [1] * 4
    assert photos.stored_rows() == [4, 10, 10] and len(list_pins(photos.store)) == 2
    collect(photos.store, delete=True, embeddings=True)
    assert photos.stored_rows() == [4, 10] and not verify(photos.store).damage

    assert photos.embed(range(10)) == 0
    again = farfield.embed(photos.folder, TINY, photos.store.location)
    np.testing.assert_array_equal(again.embedding, first[1])
    forget(photos.request)
    collect(photos.store, delete=True, embeddings=True)
    assert not photos.store.keys()


def test_a_growing_set_keeps_its_last_two_versions_and_those_being_read(photos):
    photos.show(range(2))
    lazy = farfield.embed(photos.folder, TINY, photos.store.location)
    for count in (4, 6, 8):
        photos.embed(range(count))
    gc.collect()
    assert photos.stored_rows() == [2, 6, 8] and np.isfinite(lazy.embedding.values).all()
    del lazy
    gc.collect()
    photos.embed(range(10))
    assert photos.stored_rows() == [8, 10]
    versions.remove_copies(photos.store, photos.store.backend.names("extractors"))  # as a monitor does
    assert photos.stored_rows() == [8, 10]


def test_a_change_of_another_set_leaves_a_readers_copy(photos, tmp_path):
    other = Photos(tmp_path / "other", photos.store)
    photos.embed(range(3)), other.embed(range(10, 15))
    photos.embed(range(4)), other.embed(range(10, 16))
    assert photos.stored_rows() == [3, 4, 5, 6]


def test_selections_of_one_folder_are_not_its_versions(photos):
    photos.embed(range(12))
    for excluded in ("000.png", "00[01].png", "00[012].png"):
        selected = {"path": str(photos.folder), "exclude": excluded}
        cache_features(EmbedRequest.parse(selected, TINY, photos.store.location), Compute(workers=1))
    collect(photos.store, delete=True, embeddings=True)
    assert photos.stored_rows() == [9, 10, 11, 12]
    forget(photos.request)
    assert not list_pins(photos.store)


def test_a_selection_that_was_once_the_whole_folder_outlasts_the_folders_changes(photos):
    def embed(**options):
        data = {"path": str(photos.folder), **options}
        cache_features(EmbedRequest.parse(data, TINY, photos.store.location), Compute(workers=1))

    write_images(photos.folder, 2, 0, ["cat", "dog"])
    embed(), embed(classes=["cat", "dog"])
    for seed in (100, 200):
        write_images(photos.folder, 1, seed, ["elk"])
        embed()
    assert photos.stored_rows() == [4, 5, 6]


def test_thinning_leaves_a_readers_copy_until_the_next_change(tmp_path):
    study = image_study(tmp_path).edit(keep_runs=1)
    train = study.folder / "data/train"
    study.run()
    lazy = farfield.embed(train, TINY, study.store.location)
    elsewhere, copy = pickle.loads(pickle.dumps(lazy)), Path(lazy.attrs["zarr"])
    del lazy
    gc.collect()
    for seed in (100, 200):
        assert np.isfinite(elsewhere.embedding.values).all()
        write_images(train, 1, seed)
        farfield.embed(train, TINY, study.store.location)
        study.run()
    assert not copy.exists()


def test_a_reader_in_another_process_is_told_that_its_copy_has_gone(photos):
    photos.show(range(2))
    lazy = pickle.dumps(farfield.embed(photos.folder, TINY, photos.store.location))
    gc.collect()
    photos.embed(range(3))
    assert pickle.loads(lazy).embedding.values.shape == (2, 96)
    photos.embed(range(4))
    with pytest.raises(NotComputedError, match="call `embed` again"):
        pickle.loads(lazy).load()


def test_a_version_that_shares_few_rows_stays_pinned_as_it_is(photos):
    photos.embed(range(10)), photos.embed(range(8, 12))
    collect(photos.store, delete=True, embeddings=True)
    assert photos.stored_rows() == [4, 10]


def test_a_busy_store_or_a_failed_write_loses_no_row(photos, monkeypatch):
    def refuse(*_):
        raise StoreError("The disk is full.")

    photos.embed(range(6))
    with job_lease(photos.store):
        photos.embed(range(1, 7))
    with monkeypatch.context() as patch:
        patch.setattr(versions, "write_pin", refuse)
        photos.embed(range(2, 8))
    collect(photos.store, delete=True, embeddings=True)
    assert photos.stored_rows() == [6, 6, 6]
    photos.embed(range(3, 9))
    collect(photos.store, delete=True, embeddings=True)
    assert photos.stored_rows() == [3, 6] and photos.embed(range(9)) == 0


def test_thinning_leaves_pinned_spare_rows_alone(images, tmp_path):
    photos = Photos(tmp_path / "photos", images.store)
    images.edit(keep_runs=1).run()
    photos.embed(range(4)), photos.embed(range(1, 5))
    (images.folder / "data/train/cat/0000.png").unlink()
    images.run()
    collect(images.store, delete=True, embeddings=True)
    assert photos.embed(range(5)) == 0


def test_consolidated_metadata_is_zarrs_own_and_needs_no_warnings_filter(tmp_path, monkeypatch):
    whole = {"digest": (("sample", "byte"), np.ones((5, 16), np.uint8))}
    with warnings.catch_warnings(action="error"), monkeypatch.context() as patch:
        patch.setattr(warnings, "filterwarnings", lambda *_, **__: None)  # as when another thread resets them
        files = encode_group(whole, {"embedding": Layout(("sample", "feature"), (5, 3), "float32", 2)})
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.warns(match="Consolidated metadata"):
        zarr.consolidate_metadata(tmp_path)
    assert json.loads(files["zarr.json"]) == json.loads((tmp_path / "zarr.json").read_bytes())
