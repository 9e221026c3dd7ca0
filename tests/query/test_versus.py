"""Two backbones' paired differences, against a plain bootstrap."""

import json

import numpy as np
import pytest

from farfield.evaluation import ood_metrics
from support import Study, cli, clustered_rows, embedding_study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two models with nearly the same rows, of which `weak` brings each outlier a little nearer."""
    folder = tmp_path_factory.mktemp("versus")
    models = []
    for name, scale in (("strong", 1), ("weak", 0.97)):
        for seed, (dataset, spread) in enumerate({"train": 1, "val": 1, "a": 1.2, "b": 1.3}.items()):
            rows, labels = clustered_rows(300, seed, spread=spread * scale if spread > 1 else 1)
            np.savez(folder / f"{name}-{dataset}.npz", embedding=rows, label=labels)
        sets = {dataset: f"{name}-{dataset}.npz" for dataset in ("train", "val")}
        models.append(
            {"name": name, "embeddings": sets | {"ood": {key: f"{name}-{key}.npz" for key in "ab"}}}
        )
    study = Study(folder / "study.yaml").edit(store="store", models=models, betas=[0, 1], detectors=["knn"])
    study.run()
    return study


def test_the_interval_is_paired(study):
    results = study.results()
    table = results.compare_models("strong", "weak", beta=0).set_index(["detector", "dataset", "metric"])
    row = table.loc["md", "all sets", "auroc"]
    scores = {
        (model, name): results.scores(model, name, "md").sel(beta=0).values
        for model in ("strong", "weak")
        for name in ("val", "a", "b")
    }

    def difference(rows):
        aurocs = [
            [
                ood_metrics(scores[model, "val"][rows["val"]], scores[model, name][rows[name]])["auroc"]
                for name in "ab"
            ]
            for model in ("strong", "weak")
        ]
        return np.mean(aurocs[0]) - np.mean(aurocs[1])

    generator, names = np.random.default_rng(1), ("val", "a", "b")
    draws = [difference({name: generator.integers(300, size=300) for name in names}) for _ in range(300)]
    low, high = np.quantile(draws, [0.025, 0.975])
    assert row["difference"] == pytest.approx(difference(dict.fromkeys(names, slice(None))))
    assert (row["low"], row["high"]) == pytest.approx((low, high), abs=0.2 * (high - low))
    # Each model's own interval is too wide to show this difference.
    own = results.intervals().query("detector == 'md' and beta == 0 and dataset == 'a'")
    assert own["auroc_low"].max() < own["auroc_high"].min() and table.loc["md", "a", "auroc"]["beyond_noise"]
    assert set(table.index.unique("detector")) == {"md", "rmd", "mmd", "knn"}


def test_sets_of_different_sizes_are_not_called_paired(tmp_path):
    study = embedding_study(tmp_path, models=2)
    np.savez(tmp_path / "m1-near.npz", embedding=np.load(tmp_path / "m1-near.npz")["embedding"][:9])
    study.run()
    paired = study.results().compare_models("m0", "m1").groupby("dataset")["paired"].mean()
    assert paired.to_dict() == {"all sets": 0, "far": 1, "near": 0}


def test_the_command_gives_the_means_as_text_and_everything_to_programs(study):
    asked = ("results", study.file, "--model", "weak", "--versus", "strong")
    status, out, _ = cli(*asked)
    assert status == 0 and "fpr95 of weak (first) and strong (second)" in out and out.count("all sets") == 4
    rows = json.loads(cli(*asked, "--format", "json")[1])
    expected = study.results().compare_models("weak", "strong")["difference"]
    assert [row["difference"] for row in rows] == pytest.approx(list(expected))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "weak", "--versus", "weak"], "two different models"),
        (["--versus", "week"], "weak"),
        (["--versus", "weak", "--table", "metrics"], "a table of its own"),
    ],
)
def test_bad_comparisons_are_refused(study, arguments, words):
    status, _, err = cli("results", study.file, *arguments)
    assert status == 2 and words in err
