"""`knn` and `nnguide` screen in float32 and skip by a bound, and still give the plain formula's scores."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.preprocessing import normalize

from farfield.detectors.rivals import neighbours
from farfield.detectors.rivals.neighbours import KNN, NNGuide
from farfield.geometry import screening

WIDTH = 64


@pytest.fixture(autouse=True)
def small_searches_are_pruned(monkeypatch):
    monkeypatch.setattr(neighbours, "_SCREENED_ROWS", 256)
    for name, value in {"_PROBE_ROWS": 32, "_TILE_QUERIES": 100, "_MIN_PRUNED_WIDTH": 8}.items():
        monkeypatch.setattr(screening, name, value)


def rows_and_queries(kind):
    generator = np.random.default_rng(0)
    labels = generator.integers(30, size=3300)
    rows = generator.normal(size=(30, WIDTH))[labels] + 0.6 * generator.normal(size=(3300, WIDTH))
    rows *= np.arange(1, WIDTH + 1) ** -1.0
    rows = rows @ np.linalg.qr(generator.normal(size=(WIDTH, WIDTH)))[0]
    rows, queries = rows[:3000], rows[3000:]
    if kind == "flat":  # no axis is longer than another, and no row is near
        rows, queries = generator.normal(size=rows.shape), generator.normal(size=queries.shape)
    elif kind == "sorted":
        rows = rows[np.argsort(rows @ queries[0])]  # so that each block displaces all the leaders
    elif kind == "collapsed":
        rows, queries = rows + 300, queries + 300
    elif kind == "copies":
        rows[::20], queries[:20] = rows[1] + 1e-6 * rows[::20], rows[:20]
    elif kind == "zeros":
        rows[[3, 700, 701]], queries[5] = 0, 0
    elif kind == "tails":  # the nearest rows are nearest only by what the heads leave out
        rare = generator.normal(size=(20, WIDTH))
        rows[-20:] += rare
        queries[:20] += rare
    return rows.astype(np.float32), queries.astype(np.float32)


KINDS = ["plain", "flat", "sorted", "collapsed", "copies", "zeros", "tails"]


@pytest.mark.parametrize("kind", KINDS)
def test_knn_is_exact(kind):
    rows, queries = rows_and_queries(kind)
    expected = np.sort(cdist(normalize(queries.astype(float)), normalize(rows.astype(float))), 1)
    for k in (1, 3, 40, 400, 5000):
        found = KNN(k=k).fit(rows).score_samples(queries)
        np.testing.assert_allclose(-found, expected[:, min(k, 3000) - 1], rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("k", "sample"), [(1, 1), (10, 1), (10, 0.6), (300, 0.05)])
def test_nnguide_is_exact(kind, k, sample):
    rows, queries = rows_and_queries(kind)
    generator = np.random.default_rng(1)
    logits, own = generator.normal(5, 1, (3000, 2)), generator.normal(5, 1, (300, 2))
    logits[::50] *= -3
    rival = NNGuide(k=k, sample=sample).fit(rows, logits=logits)
    guides = normalize(rows.astype(float)) * logsumexp(logits, 1)[:, None]
    products = normalize(queries.astype(float)) @ guides[rival.state_.get("searched", slice(None))].T
    expected = logsumexp(own, 1) * np.sort(products, 1)[:, -k:].mean(1)
    np.testing.assert_allclose(rival.score_samples(queries, logits=own), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("safe_rank", [60, 32, 5])
def test_a_wrong_guess_at_the_floors_changes_no_score(safe_rank, monkeypatch):
    monkeypatch.setattr(neighbours, "_MIN_K_TO_GUESS", 100)
    monkeypatch.setattr(neighbours, "_SAFE_RANK", safe_rank)
    rows, queries = rows_and_queries("plain")
    expected = np.sort(cdist(normalize(queries.astype(float)), normalize(rows.astype(float))), 1)[:, 99]
    np.testing.assert_allclose(-KNN(k=100).fit(rows).score_samples(queries), expected, rtol=1e-9)


@pytest.mark.parametrize(("kind", "is_pruned"), [("plain", True), ("flat", False)])
def test_the_bound_is_used_only_where_it_rules_out_most_pairs(kind, is_pruned, monkeypatch):
    rows, queries = rows_and_queries(kind)
    multiplied, offer_all = [], screening._Leaders.offer_all

    def counting(self, tile, numbers, products):
        multiplied.append(products.size)
        offer_all(self, tile, numbers, products)

    monkeypatch.setattr(screening._Leaders, "offer_all", counting)
    monkeypatch.setattr(KNN, "_in_float64", lambda *_: pytest.fail("float32 tells these rows apart"))
    KNN(k=2).fit(rows).score_samples(queries)
    assert (sum(multiplied) < len(rows) * len(queries) / 2) == is_pruned
