"""A small store of each format version opens whole, and so does the export that came with the first.

Run as a script, this writes the fixture of a new format version. Old ones are never rewritten.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import farfield
from compatibility.test_release import RECOMPUTED
from farfield.query.tables import TABLES
from farfield.storage.records import Recipe
from farfield.storage.store import FORMAT
from farfield.storage.upkeep.verify import verify
from support import ROOT, TINY, Study, cli, image_study, write_embeddings

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module", params=range(1, FORMAT + 1))
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(FIXTURES / f"format-{request.param}.tar.xz", folder, filter="data")
    return Study(folder / "study.yaml")


def test_the_key_of_a_recipe_is_pinned():
    assert (
        Recipe("fit", 1, {"beta": 0.25, "cut": 1e-8}, {"rows": "ab"}).key
        == "74a3b42340ea83ce7fd1de798fe19938"
    )


def test_an_upgrade_keeps_its_keys_and_embeds_nothing(stored):
    old = stored.results().view.catalog.entries
    assert stored.run()["images_embedded"] == 0
    gone = set(old) - set(stored.results().view.catalog.entries)
    # The moments at other betas than 0 are no longer kept, and nothing computes them again.
    assert {entry.step for entry in gone if entry.step != "moments" or entry.part == "0"} <= set(RECOMPUTED)
    assert not verify(stored.store).damage


def test_its_results_open_whole(stored):
    results = stored.results(run=stored.results().runs()["run"][0])
    expected = pd.read_csv(stored.folder / "metrics.csv")
    pd.testing.assert_frame_equal(results.metrics().drop(columns="group"), expected, check_dtype=False)
    np.testing.assert_array_equal(
        results.features("given", "val").embedding, np.load(stored.folder / "given-val.npz")["embedding"]
    )
    assert all(cli("results", stored.file, "--table", table)[0] == 0 for table in TABLES)


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_its_exported_detector_scores_as_it_did(stored):
    verdicts = farfield.load_detector(stored.folder / "detector").score(
        sorted(stored.folder.glob("data/odd/*/*"))
    )
    expected = json.loads((stored.folder / "scores.json").read_text())
    np.testing.assert_allclose([verdict.score for verdict in verdicts], expected, rtol=1e-3)
    output = stored.folder / "verdicts.jsonl"
    assert cli("score", stored.folder / "detector", stored.folder / "data/odd", "-o", output)[0] == 0
    rows = map(json.loads, output.read_text().splitlines())
    np.testing.assert_allclose([row["score"] for row in rows], expected, rtol=1e-3)


def write_fixture(folder):
    """Write a store with a thinned run, a whole one, a pin and the record of its study's owner."""
    study = image_study(folder, train=4, val=2)
    models = [write_embeddings(folder, "given", 0, logits=True), TINY | {"layer": "layer1"}]
    study.edit(models=models, keep_runs=1, on_error="skip").run()
    study.results().metrics().drop(columns="group").to_csv(folder / "metrics.csv", index=False)
    study.edit(metric="fpr95_openood").run()
    farfield.embed(folder / "data/odd", models[1], folder / "store", workers=1, quiet=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_fixture(Path(scratch))
        shutil.make_archive(str(FIXTURES / f"format-{FORMAT}"), "xztar", scratch)
