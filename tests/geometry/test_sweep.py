import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score

import reference
from farfield.detectors import Mahalanobis
from farfield.detectors.gaussians import fit_gaussians
from farfield.detectors.scoring import Scorer
from farfield.errors import InputError
from farfield.geometry import Moments, shells
from farfield.geometry.arithmetic import arithmetic_on
from farfield.geometry.sweep import MomentSweep
from farfield.steps import fits as sweep_step
from farfield.steps.workers import InProcess
from support import Study, complete

GRID = np.arange(-2, 3.01, 0.25)
VARIANTS = ("md", "rmd", "mmd")


def estimated(train, labels, queries, beta, **settings):
    return np.stack(
        [Mahalanobis(v, beta, **settings).fit(train, labels).score_samples(queries) for v in VARIANTS]
    )


def swept(train, labels, block, workers, device=None):
    sweeps = [MomentSweep(GRID, labels.max() + 1, arithmetic_on(device)) for _ in range(workers)]
    for number, start in enumerate(range(0, len(train), block)):
        sweeps[number % workers].add(train[start : start + block], labels[start : start + block])
    used = sweeps[: -(-len(train) // block)]
    return [
        functools.reduce(Moments.merge, parts) for parts in zip(*(s.results() for s in used), strict=True)
    ], used


@settings(max_examples=30)
@given(
    kind=st.sampled_from(reference.KINDS),
    seed=st.integers(0, 999),
    block=st.sampled_from([97, 700, 3000]),
    workers=st.integers(1, 3),
    by_class=st.booleans(),
    node_cost=st.sampled_from([0, 80]),
)
def test_every_fast_path_is_within_tolerance(kind, seed, block, workers, by_class, node_cost):
    train, labels, queries = reference.features(kind, 1500, seed=seed)
    order = np.argsort(labels) if by_class else np.random.default_rng(seed).permutation(len(train))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shells, "_NODE_COST", node_cost)  # 0 takes shells even for blocks this small
        moments, _ = swept(train[order], labels[order], block, workers)
    for index in (0, 7, 8, 9, 12, 20):
        found = Scorer(fit_gaussians(moments[index], GRID[index]), float32=True)(queries).scores()
        assert reference.worst_error(found, reference.scores(train, labels, queries, GRID[index])) < 1e-4


@pytest.mark.parametrize("device", [None, "cpu"], ids=["numpy", "torch"])
@pytest.mark.parametrize("kind", ["relu", "layernorm", "far"])
def test_large_blocks_take_the_shell_method_and_agree(kind, device):
    train, labels, queries = reference.features(kind, 9000, width=96, classes=40)
    moments, (sweep,) = swept(train, labels, 9000, 1, device)
    assert sweep._shells and not sweep._direct
    for index in (0, 8, 20):
        found = Scorer(fit_gaussians(moments[index], GRID[index]), arithmetic_on(device), float32=True)(
            queries
        ).scores()
        assert reference.worst_error(found, reference.scores(train, labels, queries, GRID[index])) < 1e-4


def test_float32_is_used_where_it_is_safe_and_dropped_where_it_is_not():
    generator = np.random.default_rng(0)
    rotation = np.linalg.qr(generator.normal(size=(64, 64)))[0]
    for smallest, stays in ((0.1, True), (1.5e-4, False)):
        rows = generator.normal(size=(3000, 64)) * np.geomspace(1, smallest, 64) @ rotation
        scorer = Scorer(fit_gaussians(Moments.of(rows), 0), float32=True)
        found = scorer(rows[:300]).scores()
        assert scorer._float32 == stays
        assert reference.worst_error(found, reference.scores(rows, np.zeros(3000), rows[:300], 0)) < 1e-4


@pytest.mark.parametrize(("workers", "sums_bytes"), [(1, 1 << 30), (3, 1 << 30), (2, 20_000)])
def test_the_pipeline_agrees_whatever_the_workers_and_beta_groups(tmp_path, monkeypatch, workers, sums_bytes):
    monkeypatch.setattr(sweep_step, "PART_ROWS", 1000)
    monkeypatch.setattr(sweep_step, "SUMS_BYTES", sums_bytes)
    train, labels, queries = reference.features("layernorm", 7000)
    np.savez(tmp_path / "t.npz", embedding=train, label=labels)
    np.savez(tmp_path / "v.npz", embedding=queries)
    betas = [-2, -1, -0.5, 0, 0.5, 1, 2, 3]
    study = Study(tmp_path / "s.yaml").edit(
        models=[{"name": "m", "embeddings": {"train": "t.npz", "val": "v.npz"}}], betas=betas
    )
    complete(study.scan(), InProcess(workers))
    for beta in betas:
        found = study.results().scores("m", "val").sel(beta=beta).values
        assert reference.worst_error(found, reference.scores(train, labels, queries, beta)) < 1e-4
    assert not study.store.backend.list(".scratch")


def awkward(case):
    train, labels, queries = reference.features("relu", 200)
    if case == "fewer rows than columns":
        train, labels = train[:15], labels[:15]
    elif case == "constant column":
        train[:, 3] = 2.5
    elif case == "class of one":
        labels[7] = 99
    elif case == "one class":
        labels[:] = 4
    elif case == "gaps":
        labels = labels * 7 + 3
    elif case == "strings":
        labels = np.array(["ant", "bee", "10", "2", "é"])[labels]
    elif case == "zero row":
        train[30] = queries[25] = 0
    elif case == "float16":
        train, queries = train.astype(np.float16), queries.astype(np.float16)
    elif case == "far":
        train, queries = train + 1000, queries + 1000
    return train, labels, queries


@pytest.mark.filterwarnings("ignore:Row .* is zero")
@pytest.mark.parametrize("shrinkage", ["auto", "none"])
@pytest.mark.parametrize(
    "case",
    [
        "fewer rows than columns",
        "constant column",
        "class of one",
        "one class",
        "gaps",
        "strings",
        "zero row",
        "float16",
        "far",
    ],
)
def test_awkward_features(case, shrinkage):
    train, labels, queries = awkward(case)
    for beta in (-2, 0, 1, 3):
        found = estimated(train, labels, queries, beta, shrinkage=shrinkage)
        assert reference.worst_error(found, reference.scores(train, labels, queries, beta, shrinkage)) < 1e-6


@pytest.mark.parametrize("case", ["fewer rows than columns", "one class", "strings", "zero row", "float16"])
def test_awkward_features_through_the_pipeline(tmp_path, case, caplog):
    train, labels, queries = awkward(case)
    np.savez(tmp_path / "t.npz", embedding=train, label=labels)
    np.savez(tmp_path / "v.npz", embedding=queries)
    files = {"train": "t.npz", "val": "v.npz", "ood": {"o": "t.npz"}}
    study = Study(tmp_path / "s.yaml").edit(models=[{"name": "m", "embeddings": files}], betas=[2])
    study.run()
    found = study.results().scores("m", "val").sel(beta=2).values
    assert reference.worst_error(found, reference.scores(train, labels, queries, 2)) < 1e-6
    assert ("rmd" in set(study.results().metrics()["detector"])) == (case != "one class")
    assert ("zero row" in caplog.text) == (case == "zero row")


@pytest.mark.parametrize("count", [60, 400])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_scale_does_not_move_auroc(scale, count):
    train, labels, queries = reference.features("relu", count)
    inside = np.arange(len(queries)) < 70
    for beta in (-2, 0, 3):
        plain, scaled = (
            estimated(train * s, labels, queries * s, beta) for s in (np.float64(1), np.float64(scale))
        )
        assert [roc_auc_score(inside, row) for row in scaled] == [roc_auc_score(inside, row) for row in plain]


def test_the_sklearn_cut_gives_sklearns_distances():
    rows = np.random.default_rng(0).normal(size=(300, 6)) * [1, 1, 1, 1, 1, 1e-5]
    ours = Mahalanobis("mmd", cut="sklearn").fit(rows)
    assert (ours.rank_, Mahalanobis("mmd").fit(rows).rank_) == (6, 5)
    np.testing.assert_allclose(
        -ours.score_samples(rows), EmpiricalCovariance().fit(rows).mahalanobis(rows), rtol=1e-6
    )


def test_whiten_first(arrays):
    train, val = (dict(np.load(arrays.folder / f"m0-{name}.npz")) for name in ("train", "val"))
    rows, labels, queries = train["embedding"].astype(float), train["label"], val["embedding"]
    root = reference.inverse_root(np.cov(rows.T, bias=True), 8)
    expected = reference.scores((rows - rows.mean(0)) @ root, labels, (queries - rows.mean(0)) @ root, 1)
    arrays.edit(whiten_first=True).run()
    stored = arrays.results().scores("m0", "val")
    assert reference.worst_error(stored.sel(beta=1).values, expected) < 1e-8
    assert reference.worst_error(estimated(rows, labels, queries, 1, whiten_first=True), expected) < 1e-8
    assert reference.worst_error(stored.sel(beta=0).values, reference.scores(rows, labels, queries, 0)) < 1e-8


def test_bad_input_is_named():
    rows = np.random.default_rng(0).normal(size=(9, 3))
    with pytest.raises(InputError, match="every class has 1 sample"):
        Mahalanobis().fit(rows, np.arange(9))
    with pytest.raises(InputError, match="Did you mean 'rmd'"):
        Mahalanobis("rmdd").fit(rows)
    rows[0] = 0
    with pytest.warns(UserWarning, match="Row 0 is zero"):
        Mahalanobis(beta=1).fit(rows)
