"""A fault at every storage call in turn, and random histories of a store."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from farfield.errors import DamagedArtifactError, NotComputedError
from farfield.flows.graph import plan_study
from farfield.flows.scheduler import JobGroup
from farfield.steps.core.base import RunContext
from farfield.storage import provenance
from farfield.storage.blocks import Blocks
from farfield.storage.catalog import Catalog, Entry, PublishedRun, list_runs, read_catalog, write_catalog
from farfield.storage.records import Recipe
from farfield.storage.store import Store
from farfield.storage.upkeep.gc import collect
from farfield.storage.upkeep.thinning import Kept, thin
from farfield.storage.upkeep.verify import verify
from farfield.storage.zarrs import Layout
from farfield.study import load_study
from farfield.study.inputs import scan_inputs
from faults import crashing, each_fault, expire_leases
from support import flip_bit, write_images


def contents(store, key):
    artifact = store.open(key)
    names = {Path(file).parent.name for file in artifact.manifest.files if file.endswith("/zarr.json")} - {
        "arrays.zarr"
    }
    tables = [file.removesuffix(".parquet") for file in artifact.manifest.files if file.endswith(".parquet")]
    return {name: artifact.array(name)[:] for name in names} | {name: artifact.table(name) for name in tables}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in found.items():
        if isinstance(values, pd.DataFrame):
            pd.testing.assert_frame_equal(values, expected[name])
        else:
            np.testing.assert_allclose(values, expected[name], atol=1e-6)


def test_no_fault_in_any_step_leaves_an_artifact_complete_but_wrong(images):
    images.edit(models=[images.fields["models"][0] | {"layer": "layer1"}]).run()
    write_images(images.folder / "data/train", 15, 100)  # two blocks, of copied and of new rows
    inputs = scan_inputs(load_study(images.file))
    store, tried, faults = inputs.store, set(), 0
    for job in plan_study(inputs).todo:
        work = functools.partial(JobGroup([job]).run, RunContext(store))
        if job.step.name in tried:
            work()
            continue
        tried.add(job.step.name)
        clean = Store(shutil.copytree(store.location, images.folder / f"clean-{job.step.name}").as_posix())
        JobGroup([job]).run(RunContext(clean))
        expected = contents(clean, job.key)

        def check(job=job, expected=expected, work=work):
            if not store.has(job.key) and job.step.name == "embed":
                work()  # which alone resumes from what an earlier attempt left
            if store.has(job.key):
                assert_same(contents(store, job.key), expected)

        if job.step.crosses_models:  # it only reads more before the same one `save`
            work()
        else:
            faults += each_fault(store, work, check)
    assert tried >= {"index", "embed", "moments", "fit", "score", "metrics", "geometry"} and faults > 150


VALUES = np.arange(14, dtype=np.float32).reshape(7, 2)


def write(store, number):
    """Even numbers are resumable artifacts, and odd ones are whole."""
    recipe = Recipe("test", 1, {"number": number})
    if store.has(recipe.key):
        return
    if number % 2:
        store.save(recipe, arrays={"embedding": (("sample", "feature"), VALUES + number)})
        return
    blocks = Blocks.begin(
        store, recipe.key, {"embedding": Layout(("sample", "feature"), (7, 2), "float32", 3)}, {}
    )
    for block in blocks.missing():
        blocks.write(block, {"embedding": VALUES[blocks.layout.rows_of(block)] + number})
    blocks.finish(recipe, {})


def key_of(number):
    return Recipe("test", 1, {"number": number}).key


def publish(store, numbers):
    entries = [Entry("test", None, None, str(number), key_of(number), "done") for number in numbers]
    write_catalog(
        store, Catalog(PublishedRun("study", provenance.now(), "v", provenance.now()), {}, entries, {})
    )


def test_no_fault_in_publishing_gc_or_repair_breaks_what_is_kept(tmp_path):
    store = Store(str(tmp_path / "store"))
    store.initialise()
    for number in range(4):
        write(store, number)
    publish(store, [0, 1])

    def check():
        assert not verify(store).damage
        assert store.keys() >= {
            entry.key for run in list_runs(store) for entry in read_catalog(store, run).entries
        }

    assert each_fault(store, lambda: publish(store, [1]), check)
    assert each_fault(store, lambda: collect(store, delete=True, embeddings=True), check) > 20
    flip_bit(next(Path(store.location).glob(f"artifacts/{key_of(0)}/**/c/1/0")))

    def check_repair():
        expire_leases(store)
        with contextlib.suppress(DamagedArtifactError, NotComputedError):
            np.testing.assert_array_equal(store.open(key_of(0)).array("embedding")[:], VALUES)
        assert len(list(Path(store.location).glob(f"artifacts/{key_of(0)}/**/c/[02]/0"))) == 2

    assert each_fault(store, lambda: verify(store, repair=True), check_repair) > 20


numbers, moments = st.integers(0, 3), st.none() | st.integers(0, 25)


class StoreHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = Store(self.folder.name)
        self.store.initialise()
        self.promised, self.suspect = set(), set()

    def teardown(self):
        self.folder.cleanup()

    @rule(number=numbers, crash=moments, then_publish=st.booleans())
    def write_or_resume(self, number, crash, then_publish):
        if number in self.suspect:
            return
        with crashing(self.store, crash) as fired:
            write(self.store, number)
            if then_publish:
                publish(self.store, [number])
                self.promised.add(number)
        assert fired or self.store.has(key_of(number))

    @rule(number=numbers, which=st.integers(0, 9))
    def damage(self, number, which):
        files = sorted(
            path for path in Path(self.folder.name).glob(f"artifacts/{key_of(number)}/**/*") if path.is_file()
        )
        if files and number not in self.suspect:
            flip_bit(files[which % len(files)])
            self.suspect.add(number)
            self.promised.discard(number)

    @rule(crash=moments)
    def repair(self, crash):
        with crashing(self.store, crash):
            verify(self.store, repair=True)
            self.suspect.clear()

    @rule(crash=moments, embeddings=st.booleans(), drop=st.booleans())
    def gc(self, crash, embeddings, drop):
        dropped = [run.id for run in list_runs(self.store)] if drop else []
        dear = [number for number in (0, 2) if self.store.has(key_of(number))]
        self.promised = set() if drop else self.promised
        with crashing(self.store, crash):
            collect(self.store, delete=True, embeddings=embeddings, drop=dropped)
        assert embeddings or all(self.store.has(key_of(number)) for number in dear)

    @rule(crash=moments)
    def thin(self, crash):
        newest = [read_catalog(self.store, run) for run in list_runs(self.store)[-2:] if not run.thinned]
        self.promised &= {int(entry.part) for catalog in newest for entry in catalog.entries}
        try:
            with crashing(self.store, crash):
                thin(self.store, "study", 2, Kept())
        except DamagedArtifactError:
            assert self.suspect

    @invariant()
    def reads_are_right_or_raise(self):
        for number in range(4):
            try:
                np.testing.assert_array_equal(
                    self.store.open(key_of(number)).array("embedding")[:], VALUES + number
                )
            except NotComputedError:
                assert number not in self.promised
            except DamagedArtifactError:
                assert number in self.suspect
        assert {item.key for item in verify(self.store).damage} <= set(map(key_of, self.suspect))


TestStoreHistory = StoreHistory.TestCase
TestStoreHistory.settings = settings(max_examples=30, stateful_step_count=14)
