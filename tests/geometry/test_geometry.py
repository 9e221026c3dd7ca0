import numpy as np
import pytest
import skdim
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import reference
from farfield.detectors import Directions
from farfield.geometry import (
    Moments,
    describe,
    dimension,
    dimension_metrics,
    nearest_neighbours,
    spectra,
    spectrum_metrics,
)
from farfield.geometry.neighbours import nearest_in_blocks


def test_a_geometric_spectrum():
    q, n = 0.8, 30
    total = 5 * (1 - q**n) / (1 - q)
    shares = 5 * q ** np.arange(n) / total
    found = spectrum_metrics(5 * q ** np.arange(n))
    del found["power_law_exponent"]
    assert found == pytest.approx(
        {
            "total_variance": total,
            "effective_rank": total / 5,
            "participation_ratio": total**2 / (25 * (1 - q ** (2 * n)) / (1 - q**2)),
            "condition_number": q ** (1 - n),
            "spectral_gap": 5 - 5 * q**5,
            "entropy": -sum(p * np.log(p) for p in shares),
            "log_decay_top20": -np.log(q),
            "slope": np.log(q),
            "dim90": 11,
        }
    )
    assert spectrum_metrics(np.arange(1, 50) ** -1.7)["power_law_exponent"] == pytest.approx(1.7)
    assert spectrum_metrics(np.ones(10))["dim90"] == 9


def test_metrics_undefined_at_a_low_rank_are_nan():
    found = spectrum_metrics([3, 1e-12])
    assert {name for name, value in found.items() if np.isnan(value)} == {
        "slope",
        "power_law_exponent",
        "spectral_gap",
        "log_decay_top20",
    }
    assert found["condition_number"] == 1


def test_planted_scatter():
    spread = np.r_[np.diag([3.0, 2, 1]), -np.diag([3.0, 2, 1])] * np.sqrt(3)
    rows, labels = np.r_[spread + np.array([0, 0, 4]), spread - np.array([0, 0, 4])], np.repeat(["a", "b"], 6)
    found = spectra(Moments.of(rows, labels))
    for matrix, expected in {"Sw": [9, 4, 1], "Sb": [16], "C": [17, 9, 4]}.items():
        np.testing.assert_allclose(found[matrix], expected)
    assert describe(rows, labels).set_index("metric").loc["fisher_ratio", "value"] == pytest.approx(16 / 14)


def test_lid_of_a_sphere_in_a_larger_space():
    generator = np.random.default_rng(0)
    rows = (
        reference.phi(generator.normal(size=(3000, 4)), 1) @ np.linalg.qr(generator.normal(size=(20, 4)))[0].T
    )
    found = dimension_metrics(rows)
    assert found["intrinsic_dimension"] == pytest.approx(3, rel=0.03)
    assert found["lid_100"] == pytest.approx(3, rel=0.05)


def test_scikit_dimension_agrees():
    rows = np.random.default_rng(0).normal(size=(400, 7))
    found = dimension_metrics(rows)
    assert found["intrinsic_dimension"] == pytest.approx(skdim.id.MLE().fit(rows).dimension_)
    for k in (10, 25, 50, 100):
        theirs = skdim.id.MLE().fit_transform_pw(rows, n_neighbors=k).mean()
        assert found[f"lid_{k}"] * (k - 1) / k == pytest.approx(theirs)


def test_duplicates_change_nothing_and_few_rows_give_nan():
    rows = np.random.default_rng(0).normal(size=(60, 5))
    found = dimension_metrics(np.r_[np.repeat(rows[:3], 40, 0), rows])
    assert found == pytest.approx(dimension_metrics(rows), nan_ok=True)
    assert np.isfinite(found["lid_50"]) and np.isnan(found["lid_100"])


@pytest.mark.parametrize(
    "rounded",
    [
        lambda rows: np.nextafter(rows, np.float32(np.inf)),
        lambda rows: rows * np.random.default_rng(1).normal(1, 3e-6, rows.shape).astype(np.float32),
        lambda rows: rows.astype(np.float16).astype(np.float32),
    ],
    ids=["last bit", "another batch", "float16"],
)
@pytest.mark.parametrize(("repeated", "times"), [(40, 1), (800, 3), (1, 300)])
def test_rows_repeated_but_for_rounding_count_once(rounded, repeated, times):
    generator = np.random.default_rng(0)
    rows = (generator.normal(size=(800, 10)) @ generator.normal(size=(10, 32))).astype(np.float32)
    copies = rounded(np.repeat(rows[:repeated], times, 0))
    assert dimension_metrics(np.r_[rows, copies]) == pytest.approx(dimension_metrics(rows))


@pytest.mark.parametrize(("width", "offset"), [(1, 0), (2, 1000), (3, 0), (30, 1000)])
def test_rows_that_are_merely_close_all_count(width, offset):
    rows = np.random.default_rng(0).random((3000, width)) + offset
    assert dimension_metrics(rows)["lid_rows"] == 3000


def test_large_sets_are_sampled_and_say_so(monkeypatch):
    monkeypatch.setattr(dimension, "_MAX_QUERIES", 200)
    found = dimension_metrics(np.random.default_rng(0).random((50_100, 2)))
    assert (found["lid_rows"], found["lid_queries"]) == (50_000, 200)
    assert found["intrinsic_dimension"] == pytest.approx(2, rel=0.06)


@settings(max_examples=15)
@given(st.sampled_from(reference.KINDS), st.integers(0, 99), st.integers(1, 30))
def test_neighbours_are_exact(kind, seed, k):
    rows, _, queries = reference.features(kind, 400, seed=seed)
    expected = np.sort(cdist(queries, rows), 1)[:, :k]
    np.testing.assert_allclose(nearest_neighbours(queries, rows, k)[0], expected, rtol=1e-12)
    distances, indices = nearest_in_blocks(queries, np.array_split(rows, 17), k)
    np.testing.assert_allclose(np.take_along_axis(cdist(queries, rows), indices, 1), expected, rtol=1e-12)
    np.testing.assert_allclose(distances, expected, rtol=1e-12)


def test_neighbours_that_float32_cannot_tell_apart():
    generator = np.random.default_rng(0)
    rows = np.repeat([[1e4], [-1e4]], 200, 0) + generator.normal(0, 1e-1, (400, 16))
    np.testing.assert_allclose(
        nearest_neighbours(rows, rows, 5)[0], np.sort(cdist(rows, rows), 1)[:, :5], rtol=1e-9
    )


def test_directions_equal_a_scoring_for_each_size():
    train, labels, queries = (np.asarray(part, float) for part in reference.features("relu", 300, width=12))
    means, _, within, between = reference.scatters(train, labels)
    own, total = reference.inverse_root(within, 12), reference.inverse_root(within + between, 12)
    terms = np.array([((queries - mean) @ own) ** 2 for mean in means.values()])
    marginal = ((queries - train.mean(0)) @ total) ** 2
    directions = Directions(Moments.of(train, labels), steps=5)
    found = directions.analyse(queries)
    for step, size in enumerate(directions.sizes):
        for order, used in enumerate((slice(size), slice(-size, None))):
            md, mmd = -terms[..., used].sum(2).min(0), -marginal[:, used].sum(1)
            np.testing.assert_allclose(found.scores[:, order, step], np.c_[md, md - mmd, mmd], atol=1e-8)
    nearest = terms[terms.sum(2).argmin(0), np.arange(len(queries))]
    np.testing.assert_allclose(
        found.terms, [nearest.sum(0), (nearest - marginal).sum(0), marginal.sum(0)], atol=1e-7
    )


@pytest.mark.parametrize("apart", [1, 3000])
def test_directions_among_many_classes_keep_the_tolerance(apart):
    generator, labels = np.random.default_rng(0), np.arange(3000) % 300
    centres = generator.normal(size=(300, 10)) + apart * generator.normal(size=(3, 10))[np.arange(300) % 3]
    rows = centres[labels] + generator.normal(size=(3000, 10)) * np.geomspace(1, 0.3, 10)
    means, _, within, _ = reference.scatters(rows, labels)
    own = reference.inverse_root(within, 10)
    terms = np.array([((rows[:200] - mean) @ own) ** 2 for mean in means.values()])
    found = -Directions(Moments.of(rows, labels)).analyse(rows[:200]).scores[..., 0]
    for order, ordered in enumerate((terms, terms[..., ::-1])):
        np.testing.assert_allclose(found[:, order], ordered.cumsum(2).min(0), rtol=5e-5, atol=5e-5)
