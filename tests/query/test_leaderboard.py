"""Group means, tuning sets and the full spectrum, against plain computations from the scores."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import farfield
from farfield.detectors.recommendation import halves
from farfield.detectors.rivals.neighbours import KNN
from farfield.errors import InputError
from farfield.evaluation import bootstrap_intervals, ood_metrics
from support import Study, cli, embedding_study, steps

GRID = [1, 5, 25, 80]


def rows(study, name):
    return np.load(study.folder / f"m0-{name}.npz")["embedding"]


def write_noisy(folder, name, like, seed, spread):
    fields = dict(np.load(folder / f"m0-{like}.npz"))
    fields["embedding"] += np.random.default_rng(seed).normal(0, spread, fields["embedding"].shape)
    np.savez(folder / f"m0-{name}.npz", **fields)
    return f"m0-{name}.npz"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = embedding_study(tmp_path_factory.mktemp("board"), logits=True)
    (model,), folder = study.fields["models"], study.folder
    model["embeddings"]["ood"] |= {
        "close": {"path": write_noisy(folder, "close", "val", 1, 1.0), "group": "near"},
        "alone": write_noisy(folder, "alone", "val", 2, 0.7),
        "tuning": {"path": write_noisy(folder, "tuning", "val", 3, 0.8), "role": "tune"},
    }
    model["embeddings"]["shifted"] = {"moved": write_noisy(folder, "moved", "val", 4, 0.4)}
    study.edit(models=[model], betas=[-1, 2], detectors=[{"detector": "knn", "grid": {"k": GRID}}]).run()
    return study


def scores(study, dataset, detector="md", beta=1):
    return study.results().samples("m0", dataset, beta=beta)[detector].to_numpy()


def test_a_row_is_the_mean_over_its_group_and_a_set_without_one_stands_alone(study):
    board = study.results().leaderboard().set_index(["detector", "setting", "group"]).sort_index()
    assert set(board.index.get_level_values("group")) == {"near", "far", "alone"}
    near = pd.DataFrame(ood_metrics(scores(study, "val"), scores(study, name)) for name in ("near", "close"))
    row = board.loc["md", "beta=1", "near"]
    for name in ("auroc", "fpr95", "fpr95_openood"):
        assert (
            row[name] == pytest.approx(near[name].mean())
            and row[f"{name}_low"] < row[name] < row[f"{name}_high"]
        )
    assert (row["sets"], row["accuracy"]) == (2, study.results().accuracy()["accuracy"][0])
    expected = bootstrap_intervals(scores(study, "val", "energy"), scores(study, "alone", "energy"))["auroc"]
    assert tuple(board.loc["energy", "", "alone"][["auroc_low", "auroc_high"]]) == pytest.approx(expected)
    lowest = (
        study.results()
        .metrics()
        .query("detector == 'md' and group == 'near'")
        .groupby("dataset")["fpr95"]
        .min()
    )
    assert tuple(board.loc["md", "oracle", "near"][["fpr95", "oracle"]]) == (
        pytest.approx(lowest.mean()),
        True,
    )


def test_the_tuning_set_chooses_the_setting_and_enters_no_table(study):
    results, val = study.results(), rows(study, "val")[halves(60)[0]]

    def quality(id_scores, ood_scores):
        figures = ood_metrics(id_scores, ood_scores)
        return figures["fpr95"], -figures["auroc"]

    fitted = {k: KNN(k=k).fit(rows(study, "train")) for k in GRID}
    k = min(GRID, key=lambda k: quality(*map(fitted[k].score_samples, (val, rows(study, "tuning")))))
    beta = min(
        [1, 0, 2, -1],
        key=lambda b: quality(scores(study, "val", beta=b)[halves(60)[0]], scores(study, "tuning", beta=b)),
    )
    chosen = results.tuning().query("chosen").set_index("detector")["setting"]
    assert (chosen["knn"], chosen["md"]) == (f"k={k}", f"beta={beta}") and k != 50
    np.testing.assert_allclose(scores(study, "far", "knn"), fitted[k].score_samples(rows(study, "far")))
    assert set(results.leaderboard().query("detector == 'knn'")["setting"]) == {f"k={k} (tuned)"}
    assert f"beta={beta} (tuned)" in set(results.leaderboard()["setting"])
    assert len(results.metrics().query("detector.str.startswith('knn')")) == 4
    assert "tuning" not in set(results.metrics()["dataset"]) | set(results.beta_predictions()["dataset"])


def test_changing_the_test_sets_changes_no_tuned_setting(study, tmp_path):
    copy = Study(shutil.copytree(study.folder, tmp_path / "copy") / "study.yaml")
    for name in ("near", "far", "close", "alone"):
        write_noisy(copy.folder, name, "train", 9, 3)
    assert "metrics" in (computed := steps(copy.run())) and "tune" not in computed
    pd.testing.assert_frame_equal(copy.results().tuning(), study.results().tuning())


def test_a_tuned_export_is_calibrated_on_rows_that_tuning_did_not_see(study, tmp_path):
    detector = farfield.export(study.file, tmp_path / "d", detector="knn", accept=0.9)
    np.testing.assert_allclose(detector.threshold.scores, np.sort(scores(study, "val", "knn")[halves(60)[1]]))


def test_a_grid_needs_a_tuning_set(arrays):
    with pytest.raises(InputError, match="needs an OOD set with `role: tune`"):
        arrays.edit(detectors=[{"detector": "knn", "grid": {"k": GRID}}]).run()


def test_the_full_spectrum_counts_shifted_sets_as_id(study, compared):
    board = (
        study.results()
        .leaderboard(full_spectrum=True)
        .set_index(["detector", "setting", "group"])
        .sort_index()
    )
    for detector, setting in (("md", "beta=1"), ("energy", "")):
        pooled = np.concatenate([scores(study, name, detector) for name in ("val", "moved", "alone")])
        row = board.loc[detector, setting, "alone"]
        assert row["auroc"] == pytest.approx(roc_auc_score([1] * 120 + [0] * 60, pooled))
        assert (row["fpr95_low"], row["fpr95_high"]) == bootstrap_intervals(pooled[:120], pooled[120:])[
            "fpr95"
        ]
    assert row["accuracy"] == pytest.approx(study.results().accuracy()["accuracy"].mean())
    status, _, err = cli("results", compared.file, "--table", "leaderboard", "--full-spectrum")
    assert status == 2 and "under `shifted:`" in err


def test_markdown_and_latex_put_groups_side_by_side_with_the_best_in_bold(study):
    board = study.results().leaderboard()
    best = 100 * board.query("group == 'alone' and not oracle")["auroc"].max()
    header, _, *lines = cli("results", study.file, "--table", "leaderboard", "--format", "markdown")[
        1
    ].splitlines()
    column = header.split(" | ").index("alone auroc")
    assert "near fpr95" in header and len(lines) == len(board) / 3
    assert {cell for line in lines if "*" in (cell := line.split(" | ")[column])} == {f"**{best:.2f}**"}
    assert not any("*" in line for line in lines if "oracle (bound)" in line)
    assert (
        rf"\textbf{{{best:.2f}}}"
        in cli("results", study.file, "--table", "leaderboard", "--format", "latex")[1]
    )


def test_latex_has_a_heading_over_each_group_and_intervals_on_request(study):
    asked = ("results", study.file, "--table", "leaderboard", "--format", "latex")
    _, _, groups, rules, headings, _, first, *_ = cli(*asked)[1].splitlines()
    assert groups.startswith(r" &  &  &  & \multicolumn{3}{c}{near} & \multicolumn{3}{c}{far} & ")
    assert rules == r"\cmidrule(lr){5-7} \cmidrule(lr){8-10} \cmidrule(lr){11-13}"
    assert headings.split(" & ")[3:8] == ["ID accuracy", "auroc", "fpr95", r"fpr95\_openood", "auroc"]
    assert "[" not in first
    row = study.results().leaderboard().query("group == 'alone' and detector == 'md' and setting == 'beta=0'")
    interval = "[{:.1f}, {:.1f}]".format(*100 * row[["fpr95_low", "fpr95_high"]].iloc[0])
    assert interval in cli(*asked, "--intervals")[1].splitlines()[6].split(" & ")[11]
    assert interval in cli("results", study.file, "--intervals")[1]


def test_by_dataset_has_every_detector_and_marks_the_recommended_one(study):
    results = study.results()
    table = pd.read_csv(
        io.StringIO(cli("results", study.file, "--table", "by_dataset", "--format", "csv")[1])
    )
    metrics, best, keys = results.metrics(), results.recommendation(), ["dataset", "model", "detector"]
    assert sorted(table[keys].values.tolist()) == sorted(metrics[keys].drop_duplicates().values.tolist())
    rivals = table.merge(metrics[metrics["beta"].isna()])
    assert len(rivals) > 12 and rivals["no beta"].tolist() == pytest.approx(list(rivals["fpr95"]), abs=5e-4)
    marked = table.dropna(subset="recommended")
    assert set(marked["detector"]) == {best.detector} and len(marked) == 4
    figures = [float(str(text).split()[0]) for text in marked["recommended"]]
    assert np.mean(figures) == pytest.approx(best.own_fpr, abs=5e-4)
