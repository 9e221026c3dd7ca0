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
from farfield.detectors.sweep import SweepScorer
from farfield.errors import InputError
from farfield.geometry import Moments, devices, shells
from farfield.geometry.devices import Device
from farfield.geometry.sweep import MomentSweep, map_moments
from support import Study

GRID = np.arange(-2, 3.01, 0.25)
VARIANTS = ("md", "rmd", "mmd")


def estimated(train, labels, queries, beta, **settings):
    return np.stack(
        [Mahalanobis(v, beta, **settings).fit(train, labels).score_samples(queries) for v in VARIANTS]
    )


def swept(train, labels, block, parts):
    """The moments at each beta, merged from several sweeps that take the blocks in turn."""
    sweeps = [MomentSweep(GRID, labels.max() + 1) for _ in range(parts)]
    for number, start in enumerate(range(0, len(train), block)):
        sweeps[number % parts].add(train[start : start + block], labels[start : start + block])
    results = [sweep.results() for sweep in sweeps[: -(-len(train) // block)]]
    return [functools.reduce(Moments.merge, moments) for moments in zip(*results, strict=True)]


def assert_within_tolerance(moments, indices, train, labels, queries):
    fits = [fit_gaussians(moments[index], GRID[index]) for index in indices]
    in_float32_if_safe = SweepScorer(fits, queries, rows=10**9)
    for fit, distances in zip(fits, in_float32_if_safe(queries), strict=True):
        expected = reference.scores(train, labels, queries, fit.beta)
        assert reference.worst_error(distances.scores(), expected) < 1e-4


@settings(max_examples=30)
@given(
    kind=st.sampled_from(reference.KINDS),
    seed=st.integers(0, 999),
    block=st.sampled_from([97, 700, 3000]),
    parts=st.integers(1, 3),
    by_class=st.booleans(),
    node_cost=st.sampled_from([0, 80]),
)
def test_every_fast_path_is_within_tolerance(kind, seed, block, parts, by_class, node_cost):
    train, labels, queries = reference.features(kind, 1500, seed=seed)
    order = np.argsort(labels) if by_class else np.random.default_rng(seed).permutation(len(train))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shells, "_NODE_COST", node_cost)  # 0 takes shells even for blocks this small
        moments = swept(train[order], labels[order], block, parts)
    assert_within_tolerance(moments, (0, 7, 8, 9, 12, 20), train, labels, queries)


@pytest.mark.parametrize("kind", ["relu", "layernorm", "far"])
def test_large_blocks_take_the_shell_method_and_agree(kind):
    train, labels, queries = reference.features(kind, 9000, width=96, classes=40)
    sweep = MomentSweep(GRID, 40, Device(threads=3))
    sweep.add(train, labels)
    assert sweep._grams and not sweep._direct
    assert_within_tolerance(list(sweep.results()), (0, 8, 20), train, labels, queries)


@pytest.mark.parametrize("memory", [1, 20_000, 1 << 30])
def test_betas_that_do_not_fit_in_memory_go_in_passes(monkeypatch, memory):
    """At 20,000 bytes, the Gram matrices of 4 betas fit, and the class sums of 2."""
    monkeypatch.setattr(devices, "_HOST_BYTES", memory)
    monkeypatch.setattr(shells, "_NODE_COST", 0)
    train, labels, queries = reference.features("layernorm", 3000, classes=50)
    train[77] = 0
    blocks = [(train[part], labels[part]) for part in (slice(0, 5), slice(5, 1500), slice(1500, None))]
    moments, zero_rows = map_moments(lambda *pair: pair, lambda: blocks, GRID, (50, 24))
    assert ([index for index, _ in moments], zero_rows) == (list(range(21)), 1)
    assert_within_tolerance([item for _, item in moments], (0, 3, 8, 14, 20), train, labels, queries)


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
    files = {"train": "t.npz", "val": "v.npz", "ood": {"o": "v.npz"}}  # val loses the rows of train
    study = Study(tmp_path / "s.yaml").edit(models=[{"name": "m", "embeddings": files}], betas=[2])
    study.run()
    found = study.results().scores("m", "o").sel(beta=2).values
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
    assert arrays.results().ablation().empty and arrays.results().separation().empty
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
