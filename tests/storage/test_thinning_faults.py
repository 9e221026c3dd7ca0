"""Thinning under a fault at every storage call, and in random histories of a changing set."""

import tempfile

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from farfield.errors import NotComputedError
from farfield.storage import provenance
from farfield.storage.blocks import Blocks, registered
from farfield.storage.catalog import (
    Catalog,
    Entry,
    PublishedRun,
    RunStore,
    list_runs,
    read_catalog,
    runs_to_finish,
    write_catalog,
)
from farfield.storage.pins import Pin, list_pins, write_pin
from farfield.storage.records import Recipe
from farfield.storage.store import Store, register
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.thinning import Kept, thin
from farfield.storage.upkeep.verify import verify
from farfield.storage.zarrs import Layout
from faults import WRITES, crashing, each_fault, expire_leases


def rows_of(images):
    """An image is a number, and so are its embedding and the first byte of its digest."""
    return np.array(images, np.float32).reshape(-1, 1)


def embed(store, images):
    recipe = Recipe("embed", 1, {"images": images})
    if not store.has(recipe.key):
        digests = np.zeros((len(images), 16), np.uint8)
        digests[:, 0] = images
        layout = Layout(("sample", "feature"), (len(images), 1), "float32", 2)
        blocks = Blocks.begin(
            store, recipe.key, {"embedding": layout}, {"digest": (("sample", "byte"), digests)}
        )
        register(blocks.store, "extractor", blocks.key)
        for block in blocks.missing():
            blocks.write(block, {"embedding": rows_of(images)[layout.rows_of(block)]})
        blocks.finish(recipe, {})
    return recipe.key


def night(store, images):
    recipe = Recipe("fit", 1, {"images": images})
    entries = [Entry("embed", "m", "train", None, embed(store, images), "done")]
    if not store.has(recipe.key):
        store.save(
            recipe,
            arrays={"mean": (("sample", "feature"), rows_of(images))},
            tables={"t": pd.DataFrame({"image": images})},
        )
    entries.append(Entry("fit", "m", "train", None, recipe.key, "done"))
    run = PublishedRun("study", provenance.now(), "v", provenance.now())
    write_catalog(store, Catalog(run, {"images": images}, entries, {}))


def cached_images(store):
    """The image of each row that an embedding could copy, checked against that row."""
    images = []
    for blocks in registered(store, "extractor"):
        digests, rows = blocks.array("digest")[:], blocks.array("embedding")[:]
        np.testing.assert_array_equal(rows, rows_of(digests[:, 0]))
        images += digests[:, 0].tolist()
    return images


def check_runs(store):
    """Every run has its table, and every run that is not thinned has its arrays."""
    for run in list_runs(store):
        catalog = read_catalog(store, run)
        images = catalog.outline["images"]
        embedding, fit = (RunStore(store.location, run).open(entry.key) for entry in catalog.entries)
        assert fit.table("t")["image"].tolist() == images
        for artifact, name in ((embedding, "embedding"), (fit, "mean")):
            try:
                np.testing.assert_array_equal(artifact.array(name)[:], rows_of(images))
            except NotComputedError as error:
                assert run.thinned and "keep_runs" in str(error)


def test_a_kill_at_any_call_loses_nothing_and_the_next_thinning_finishes(tmp_path):
    store = Store(str(tmp_path / "store"))
    store.initialise()
    night(store, [1, 2, 3])
    night(store, [2, 3, 4])
    thin(store, "study", 1, Kept())  # so that there are spare rows to merge
    night(store, [3, 4, 5])
    current = {entry.key for entry in read_catalog(store, list_runs(store)[-1]).entries}
    superseded = {entry.key for entry in read_catalog(store, list_runs(store)[-2]).entries}

    def check():
        expire_leases(store)
        assert len(list_runs(store)) == 3 and store.keys() >= current
        assert set(cached_images(store)) == {1, 2, 3, 4, 5}
        check_runs(store)
        thin(store, "study", 1, Kept())
        assert [run.thinned for run in list_runs(store)] == [True, True, False]
        assert not runs_to_finish(store, "study")
        assert not any(store.has(key) or store.backend.list(f"artifacts/{key}") for key in superseded)
        assert set(cached_images(store)) == {1, 2, 3, 4, 5} and not verify(store).damage

    # A kill at a read leaves what a kill after the write before it leaves.
    assert each_fault(store, lambda: thin(store, "study", 1, Kept()), check, among=WRITES) > 35
    assert sorted(cached_images(store)) == [1, 2, 3, 4, 5] and len(store.keys()) == 3


image_sets = st.lists(st.integers(0, 6), min_size=1, max_size=4)
moments = st.none() | st.integers(0, 130)


class Nights(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = Store(self.folder.name)
        self.store.initialise()
        self.embedded, self.nights = set(), 0

    def teardown(self):
        self.folder.cleanup()

    @rule(images=image_sets, keep=st.integers(1, 2), crash=moments)
    def run_and_thin(self, images, keep, crash):
        night(self.store, images)
        self.embedded |= set(images)
        self.nights += 1
        whole = [run for run in list_runs(self.store) if not run.thinned]
        with crashing(self.store, crash) as fired:
            thin(self.store, "study", keep, Kept())
        left = [run for run in list_runs(self.store) if not run.thinned]
        assert left[-keep:] == whole[-keep:] and (fired or len(left) <= keep)

    @rule(images=image_sets)
    def pin(self, images):
        key = embed(self.store, images)
        write_pin(self.store, Pin("data", "model", key, [key]))
        self.embedded |= set(images)

    @rule(crash=moments, embeddings=st.booleans())
    def gc(self, crash, embeddings):
        with crashing(self.store, crash):
            collect(self.store, delete=True, embeddings=embeddings)
        if embeddings:
            self.embedded = set(cached_images(self.store))

    @invariant()
    def nothing_is_lost(self):
        assert set(cached_images(self.store)) == self.embedded
        assert len(list_runs(self.store)) == self.nights
        assert all(self.store.has(pin.embedding) for pin in list_pins(self.store))
        check_runs(self.store)


TestNights = Nights.TestCase
TestNights.settings = settings(max_examples=15, stateful_step_count=10)
