"""The audit's maths, against planted answers and plain formulas."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from farfield.auditing import copies, labels, rows, strays
from support import clustered_rows, junk_rows


def in_blocks(X):
    return lambda: np.array_split(X, 3)


def is_stray(X, y):
    return strays.stray_scores(in_blocks(X), y, in_blocks(X), y) > strays.FENCE


def check(X, y, groups=None):
    groups = np.arange(len(y)) if groups is None else groups
    return labels.check_labels(in_blocks(X), y, groups, np.zeros(len(y), bool))


@pytest.mark.parametrize("junk_labels", [np.arange(4) % 3, np.arange(60) % 3, np.zeros(60, int)], ids=len)
def test_junk_is_stray_however_much_of_it_there_is_and_whatever_its_class(junk_labels):
    X, y = clustered_rows(300)
    found = is_stray(np.r_[X, junk_rows(len(junk_labels))], np.r_[y, junk_labels])
    assert found[300:].all() and found[:300].sum() <= 2


@pytest.mark.parametrize(("real", "junk"), [(0, 1), (7, 3)])
def test_junk_in_a_small_class_does_not_shield_that_in_others(real, junk):
    X, y = clustered_rows(300)
    rare = clustered_rows(40, seed=1, classes=4)[0][3::4][:real]
    found = is_stray(np.r_[X, junk_rows(6 + junk), rare], np.r_[y, np.arange(6) % 3, [3] * (junk + real)])
    assert found[300:306].all() and found[306 : 306 + junk].all() == bool(real)


def test_a_wrong_label_is_no_stray():
    X, y = clustered_rows(300)
    y[:15] = (y[:15] + 1) % 3
    assert not is_stray(X, y)[:15].any()


@pytest.mark.parametrize("spread", [1, 3])
def test_a_rare_class_is_neither_stray_nor_flagged_as_a_whole(spread):
    X, y = clustered_rows(600)
    rare = clustered_rows(40, seed=1, classes=4, spread=spread)[0][3::4]
    X, y = np.r_[X, rare], np.r_[y, [3] * 10]
    assert is_stray(X, y)[-10:].sum() <= 2
    assert check(X, y).flagged[-10:].sum() <= (0 if spread == 1 else 5)


def test_identical_zero_and_few_rows_have_scores():
    for X in (np.ones((30, 4)), np.zeros((30, 4)), np.eye(3)):
        assert not is_stray(X, np.arange(len(X)) % 3).any()
        assert copies.usual_square(normalize(X).astype(np.float32)) > 0


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("most_rows", [50_000, 300], ids=["all rows", "a sample"])
def test_planted_wrong_labels_are_found_with_the_right_suggestion(classes, most_rows, monkeypatch):
    monkeypatch.setattr(labels, "_MAX_FITTED_ROWS", most_rows)
    X, true = clustered_rows(600, classes=classes)
    given = np.where(np.arange(600) % 11 == 0, (true + 1) % classes, true)
    found, wrong = check(X, given), given != true
    assert found.flagged[wrong].all() and found.flagged[~wrong].sum() <= 3
    assert (found.suggested[wrong] == true[wrong]).all()
    assert found.agreement == pytest.approx(1 - wrong.mean(), abs=0.01)


def test_a_probe_that_knows_nothing_flags_next_to_nothing():
    X, _ = clustered_rows(600, classes=1)
    found = check(X, np.arange(600) % 3)
    assert found.flagged.sum() <= 6 and found.agreement < 0.45


def test_copies_do_not_vouch_for_each_others_label():
    X, y = clustered_rows(90, spread=2)
    X, y = np.r_[X, np.repeat(X[3:4], 12, 0)], np.r_[y, [1] * 12]
    y[3] = 1
    assert check(X, y, np.r_[np.arange(90), [3] * 12]).wrong[3] > 0.5 > check(X, y).wrong[3]


def test_rows_without_a_label_or_of_a_tiny_class_are_not_checked():
    X, y = clustered_rows(90)
    y[:3], y[3:5] = -1, 3
    found = check(X, y)
    assert np.isnan(found.wrong[:5]).all() and np.isfinite(found.wrong[5:]).all() and not found.flagged.any()


@pytest.mark.parametrize("within", [True, False])
def test_the_exact_search_matches_a_plain_one(within):
    X = normalize(clustered_rows(200)[0])
    queries = X if within else normalize(clustered_rows(50, seed=1)[0])
    plain = cdist(queries, X, "sqeuclidean")
    if within:
        np.fill_diagonal(plain, np.inf)
    squares, numbers = copies.nearest_rows(queries, None if within else X)
    assert (numbers == plain.argsort(1)[:, :3]).all()
    np.testing.assert_allclose(squares, np.sort(plain)[:, :3], rtol=1e-5)


def test_a_set_of_two_rows_has_one_neighbour_each():
    assert copies.nearest_rows(np.eye(2, dtype=np.float32), None)[1].tolist() == [[1, -1, -1], [0, -1, -1]]


def test_a_large_set_is_projected_and_searched_by_cells_and_its_copies_are_still_found(monkeypatch):
    for name, value in {"_MAX_EXACT_PAIRS": 0, "_CELL_ROWS": 100}.items():
        monkeypatch.setattr(copies, name, value)
    monkeypatch.setattr(rows, "_SKETCH_BYTES", 1)
    X, _ = clustered_rows(2000, width=300)
    X[-50:] = X[:50] + np.random.default_rng(0).normal(0, 0.1, (50, 300))
    small = rows.Sketch.of(in_blocks(X), X.shape, len(X)).whole()
    squares, numbers = copies.nearest_rows(small, None, threads=2)
    found = np.flatnonzero(squares[:, 0] < copies.COPY_DISTANCE * copies.usual_square(small))
    assert small.shape == (2000, 128) and found.tolist() == [*range(50), *range(1950, 2000)]
    assert numbers[-50:, 0].tolist() == list(range(50))


@pytest.mark.parametrize("width", [3, 8, 64])
def test_neighbours_in_few_dimensions_are_not_taken_for_copies(width):
    X = normalize(clustered_rows(1000, width=width)[0])
    squares, _ = copies.nearest_rows(X[:500], X[500:])
    assert (squares[:, 0] < copies.COPY_DISTANCE * copies.usual_square(X[500:])).sum() <= 1


def test_edges_match_under_a_shift_and_a_change_of_brightness():
    first, other = np.random.default_rng(0).integers(0, 200, (2, 1, 32, 32, 3), np.uint8)
    assert copies.edge_differences(first, np.roll(first, 1, axis=2) // 2 + 50) < 0.02
    assert copies.edge_differences(first, other) > 0.9
    assert copies.edge_differences(first * 0, first * 0) == 1


def test_a_burst_is_one_group_and_a_slow_pan_is_several():
    burst, pan = np.random.default_rng(0).normal(-50, 0.01, (30, 1)), 0.3 * np.arange(20.0)[:, None]
    X = np.r_[burst, pan, [[99]]].astype(np.float32)
    squares, twins = copies.nearest_rows(X, None)
    groups = copies.group_copies(X, twins, squares < copies.COPY_DISTANCE, unit=1)
    assert groups[-1] == -1 and np.bincount(groups[:-1]).min() >= 2
    assert all(np.ptp(X[groups == group]) < 1.3 for group in set(groups[:-1]))
    assert set(groups[:30]) == {0}


def test_large_blocks_hold_the_same_rows_in_order(monkeypatch):
    X = np.random.default_rng(0).normal(size=(103, 4)).astype(np.float32)
    for joined in (7, 50, 103, 500):
        monkeypatch.setattr(rows, "_JOINED_BYTES", 16 * joined)
        large = rows.joined(rows.unit_blocks(lambda: np.array_split(X, 6)), X.shape)
        found = [(span, block.copy()) for span, block in large]
        assert [span.start for span, _ in found] == list(range(0, 103, joined))
        np.testing.assert_allclose(np.concatenate([block for _, block in found]), normalize(X), rtol=1e-6)


@pytest.mark.parametrize(("count", "max_exact_pairs"), [(2, 10**8), (1500, 10**8), (1500, 0)])
def test_a_search_of_a_stream_finds_what_one_in_memory_does(count, max_exact_pairs, monkeypatch):
    monkeypatch.setattr(copies, "_MAX_EXACT_PAIRS", max_exact_pairs)
    monkeypatch.setattr(copies, "_CELL_ROWS", 100)
    monkeypatch.setattr(rows, "_JOINED_BYTES", 4 * 16 * 499)
    X = np.random.default_rng(0).normal(size=(count + 50, 16)).astype(np.float32)
    queries, stream = normalize(X[:50]), rows.Sketch.of(lambda: np.array_split(X[50:], 2), (count, 16), count)
    squares, numbers, unit = copies.nearest_in_stream(queries, stream)
    expected_squares, expected_numbers = copies.nearest_rows(queries, stream.whole())
    np.testing.assert_array_equal(numbers, expected_numbers)
    np.testing.assert_array_equal(squares, expected_squares)
    assert unit == pytest.approx(copies.usual_square(stream.whole()))
