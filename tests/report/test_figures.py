"""Each figure draws the numbers of the tables and scores that it is about."""

import typing

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from farfield import report
from farfield.query import Results
from farfield.report.drawing import FIGURES, ReportSection, set_styles
from support import ROOT, embedding_study, image_study

MD = "detector == 'md'"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Three models whose FPRs are neither 0 nor alike."""
    study = embedding_study(tmp_path_factory.mktemp("figures"), models=3, logits=True)
    for number in range(3):
        for name, spread in (("near", 0.5), ("far", 1.0)):
            fields = dict(np.load(study.folder / f"m{number}-val.npz"))
            fields["embedding"] += np.random.default_rng(number).normal(0, spread, fields["embedding"].shape)
            np.savez(study.folder / f"m{number}-{name}.npz", **fields)
    study.edit(betas=[-1, 2]).run()
    return study.results()


def drawn(axes, label):
    (line,) = (line for line in axes.lines if line.get_label() == label)
    return line.get_xydata()


def panel(figure, title):
    (axes,) = (axes for axes in figure.axes if axes.get_title().startswith(title))
    return axes


def assert_curve(axes, label, table, x, y):
    assert len(table)
    np.testing.assert_allclose(drawn(axes, label), table.groupby(x)[y].mean().reset_index().to_numpy(float))


def mean_fpr(results, model):
    return results.metrics().query(f"{MD} and beta == 0 and model == '{model}'")["fpr95"].mean()


def md_scores(results, dataset):
    return results.scores("m1", dataset, "md").sel(beta=1).to_numpy()


def test_fpr_against_beta(results, tmp_path):
    figure = report.fpr_against_beta(results)
    assert_curve(
        panel(figure, "m1"), "md", results.metrics().query(f"{MD} and model == 'm1'"), "beta", "fpr95"
    )
    best = results.beta_targets().query(f"{MD} and model == 'm1'")
    star = next(line for line in panel(figure, "m1").lines if line.get_marker() == "*")
    assert star.get_xydata().tolist() == [[best["beta"].median(), best["fpr95"].mean()]]
    figure.savefig(tmp_path / "a.pdf")
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def points(axes):
    """Each point of a scatter plot, as often as its size says."""
    (dots,) = axes.collections
    return sorted(map(tuple, np.repeat(dots.get_offsets().data, (dots.get_sizes() / 22).astype(int), axis=0)))


def test_best_betas(results):
    targets = results.beta_targets().query(MD)
    expected = zip(targets["beta"], targets["dataset"].map({"near": 0, "far": 1}), strict=True)
    assert points(panel(report.best_betas(results), "md")) == sorted(expected)


def test_predicted_against_best(results):
    chosen = results.beta_predictions().query(MD).set_index("selector")["beta"]
    expected = zip(chosen["oracle"], chosen["regression"], strict=True)
    assert points(panel(report.predicted_against_best(results), "md")) == sorted(expected)


def test_score_histograms(results):
    axes, val = panel(report.score_histograms(results, "m1"), "far"), md_scores(results, "val")
    for patch, scores in zip(axes.patches, (val, md_scores(results, "far")), strict=True):
        shares, edges, _ = patch.get_data()
        np.testing.assert_allclose(shares.cumsum()[:-1], [np.mean(scores < edge) for edge in edges[1:-1]])
    assert axes.lines[0].get_xdata()[0] == np.sort(val)[3]


def test_roc_curves(results):
    false, true = drawn(report.roc_curves(results, "m1").axes[0], "near").T
    expected = roc_auc_score(
        [1] * 60 + [0] * 60, np.r_[md_scores(results, "val"), md_scores(results, "near")]
    )
    assert np.trapezoid(true, false) == pytest.approx(expected)


def test_fpr_by_class(results):
    axes = panel(report.fpr_by_class(results, "m1"), "near")
    accepted = md_scores(results, "near") >= np.sort(md_scores(results, "val"))[3]
    bars = {
        label.get_text(): bar.get_width()
        for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)
    }
    assert bars == {str(label): accepted[label::3].mean() for label in range(3)}


def test_embedding_map(results):
    points = results.projection("m1")
    axes = report.embedding_map(results, "m1").axes[0]
    for name, own in points.groupby("dataset"):
        np.testing.assert_allclose(drawn(axes, name), own[["x", "y"]], atol=1e-3)
    train, val = (points[points["dataset"] == name] for name in ("train", "val"))
    by_place = KNeighborsClassifier(3).fit(train[["x", "y"]], train["label"])
    rows = {name: results.features("m1", name).embedding.values for name in ("train", "val")}
    by_row = KNeighborsClassifier(3, metric="cosine").fit(rows["train"], train["label"])
    assert by_place.score(val[["x", "y"]], val["label"]) > by_row.score(rows["val"], val["label"]) - 0.1 > 0.5


def test_a_map_has_a_bounded_sample_of_each_set(results, monkeypatch):
    for name, limit in (("_MAX_TRAIN", 30), ("_MAX_VAL", 20), ("_MAX_OOD", 10)):
        monkeypatch.setattr(f"farfield.query.projection.{name}", limit)
    points = results.projection("m0")
    assert points["dataset"].value_counts().to_dict() == {"train": 30, "val": 20, "near": 5, "far": 5}
    assert (points["label"].astype(int) == points["sample"] % 3).all() and points["sample"].max() > 60


def test_a_set_has_one_colour_in_every_figure(results):
    colours = {}
    for figure in (report.embedding_map, report.roc_curves, report.shifts, report.separation):
        for line in figure(results, "m1").axes[0].lines:
            colours.setdefault(line.get_label(), set()).add(to_hex(line.get_color()))
    for name in ("near", "far"):
        val, own = panel(report.score_histograms(results, "m1"), name).patches
        bar = panel(report.fpr_by_class(results, "m1"), name).patches[0]
        colours["val"].add(to_hex(val.get_facecolor()))
        colours[name] |= {to_hex(own.get_facecolor()), to_hex(bar.get_facecolor())}
    of_sets = [colours[name] for name in results.datasets]
    assert [len(own) for own in of_sets] == [1] * 4 and len(set.union(*of_sets)) == 4


def test_no_set_of_many_has_the_colour_of_val_or_the_style_of_another(arrays):
    (model,) = arrays.fields["models"]
    model["embeddings"]["ood"] = {f"set{number}": "m0-far.npz" for number in range(10)}
    arrays.edit(models=[model]).run()
    styles = set_styles(arrays.results())
    assert len({tuple(style.values()) for style in styles.values()}) == 12
    assert [name for name, style in styles.items() if style["color"] == styles["val"]["color"]] == ["val"]


def test_accuracy_against_fpr(results):
    accuracy = results.accuracy().set_index("model")["accuracy"]["m2"]
    assert drawn(panel(report.accuracy_against_fpr(results), "md"), "m2").tolist() == [
        [accuracy, mean_fpr(results, "m2")]
    ]


def test_lid_slope(results):
    value = results.geometry().query("model == 'm2' and metric == 'lid_slope'")["value"].item()
    assert drawn(panel(report.lid_slope(results), "md"), "m2").tolist() == [[-value, mean_fpr(results, "m2")]]


def test_correlation_map(results):
    axes = panel(report.correlation_map(results), "C")
    expected = results.correlations().query(f"{MD} and matrix == 'C'").set_index("metric")["spearman"]
    names = [label.get_text() for label in axes.get_yticklabels()]
    np.testing.assert_allclose(axes.images[0].get_array().filled(np.nan)[:, 0], expected[names])


def test_spectra(results):
    table = results.spectra("m1").query("dataset == 'train' and matrix == 'Sw'")
    assert_curve(panel(report.spectra(results), "Sw"), "m1", table, "rank", "eigenvalue")


def test_ratios(results):
    table = results.ratios("m1").query("dataset == 'train' and ratio == 'Sw/C'")
    assert_curve(panel(report.ratios(results), "Sw/C"), "m1", table, "rank", "by_rank")


def test_shifts(results):
    table = results.shifts("m1").query("dataset == 'far'")
    assert_curve(panel(report.shifts(results, "m1"), "C"), "far", table, "rank", "shift")


def test_separation(results):
    table = results.separation("m1").query(f"{MD} and dataset == 'far'")
    assert_curve(panel(report.separation(results, "m1"), "md"), "far", table, "rank", "separation")


def test_ablation(results):
    table = results.ablation("m1").query(f"{MD} and order == 'backward'")
    assert_curve(panel(report.ablation(results, "m1"), "md"), "backward", table, "directions", "fpr95")


def test_reliability(results):
    table = results.reliability("m1").query("density > 0.05")
    assert_curve(panel(report.reliability(results), "val"), "m1", table, "confidence", "accuracy")


def test_accuracy_by_severity(tmp_path):
    study = image_study(tmp_path).edit(shifted={"c": {"corrupt": ["fog", "contrast"], "severities": [5]}})
    study.run()
    accuracy = study.results().accuracy().set_index("dataset")["accuracy"]
    expected = [[0, accuracy["val"]], [5, accuracy[["c/fog/5", "c/contrast/5"]].mean()]]
    np.testing.assert_allclose(drawn(report.accuracy_by_severity(study.results()).axes[0], "tiny"), expected)


def test_sensitivity(results, monkeypatch):
    table = pd.DataFrame(
        {"model": "m0", "strength": [0, 0, 1], "entropy": [0.1, 0.3, 0.9], "accuracy": [1, 0.5, 0]}
    )
    monkeypatch.setattr(Results, "sensitivity", lambda _: table)
    figure = report.sensitivity(results)
    assert drawn(panel(figure, "entropy"), "m0").tolist() == [[0, 0.2], [1, 0.9]]
    assert drawn(panel(figure, "accuracy"), "m0").tolist() == [[0, 0.75], [1, 0]]


def test_learning_curves(results, monkeypatch):
    table = pd.DataFrame({"model": "m0", "epoch": [1, 2], "loss": [2.0, 1.0], "accuracy": [0.4, 0.6]})
    monkeypatch.setattr(Results, "learning_curves", lambda _: table)
    figure = report.learning_curves(results)
    assert drawn(panel(figure, "loss"), "m0").tolist() == [[1, 2], [2, 1]]
    assert drawn(panel(figure, "train accuracy"), "m0").tolist() == [[1, 0.4], [2, 0.6]]


def test_every_figure_has_a_test_and_a_place_in_the_page():
    assert {f"test_{name}" for name in FIGURES} <= set(globals())
    assert all(entry.caption and "---" not in entry.caption for entry in FIGURES.values())
    template = (ROOT / "farfield/report/templates/report.html").read_text()
    assert all(f'show("{section}")' in template for section in typing.get_args(ReportSection))
