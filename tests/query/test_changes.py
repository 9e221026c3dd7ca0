"""A row for each image, what changed between runs, and what a reader is warned of."""

import hashlib
import io

import numpy as np
import pandas as pd
import pytest

import farfield
from farfield.query.summary import cautions
from support import TINY, cli, embedding_study, image_study, write_images


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A study, and its run from before it gained two images, a beta and a larger input."""
    study = image_study(tmp_path_factory.mktemp("grown")).edit(detectors=["knn"])
    before = study.run()["run"]
    write_images(study.folder / "data/train", 2, 100, ["dog"])
    study.edit(models=[TINY | {"input_size": 40}], betas=[2]).run()
    return study, before


def test_samples_lists_each_image_with_its_scores(grown, tmp_path):
    study, _ = grown
    table = study.results().samples("tiny", "val")
    assert list(table) == ["path", "label", "digest", "md", "rmd", "mmd", "knn"]
    file = study.folder / "data/val" / table["path"][5]
    assert tuple(table.loc[5, ["label", "digest"]]) == (
        "dog",
        hashlib.sha256(file.read_bytes()).hexdigest()[:32],
    )
    np.testing.assert_array_equal(table["rmd"], study.results().scores("tiny", "val", "rmd").sel(beta=1))
    np.testing.assert_array_equal(table["knn"], study.results().scores("tiny", "val", "knn"))
    assert list(study.results().samples("tiny", "train")) == ["path", "label", "digest"]
    assert cli("results", study.file, "--table", "samples", "-o", tmp_path / "s.csv")[0] == 0
    assert pd.read_csv(tmp_path / "s.csv")["dataset"].value_counts().to_dict() == {"val": 12, "odd": 6}


def test_compare_names_the_inputs_that_differ(grown):
    study, before = grown
    inputs = {tuple(row) for row in study.results().compare(before).inputs.to_numpy()}
    assert inputs == {
        ("study", "settings", "betas", "[0.0,1.0]", "[0.0,1.0,2.0]"),
        ("model", "tiny", "preprocessing.input_size", "[3,32,32]", "[3,40,40]"),
        ("data set", "train", "rows", "24", "26"),
        ("data set", "train", "2 files added", "", ""),
    }
    assert "2 files added" in cli("results", study.file, "--against", before)[1]
    same = study.results().compare(study.results())
    assert same.inputs.empty and same.metrics.empty


@pytest.mark.parametrize("keep_runs", [None, 1], ids=["kept", "thinned"])
def test_compare_tells_a_real_change_from_noise(arrays, keep_runs):
    before = arrays.edit(keep_runs=keep_runs).run()["run"]
    val = np.load(arrays.folder / "m0-val.npz")["embedding"]
    np.savez(arrays.folder / "m0-far.npz", embedding=val[:25] * 1.001)
    arrays.run()
    moved = arrays.results().compare(before).metrics
    assert set(moved["dataset"]) == {"far"}
    (row,) = moved.query("detector == 'md' and beta == 0 and metric == 'auroc'").itertuples()
    old = arrays.results(run=before).metrics().query("dataset == 'far' and detector == 'md' and beta == 0")
    assert row.before == old["auroc"].item() and row.change == pytest.approx(row.after - row.before)
    assert row.change_low < row.change < row.change_high < 0 and row.beyond_noise
    written = cli("results", arrays.file, "--against", before, "--format", "csv")[1]
    assert len(pd.read_csv(io.StringIO(written))) == len(moved)


def notes(study):
    return " ".join(cautions(study.results()))


def test_a_changed_study_file_is_said_by_results_report_and_export(arrays, tmp_path):
    arrays.run()
    arrays.file.write_text(f"# a remark\n{arrays.file.read_text()}")
    assert cli("results", arrays.file, "--table", "metrics")[2] == ""
    arrays.edit(shrinkage=0.5)
    for command in (
        ["results", "--table", "metrics"],
        ["report", "-o", tmp_path / "r.html"],
        ["export", "-o", tmp_path / "d"],
    ):
        assert (
            "The study has changed since this run, in shrinkage"
            in cli(command[0], arrays.file, *command[1:])[2]
        )
    assert "has changed since this run" in (tmp_path / "r.html").read_text()
    arrays.run()
    assert "has changed" not in notes(arrays)


def test_means_across_models_are_over_the_sets_that_all_have(arrays):
    (model,) = arrays.fields["models"]
    files = model["embeddings"]
    np.savez(arrays.folder / "hard.npz", embedding=np.load(arrays.folder / "m0-val.npz")["embedding"] + 0.01)
    more = {"name": "more", "embeddings": files | {"ood": files["ood"] | {"hard": "hard.npz"}}}
    arrays.edit(models=[model, more]).run()
    table = pd.read_csv(io.StringIO(cli("results", arrays.file, "--format", "csv")[1])).set_index("model")
    assert table.loc["m0", "beta 1"].tolist() == table.loc["more", "beta 1"].tolist()
    assert "over 2 OOD sets" in cli("run", arrays.file)[1] and "Not every model has hard" in notes(arrays)
    assert arrays.results().gains().groupby("model")["sets"].max().to_dict() == {"m0": 2, "more": 3}


PSYCHIC = """
class Psychic:
    def fit(self, X, y):
        return self
    def score_samples(self, X):
        return [float(len(X))] * len(X)
"""


def test_a_plugin_that_beats_the_recommendation_and_a_large_k_are_said(tmp_path):
    study = embedding_study(tmp_path)
    np.savez(tmp_path / "m0-far.npz", embedding=np.load(tmp_path / "m0-val.npz")["embedding"][:9] + 0.01)
    (tmp_path / "psychic.py").write_text(PSYCHIC)
    study.edit(detectors=["psychic:Psychic", "knn"]).run()
    assert "Your own Psychic on m0 has a lower mean fpr95 than the recommendation: 0.000" in notes(study)
    assert "lowest" not in study.results().recommendation().basis
    assert "knn has k = 50, but the smallest train class has 30 rows" in notes(study)


def test_a_backbone_chosen_by_one_val_image_is_said(arrays):
    files = {"train": "m0-train.npz", "val": "m0-val.npz"}
    fields = dict(np.load(arrays.folder / "m0-val.npz"))
    fields["embedding"][0] = fields["embedding"][1]
    np.savez(arrays.folder / "worse.npz", **fields)
    models = [
        {"name": "worse", "embeddings": files | {"val": "worse.npz"}},
        {"name": "m0", "embeddings": files},
    ]
    arrays.edit(models=models).run()
    assert "m0 leads worse by 1 val image of 60, which may be chance" in notes(arrays)


def test_a_text_file_gets_text(compared, tmp_path):
    for table in ("summary", "metrics"):
        assert cli("results", compared.file, "--table", table, "-o", tmp_path / "x.txt")[0] == 0
        assert (tmp_path / "x.txt").read_text() == cli("results", compared.file, "--table", table)[1]


def test_notebook_views_keep_names_as_text(arrays, tmp_path):
    arrays.edit(models=[arrays.fields["models"][0] | {"name": "<b>m</b>"}])
    views = [farfield.plan(arrays.file)]
    before = arrays.run()["run"]
    arrays.edit(models=[arrays.fields["models"][0] | {"name": "<b>m</b>2"}]).run()
    views += [
        arrays.results(),
        arrays.results().compare(before),
        farfield.export(arrays.file, tmp_path / "d"),
    ]
    for view in views:
        assert "&lt;b&gt;m&lt;/b&gt;" in view._repr_html_() and "<b>" not in view._repr_html_()


def test_a_table_is_not_written_under_the_name_of_another_format(compared, tmp_path):
    status, _, err = cli("results", compared.file, "-o", tmp_path / "x.parquet")
    assert status == 2 and "Give --format" in err and not list(tmp_path.iterdir())
