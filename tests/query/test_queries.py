import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import reference
from farfield._utils.names import SELECTORS
from farfield.detectors.rivals.neighbours import KNN
from farfield.errors import NotComputedError, UnknownNameError
from farfield.evaluation import bootstrap_intervals, ood_metrics
from farfield.geometry import describe
from farfield.query import formats
from farfield.query.tables import TABLES
from support import cli, steps

CASE = ["model", "dataset", "detector"]


@pytest.fixture(scope="module")
def results(compared):
    return compared.results()


def given(study, name):
    return np.load(study.folder / f"{name}.npz")


def test_features_and_scores(compared, results):
    features, train, val = (
        results.features("m1", "val"),
        given(compared, "m1-train"),
        given(compared, "m1-val"),
    )
    assert features.embedding.chunks and features.embedding.dims == ("sample", "feature")
    np.testing.assert_array_equal(features.embedding, val["embedding"])
    np.testing.assert_allclose(features.logits, val["logits"], rtol=1e-6)
    assert list(features.label.values[:3]) == ["0", "1", "2"]
    scores = results.scores("m1", "val")
    assert scores.dims == ("detector", "beta", "sample") and list(scores.detector) == ["md", "rmd", "mmd"]
    np.testing.assert_allclose(
        scores.sel(beta=0.5),
        reference.scores(train["embedding"], train["label"], val["embedding"], 0.5),
        atol=1e-8,
    )
    np.testing.assert_allclose(
        results.scores("m1", "val", detector="knn"),
        KNN().fit(train["embedding"]).score_samples(val["embedding"]),
    )


@pytest.mark.parametrize(("detector", "beta"), [("rmd", 2), ("energy", None)])
def test_metrics_and_intervals_follow_from_the_scores(results, detector, beta):
    sides = [results.scores("m2", name, detector) for name in ("val", "far")]
    sides = [(side if beta is None else side.sel(beta=beta)).values for side in sides]
    where = f"model == 'm2' and dataset == 'far' and detector == '{detector}'"
    where += "" if beta is None else f" and beta == {beta}"
    (row,) = results.metrics().query(where).to_dict("records")
    assert list(row) == ["model", "dataset", "group", "detector", "beta", *ood_metrics(*sides)]
    assert row["group"] == "far" and {name: row[name] for name in ood_metrics(*sides)} == ood_metrics(*sides)
    (row,) = results.intervals().query(where).to_dict("records")
    assert {
        name: (row[f"{name}_low"], row[f"{name}_high"]) for name in bootstrap_intervals(*sides)
    } == bootstrap_intervals(*sides)


def test_selectors_targets_and_gains(results):
    metrics, chosen = results.metrics().dropna(subset="beta"), results.beta_predictions()
    assert (
        tuple(chosen["selector"][:6]) == SELECTORS
        and len(chosen) == len(chosen.merge(metrics)) == 3 * 2 * 3 * 6
    )
    lowest = metrics.groupby(CASE)["fpr95"].min()
    pd.testing.assert_series_equal(results.beta_targets().set_index(CASE)["fpr95"].sort_index(), lowest)
    at_one = metrics.query("beta == 1").set_index(CASE)["fpr95"]
    np.testing.assert_allclose(
        chosen["gain"], at_one[pd.MultiIndex.from_frame(chosen[CASE])].to_numpy() - chosen["fpr95"]
    )
    assert (
        not chosen.query("beta == 1")[["gain_low", "gain_high"]].to_numpy().any()
    )  # which shows that they are paired
    means = chosen.groupby(["model", "detector", "selector"], sort=False)[["fpr95", "gain"]].mean()
    np.testing.assert_allclose(results.gains()[["fpr95", "gain"]], means)
    assert len(results.beta_predictions("new_model")) == len(chosen) and len(results.regression()) == 6


def test_the_recommendation_and_the_stored_regressor(compared, results):
    means = results.metrics().fillna({"beta": 1}).groupby(["model", "detector", "beta"])["fpr95"].mean()
    advised = results.recommendation()
    assert (
        means[advised.model, advised.detector, 1 if advised.beta is None else advised.beta]
        <= means[:, :, 1].min()
    )
    assert advised.interval[0] <= advised.fpr <= advised.interval[1]
    new = given(compared, "m0-val")
    assert results.beta_regressor().predict(describe(new["embedding"], new["label"])) in (-1, 0, 0.5, 1, 2)


def test_geometry_tables(compared, results):
    train, far = given(compared, "m0-train"), given(compared, "m0-far")["embedding"].astype(float)
    stored = results.geometry().query("model == 'm0' and dataset == 'train'")
    np.testing.assert_allclose(
        stored["value"], describe(train["embedding"], train["label"])["value"], rtol=1e-9
    )
    values = stored.set_index(["matrix", "metric"])["value"]
    assert values["none", "lid_slope"] == values["none", "lid_25"] * values["Sw", "slope"]
    spectra = results.spectra("m0")
    assert spectra.groupby("dataset")["matrix"].nunique().to_dict() == {
        "train": 3,
        "val": 3,
        "near": 1,
        "far": 1,
    }
    own, theirs = (
        np.linalg.eigvalsh(np.cov(rows.T, bias=True))[::-1]
        for rows in (train["embedding"].astype(float), far)
    )
    np.testing.assert_allclose(results.shifts("m0").query("dataset == 'far'")["shift"], (theirs - own) / own)
    other = results.spectra("m1").query("dataset == 'train' and matrix == 'C'")["eigenvalue"]
    np.testing.assert_allclose(
        results.shifts("m1", "m0").query("dataset == 'train' and matrix == 'C'")["shift"], other / own - 1
    )
    ratio = results.ratios("m0").query("dataset == 'train' and ratio == 'Sb/Sw'")
    assert len(ratio) == 2 and ratio["by_trace"].iloc[0] == pytest.approx(values["none", "fisher_ratio"])


def test_correlations_and_ranking(results):
    ranking = results.ranking()
    assert ranking["lid_slope"].abs().is_monotonic_increasing
    fpr = (
        results.metrics()
        .query("detector == 'mmd' and beta == 0")
        .groupby("model")["fpr95"]
        .mean()[ranking["model"]]
    )
    (row,) = results.correlations().query("detector == 'mmd' and metric == 'lid_slope'").itertuples()
    assert (row.spearman, row.n) == (
        pytest.approx(stats.spearmanr(ranking["lid_slope"].abs(), fpr).statistic),
        3,
    )
    assert "accuracy" in set(results.correlations()["metric"])


def test_full_ablation_and_summed_separation_equal_the_ordinary_result(results):
    full = results.ablation().query("directions == 8").merge(results.metrics().query("beta == 0"), on=CASE)
    assert len(full) == 36
    np.testing.assert_array_equal(full["fpr95_x"], full["fpr95_y"])
    gaps = [results.scores("m0", name).sel(beta=0).mean("sample") for name in ("val", "near")]
    summed = (
        results.separation("m0")
        .query("dataset == 'near'")
        .groupby("detector", sort=False)["separation"]
        .sum()
    )
    np.testing.assert_allclose(summed, gaps[0] - gaps[1])


def test_wrong_names_get_a_suggestion(results):
    for ask, meant in (
        (lambda: results.features("M1", "val"), "m1"),
        (lambda: results.scores("m1", "naer"), "near"),
        (lambda: results.scores("m1", "val", "enrgy"), "energy"),
        (lambda: results.spectra("m00"), "m0"),
    ):
        with pytest.raises(UnknownNameError, match=f"Did you mean '{meant}'"):
            ask()


def test_a_study_without_ood_sets(arrays):
    model = arrays.fields["models"][0]
    del model["embeddings"]["ood"]
    arrays.edit(models=[model]).run()
    results = arrays.results()
    assert results.metrics().empty and results.beta_predictions().empty and len(results.id_only_betas()) == 3
    assert (results.recommendation().detector, results.recommendation().fpr) == ("md", None)
    status, out, _ = cli("results", arrays.file)
    assert status == 0 and "lid_slope" not in out and "was not measured" in out
    assert all(cli("results", arrays.file, "--table", table)[0] == 0 for table in TABLES)
    with pytest.raises(NotComputedError, match="linear_probe"):
        results.scores("m0", "val", "energy")


PLUGIN = """
class Length:
    def __init__(self, power):
        self.power = power
    def fit(self, X, y):
        return self
    def score_samples(self, X):
        return {sign}X.sum(1) ** self.power
"""


def test_a_users_own_detector_and_edits_to_it(arrays):
    (arrays.folder / "my_scores.py").write_text(PLUGIN.format(sign="+"))
    arrays.edit(detectors=[{"detector": "my_scores:Length", "arguments": {"power": 2}}]).run()
    expected = given(arrays, "m0-val")["embedding"].sum(1) ** 2
    np.testing.assert_allclose(arrays.results().scores("m0", "val", "Length"), expected)
    (arrays.folder / "my_scores.py").write_text(PLUGIN.format(sign="-"))
    assert steps(arrays.run()) == {"rival_score", "metrics", "bootstrap"}
    np.testing.assert_allclose(arrays.results().scores("m0", "val", "Length"), -expected)
    (arrays.folder / "my_scores.py").write_text(PLUGIN.format(sign="1 / 0 + "))
    assert "ZeroDivisionError" in arrays.run(may_fail=True)["failed"][0]["error"]
    assert arrays.results().recommendation().model == "m0"


@pytest.mark.parametrize("table", TABLES)
def test_every_table_exports(compared, table):
    status, out, err = cli("results", compared.file, "--table", table, "--format", "csv")
    assert status == 0, err
    assert (
        len(json.loads(cli("results", compared.file, "--table", table, "--format", "json")[1]))
        == out.count("\n") - 1
    )


def test_the_summary_names_its_convention_and_ends_with_the_next_command(compared, results):
    out = cli("results", compared.file)[1]
    assert "the share of OOD accepted when 95% of ID is accepted" in out and "oracle (bound)" in out
    assert str(results.recommendation()) in out and out.endswith(
        f"farfield export {compared.file} -o detector\n"
    )


def test_names_stay_text_in_every_format():
    table = pd.DataFrame({"model": ["=SUM(A1)", "a_b|<i>&%", "-1+2"], "beta": [-1.0, 0.5, np.nan]})
    assert list(csv.reader(io.StringIO(formats.as_csv(table))))[1:] == [
        ["'=SUM(A1)", "-1.0"],
        ["a_b|<i>&%", "0.5"],
        ["'-1+2", ""],
    ]
    returned = formats.as_csv(pd.DataFrame({"path": ["a\rb"], "score": [1]}))
    assert list(csv.reader(io.StringIO(returned, newline=""))) == [["path", "score"], ["a\rb", "1"]]
    assert r"a_b\|\<i\>\&%" in formats.as_markdown(table)
    assert r"a\_b\textbar{}\textless{}i\textgreater{}\&\% & 0.5 \\" in formats.as_latex(table)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "absent.yaml"], "Cannot read absent.yaml"),
        (["run", "STUDY", "--model", "M1"], "Did you mean 'm1'"),
        (["run", "STUDY", "--device", "cude"], "Did you mean 'cuda'"),
        (["results", "STUDY", "--table", "metric"], "Did you mean 'metrics'"),
        (["results", "STUDY", "--run", "nope"], "no run named"),
        (["store", "gc", "STUDY", "--older-than", "soon"], "such as 12h"),
        (["score", ".", "STUDY"], "not an exported detector"),
        (["train", "STUDY", "--model", "m0"], "no model with `training:`"),
    ],
)
def test_mistakes_exit_2_with_a_few_lines(compared, arguments, words):
    status, out, err = cli(*(compared.file if item == "STUDY" else item for item in arguments))
    assert (status, out) == (2, "") and words in err and err.count("\n") <= 2


def test_a_narrow_terminal_breaks_no_word_of_a_table(monkeypatch, capsys):
    from farfield.cli.printing import print_rows

    monkeypatch.setenv("TTY_COMPATIBLE", "1"), monkeypatch.setenv("COLUMNS", "36")
    rows = [["model", "regression", "oracle (bound)"], ["resnet18-layer3", "0.261 (~-0.25)", "0.249 (1)"]]
    print_rows(rows)
    shown = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert max(map(len, shown.splitlines())) <= 36
    assert {word for row in rows for cell in row for word in cell.split()} <= set(shown.split())
